"""Denoising by several workers: each filters a slab, which it is sent with its halo."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from napari_medgpu.compute import Array, Backend, Executor, Part, Progress, ProgressCallback, to_host
from napari_medgpu.denoise.method import Box, widened
from napari_medgpu.denoise.pipeline import Job, filter_image, halo_of, moved

_STEPS = 100  # of a slab's progress


def filter_in_slabs(
    executor: Executor, job: Job, source: Array, part: Box, target: Array, progress: ProgressCallback | None
) -> int:
    """As `filter_image`."""
    halo = halo_of(executor.backend, job, source.shape)
    lengths = [span.stop - span.start for span in part]
    n_bytes = math.prod(lengths) * max(4, source.dtype.itemsize)

    def slabs_along(axis: int) -> list[Box]:
        first = part[axis].start
        whole = halo[axis] >= 2 * source.shape[axis]
        shares = [slice(0, lengths[axis])] if whole else executor.split(lengths[axis], n_bytes)
        return [(*part[:axis], slice(first + s.start, first + s.stop), *part[axis + 1 :]) for s in shares]

    def longest_wait(slabs: list[Box]) -> int:
        read = (math.prod(s.stop - s.start for s in widened(slab, halo, source.shape)) for slab in slabs)
        return max(read) * -(-len(slabs) // executor.size)

    slabs = min(map(slabs_along, range(4)), key=longest_wait)
    boxes = [widened(slab, halo, source.shape) for slab in slabs]
    parts = [
        Part(partial(_filter_slab, job, source.shape, box, slab), [_Later(source, box)], _STEPS)
        for slab, box in zip(slabs, boxes, strict=True)
    ]

    def keep(index: int, output: tuple[np.ndarray, int]) -> int:
        values, n_missing = output
        box = moved(slabs[index], [-span.start for span in part])
        executor.backend.place(values, target, box)
        return n_missing

    return sum(executor.run(parts, Progress(progress, _STEPS * len(parts)), keep))


@dataclass(frozen=True)
class _Later:
    """A box of an array, which is read when it is asked for: slicing a Zarr or HDF5 array would read it at once."""

    array: Array
    box: Box

    def __array__(self, dtype: None = None, copy: None = None) -> np.ndarray:
        return to_host(self.array[self.box])


@dataclass(frozen=True)
class _Window:
    """The values of one box of an image, sliced as the whole image would be."""

    values: np.ndarray
    box: Box
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    def __getitem__(self, box: Box) -> np.ndarray:
        return self.values[moved(box, [-span.start for span in self.box])]


def _filter_slab(
    job: Job, shape: tuple[int, ...], box: Box, slab: Box, backend: Backend, progress: Progress, values: np.ndarray
) -> tuple[np.ndarray, int]:
    filtered = np.empty([span.stop - span.start for span in slab], np.float32)

    def report(done: int, total: int) -> None:
        progress.advance(max(0, _STEPS * done // total - progress.done))

    return filtered, filter_image(backend, job, _Window(values, box, shape), slab, filtered, report)
