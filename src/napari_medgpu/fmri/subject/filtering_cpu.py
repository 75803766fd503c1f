"""Spatial filtering on the CPU, with the sums of squares over time.

Frames are filtered as flat, padded boxes, in which every neighbour is at a fixed offset. `rows` says where each
unbroken row of voxels goes: its first voxel, its first cell and its length. Indices are unsigned, since the check for
negative ones would keep the loops from being vectorised.
"""

import numpy as np
from numpy import float32, uint64

from napari_medgpu.compute.jit import compiled

_TILE = 512


@compiled
def _place(frame: np.ndarray, rows: np.ndarray, shift: int, box: np.ndarray) -> None:
    for row in range(len(rows)):
        voxel = uint64(rows[row, 0])
        cell = uint64(rows[row, 1] + shift)
        for i in range(uint64(rows[row, 2])):
            box[cell + i] = frame[voxel + i]


@compiled
def _smooth(source: np.ndarray, starts: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    """The weighted sum of the stretches of `source` that begin at `starts`, three pairs of taps at a time."""
    reach = len(taps) - 1
    zero = float32(0)
    count = uint64(len(out))
    for near in range(1, max(reach, 1) + 1, 3):
        one = min(near, reach)
        two = min(near + 1, reach)
        three = min(near + 2, reach)
        u = taps[one] if one == near else zero
        v = taps[two] if two > one else zero
        w = taps[three] if three > two else zero
        a = uint64(starts[reach - one])
        b = uint64(starts[reach - two])
        c = uint64(starts[reach - three])
        d = uint64(starts[reach + one])
        e = uint64(starts[reach + two])
        f = uint64(starts[reach + three])
        if near == 1:
            centre = taps[0]
            middle = uint64(starts[reach])
            for i in range(count):
                inner = centre * source[middle + i] + u * (source[a + i] + source[d + i])
                out[i] = inner + v * (source[b + i] + source[e + i]) + w * (source[c + i] + source[f + i])
        else:
            for i in range(count):
                inner = out[i] + u * (source[a + i] + source[d + i])
                out[i] = inner + v * (source[b + i] + source[e + i]) + w * (source[c + i] + source[f + i])


@compiled
def gaussian(
    frames: np.ndarray,
    rows: np.ndarray,
    planes: np.ndarray,
    strides: np.ndarray,
    taps_z: np.ndarray,
    taps_y: np.ndarray,
    taps_x: np.ndarray,
    linked: bool,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Smooth the frames into `out` or, if that is empty, add to `sums`: the squares and, if it has three rows, the
    squared steps and the last frame. `planes` holds each plane's span of `rows` and of cells.

    Planes are smoothed within themselves into a ring of as many as the filter is deep, which stays in the cache.
    """
    size = strides[0]
    depth = len(planes)
    reach_z = len(taps_z) - 1
    reach_y = len(taps_y) - 1
    reach_x = len(taps_x) - 1
    slots = 2 * reach_z + 1
    halo = reach_y * strides[1]
    placed = np.zeros(size + 2 * reach_x, float32)
    wide = np.zeros(size + halo, float32)
    ring, line = np.zeros((slots + 1) * size, float32), np.zeros(size, float32)  # the ring's last plane stays 0
    along_x = np.arange(2 * reach_x + 1)
    along_y = np.arange(2 * reach_y + 1) * strides[1]
    along_z = np.arange(slots)
    for t in range(len(frames)):
        for ahead in range(depth + reach_z):
            z = ahead - reach_z
            if ahead < depth:
                placed.fill(0)
                _place(frames[t], rows[planes[ahead, 0] : planes[ahead, 1]], reach_x - ahead * size, placed)
                _smooth(placed, along_x, taps_x, wide[halo:size])
                _smooth(wide, along_y, taps_y, ring[ahead % slots * size :][: size - halo])
            if z < 0:
                continue
            start = planes[z, 2]
            stop = planes[z, 3]
            for slot in range(slots):
                other = z + slot - reach_z
                along_z[slot] = (other % slots if 0 <= other < depth else slots) * size + start - z * size
            _smooth(ring, along_z, taps_z, out[t, 0, start:stop] if len(out) else line[: stop - start])
            if len(out):
                continue
            squares = sums[0, start:stop]
            for i in range(len(squares)):
                squares[i] += line[i] * line[i]
            if len(sums) == 3:
                steps = sums[1, start:stop]
                last = sums[2, start:stop]
                link = float32(linked or t > 0)
                for i in range(len(steps)):
                    step = line[i] - last[i]
                    steps[i] += link * step * step
                    last[i] = line[i]


@compiled
def basis(
    frames: np.ndarray,
    rows: np.ndarray,
    planes: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    box: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """The same for a basis, whose `sums` are of the products of each two outputs. `box` has a margin on both sides."""
    pairs, filters = weights.shape
    margin = (len(box) - sums.shape[1]) // 2
    filtered = np.empty((filters + 3, _TILE + 16), float32)
    w = np.zeros((pairs + 2, filters + 3), float32)
    for pair in range(pairs):
        for f in range(filters):
            w[pair, f] = weights[pair, f]
    for t in range(len(frames)):
        _place(frames[t], rows, margin, box)
        for z in range(len(planes)):
            for start in range(planes[z, 2], planes[z, 3], _TILE):
                first = uint64(start)
                count = uint64(min(_TILE, planes[z, 3] - start))
                here = start + margin
                filtered.fill(0)
                for k in range(0, pairs, 3):  # three pairs and four filters at a time
                    one = offsets[k]
                    two = offsets[min(k + 1, pairs - 1)]
                    three = offsets[min(k + 2, pairs - 1)]
                    a = uint64(here - one)
                    b = uint64(here - two)
                    c = uint64(here - three)
                    d = uint64(here + one)
                    e = uint64(here + two)
                    g = uint64(here + three)
                    for f in range(0, filters, 4):
                        p0 = w[k, f]
                        p1 = w[k, f + 1]
                        p2 = w[k, f + 2]
                        p3 = w[k, f + 3]
                        q0 = w[k + 1, f]
                        q1 = w[k + 1, f + 1]
                        q2 = w[k + 1, f + 2]
                        q3 = w[k + 1, f + 3]
                        r0 = w[k + 2, f]
                        r1 = w[k + 2, f + 1]
                        r2 = w[k + 2, f + 2]
                        r3 = w[k + 2, f + 3]
                        f0 = filtered[f]
                        f1 = filtered[f + 1]
                        f2 = filtered[f + 2]
                        f3 = filtered[f + 3]
                        for i in range(count):
                            p = box[a + i] + box[d + i]
                            q = box[b + i] + box[e + i]
                            r = box[c + i] + box[g + i]
                            f0[i] = f0[i] + p0 * p + q0 * q + r0 * r
                            f1[i] = f1[i] + p1 * p + q1 * q + r1 * r
                            f2[i] = f2[i] + p2 * p + q2 * q + r2 * r
                            f3[i] = f3[i] + p3 * p + q3 * q + r3 * r
                for f in range(filters):
                    if len(out):
                        for i in range(count):
                            out[t, f, first + i] = filtered[f, i]
                        continue
                    for other in range(f + 1):
                        total = sums[f * (f + 1) // 2 + other]
                        left = filtered[f]
                        right = filtered[other]
                        for i in range(count):
                            total[first + i] += left[i] * right[i]
