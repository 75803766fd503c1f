"""The loops of steps_cpu.py. Each fills the slices (t, z) that it is given, in runs of contiguous floats."""

from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.compute.jit import compiled_across_files, part
from napari_medgpu.compute.numba_internals.stack import Floats, flat
from napari_medgpu.denoise.inversion_cpu import LANES, invert

Stencil: TypeAlias = tuple[np.ndarray, np.ndarray]
"""By axis and position along it: the offsets of 4, 6 or 12 neighbours; and their weights, then the centre's.

A neighbour's weight multiplies its difference from the centre, which keeps constants exact and a baseline harmless.
"""
Room: TypeAlias = tuple[np.ndarray, ...]
"""Arrays of zeros for a task's own use. A loop that made them would compile more slowly."""

_ZERO = np.float32(0)
Y = 2
X = 3


@part
def _run_along(number: int, axis: int, place: int, height: int, width: int, radius: int) -> tuple[int, int, int, int]:
    """The first voxel, count and step of a run in a slice, and its position in the stencil.

    Along t or z, where it lies at `place`, the slice is one run. Along y or x, run 0 has all that is far from the
    border, and then each line near it has one.
    """
    if axis < 2:
        return 0, height * width, 1, place
    length, stride = (height, width) if axis == 2 else (width, 1)
    if number == 0:
        return (
            radius * stride,
            (height * width - 2 * radius * stride) * (length > 2 * radius),
            1,
            min(radius, length - 1),
        )
    line = number - 1 if number <= radius or length <= 2 * radius else length + radius - number
    return (line * width, width, 1, line) if axis == 2 else (line, height, width, line)


@part
def _count_runs(axis: int, height: int, width: int, radius: int) -> int:
    return 1 if axis < 2 else 1 + min(2 * radius, height if axis == 2 else width)


