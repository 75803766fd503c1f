"""The loops of loops.cu, which describes them, for the CPU. Each fills the planes from `start` to `stop`."""

import math
from typing import Any

import numpy as np
from numba import float32, uint64

from napari_medgpu.compute.jit import compiled, inlined

_ZERO = np.float32(0)
_HALF = np.float32(0.5)
_ONE = np.float32(1)
_RADIUS = 3
_VARIANCE_FLOOR = np.float32(1e-4)
_LEAST_SUPPORT = np.float32(1e-3)
_FORCE_FLOOR = np.float32(1e-4)
_JACOBIAN_FLOOR = np.float32(0.05)
_FIRST_DECAY = np.float32(0.9)
_SECOND_DECAY = np.float32(0.99)
_NEWTON_STEPS = 60
_SHORT_MOVE = np.float32(0.125)
_NEWTON_TOLERANCE = np.float32(1e-3)

Floats = np.ndarray
Real = Any
"""A float32."""
Triple = tuple[Real, Real, Real]
Cell = tuple[int, int, int, int, Real, Real, Real]
"""The flat index of a cell's first corner, the strides to its others along x, y and z, and a point's fractions."""


@inlined
def _clamp(index: int, length: int) -> int:
    return min(max(index, 0), length - 1)


@inlined
def _along(place: Real, length: int) -> tuple[int, int, Real]:
    place = min(max(place, _ZERO), float32(length - 1))
    below = int(place)
    return below, min(1, length - 1 - below), place - float32(below)


@inlined
def _cell(x: Real, y: Real, z: Real, depth: int, height: int, width: int) -> Cell:
    i, di, tx = _along(x, width)
    j, dj, ty = _along(y, height)
    k, dk, tz = _along(z, depth)
    return (k * height + j) * width + i, di, dj * width, dk * height * width, tx, ty, tz


@inlined
def _between(values: Floats, at: int, stride: int, fraction: Real) -> Real:
    first = values[uint64(at)]
    return first + fraction * (values[uint64(at + stride)] - first)


@inlined
def _linear(values: Floats, offset: int, cell: Cell) -> Real:
    at, dx, dy, dz, tx, ty, tz = cell
    at += offset
    near = _between(values, at, dx, tx)
    near += ty * (_between(values, at + dy, dx, tx) - near)
    far = _between(values, at + dz, dx, tx)
    far += ty * (_between(values, at + dz + dy, dx, tx) - far)
    return near + tz * (far - near)


@inlined
def _displacement(field: Floats, voxels: int, cell: Cell) -> Triple:
    return _linear(field, 0, cell), _linear(field, voxels, cell), _linear(field, 2 * voxels, cell)


@inlined
def _seven_taps(source: Floats, at: tuple[int, ...], taps: Floats, out: Floats, offset: int, count: int) -> None:
    """Unsigned indices spare the test for negative ones, so that the loop is vectorised."""
    centre, near, middle, far = taps
    for n in range(count):
        total = centre * source[uint64(at[3] + n)]
        total += near * (source[uint64(at[2] + n)] + source[uint64(at[4] + n)])
        total += middle * (source[uint64(at[1] + n)] + source[uint64(at[5] + n)])
        total += far * (source[uint64(at[0] + n)] + source[uint64(at[6] + n)])
        out[uint64(offset + n)] = total


@inlined
def _neighbours(index: int, length: int, stride: int) -> tuple[int, ...]:
    last = length - 1
    return (
        max(index - 3, 0) * stride,
        max(index - 2, 0) * stride,
        max(index - 1, 0) * stride,
        index * stride,
        min(index + 1, last) * stride,
        min(index + 2, last) * stride,
        min(index + 3, last) * stride,
    )


@compiled
def _filter_plane(plane: Floats, spare: Floats, taps: Floats, height: int, width: int) -> None:
    """Filter a flat plane along y and x, in place. Its middle is one long run, and its rims are then corrected."""
    along_x = taps[0]
    along_y = taps[1]
    _seven_taps(plane, _neighbours(3, 7, width), along_y, spare, _RADIUS * width, (height - 2 * _RADIUS) * width)
    for y in range(height):
        if y < _RADIUS or y >= height - _RADIUS:
            _seven_taps(plane, _neighbours(y, height, width), along_y, spare, y * width, width)
    _seven_taps(spare, _neighbours(3, 7, 1), along_x, plane, _RADIUS, height * width - 2 * _RADIUS)
    centre, near, middle, far = along_x
    for x in range(width):
        if x < _RADIUS or x >= width - _RADIUS:
            at = _neighbours(x, width, 1)
            for row in range(0, height * width, width):
                total = centre * spare[uint64(row + at[3])]
                total += near * (spare[uint64(row + at[2])] + spare[uint64(row + at[4])])
                total += middle * (spare[uint64(row + at[1])] + spare[uint64(row + at[5])])
                total += far * (spare[uint64(row + at[0])] + spare[uint64(row + at[6])])
                plane[uint64(row + x)] = total


