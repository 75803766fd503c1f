"""Running a per-voxel job over batches that fit the budget, in the layout that each device reads fastest."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress

Output = TypeVar("Output")

_GPU_VALUES = 1 << 25  # in a batch; keeps a launch well under a second on a small card
_CPU_VALUES = 1 << 18  # in a task; fits the processor's cache, and takes well under a second
_WORKING_BYTES = 512  # a voxel's starts, solutions, maps and temporaries
_TABLE_BYTES = 256  # for each measurement
_VECTOR = 8


@dataclass(frozen=True)
class Batch:
    """Some voxels' signals: (measurement, voxel) on a GPU, whose threads are voxels, and the reverse on the CPU."""

    signals: Array
    measurements: int
    voxels: int


def in_batches(
    backend: Backend, signals: Array, job: Callable[[Batch], Array], rows: int, progress: Progress
) -> np.ndarray:
    """Collect `job(batch)`, a (rows, voxels) array on the device, over `signals`, which are (measurement, voxel)."""
    measurements, voxels = signals.shape
    workers, values = backend.workers, _GPU_VALUES if backend.is_gpu else _CPU_VALUES
    size = backend.how_many_fit(
        workers * (4 * measurements + _WORKING_BYTES),
        reserved=_TABLE_BYTES * measurements,
        most=max(1, min(values // measurements, compute.blocks(voxels, workers))),
    )
    parts = compute.spans(voxels, size)

    def run(part: slice) -> np.ndarray:
        block = signals[:, part]
        batch = Batch(backend.upload(block if backend.is_gpu else block.T), measurements, block.shape[1])
        return backend.download(job(batch))

    def done(part: slice) -> None:
        progress.advance(part.stop - part.start)

    out = np.empty((rows, voxels), np.float32)
    backend.each(lambda part: np.copyto(out[:, part], run(part)), parts, done)
    return out


def whole_vectors(table: np.ndarray) -> np.ndarray:
    """A (columns, measurements) table padded with zeros, so that a CPU loop over it has no slow, scalar remainder."""
    return np.ascontiguousarray(np.pad(table, ((0, 0), (0, -table.shape[1] % _VECTOR))), np.float32)


def cancellable(work: Callable[[], Output], progress: Progress) -> Output:
    """Wait for work that cannot report progress, such as compiling. If cancelled, it ends in the background."""
    pool = ThreadPoolExecutor(1, "medgpu")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    while not wait([future], timeout=0.1).done:
        progress.advance(0)
    return future.result()
