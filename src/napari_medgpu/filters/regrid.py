"""Frames from one grid to another, in boxes that fit the memory budget."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, spans
from napari_medgpu.filters.affine import sample, spline_matrix
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.filters.values import LARGEST_VALUE, largest_size

Box = tuple[slice, ...]

_BOX_VOXELS = {False: 1 << 21, True: 1 << 26}  # by whether the device is a GPU
_MOST_READ = 1 << 30
_SMALLEST_BOX = 8**3
_HALO = {0: 1, 1: 6, 3: 16}  # how far the taps, the filling of gaps and the spline's prefilter reach
_BYTES_READ = 12 + Gaussian.BYTES_PER_VOXEL
_BYTES_WRITTEN = 20


@dataclass(frozen=True, eq=False)
class Regrid:
    """How to get each frame of the output from that of the input."""

    matrix: np.ndarray
    """Takes an index (z, y, x, 1) of the output to its place in the input."""
    order: Literal[0, 1, 3]
    sigma: np.ndarray
    """Of the smoothing beforehand, in voxels of the input."""
    outside: float

    def run(self, backend: Backend, source: Array, target: Array, progress: ProgressCallback | None = None) -> None:
        """Fill `target` from `source`. Both are (t, z, y, x), and in the user's memory."""
        room = backend.budget // backend.workers
        tasks = []
        for written, read in self._boxes(backend, tuple(slice(0, n) for n in target.shape[1:]), source.shape[1:]):
            wanted = _BOX_VOXELS[backend.is_gpu] // max(_voxels(written), _voxels(read))
            frames = max(1, min(wanted, room // _bytes(written, read)))
            tasks += [(part, written, read) for part in spans(len(source), frames)]

        def work(task: tuple[slice, Box, Box]) -> None:
            frames, written, read = task
            if not _voxels(read):
                target[(frames, *written)] = self.outside
                return
            with np.errstate(over="ignore"):
                values = backend.upload(source[(frames, *read)], np.float32)
            values = self._resampled(backend, values, written, read)
            backend.synchronise()
            backend.copy(values, target[(frames, *written)])

        counter = Progress(progress, len(tasks))
        backend.each(work, tasks, lambda _: counter.advance())

    def box_read(self, written: Box, shape: tuple[int, ...], halo: np.ndarray | float = 0.5) -> Box:
        """The part of an input of this shape that lies within `halo` voxels of a box of the output."""
        corners = np.array(list(itertools.product(*((span.start, span.stop - 1) for span in written))))
        places = corners @ self.matrix[:3, :3].T + self.matrix[:3, 3]
        first = np.clip(np.ceil(places.min(axis=0) - halo), 0, shape)
        last = np.clip(np.floor(places.max(axis=0) + halo) + 1, first, shape)
        return tuple(slice(int(start), int(stop)) for start, stop in zip(first, last, strict=True))

    def _boxes(self, backend: Backend, written: Box, shape: tuple[int, ...]) -> Iterator[tuple[Box, Box]]:
        read = self.box_read(written, shape, _HALO[self.order] + np.ceil(4 * self.sigma))
        needed = _bytes(written, read) * backend.workers
        fits = needed <= backend.budget and _voxels(read) <= _MOST_READ
        if fits and _voxels(written) <= _BOX_VOXELS[backend.is_gpu]:
            yield written, read
            return
        if _voxels(written) <= _SMALLEST_BOX:
            raise backend.too_little_memory(needed)
        axis = int(np.argmax([span.stop - span.start for span in written]))
        start = written[axis].start
        stop = written[axis].stop
        for half in (slice(start, (start + stop) // 2), slice((start + stop) // 2, stop)):
            yield from self._boxes(backend, (*written[:axis], half, *written[axis + 1 :]), shape)

    def _resampled(self, backend: Backend, values: Array, written: Box, read: Box) -> Array:
        matrix = self.matrix.copy()
        matrix[:3, 3] += matrix[:3, :3] @ [span.start for span in written] - np.array([span.start for span in read])
        matrices = np.broadcast_to(matrix, (len(values), 4, 4))
        shape = [span.stop - span.start for span in written]

        def at(volumes: Array, order: Literal[0, 1, 3]) -> Array:
            return sample(backend, volumes, matrices, shape, order=order, fill=self.outside)

        if self.order == 0:
            return at(values, 0)
        known = None if largest_size(values) <= LARGEST_VALUE else abs(values) <= LARGEST_VALUE
        smooth = at(self._prepared(backend, values, known), self.order)
        if known is None:
            return smooth
        nearest = at(values, 0)  # a gap keeps its extent
        return backend.xp.where(abs(nearest) <= LARGEST_VALUE, smooth, nearest)

    def _prepared(self, backend: Backend, values: Array, known: Array | None) -> Array:
        shape = values.shape[1:]
        if self.sigma.any():
            values = Gaussian(backend, shape, self.sigma)(values, known)
        if known is not None:
            values = filled(backend, values, known, rounds=1 if self.order == 1 else 2)
        if self.order == 3:
            values = along_axes(values, [backend.upload(spline_matrix(length)) for length in shape])
        return values


def filled(backend: Backend, values: Array, known: Array, rounds: int) -> Array:
    """Each round gives the next four voxels of a gap the mean of their known neighbours."""
    xp = backend.xp
    gaussian = Gaussian(backend, values.shape[1:], np.ones(3))
    values = xp.where(known, values, np.float32(0))
    for _ in range(rounds):
        weight = gaussian(known.astype(np.float32))
        values = xp.where(known, values, gaussian(values) / xp.maximum(weight, np.float32(1e-30)))
        known = weight > 0
    return values


def _voxels(box: Box) -> int:
    return math.prod(span.stop - span.start for span in box)


def _bytes(written: Box, read: Box) -> int:
    return _BYTES_WRITTEN * _voxels(written) + _BYTES_READ * _voxels(read)