@part
def _filter(
    field: Floats,
    at: int,
    axis: int,
    place: int,
    height: int,
    width: int,
    stencil: Stencil,
    out: Floats,
    to: int,
) -> None:
    """The slice that starts at `at` in `field`, filtered along `axis`, goes to `to` in `out`."""
    offsets, weights = stencil
    n_taps = offsets.shape[2]
    for number in range(_count_runs(axis, height, width, n_taps // 2)):
        first, count, step, row = _run_along(number, axis, place, height, width, n_taps // 2)
        own = weights[axis, row, n_taps]
        c = at + first
        into = to + first
        for k in range(0, n_taps, 6):
            last = min(k + 5, n_taps - 1)
            o = offsets[axis, row]
            w = weights[axis, row]
            a0 = c + o[k]
            a1 = c + o[k + 1]
            a2 = c + o[k + 2]
            a3 = c + o[k + 3]
            a4 = c + o[last - 1]
            a5 = c + o[last]
            w0 = w[k]
            w1 = w[k + 1]
            w2 = w[k + 2]
            w3 = w[k + 3]
            w4 = w[last - 1]
            w5 = w[last]
            if step > 1 or k:  # a border column, or the second half of a wide blur
                if n_taps == 4:
                    w4 = w5 = np.float32(0)
                for j in range(count):
                    i = j * step
                    v = field[c + i]
                    near = w0 * (field[a0 + i] - v) + w1 * (field[a1 + i] - v) + w2 * (field[a2 + i] - v)
                    far = w3 * (field[a3 + i] - v) + w4 * (field[a4 + i] - v) + w5 * (field[a5 + i] - v)
                    out[into + i] = (out[into + i] if k else own * v) + (near + far)
            elif n_taps == 4:
                for i in range(count):
                    v = field[c + i]
                    near = w0 * (field[a0 + i] - v) + w1 * (field[a1 + i] - v) + w2 * (field[a2 + i] - v)
                    out[into + i] = own * v + (near + w3 * (field[a3 + i] - v))
            else:
                for i in range(count):
                    v = field[c + i]
                    near = w0 * (field[a0 + i] - v) + w1 * (field[a1 + i] - v) + w2 * (field[a2 + i] - v)
                    far = w3 * (field[a3 + i] - v) + w4 * (field[a4 + i] - v) + w5 * (field[a5 + i] - v)
                    out[into + i] = own * v + (near + far)


@compiled_across_files
def filter_along(
    slices: np.ndarray, source: np.ndarray, targets: np.ndarray, axis: int, stencil: Stencil, room: Room
) -> None:
    """Each of `targets` is `source` filtered along one axis, from `axis` on. With `room` for a slice, along y first."""
    n, _, depth, height, width = targets.shape
    field = flat(source)
    out = flat(targets)
    halfway = flat(room[0])
    for t, z in slices:
        at = (t * depth + z) * height * width
        if len(room[0]):
            _filter(field, at, Y, 0, height, width, stencil, halfway, 0)
        read, start = (halfway, 0) if len(room[0]) else (field, at)
        for i in range(n):
            _filter(read, start, axis + i, z if axis + i else t, height, width, stencil, out, i * source.size + at)


@part
def _slot(i: int, j: int, n: int) -> int:
    """The slot of (i, j) in a symmetric matrix that is stored as its upper triangle."""
    row = min(i, j)
    column = max(i, j)
    return row * n - row * (row - 1) // 2 + column - row


@part
def _copy(source: Floats, at: int, out: Floats, to: int, count: int) -> None:
    for i in range(count):
        out[to + i] = source[at + i]


@part
def _fill(out: Floats, to: int, count: int, value: Any) -> None:
    for i in range(count):
        out[to + i] = value


@part
def _scale_and_clamp(source: Floats, at: int, gain: Any, limit: Any, out: Floats, to: int, count: int) -> None:
    for i in range(count):
        out[to + i] = min(max(gain * source[at + i], -limit), limit)


@compiled_across_files
def tensor(
    slices: np.ndarray,
    image: np.ndarray,
    slopes: np.ndarray,
    variance: np.ndarray,
    components: np.ndarray,
    first: Stencil,
    second: Stencil,
    gains: tuple[Any, Any, Any],
    axis_gains: np.ndarray,
    room: Room,
) -> None:
    n, _, depth, height, width = slopes.shape
    size = height * width
    gradient_gain, hessian_gain, strongest = gains
    field = flat(image)
    g = flat(slopes)
    relative = flat(variance)
    out = flat(components)
    # Slices: the Hessian, the gradient, and zeros that stand for the Hessian along the axes that are not filtered.
    terms = flat(room[0])
    raw = flat(room[1])
    local = flat(room[2])
    _fill(local, 0, size, np.float32(1))
    zeros = (len(components) + n) * size
    for t, z in slices:
        at = (t * depth + z) * size
        for v in range(size if variance.size else 0):
            local[v] = np.float32(1) / relative[at + v]
        for i in range(n):
            _scale_and_clamp(
                g, i * image.size + at, gradient_gain, strongest, terms, (len(components) + i) * size, size
            )
            for j in range(i, n):
                source, start, stencil = (field, at, second) if i == j else (g, i * image.size + at, first)
                _filter(source, start, 4 - n + j, t if n - j == 4 else z, height, width, stencil, raw, 0)
                _scale_and_clamp(raw, 0, hessian_gain, strongest, terms, _slot(i, j, n) * size, size)
        for i in range(n):
            for j in range(i, n):
                to = _slot(i, j, n) * image.size + at
                gain = axis_gains[i] * axis_gains[j]
                a = (len(components) + i) * size
                b = (len(components) + j) * size
                a0 = _slot(i, 0, n) * size
                b0 = _slot(j, 0, n) * size
                a1 = _slot(i, 1, n) * size
                b1 = _slot(j, 1, n) * size
                a2, b2 = (_slot(i, 2, n) * size, _slot(j, 2, n) * size) if n > 2 else (zeros, zeros)
                a3, b3 = (_slot(i, 3, n) * size, _slot(j, 3, n) * size) if n > 3 else (zeros, zeros)
                for v in range(size):
                    total = terms[a + v] * terms[b + v]
                    total += terms[a0 + v] * terms[b0 + v] + terms[a1 + v] * terms[b1 + v]
                    total += terms[a2 + v] * terms[b2 + v] + terms[a3 + v] * terms[b3 + v]
                    out[to + v] = gain * local[v] * total


@compiled_across_files
def steer(
    slices: np.ndarray,
    components: np.ndarray,
    stencil: Stencil,
    slopes: np.ndarray,
    diagonal: np.ndarray,
    noise_floor: Any,
    rounding: Any,
    room: Room,
) -> None:
    """M is the real part of (I + iA)^-1; steps.cu says why."""
    n, frames, depth, height, width = slopes.shape
    size = height * width
    voxels = frames * depth * height * width
    count = len(components)
    field = flat(components)
    flux = flat(slopes)
    own = flat(diagonal)
    halfway = flat(room[0])
    smoothed = flat(room[1])
    work = flat(room[2])
    g = flat(room[3])
    shift = flat(room[4])
    for t, z in slices:
        at = (t * depth + z) * size
        for c in range(count):
            _filter(field, c * voxels + at, Y, 0, height, width, stencil, halfway, 0)
            _filter(halfway, 0, X, 0, height, width, stencil, smoothed, c * size)
        for start in range(0, size, LANES):
            lanes = min(LANES, size - start)
            _fill(work, 0, count * LANES, _ZERO)
            _fill(shift, 0, LANES, -noise_floor)
            for c in range(count):
                _copy(smoothed, c * size + start, work, (10 + c) * LANES, LANES)
            for i in range(n):
                _copy(flux, i * voxels + at + start, g, i * LANES, lanes)
                for v in range(LANES):
                    shift[v] += rounding * work[(10 + _slot(i, i, n)) * LANES + v]
            for i in range(n):
                row = _slot(i, i, n) * LANES
                for v in range(LANES):
                    work[row + v] = 1
                    work[row + 10 * LANES + v] += shift[v]
            invert(work, n)
            for i in range(n):
                to = i * voxels + at + start
                row = _slot(i, i, n) * LANES
                for v in range(lanes):
                    own[to + v] = -work[row + v]
                _fill(work, row, LANES, _ZERO)
                m0 = _slot(i, 0, n) * LANES
                m1 = _slot(i, 1, n) * LANES
                m2, m3 = _slot(i, min(2, n - 1), n) * LANES, _slot(i, n - 1, n) * LANES  # g is 0 beyond n
                for v in range(lanes):
                    total = work[m0 + v] * g[v] + work[m1 + v] * g[LANES + v]
                    total += work[m2 + v] * g[2 * LANES + v] + work[m3 + v] * g[3 * LANES + v]
                    flux[to + v] = -total


@part
def _inflow(p: Floats, at: int, m: Floats, there: int, before: int, after: int) -> Any:
    centre = p[at]
    own = m[there]
    from_before = (own + m[there + before]) * (p[at + before] - centre)
    return from_before + (own + m[there + after]) * (p[at + after] - centre)


@compiled_across_files
def diffuse(
    slices: np.ndarray,
    image: np.ndarray,
    flux: np.ndarray,
    diagonal: np.ndarray,
    first: Stencil,
    halves: np.ndarray,
    weight: Any,
    core: np.ndarray,
    corner: tuple[int, int, int, int],
    room: Room,
) -> None:
    n, _, depth, height, width = flux.shape
    size = height * width
    p = flat(image)
    f = flat(flux)
    m = flat(diagonal)
    change = flat(room[0])
    across = flat(room[1])
    along = flat(room[2])
    out = flat(core)
    _, core_depth, rows, columns = core.shape
    for t, z in slices:
        at = (t * depth + z) * size
        _fill(change, 0, size, _ZERO)
        for i in range(n):
            axis = 4 - n + i
            place = t if n - i == 4 else z
            there = i * image.size + at
            _filter(f, there, axis, place, height, width, first, across, 0)
            for run in range(_count_runs(axis, height, width, 1)):
                start, count, step, row = _run_along(run, axis, place, height, width, 1)
                before = first[0][axis, row, 1]
                after = first[0][axis, row, 2]
                if step == 1:
                    for v in range(start, start + count):
                        along[v] = _inflow(p, at + v, m, there + v, before, after)
                else:
                    for v in range(start, size, step):
                        along[v] = _inflow(p, at + v, m, there + v, before, after)
            for v in range(size):
                change[v] += across[v] + halves[i] * along[v]
        first_row = ((t - corner[0]) * core_depth + z - corner[1]) * rows
        for y in range(rows):
            start = (y + corner[2]) * width + corner[3]
            for x in range(columns):
                out[(first_row + y) * columns + x] += weight * change[start + x]
