import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from napari_medgpu import compute
from napari_medgpu.compute import write_behind

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no hints about files")

HEADER = 5000


class AtOnce(ThreadPoolExecutor):
    def submit(self, work, *arguments):
        work(*arguments)


@pytest.fixture
def hinted(monkeypatch):
    """The values that stood in each stretch of a file when it was sent to the disk."""
    values = []
    advise = os.posix_fadvise

    def record(file, start, length, advice):
        values.extend(np.frombuffer(os.pread(file, length, start), np.float32))
        advise(file, start, length, advice)

    monkeypatch.setattr(os, "posix_fadvise", record)
    monkeypatch.setattr(write_behind, "ThreadPoolExecutor", AtOnce)
    monkeypatch.setattr(write_behind, "_PIECE", 256)
    return values


def copy_in_tiles(image, out, halo):
    backend = compute.Backend()
    tiles = compute.plan_tiles(image.shape, halo, backend, 4, image.size // 5)
    compute.process_tiles(backend, image, out, tiles, lambda tile, padded, core: np.copyto(core, padded[tile.inner]))
    return tiles


@pytest.mark.parametrize("first_frame", [0, 2])
def test_each_finished_layer_but_the_last_is_sent_to_the_disk_once(tmp_path, hinted, first_frame):
    image = np.arange(1, 1 + 3 * 24 * 24 * 8, dtype=np.float32).reshape(3, 24, 24, 8)
    whole = np.memmap(tmp_path / "out", np.float32, "w+", HEADER, (first_frame + 3, 24, 24, 8))
    last = copy_in_tiles(image, whole[first_frame:], (3, 2, 2, 8))[-1]
    assert last.core[1].start and last.core[2].start
    np.testing.assert_array_equal(np.sort(hinted), image[:, : last.core[1].start].ravel())
    whole.flush()
    np.testing.assert_array_equal(
        np.fromfile(tmp_path / "out", np.float32, offset=HEADER)[-image.size :], image.ravel()
    )


def test_a_layer_that_is_scattered_over_the_file_is_left_to_the_last_flush(tmp_path, hinted):
    image = np.random.default_rng(0).random((24, 24, 8), np.float32)
    out = np.memmap(tmp_path / "out", np.float32, "w+", HEADER, image.shape[::-1]).T
    assert len(copy_in_tiles(image, out, (2, 2, 8))) > 1
    assert not hinted
    np.testing.assert_array_equal(out, image)