@compiled
def _filter_volume(volume: Floats, z: int, taps: Floats, plane: Floats, spare: Floats) -> None:
    """Put one plane of the filtered volume in `plane`."""
    depth, height, width = volume.shape
    _seven_taps(volume.ravel(), _neighbours(z, depth, height * width), taps[2], plane, 0, height * width)
    _filter_plane(plane, spare, taps, height, width)


@inlined
def _is_inside(place: Real, length: int) -> bool:
    return length == 1 or -_HALF <= place <= float32(length) - _HALF


@compiled
def warp(
    field: Floats,
    matrix: Floats,
    moving: Floats,
    moving_weight: Floats,
    moving_depth: int,
    moving_height: int,
    moving_width: int,
    is_masked: bool,
    fixed_weight: Floats,
    warped: Floats,
    weight: Floats,
    start: int,
    stop: int,
) -> None:
    _, height, width = warped.shape
    values = moving.ravel()
    weights = moving_weight.ravel()
    for z in range(start, stop):
        for y in range(height):
            for x in range(width):
                i = float32(x) + field[0, z, y, x]
                j = float32(y) + field[1, z, y, x]
                k = float32(z) + field[2, z, y, x]
                px = matrix[0, 0] * i + matrix[0, 1] * j + matrix[0, 2] * k + matrix[0, 3]
                py = matrix[1, 0] * i + matrix[1, 1] * j + matrix[1, 2] * k + matrix[1, 3]
                pz = matrix[2, 0] * i + matrix[2, 1] * j + matrix[2, 2] * k + matrix[2, 3]
                cell = _cell(px, py, pz, moving_depth, moving_height, moving_width)
                warped[z, y, x] = _linear(values, 0, cell)
                share = _ZERO
                if _is_inside(px, moving_width) and _is_inside(py, moving_height) and _is_inside(pz, moving_depth):
                    share = _linear(weights, 0, cell) if is_masked else _ONE
                weight[z, y, x] = share * fixed_weight[z, y, x]


@compiled
def _add_moments(tap: Real, weight: Floats, first: Floats, second: Floats, linear: Floats, quadratic: Floats) -> None:
    for n in range(len(weight)):
        term = tap * weight[n] * first[n]
        linear[n] += term
        quadratic[n] += term * second[n]


@compiled
def _add_support(tap: Real, weight: Floats, first: Floats, second: Floats, support: Floats, cross: Floats) -> None:
    for n in range(len(weight)):
        term = tap * weight[n]
        support[n] += term
        cross[n] += term * first[n] * second[n]


@compiled
def correlate(
    fixed: Floats,
    warped: Floats,
    weight: Floats,
    box: Floats,
    is_signed: bool,
    is_measuring: bool,
    out: Floats,
    start: int,
    stop: int,
) -> None:
    depth, height, width = fixed.shape
    sums = np.empty((6, height * width), np.float32)
    spare = np.empty(height * width, np.float32)
    for z in range(start, stop):
        sums[:] = 0
        for dz in range(-_RADIUS, _RADIUS + 1):
            tap = box[2, abs(dz)]
            if tap:
                other = _clamp(z + dz, depth)
                k = weight[other].ravel()
                f = fixed[other].ravel()
                m = warped[other].ravel()
                _add_support(tap, k, f, m, sums[0], sums[5])
                _add_moments(tap, k, f, f, sums[1], sums[3])
                _add_moments(tap, k, m, m, sums[2], sums[4])
        for channel in range(6):
            _filter_plane(sums[channel], spare, box, height, width)
        for n in range(height * width):
            support = sums[0, n]
            share = _ONE / max(support, _LEAST_SUPPORT)
            fixed_mean = sums[1, n] * share
            warped_mean = sums[2, n] * share
            fixed_variance = max(sums[3, n] - sums[1, n] * fixed_mean, _ZERO) + _VARIANCE_FLOOR
            warped_variance = max(sums[4, n] - sums[2, n] * warped_mean, _ZERO) + _VARIANCE_FLOOR
            cross = sums[5, n] - sums[1, n] * warped_mean
            if is_measuring:
                structure = support * (_ONE - _VARIANCE_FLOOR / fixed_variance)
                agreement = structure * cross / math.sqrt(fixed_variance * warped_variance)
                sums[0, n] = abs(agreement)
                sums[1, n] = agreement
                sums[2, n] = structure
            else:
                a = support * (abs(cross) if is_signed else cross) / (fixed_variance * warped_variance)
                b = a * cross / warped_variance
                sums[0, n] = a
                sums[1, n] = b
                sums[2, n] = a * fixed_mean - b * warped_mean
        for channel in range(3):
            _copy(sums[channel], out[channel, z].ravel())


