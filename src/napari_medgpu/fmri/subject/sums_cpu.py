"""The hot loop on the CPU: a few frames at a time, so that they stay in the cache."""

import numpy as np
from numpy import uint64

from napari_medgpu.compute import Backend, blocks, spans
from napari_medgpu.compute.jit import compiled
from napari_medgpu.fmri.subject import filtering_cpu
from napari_medgpu.fmri.subject.series import MemoryNeeds, Series, Sums, count_squares
from napari_medgpu.fmri.subject.spatial_filters import Basis, Box, Gaussian

_STRETCH = 8
_SKEW = 80  # floats; rows whose length is a multiple of 4 kB would all compete for the same few lines of the cache
_BATCH_VALUES = 1 << 26  # a fraction of a second
_TILE = 1024
_STRIP = 512  # voxels whose frames stay in a core's own cache


class CpuSummer:
    """See `sums.Summer`."""

    def __init__(
        self, backend: Backend, box: Box, filters: Gaussian | Basis, series: Series, needs: MemoryNeeds, steps: bool
    ) -> None:
        self._series = series
        self._filters = filters
        self._steps = steps
        self._regressors, self._colours = _in_fours(series)
        self._ring = _STRETCH * blocks(len(self._colours[0]), _STRETCH)
        frames, voxels = series.values.shape
        reach = np.array(filters.reach)
        padded = np.pad(box.mask, [(0, 0), (0, reach[1]), (0, reach[2])])
        self._strides = np.array([padded[0].size, padded.shape[2], 1])
        self._places = np.flatnonzero(padded)
        self._cells = padded.size
        self._margin = int(reach @ self._strides) if isinstance(filters, Basis) else 0
        self._rows, self._planes = _layout(self._places, len(padded), padded[0].size)
        self._count = count_squares(filters, steps)

        columns = series.regressors.shape[1]
        work = 4 * ((self._ring + columns) * voxels + (2 * self._count + filters.count + 4) * self._cells)
        each = 4 * voxels * (self._count + columns * filters.count) + needs.per_permutation
        most = max(
            1, min(_BATCH_VALUES // (frames * voxels * filters.count), needs.permutations // backend.workers, 64)
        )
        self.calls = backend.how_many_fit(work + each, reserved=needs.held, most=backend.workers)
        self.batch = backend.how_many_fit(each * self.calls, reserved=needs.held + work * self.calls, most=most)

    def __call__(self, orders: np.ndarray) -> Sums:
        series = self._series
        voxels = series.values.shape[1]
        columns = series.regressors.shape[1]
        sums = Sums(
            np.empty((self._count, len(orders), voxels), np.float32),
            np.empty((columns, self._filters.count, len(orders), voxels), np.float32),
        )
        width = voxels + (_SKEW - voxels) % 1024
        recent = np.empty((self._ring, width), np.float32)
        box = np.zeros(self._cells + 2 * self._margin, np.float32)
        nothing = np.empty((0, 0, 0), np.float32)
        filtered = np.empty((1, self._filters.count, self._cells), np.float32)
        for number, order in enumerate(orders):
            squares = np.zeros((self._count + self._steps, self._cells), np.float32)
            products = np.zeros((columns, width), np.float32)
            for run, colours, regressors in zip(series.runs, self._colours, self._regressors, strict=True):
                recent[-len(colours) :] = 0
                for part in spans(run.stop - run.start, _STRETCH):
                    times = order[run][part]
                    row = part.start % self._ring
                    _recolour(series.values, times, colours, regressors[part.start :], recent, row, products)
                    self._filter(recent[row : row + len(times)], box, part.start > 0, squares, nothing)
            sums.squares[:, number] = squares[: self._count].take(self._places, axis=1)
            for column in range(columns):
                self._filter(products[column : column + 1], box, False, squares, filtered)
                sums.products[column, :, number] = filtered[0].take(self._places, axis=1)
        return sums

    def _filter(self, frames: np.ndarray, box: np.ndarray, linked: bool, sums: np.ndarray, out: np.ndarray) -> None:
        """Filter the frames into `out` or, if that is empty, add their squares to `sums`."""
        filters = self._filters
        layout = (self._rows, self._planes)
        if isinstance(filters, Gaussian):
            filtering_cpu.gaussian(frames, *layout, self._strides, *filters.taps, linked, sums, out)
        else:
            filtering_cpu.basis(frames, *layout, filters.steps @ self._strides, filters.weights, box, sums, out)


class UnsmoothedCpuSummer:
    """See `sums.Summer`. Each voxel stands alone, so a strip of them is read once for all permutations of a call."""

    def __init__(self, backend: Backend, series: Series, needs: MemoryNeeds, steps: bool) -> None:
        self._series = series
        self._count = 1 + steps
        self._regressors, self._colours = _in_fours(series)
        frames, voxels = series.values.shape
        work = 4 * _STRIP * frames
        each = 4 * voxels * (self._count + series.regressors.shape[1]) + needs.per_permutation
        most = max(1, min(4 * _BATCH_VALUES // (frames * voxels), needs.permutations // backend.workers, 64))
        self.calls = backend.how_many_fit(work + each, reserved=needs.held, most=backend.workers)
        self.batch = backend.how_many_fit(each * self.calls, reserved=needs.held + work * self.calls, most=most)

    def __call__(self, orders: np.ndarray) -> Sums:
        series = self._series
        columns = series.regressors.shape[1]
        sums = np.zeros((self._count + columns, len(orders), series.values.shape[1]), np.float32)
        for run, colours, regressors in zip(series.runs, self._colours, self._regressors, strict=True):
            ring = _STRETCH * blocks(len(colours), _STRETCH)
            rows = run.stop - run.start, len(colours), ring, len(sums)
            strips = [np.zeros((count, min(_STRIP, sums.shape[2])), np.float32) for count in rows]
            _sum_unsmoothed(series.values[run], orders[:, run] - run.start, colours, regressors, *strips, sums)
        return Sums(sums[: self._count], sums[self._count :, None])


def _in_fours(series: Series) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each run's regressors and colours, filled up with 0 for `_recolour`."""
    regressors = [np.pad(series.regressors[run], [(0, 3), (0, 0)]).astype(np.float32, order="C") for run in series.runs]
    colours = [np.pad(own, [(0, -len(own) % 4), (0, 0)]) if len(own) % 4 else own for own in series.colours]
    return regressors, colours


def _layout(places: np.ndarray, depth: int, plane_size: int) -> tuple[np.ndarray, np.ndarray]:
    """The `rows` and `planes` of filtering_cpu, for voxels at these cells."""
    starts = np.flatnonzero((np.diff(places, prepend=-2) > 1) | (places % plane_size == 0))
    rows = np.column_stack([starts, places[starts], np.diff(starts, append=len(places))])
    edges = np.searchsorted(rows[:, 1], plane_size * np.arange(depth + 1))
    first = edges[:-1]
    last = edges[1:]
    stops = np.where(last > first, rows[last - 1, 1] + rows[last - 1, 2], rows[first, 1])
    return rows, np.column_stack([first, last, rows[first, 1], stops])


@compiled
def _sum_unsmoothed(
    values: np.ndarray,
    orders: np.ndarray,
    all_colours: np.ndarray,
    regressors: np.ndarray,
    white: np.ndarray,
    colours: np.ndarray,
    recent: np.ndarray,
    totals: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add a run to `sums`: the squares, maybe the squared steps, and the products. The four before it hold a strip."""
    frames, width = white.shape
    count = len(totals) - regressors.shape[1]
    for start in range(0, values.shape[1], width):
        first = uint64(start)
        used = uint64(min(width, values.shape[1] - start))
        _copy_strip(values, first, used, white)
        _copy_strip(all_colours, first, used, colours)
        for number in range(len(orders)):
            recent.fill(0)
            totals.fill(0)
            for t in range(0, frames, 4):
                row = t % len(recent)
                times = orders[number, t : t + 4]
                _recolour(white, times, colours, regressors[t:], recent, row, totals[count:])
                for step in range(len(times)):
                    now = uint64(row + step)
                    for v in range(uint64(width)):
                        totals[0, v] += recent[now, v] * recent[now, v]
                    if count > 1 and t + step > 0:
                        last = recent[row + step - 1]
                        for v in range(uint64(width)):
                            change = recent[now, v] - last[v]
                            totals[1, v] += change * change
            for row in range(len(totals)):
                for v in range(used):
                    sums[row, number, first + v] += totals[row, v]


@compiled
def _copy_strip(rows: np.ndarray, first: int, count: int, strip: np.ndarray) -> None:
    for row in range(len(rows)):
        for v in range(count):
            strip[row, v] = rows[row, first + v]


@compiled
def _recolour(
    white: np.ndarray,
    times: np.ndarray,
    colours: np.ndarray,
    regressors: np.ndarray,
    recent: np.ndarray,
    row: int,
    products: np.ndarray,
) -> None:
    """Write the next frames into the ring `recent` from `row` on, and add their products with the regressors.

    Frames and lags are taken four at a time. Beyond the end of `times`, the regressors are 0.
    """
    voxels = white.shape[1]
    end = len(times) - 1
    a = colours[0]
    b = colours[1]
    c = colours[2]
    d = colours[3]
    driven = np.empty((4, recent.shape[1] if len(colours) > 4 else 0), np.float32)
    for start in range(0, voxels, _TILE):
        first = uint64(start)
        last = uint64(min(start + _TILE, voxels))
        for t in range(0, len(times), 4):
            w0 = white[times[t]]
            w1 = white[times[min(t + 1, end)]]
            w2 = white[times[min(t + 2, end)]]
            w3 = white[times[min(t + 3, end)]]
            now = row + t
            if len(colours) > 4:
                _add_far_lags(w0, w1, w2, w3, colours, recent, now, first, last, driven)
                w0 = driven[0]
                w1 = driven[1]
                w2 = driven[2]
                w3 = driven[3]
            p0 = recent[now - 4]
            p1 = recent[now - 3]
            p2 = recent[now - 2]
            p3 = recent[now - 1]
            n0 = recent[now]
            n1 = recent[now + 1]
            n2 = recent[now + 2]
            n3 = recent[now + 3]
            for v in range(first, last):
                y0 = w0[v] + d[v] * p0[v] + c[v] * p1[v] + b[v] * p2[v] + a[v] * p3[v]
                y1 = w1[v] + d[v] * p1[v] + c[v] * p2[v] + b[v] * p3[v] + a[v] * y0
                y2 = w2[v] + d[v] * p2[v] + c[v] * p3[v] + b[v] * y0 + a[v] * y1
                y3 = w3[v] + d[v] * p3[v] + c[v] * y0 + b[v] * y1 + a[v] * y2
                n0[v] = y0
                n1[v] = y1
                n2[v] = y2
                n3[v] = y3
            for column in range(len(products)):
                r0 = regressors[t, column]
                r1 = regressors[t + 1, column]
                r2 = regressors[t + 2, column]
                r3 = regressors[t + 3, column]
                total = products[column]
                for v in range(first, last):
                    total[v] = total[v] + r0 * n0[v] + r1 * n1[v] + r2 * n2[v] + r3 * n3[v]


@compiled
def _add_far_lags(
    w0: np.ndarray,
    w1: np.ndarray,
    w2: np.ndarray,
    w3: np.ndarray,
    colours: np.ndarray,
    recent: np.ndarray,
    now: int,
    first: int,
    last: int,
    driven: np.ndarray,
) -> None:
    """Four white frames, plus the terms of the lags above 4, which need none of the four new frames."""
    for step, white in enumerate((w0, w1, w2, w3)):
        out = driven[step]
        for v in range(first, last):
            out[v] = white[v]
        for lag in range(4, len(colours), 4):
            a = colours[lag]
            b = colours[lag + 1]
            c = colours[lag + 2]
            d = colours[lag + 3]
            then = now + step - lag
            p0 = recent[then - 4]
            p1 = recent[then - 3]
            p2 = recent[then - 2]
            p3 = recent[then - 1]
            for v in range(first, last):
                out[v] = out[v] + d[v] * p0[v] + c[v] * p1[v] + b[v] * p2[v] + a[v] * p3[v]
