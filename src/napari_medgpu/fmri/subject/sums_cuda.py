"""The hot loop on a GPU: recolour.cu writes a stretch of time, and gaussian.cu or basis.cu sums it.

Where nothing is filtered, unsmoothed.cu does both.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source, spans
from napari_medgpu.fmri.subject.series import MemoryNeeds, Series, Sums, count_squares
from napari_medgpu.fmri.subject.spatial_filters import Basis, Box, Gaussian

_THREADS = 128
_PATCH_THREADS = 128
_AHEAD, _TOGETHER = 2, 16  # quads that are read early, and permutations that run side by side
_DEEPEST_PATCH = 12
_PATCH_ROWS = 2
_LONGEST_STRETCH = 256  # frames
_LAUNCH = (
    1 << 24
)  # cells times frames times effort, for each multiprocessor, which keeps a launch short on a small card
_MOST_AT_ONCE = 2048


def load(backend: Backend, name: str, **defines: int) -> Kernels:
    return backend.load(read_source(Path(__file__).with_name(name)), **defines)


@dataclass(frozen=True)
class _Stretch:
    """Consecutive frames of one run."""

    first: int
    frames: int
    colours: Array
    continues_run: bool
    ends_run: bool
    regressors: Array
    links: Array


class CudaSummer:
    """See `sums.Summer`."""

    calls = 1

    def __init__(
        self, backend: Backend, box: Box, filters: Gaussian | Basis, series: Series, needs: MemoryNeeds, steps: bool
    ) -> None:
        self._backend = backend
        self._series = series
        self._filters = filters.count
        self._voxels = series.values.shape[1]
        lags = len(series.colours[0])
        self._spatial: _Patches | _Neighbours
        if isinstance(filters, Gaussian):
            self._spatial = _Patches(backend, box, filters, steps)
            row_taps = filters.taps[2]
        else:
            self._spatial = _Neighbours(backend, box, filters)
            row_taps = np.ones(1, np.float32)
        self._cells = self._spatial.padded.size
        reach = len(row_taps) - 1
        self._taps = np.array((row_taps,), [("at", np.float32, len(row_taps))])
        slots = _slots(self._spatial.padded, reach)
        self._blocks = (slots.shape[1] - 2 * reach) // (_THREADS - 2 * reach)
        self._slots = [backend.upload(row, np.int32) for row in slots]
        self._columns = 4 * blocks(series.regressors.shape[1], 4)
        shape = {"LAGS": lags, "REACH": reach, "COLUMNS": series.regressors.shape[1], "LONGEST": _LONGEST_STRETCH}
        self._kernels = load(backend, "recolour.cu", THREADS=_THREADS, AHEAD=_AHEAD, **shape)

        self._count = count_squares(filters, steps) + steps
        maps = self._count + self._columns * filters.count
        each = 4 * (maps * self._voxels + self._columns * self._cells + lags * self._blocks * _THREADS)
        each += needs.per_permutation + 4 * len(series.regressors)
        held = needs.held + 4 * (slots.size + 2 * self._cells)
        longest = min(_LONGEST_STRETCH, max(run.stop - run.start for run in series.runs))
        self._quads = backend.how_many_fit(16 * self._cells, reserved=held + 1.2 * each, most=blocks(longest, 4))
        most = max(1, _LAUNCH * backend.multiprocessors // (4 * self._quads * self._cells * self._spatial.effort))
        each_in_all = 1.2 * each + 16 * self._quads * self._cells
        self.batch = backend.how_many_fit(each_in_all, reserved=held, most=min(most, _MOST_AT_ONCE, needs.permutations))
        self._scratch = backend.xp.zeros((self.batch, self._quads, self._cells, 4), np.float32)
        self._products = backend.xp.zeros((self.batch, self._columns // 4, self._cells, 4), np.float32)
        self._histories = backend.empty((self.batch, self._blocks, lags, _THREADS))
        self._stretches = [
            self._stretch(run, part, colours)
            for run, colours in zip(series.runs, series.colours, strict=True)
            for part in spans(run.stop - run.start, 4 * self._quads)
        ]

    def _stretch(self, run: slice, part: slice, colours: Array) -> _Stretch:
        rows = self._series.regressors[run][part]
        links = np.pad(part.start + np.arange(len(rows)) > 0, (0, -len(rows) % 4))
        ends_run = run.start + part.start + len(rows) == run.stop
        on_device = (self._backend.upload(array, np.float32) for array in (_in_quads(rows), links))
        return _Stretch(run.start + part.start, len(rows), colours, part.start > 0, ends_run, *on_device)

    def __call__(self, orders: np.ndarray) -> Sums:
        backend = self._backend
        count = len(orders)
        on_device = backend.upload(orders, np.int32)
        squares = backend.empty((self._count, count, self._voxels))
        for part in self._stretches:
            adds = part.first > 0
            self._kernels.launch(
                "recolour",
                (min(count, _TOGETHER), self._blocks, blocks(count, _TOGETHER)),
                _THREADS,
                *(self._series.values, part.colours, self._voxels, on_device, *orders.shape, part.first, part.frames),
                *(*self._slots, self._taps, part.regressors, self._histories, part.continues_run, part.ends_run, adds),
                *(self._scratch, self._quads, self._products, self._cells),
            )
            stretch = self._scratch, self._quads, blocks(part.frames, 4), self._cells
            self._spatial.sum_squares(stretch, part.links, adds, squares)
        products = backend.empty((self._columns, self._filters, count, self._voxels))
        grid = self._spatial.blocks, count, self._columns // 4
        arguments = self._products, self._cells, *self._spatial.arguments, products, self._voxels
        self._spatial.kernels.launch("filter_frames", grid, self._spatial.threads, *arguments)
        return Sums(squares, products[: self._series.regressors.shape[1]])


class UnsmoothedCudaSummer:
    """See `sums.Summer`."""

    calls = 1

    def __init__(self, backend: Backend, series: Series, needs: MemoryNeeds, steps: bool) -> None:
        self._backend = backend
        self._series = series
        self._count = 1 + steps
        self._regressors = [backend.upload(_in_quads(series.regressors[run]), np.float32) for run in series.runs]
        frames, voxels = series.values.shape
        columns = series.regressors.shape[1]
        shape = {"LAGS": len(series.colours[0]), "COLUMNS": columns, "STEPS": steps}
        self._kernels = load(backend, "unsmoothed.cu", THREADS=_THREADS, AHEAD=_AHEAD, **shape)
        each = 4 * ((self._count + columns) * voxels + frames) + needs.per_permutation
        most = min(max(1, _LAUNCH * backend.multiprocessors // (frames * voxels)), _MOST_AT_ONCE, needs.permutations)
        self.batch = backend.how_many_fit(1.2 * each, reserved=needs.held, most=most)

    def __call__(self, orders: np.ndarray) -> Sums:
        backend = self._backend
        series = self._series
        voxels = series.values.shape[1]
        squares = backend.empty((self._count, len(orders), voxels))
        products = backend.empty((series.regressors.shape[1], 1, len(orders), voxels))
        for run, colours, regressors in zip(series.runs, series.colours, self._regressors, strict=True):
            frames = run.stop - run.start
            padded = backend.upload(np.pad(orders[:, run], [(0, 0), (0, -frames % 4 + 4 * _AHEAD)]), np.int32)
            arguments = series.values, colours, voxels, padded, regressors, frames, run.start > 0, squares, products
            self._kernels.launch("sum_unsmoothed", (len(orders), blocks(voxels, _THREADS)), _THREADS, *arguments)
        return Sums(squares, products)


def _in_quads(rows: np.ndarray) -> np.ndarray:
    """(frames, columns) as (quads, columns, 4), filled up with 0."""
    return np.pad(rows, [(0, -len(rows) % 4), (0, 0)]).reshape(-1, 4, rows.shape[1]).transpose(0, 2, 1)


def _numbered(mask: np.ndarray) -> np.ndarray:
    """Each true voxel's place among them, and -1 elsewhere."""
    numbers = np.full(mask.shape, -1, np.int32)
    numbers[mask] = np.arange(np.count_nonzero(mask))
    return numbers