@inlined
def _copy(source: Floats, target: Floats) -> None:
    for n in range(len(source)):
        target[n] = source[n]


@inlined
def _times_slope(
    factor: Floats, values: Floats, ahead: int, behind: int, scale: Real, out: Floats, at: int, count: int
) -> None:
    for n in range(at, at + count):
        out[uint64(n)] = scale * factor[uint64(n)] * (values[uint64(ahead + n)] - values[uint64(behind + n)])


@compiled
def pull(
    terms: Floats,
    fixed: Floats,
    warped: Floats,
    weight: Floats,
    box: Floats,
    scale: Floats,
    force: Floats,
    start: int,
    stop: int,
) -> None:
    depth, height, width = fixed.shape
    area = height * width
    sums = np.empty((3, area), np.float32)
    factor = np.empty(area, np.float32)
    values = warped.ravel()
    for z in range(start, stop):
        for channel in range(3):
            _filter_volume(terms[channel], z, box, sums[channel], factor)
        k = weight[z].ravel()
        f = fixed[z].ravel()
        m = warped[z].ravel()
        for n in range(area):
            factor[n] = _HALF * k[n] * (f[n] * sums[0, n] - m[n] * sums[1, n] - sums[2, n])
        along_x = force[0, z].ravel()
        along_y = force[1, z].ravel()
        _times_slope(factor, m, 1, -1, scale[0], along_x, 1, area - 2)
        for y in range(height):
            row = y * width
            for x in (0, width - 1):
                rise = m[row + _clamp(x + 1, width)] - m[row + _clamp(x - 1, width)]
                along_x[row + x] = scale[0] * factor[row + x] * rise
            ahead = _clamp(y + 1, height) * width - row
            behind = _clamp(y - 1, height) * width - row
            _times_slope(factor, m, ahead, behind, scale[1], along_y, row, width)
        ahead = _clamp(z + 1, depth) * area
        behind = _clamp(z - 1, depth) * area
        _times_slope(factor, values, ahead, behind, scale[2], force[2, z].ravel(), 0, area)


@compiled
def _add_log_slope(values: Floats, ahead: int, behind: int, factor: Real, out: Floats, at: int, count: int) -> None:
    for n in range(count):
        first = max(values[uint64(ahead + n)], _JACOBIAN_FLOOR)
        second = max(values[uint64(behind + n)], _JACOBIAN_FLOOR)
        out[uint64(at + n)] += factor * (first - second) / (first + second)


@compiled
def _even_out(jacobians: Floats, z: int, factors: Floats, step: Floats) -> None:
    """Add the slope of the log Jacobian to one plane of a step."""
    depth, height, width = jacobians.shape
    area = height * width
    values = jacobians.ravel()
    out = step.ravel()
    for y in range(height):
        row = (z * height + y) * width
        _add_log_slope(values, row + 2, row, factors[0], out, row + 1, width - 2)
        for x in (0, width - 1):
            _add_log_slope(values, row + _clamp(x + 1, width), row + _clamp(x - 1, width), factors[0], out, row + x, 1)
        ahead = z * area + _clamp(y + 1, height) * width
        behind = z * area + _clamp(y - 1, height) * width
        _add_log_slope(values, ahead, behind, factors[1], out, depth * area + row, width)
    ahead = _clamp(z + 1, depth) * area
    behind = _clamp(z - 1, depth) * area
    _add_log_slope(values, ahead, behind, factors[2], out, (2 * depth + z) * area, area)


