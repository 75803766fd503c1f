"""Saving loses no file and leaves none behind, also under the rules of other systems, which are mocked."""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.io import streaming, unfinished
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.formats import mapping

SCAN = mg.Volume(np.arange(24, dtype=np.float32).reshape(2, 3, 4), np.eye(4), name="scan")
WRITER = """
import sys
from pathlib import Path
from napari_medgpu.io.atomic import writing
with writing(path := Path(sys.argv[1])) as stage:
    stage(path).write_text("half")
    print(flush=True)
    input()
"""


def result_of(maps=("t",), tables=(), scan=SCAN):
    items = [Map(scan.map_of(scan.data, name), "scalar", "A map") for name in maps]
    frames = {name: pandas.DataFrame({"a": [1]}) for name in tables}
    return Record("a.b").result(scan, items, device="cpu", settings={}, summary={}, tables=frames)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["t.nii.gz", "t.json", "t.bval", "a/t.nii.gz", "design.tsv", "result.json"])
def test_a_file_that_no_result_lists_is_not_replaced(tmp_path, name):
    (tmp_path / "a").mkdir()
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(mg.MedGPUError, match=f"{name}.* would be overwritten"):
        mg.save(result_of(["t", "a/t"], ["design"]), tmp_path)
    assert contents(tmp_path) == {name: b'{"mine": 1}'}


NAMES = st.sets(st.sampled_from(["t", "mask", "a/t"]))


@given(own=NAMES, saves=st.lists(NAMES.filter(bool), min_size=1, max_size=3))
def test_a_save_is_refused_exactly_when_it_meets_the_users_own_file(own, saves):
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        (folder / "a").mkdir()
        for each in own:
            (folder / f"{each}.nii.gz").write_bytes(b"mine")
        for maps in saves:
            if maps & own:
                with pytest.raises(mg.MedGPUError, match="no earlier result"):
                    mg.save(result_of(maps), folder)
            else:
                mg.save(result_of(maps), folder)
                assert set(mg.load(folder)) == maps
        assert all((folder / f"{each}.nii.gz").read_bytes() == b"mine" for each in own)