def _slots(padded: np.ndarray, reach: int) -> np.ndarray:
    """For each slot of recolour.cu, the voxel that it reads and the cell that it writes, or -1."""
    widened = [(0, 0), (0, 0), (reach, reach)]
    inside = np.pad(padded, widened)
    near = inside.copy()
    for distance in range(1, reach + 1):
        near[..., distance:] |= inside[..., :-distance]
        near[..., :-distance] |= inside[..., distance:]
    cells = np.pad(np.arange(padded.size, dtype=np.int32).reshape(padded.shape), widened, constant_values=-1)
    slots = np.stack([_numbered(inside)[near], cells[near]])
    return np.pad(slots, [(0, 0), (reach, reach + -slots.shape[1] % (_THREADS - 2 * reach))], constant_values=-1)


class _Patches:
    """gaussian.cu"""

    def __init__(self, backend: Backend, box: Box, gaussian: Gaussian, steps: bool) -> None:
        planes, height, width = box.mask.shape
        reach_z, reach_y, _ = gaussian.reach
        rows = 1 if steps or reach_z > 4 else _PATCH_ROWS  # what the registers hold
        depth = blocks(planes, blocks(planes, _DEEPEST_PATCH))
        self.padded = np.pad(box.mask, [(0, 0), (reach_y, reach_y + -height % rows), (0, 0)])
        whole = np.pad(self.padded, [(0, -planes % depth), (0, 0), (0, 0)])
        inner = whole[:, reach_y : whole.shape[1] - reach_y]
        z, y, x = np.nonzero(inner.reshape(len(whole) // depth, depth, -1, rows, width).any(axis=(1, 3)))
        corners = np.ravel_multi_index((z * depth, y * rows + reach_y, x), whole.shape)
        fields = [("box", np.int32, (3,)), ("y", np.float32, (reach_y + 1,)), ("z", np.float32, (reach_z + 1,))]
        smoothing = np.array(((planes, whole[0].size, width), gaussian.taps[1], gaussian.taps[0]), fields)
        self.arguments = backend.upload(corners, np.int32), len(corners), backend.upload(_numbered(whole)), smoothing
        self.effort = blocks(reach_y + reach_z + 1, 16)
        self.threads = _PATCH_THREADS
        self.blocks = blocks(len(corners), _PATCH_THREADS)
        shape = {"DEPTH": depth, "ROWS": rows, "REACH_Y": reach_y, "REACH_Z": reach_z}
        self.kernels = load(backend, "gaussian.cu", THREADS=self.threads, STEPS=steps, **shape)

    def sum_squares(self, stretch: tuple[Any, ...], links: Array, adds: bool, squares: Array) -> None:
        arguments = *stretch, *self.arguments, links, adds, squares, squares.shape[2]
        self.kernels.launch("sum_squares", (self.blocks, squares.shape[1]), self.threads, *arguments)


class _Neighbours:
    """basis.cu"""

    def __init__(self, backend: Backend, box: Box, basis: Basis) -> None:
        self.padded = np.pad(box.mask, [(reach, reach) for reach in basis.reach])
        cells = np.flatnonzero(self.padded)
        offsets = basis.steps @ (self.padded[0].size, self.padded.shape[2], 1)
        weights = backend.upload(np.pad(basis.weights, [(0, 0), (0, -basis.count % 4)]))
        self.arguments = backend.upload(cells, np.int32), backend.upload(offsets, np.int32), weights, len(offsets)
        self.effort = blocks(basis.weights.size, 128)
        self.threads = _THREADS
        self.blocks = blocks(len(cells), _THREADS)
        self.kernels = load(backend, "basis.cu", THREADS=_THREADS, FILTERS=basis.count)

    def sum_squares(self, stretch: tuple[Any, ...], links: Array, adds: bool, squares: Array) -> None:
        arguments = *stretch, *self.arguments, adds, squares, squares.shape[2]
        self.kernels.launch("sum_squares", (self.blocks, squares.shape[1]), self.threads, *arguments)
