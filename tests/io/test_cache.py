import numpy as np
import pytest

from napari_medgpu.io import cache


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path / "cache")
    (tmp_path / "source").write_text("first")
    return tmp_path / "source"


def kept(source, value):
    return cache.kept_arrays("name", [source], lambda: {"values": np.full(1000, value)})["values"][0]


def test_arrays_are_kept_until_their_source_changes(source):
    assert [kept(source, 1), kept(source, 2)] == [1, 1]
    source.write_text("other")
    assert kept(source, 3) == 3


@pytest.mark.parametrize("damage", [lambda data: data[:900], lambda data: data[:900] + b"x" + data[901:]])
def test_damaged_arrays_are_made_again(source, damage):
    kept(source, 1)
    (path,) = cache.cache_folder().rglob("*.npz")
    path.write_bytes(damage(path.read_bytes()))
    assert [kept(source, 2), kept(source, 3)] == [2, 2]


def test_a_cache_that_cannot_be_written_is_done_without(source):
    cache.cache_folder().write_text("a file in its way")
    assert [kept(source, 1), kept(source, 2)] == [1, 2]