@compiled
def adam(
    force: Floats,
    taps: Floats,
    scale: Floats,
    first: Floats,
    second: Floats,
    first_gain: Real,
    second_gain: Real,
    rate: Real,
    jacobians: Floats,
    stiffness: Real,
    step: Floats,
    start: int,
    stop: int,
) -> None:
    area = second[0].size
    pulls = np.empty((3, area), np.float32)
    sizes = np.empty(area, np.float32)
    factors = float32(stiffness) * scale * scale
    for z in range(start, stop):
        for axis in range(3):
            _filter_volume(force[axis], z, taps, pulls[axis], sizes)
        squares = second[z].ravel()
        for n in range(area):
            square = pulls[0, n] * pulls[0, n] + pulls[1, n] * pulls[1, n] + pulls[2, n] * pulls[2, n]
            squares[n] = _SECOND_DECAY * squares[n] + (_ONE - _SECOND_DECAY) * square
            sizes[n] = float32(rate * first_gain) / (math.sqrt(float32(second_gain) * squares[n]) + _FORCE_FLOOR)
        for axis in range(3):
            means = first[axis, z].ravel()
            out = step[axis, z].ravel()
            voxels_per_unit = scale[axis]
            for n in range(area):
                means[n] = _FIRST_DECAY * means[n] + (_ONE - _FIRST_DECAY) * pulls[axis, n]
                out[n] = voxels_per_unit * sizes[n] * means[n]
        _even_out(jacobians, z, factors, step)


@compiled
def compose(step: Floats, field: Floats, out: Floats, start: int, stop: int) -> None:
    _, depth, height, width = field.shape
    values = field.ravel()
    for z in range(start, stop):
        for y in range(height):
            for x in range(width):
                dx = step[0, z, y, x]
                dy = step[1, z, y, x]
                dz = step[2, z, y, x]
                cell = _cell(float32(x) + dx, float32(y) + dy, float32(z) + dz, depth, height, width)
                ux, uy, uz = _displacement(values, depth * height * width, cell)
                out[0, z, y, x] = dx + ux
                out[1, z, y, x] = dy + uy
                out[2, z, y, x] = dz + uz


@compiled
def smooth(field: Floats, taps: Floats, out: Floats, start: int, stop: int) -> None:
    spare = np.empty(field[0, 0].size, np.float32)
    for axis in range(3):
        for z in range(start, stop):
            _filter_volume(field[axis], z, taps, out[axis, z].ravel(), spare)


@inlined
def _determinant(a: Triple, b: Triple, c: Triple) -> Real:
    return a[0] * (b[1] * c[2] - b[2] * c[1]) + a[1] * (b[2] * c[0] - b[0] * c[2]) + a[2] * (b[0] * c[1] - b[1] * c[0])


@inlined
def _edge(field: Floats, voxels: int, behind: int, ahead: int, axis: int) -> Triple:
    """What the warp makes of the unit vector along `axis`, between two neighbouring voxels."""
    return (
        float32(axis == 0) + field[uint64(ahead)] - field[uint64(behind)],
        float32(axis == 1) + field[uint64(voxels + ahead)] - field[uint64(voxels + behind)],
        float32(axis == 2) + field[uint64(2 * voxels + ahead)] - field[uint64(2 * voxels + behind)],
    )


@inlined
def _edges(field: Floats, voxels: int, at: int, index: int, length: int, stride: int, axis: int) -> tuple[Triple, ...]:
    """The edges before and after a voxel. At a face, the one that there is stands for both."""
    behind = at - stride if index > 0 else at
    ahead = at + stride if index < length - 1 else at
    before = _edge(field, voxels, behind, at if index > 0 else ahead, axis)
    after = _edge(field, voxels, at if index < length - 1 else behind, ahead, axis)
    return before, after


@compiled
def jacobian(field: Floats, out: Floats, start: int, stop: int) -> None:
    _, depth, height, width = field.shape
    values = field.ravel()
    voxels = depth * height * width
    for z in range(start, stop):
        for y in range(height):
            for x in range(width):
                at = (z * height + y) * width + x
                along_x = _edges(values, voxels, at, x, width, 1, 0)
                along_y = _edges(values, voxels, at, y, height, width, 1)
                along_z = _edges(values, voxels, at, z, depth, height * width, 2)
                total = _ZERO
                least = float32(np.inf)
                for corner in range(8):
                    volume = _determinant(along_x[corner & 1], along_y[corner >> 1 & 1], along_z[corner >> 2])
                    total += volume
                    least = min(least, volume)
                out[0, z, y, x] = total / float32(8)
                out[1, z, y, x] = least