def test_a_results_own_input_is_not_replaced_though_it_is_listed(tmp_path):
    mg.save(result_of(), tmp_path)
    mg.save(mg.load(tmp_path), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(mg.MedGPUError, match=r"t\.nii\.gz is an input"):
        mg.save(result_of(scan=mg.load(tmp_path / "t.nii.gz")), tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.skipif(sys.platform == "win32", reason="links need privileges")
def test_a_link_in_the_place_of_a_map_is_not_written_through(tmp_path):
    mg.save(result_of(), tmp_path / "out")
    (tmp_path / "raw.nii.gz").write_bytes(b"mine")
    (tmp_path / "out/t.nii.gz").unlink()
    (tmp_path / "out/t.nii.gz").symlink_to(tmp_path / "raw.nii.gz")
    with pytest.raises(mg.MedGPUError, match="no earlier result"):
        mg.save(result_of(), tmp_path / "out")


@pytest.fixture
def ignoring_case(monkeypatch, tmp_path):
    """Names in `tmp_path` are looked up and replaced as on macOS."""

    def found(path):
        if isinstance(path, int) or Path(path).parent != tmp_path:
            return path
        return next((file for file in tmp_path.iterdir() if file.name.lower() == Path(path).name.lower()), path)

    stat, lstat, replace = os.stat, os.lstat, os.replace
    monkeypatch.setattr(os, "stat", lambda path, **options: stat(found(path), **options))
    monkeypatch.setattr(os, "lstat", lambda path, **options: lstat(found(path), **options))
    monkeypatch.setattr(os, "replace", lambda source, target: replace(found(source), found(target)))


@pytest.mark.skipif(sys.platform == "win32", reason="its names are not looked up through os.stat")
def test_where_case_is_ignored_names_are_compared_as_the_disk_does(tmp_path, ignoring_case):
    (tmp_path / "Mask.nii.gz").write_bytes(b"mine")
    with pytest.raises(mg.MedGPUError, match="no earlier result"):
        mg.save(result_of(["mask"]), tmp_path)
    with pytest.raises(mg.MedGPUError, match="would be one file"):
        mg.save(result_of(["d", "D"]), tmp_path)
    assert contents(tmp_path) == {"Mask.nii.gz": b"mine"}
    mg.save(result_of(["F"]), tmp_path)
    with warnings.catch_warnings(action="error"):  # F is replaced, and not left behind
        mg.save(result_of(["f"]), tmp_path)


def test_the_next_save_removes_what_a_killed_process_left_and_not_what_a_live_one_writes(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path / "other.txt"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        (part,) = tmp_path.glob("*.part")
        os.utime(part, (0, 0))
        mg.save(SCAN, tmp_path / "a.nii")
        assert part.exists()
        writer.kill()
    unfinished._next_listing.clear()
    mg.save(SCAN, tmp_path / "a.nii")
    assert list(contents(tmp_path)) == ["a.nii"]


@pytest.mark.parametrize(("days", "stays"), [(6, True), (8, False)])
def test_another_machines_file_goes_only_after_a_week(tmp_path, monkeypatch, days, stays):
    with monkeypatch.context() as patch:
        patch.setattr(unfinished, "_host", lambda: "0" * 12)
        patch.setattr(os, "getpid", lambda: 999_999_999)  # no process here has it
        part = unfinished.temporary_beside(tmp_path / "a.nii")
    for file in (part, tmp_path / "download.part"):
        file.touch()
        os.utime(file, (time.time() - days * 86400,) * 2)
    mg.save(SCAN, tmp_path / "a.nii")
    assert part.exists() == stays and (tmp_path / "download.part").exists()


@pytest.fixture
def windows_rule(monkeypatch):
    """A file that this process maps can be neither renamed, replaced nor deleted."""
    if sys.platform != "linux":
        pytest.skip("the mock reads Linux's list of maps")

    def guarded(function):
        def call(*paths, **options):
            if {part.path for part in psutil.Process().memory_maps()} & {os.path.realpath(path) for path in paths}:
                raise PermissionError(13, "Access is denied")
            return function(*paths, **options)

        return call

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr(mapping, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize("fails", [False, True])
def test_on_windows_a_streamed_output_gets_its_name_or_is_removed(tmp_path, monkeypatch, windows_rule, fails):
    monkeypatch.setattr(streaming, "_MOST_IN_MEMORY", 10)
    mg.save(SCAN, tmp_path / "in.nii")
    mg.save(SCAN, tmp_path / "out.nii")
    try:
        with streaming.streamed(tmp_path / "in.nii", tmp_path / "out.nii") as stream:
            assert isinstance(stream.out, np.memmap)
            stream.out[...] = 2 * stream.volume.data
            stream.save(stream.volume.with_data(stream.out))
            if fails:
                raise KeyboardInterrupt
    except KeyboardInterrupt:
        pass
    assert sorted(contents(tmp_path)) == ["in.nii", "out.nii"]
    np.testing.assert_array_equal(mg.load(tmp_path / "out.nii").data, SCAN.data * (1 if fails else 2))


def test_on_windows_an_open_image_can_be_saved_over(tmp_path, windows_rule):
    mg.save(SCAN, tmp_path / "a.nii")
    opened = mg.load(tmp_path / "a.nii")
    mg.save(opened.with_data(opened.data + 1), tmp_path / "a.nii")
    np.testing.assert_array_equal(mg.load(tmp_path / "a.nii").data, SCAN.data + 1)
    np.testing.assert_array_equal(opened.data, SCAN.data)


def test_on_windows_a_mapped_file_is_refused_before_any_other_is_replaced(tmp_path, windows_rule):
    for name in ("a", "b"):
        (tmp_path / name).write_bytes(b"old")
    held = [np.memmap(tmp_path / "b", mode="r")]

    def write():
        with writing(tmp_path) as stage:
            for name in ("a", "b"):
                stage(tmp_path / name).write_bytes(b"new")

    with pytest.raises(mg.MedGPUError, match="b: it is open in this or another program"):
        write()
    assert contents(tmp_path) == {"a": b"old", "b": b"old"}
    held.append(held)  # so that only the garbage collector frees it
    del held
    write()
    assert contents(tmp_path) == {"a": b"new", "b": b"new"}
