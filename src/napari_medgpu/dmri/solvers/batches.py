"""Running a per-voxel job over batches that fit the budget, in the layout that each device reads fastest."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress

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
    part: slice
    """Which of all the voxels they are."""
    report: Callable[[float], None]
    """Tells what share of a long job is done, and lets the user cancel. On the CPU, tasks are short instead."""


def in_batches(
    backend: Backend,
    signals: Array,
    job: Callable[[Batch], Array],
    rows: int,
    progress: Progress,
    *,
    working_bytes: int = 0,
    effort: float = 1,
) -> np.ndarray:
    """Collect `job(batch)`, a (rows, voxels) array on the device, over `signals`, which are (measurement, voxel)."""
    measurements, voxels = signals.shape
    workers = backend.workers
    values = _GPU_VALUES if backend.is_gpu else int(_CPU_VALUES / max(1, effort / 4))
    size = backend.how_many_fit(
        workers * (4 * measurements + _WORKING_BYTES + working_bytes),
        reserved=_TABLE_BYTES * measurements,
        most=max(1, min(values // measurements, compute.blocks(voxels, workers))),
    )
    parts = compute.spans(voxels, size)

    def run(part: slice) -> np.ndarray:
        block = signals[:, part]

        def report(share: float) -> None:
            if backend.is_gpu:
                backend.synchronise()
                progress.advance(max(0, part.start + int(share * (block.shape[1] - 1)) - progress.done))

        batch = Batch(backend.upload(block if backend.is_gpu else block.T), measurements, block.shape[1], part, report)
        return backend.download(job(batch))

    def done(part: slice) -> None:
        progress.advance(part.stop - progress.done)

    if backend.is_gpu and len(parts) == 1:  # which saves copying all the rows
        whole = run(parts[0]).astype(np.float32, copy=False)
        done(parts[0])
        return whole
    out = np.empty((rows, voxels), np.float32)
    backend.each(lambda part: np.copyto(out[:, part], run(part)), parts, done)
    return out


def peaks(backend: Backend, batch: Batch) -> Array:
    """As `Tensors.peak`, without a tensor. A voxel must be finite, with two different positive values."""
    xp = backend.xp
    signals = batch.signals if backend.is_gpu else batch.signals.T
    top = signals.max(axis=0)
    is_finite = xp.isfinite(signals).all(axis=0)
    peak = xp.where(is_finite, xp.maximum(top, -signals.min(axis=0)), np.float32(1))
    return xp.where(is_finite & ((signals > 0) & (signals < top)).any(axis=0), peak, -peak)


def whole_vectors(table: np.ndarray) -> np.ndarray:
    """A (columns, measurements) table padded with zeros, so that a CPU loop over it has no slow, scalar remainder."""
    return np.ascontiguousarray(np.pad(table, ((0, 0), (0, -table.shape[1] % _VECTOR))), np.float32)