@inlined
def _column(field: Floats, voxels: int, cell: Cell, axis: int, is_within: bool) -> Triple:
    """The derivative of the warp along an axis, inside a cell. Beyond the grid the displacement is constant."""
    at, dx, dy, dz, tx, ty, tz = cell
    low = (at, dx, dy, dz, _ZERO if axis == 0 else tx, _ZERO if axis == 1 else ty, _ZERO if axis == 2 else tz)
    high = (at, dx, dy, dz, _ONE if axis == 0 else tx, _ONE if axis == 1 else ty, _ONE if axis == 2 else tz)
    behind = _displacement(field, voxels, low)
    ahead = _displacement(field, voxels, high)
    share = float32(is_within)
    return (
        float32(axis == 0) + share * (ahead[0] - behind[0]),
        float32(axis == 1) + share * (ahead[1] - behind[1]),
        float32(axis == 2) + share * (ahead[2] - behind[2]),
    )


@compiled
def invert(field: Floats, out: Floats, start: int, stop: int) -> None:
    _, depth, height, width = field.shape
    values = field.ravel()
    voxels = depth * height * width
    for z in range(start, stop):
        for y in range(height):
            for x in range(width):
                best = (_ZERO, _ZERO, _ZERO)
                move = (-field[0, z, y, x], -field[1, z, y, x], -field[2, z, y, x])
                least = float32(np.inf)
                for _ in range(_NEWTON_STEPS):
                    trial = (best[0] + move[0], best[1] + move[1], best[2] + move[2])
                    px = float32(x) + trial[0]
                    py = float32(y) + trial[1]
                    pz = float32(z) + trial[2]
                    cell = _cell(px, py, pz, depth, height, width)
                    ux, uy, uz = _displacement(values, voxels, cell)
                    miss = (-trial[0] - ux, -trial[1] - uy, -trial[2] - uz)
                    distance = np.sqrt(miss[0] * miss[0] + miss[1] * miss[1] + miss[2] * miss[2])
                    is_short = abs(move[0]) + abs(move[1]) + abs(move[2]) < _SHORT_MOVE
                    if distance >= least and not is_short:
                        move = (_HALF * move[0], _HALF * move[1], _HALF * move[2])
                        continue
                    best = trial
                    least = distance
                    if distance < _NEWTON_TOLERANCE:
                        break
                    a = _column(values, voxels, cell, 0, px >= 0)
                    b = _column(values, voxels, cell, 1, py >= 0)
                    c = _column(values, voxels, cell, 2, pz >= 0)
                    share = _ONE / max(_determinant(a, b, c), _LEAST_SUPPORT)
                    move = (
                        share * _determinant(miss, b, c),
                        share * _determinant(a, miss, c),
                        share * _determinant(a, b, miss),
                    )
                for axis in range(3):
                    out[axis, z, y, x] = best[axis]


@compiled
def carry(field: Floats, labels: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    depth, height, width = labels.shape
    values = labels.ravel()
    found = np.empty(8, np.int32)
    shares = np.empty(8, np.float32)
    for z in range(start, stop):
        for y in range(height):
            for x in range(width):
                px = float32(x) + field[0, z, y, x]
                py = float32(y) + field[1, z, y, x]
                pz = float32(z) + field[2, z, y, x]
                at, dx, dy, dz, tx, ty, tz = _cell(px, py, pz, depth, height, width)
                is_mixed = False
                for corner in range(8):
                    found[corner] = values[at + (corner & 1) * dx + (corner >> 1 & 1) * dy + (corner >> 2) * dz]
                    is_mixed |= found[corner] != found[0]
                out[z, y, x] = found[0]
                if not is_mixed:
                    continue
                for corner in range(8):
                    share = (tx if corner & 1 else _ONE - tx) * (ty if corner & 2 else _ONE - ty)
                    shares[corner] = share * (tz if corner & 4 else _ONE - tz)
                most = _ZERO
                for corner in range(8):
                    votes = _ZERO
                    for other in range(8):
                        votes += shares[other] if found[other] == found[corner] else _ZERO
                    if votes > most:
                        most = votes
                        out[z, y, x] = found[corner]
