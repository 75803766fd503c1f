"""The hot loop on the CPU: a few frames at a time, so that they stay in the cache.

Frames are filtered as flat, padded boxes, in which every neighbour is at a fixed offset. Indices are unsigned, since
the check for negative ones would keep the loops from being vectorised.
"""

import numpy as np
from numpy import uint64

from napari_medgpu.compute import Backend, spans
from napari_medgpu.compute.jit import compiled
from napari_medgpu.fmri.subject.spatial_filters import Basis, Box, Gaussian
from napari_medgpu.fmri.subject.sums import Room, Series, Sums, count_squares

_STRETCH_VALUES, _SHORTEST_STRETCH = 1 << 21, 8
_BATCH_VALUES = 1 << 26  # a fraction of a second
_TILE = 512


class CpuSummer:
    """See `sums.Summer`."""

    def __init__(
        self, backend: Backend, box: Box, filters: Gaussian | Basis, series: Series, room: Room, steps: bool
    ) -> None:
        self._series, self._filters, self._steps = series, filters, steps
        self._regressors = series.regressors.astype(np.float32)
        frames, voxels = series.values.shape
        reach = np.array(filters.reach)
        padded = np.pad(box.mask, [(0, 0), (0, reach[1]), (0, reach[2])])
        self._strides = np.array([padded[0].size, padded.shape[2], 1])
        margin = int(reach @ self._strides)
        self._places, self._cells = np.flatnonzero(padded) + margin, padded.size + 2 * margin
        starts = np.flatnonzero(np.diff(self._places, prepend=-2) > 1)
        self._rows = np.column_stack([starts, self._places[starts], np.diff(starts, append=voxels)])
        planes = (self._places - margin) // self._strides[0]
        firsts = np.flatnonzero(np.diff(planes, prepend=-1))
        lasts = np.append(firsts[1:], voxels) - 1
        self._planes = np.column_stack([self._places[firsts], self._places[lasts] + 1])
        self._count = count_squares(filters, steps)

        self._stretch = max(_SHORTEST_STRETCH, min(frames, _STRETCH_VALUES // voxels))
        columns, lags = self._regressors.shape[1], len(series.colours[0])
        work = 4 * ((self._stretch + 2 * lags + 2 * columns) * voxels + (self._count + filters.count + 4) * self._cells)
        each = 4 * voxels * (self._count + columns * filters.count) + room.per_permutation
        most = max(1, min(_BATCH_VALUES // (frames * voxels * filters.count), room.permutations // backend.workers, 64))
        held = room.held + work * backend.workers
        self.batch = backend.how_many_fit(each * backend.workers, reserved=held, most=most)

    def __call__(self, orders: np.ndarray) -> Sums:
        series, (_, voxels), lags = self._series, self._series.values.shape, len(self._series.colours[0])
        columns = self._regressors.shape[1]
        sums = Sums(
            np.empty((self._count, len(orders), voxels), np.float32),
            np.empty((columns, self._filters.count, len(orders), voxels), np.float32),
        )
        recent = np.empty((lags + self._stretch, voxels), np.float32)
        boxes, nothing = np.zeros((3, self._cells), np.float32), np.empty((0, 0, 0), np.float32)
        filtered = np.empty((1, self._filters.count, self._cells), np.float32)
        for number, order in enumerate(orders):
            squares = np.zeros((self._count + self._steps, self._cells), np.float32)
            products = np.zeros((columns, voxels), np.float32)
            for run, colours in zip(series.runs, series.colours, strict=True):
                recent[:lags] = 0
                for part in spans(run.stop - run.start, self._stretch):
                    times = order[run][part]
                    frames = recent[lags : lags + len(times)]
                    _recolour(series.values, times, colours, recent)
                    products += self._regressors[run][part].T @ frames
                    self._filter(frames, boxes, part.start > 0, squares, nothing)
                    recent[:lags] = recent[len(times) : len(times) + lags]
            sums.squares[:, number] = squares[: self._count].take(self._places, axis=1)
            for column in range(columns):
                self._filter(products[column : column + 1], boxes, False, squares, filtered)
                sums.products[column, :, number] = filtered[0].take(self._places, axis=1)
        return sums

    def _filter(self, frames: np.ndarray, boxes: np.ndarray, linked: bool, sums: np.ndarray, out: np.ndarray) -> None:
        """Filter the frames into `out` or, if that is empty, add their squares to `sums`."""
        filters, layout = self._filters, (self._rows, self._planes)
        if isinstance(filters, Gaussian):
            _gaussian(frames, *layout, self._strides, *filters.taps, boxes, linked, sums, out)
        else:
            _basis(frames, *layout, filters.steps @ self._strides, filters.weights, boxes[0], sums, out)


@compiled
def _recolour(white: np.ndarray, times: np.ndarray, colours: np.ndarray, recent: np.ndarray) -> None:
    """`recent` starts with as many earlier frames as there are lags, a multiple of 4. The new ones follow them."""
    lags, voxels = colours.shape
    for start in range(0, voxels, 2 * _TILE):
        first, last = uint64(start), uint64(min(start + 2 * _TILE, voxels))
        for t in range(len(times)):
            source, out = white[times[t]], recent[lags + t]
            for lag in range(0, lags, 4):
                a, b, c, d = colours[lag], colours[lag + 1], colours[lag + 2], colours[lag + 3]
                now = lags + t - lag
                p, q, r, s = recent[now - 1], recent[now - 2], recent[now - 3], recent[now - 4]
                if lag:
                    for v in range(first, last):
                        out[v] += a[v] * p[v] + b[v] * q[v] + c[v] * r[v] + d[v] * s[v]
                else:
                    for v in range(first, last):
                        out[v] = source[v] + a[v] * p[v] + b[v] * q[v] + c[v] * r[v] + d[v] * s[v]


@compiled
def _place(frame: np.ndarray, rows: np.ndarray, box: np.ndarray) -> None:
    for row in range(len(rows)):
        voxel, cell = uint64(rows[row, 0]), uint64(rows[row, 1])
        for i in range(uint64(rows[row, 2])):
            box[cell + i] = frame[voxel + i]


@compiled
def _along(source: np.ndarray, start: int, count: int, stride: int, taps: np.ndarray, out: np.ndarray, to: int) -> None:
    """Smooth `count` cells along one axis, three pairs of taps at a time."""
    reach, middle, target, zero = len(taps) - 1, uint64(start), uint64(to), np.float32(0)
    for near in range(1, max(reach, 1) + 1, 3):
        u = taps[near] if near <= reach else zero
        v = taps[near + 1] if near + 1 <= reach else zero
        w = taps[near + 2] if near + 2 <= reach else zero
        one, two, three = min(near, reach) * stride, min(near + 1, reach) * stride, min(near + 2, reach) * stride
        a, b, c = uint64(start - one), uint64(start - two), uint64(start - three)
        d, e, f = uint64(start + one), uint64(start + two), uint64(start + three)
        if near == 1:
            centre = taps[0]
            for i in range(uint64(count)):
                inner = centre * source[middle + i] + u * (source[a + i] + source[d + i])
                out[target + i] = inner + v * (source[b + i] + source[e + i]) + w * (source[c + i] + source[f + i])
        else:
            for i in range(uint64(count)):
                inner = out[target + i] + u * (source[a + i] + source[d + i])
                out[target + i] = inner + v * (source[b + i] + source[e + i]) + w * (source[c + i] + source[f + i])


@compiled
def _gaussian(
    frames: np.ndarray,
    rows: np.ndarray,
    planes: np.ndarray,
    strides: np.ndarray,
    taps_z: np.ndarray,
    taps_y: np.ndarray,
    taps_x: np.ndarray,
    boxes: np.ndarray,
    linked: bool,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """`sums` holds the squares and, if it has three rows, the squared steps and the last frame."""
    placed, across = boxes[0], boxes[1]
    halo = (len(taps_y) - 1) * strides[1]
    line, squares = np.empty(strides[0] + 2 * halo, np.float32), sums[0]
    for t in range(len(frames)):
        _place(frames[t], rows, placed)
        for plane in range(len(planes)):  # along z first, since only this plane's cells are then needed of the rest
            start, count = planes[plane, 0], planes[plane, 1] - planes[plane, 0]
            wide = halo + len(taps_x) - 1
            _along(placed, start - wide, count + 2 * wide, strides[0], taps_z, across, 0)
            _along(across, wide - halo, count + 2 * halo, 1, taps_x, boxes[2], 0)
            if len(out):
                _along(boxes[2], halo, count, strides[1], taps_y, out[t, 0], start)
                continue
            _along(boxes[2], halo, count, strides[1], taps_y, line, 0)
            first = uint64(start)
            for i in range(uint64(count)):
                squares[first + i] += line[i] * line[i]
            if len(sums) == 3:
                steps, last, link = sums[1], sums[2], np.float32(linked or t > 0)
                for i in range(uint64(count)):
                    step = line[i] - last[first + i]
                    steps[first + i] += link * step * step
                    last[first + i] = line[i]


@compiled
def _basis(
    frames: np.ndarray,
    rows: np.ndarray,
    planes: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    box: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    pairs, filters = weights.shape
    both, filtered = np.zeros((4, _TILE), np.float32), np.empty((filters, _TILE), np.float32)
    p, q, r, s = both[0], both[1], both[2], both[3]
    padded = np.zeros((pairs + 3, filters), np.float32)
    padded[:pairs] = weights
    for t in range(len(frames)):
        _place(frames[t], rows, box)
        for plane in range(len(planes)):
            for start in range(planes[plane, 0], planes[plane, 1], _TILE):
                first, count = uint64(start), uint64(min(_TILE, planes[plane, 1] - start))
                filtered.fill(0)
                for pair in range(0, pairs, 4):
                    for k in range(min(4, pairs - pair)):
                        before, after = uint64(start - offsets[pair + k]), uint64(start + offsets[pair + k])
                        for i in range(count):
                            both[k, i] = box[before + i] + box[after + i]
                    for f in range(filters):
                        a, b, c, d = padded[pair, f], padded[pair + 1, f], padded[pair + 2, f], padded[pair + 3, f]
                        for i in range(count):
                            filtered[f, i] = filtered[f, i] + a * p[i] + b * q[i] + c * r[i] + d * s[i]
                for f in range(filters):
                    if len(out):
                        for i in range(count):
                            out[t, f, first + i] = filtered[f, i]
                        continue
                    for g in range(f + 1):
                        row = f * (f + 1) // 2 + g
                        for i in range(count):
                            sums[row, first + i] += filtered[f, i] * filtered[g, i]
