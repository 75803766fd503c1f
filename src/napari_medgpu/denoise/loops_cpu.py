"""The loops of steps_cpu.py. Each fills the slices (t, z) that it is given, in runs of contiguous floats.

Flat arrays take unsigned indices, since Numba's check for negative ones would keep a loop from being vectorised.
"""

from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.compute.jit import compiled, part

Stencil: TypeAlias = tuple[np.ndarray, np.ndarray]
"""By axis and position along it: the offsets of 4, 6 or 12 neighbours; and their weights, then the centre's.

A neighbour's weight multiplies its difference from the centre, which keeps constants exact and a baseline harmless.
"""

_LANES = 256  # voxels whose matrices are inverted side by side
_u = np.uint64
_Y = 2
_X = 3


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
    field: np.ndarray,
    at: int,
    axis: int,
    place: int,
    height: int,
    width: int,
    stencil: Stencil,
    out: np.ndarray,
    to: int,
) -> None:
    """The slice that starts at `at` in the flat `field`, filtered along `axis`, goes to `to` in the flat `out`."""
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
                    v = field[_u(c + i)]
                    near = w0 * (field[_u(a0 + i)] - v) + w1 * (field[_u(a1 + i)] - v) + w2 * (field[_u(a2 + i)] - v)
                    far = w3 * (field[_u(a3 + i)] - v) + w4 * (field[_u(a4 + i)] - v) + w5 * (field[_u(a5 + i)] - v)
                    out[_u(into + i)] = (out[_u(into + i)] if k else own * v) + (near + far)
            elif n_taps == 4:
                for i in range(count):
                    v = field[_u(c + i)]
                    near = w0 * (field[_u(a0 + i)] - v) + w1 * (field[_u(a1 + i)] - v) + w2 * (field[_u(a2 + i)] - v)
                    out[_u(into + i)] = own * v + (near + w3 * (field[_u(a3 + i)] - v))
            else:
                for i in range(count):
                    v = field[_u(c + i)]
                    near = w0 * (field[_u(a0 + i)] - v) + w1 * (field[_u(a1 + i)] - v) + w2 * (field[_u(a2 + i)] - v)
                    far = w3 * (field[_u(a3 + i)] - v) + w4 * (field[_u(a4 + i)] - v) + w5 * (field[_u(a5 + i)] - v)
                    out[_u(into + i)] = own * v + (near + far)


@compiled
def blur_along(slices: np.ndarray, source: np.ndarray, target: np.ndarray, axis: int, stencil: Stencil) -> None:
    _, depth, height, width = source.shape
    field = source.ravel()
    out = target.ravel()
    for t, z in slices:
        at = (t * depth + z) * height * width
        _filter(field, at, axis, z if axis else t, height, width, stencil, out, at)


@compiled
def blur_inner(slices: np.ndarray, source: np.ndarray, target: np.ndarray, stencil: Stencil) -> None:
    _, depth, height, width = source.shape
    field = source.ravel()
    out = target.ravel()
    halfway = np.empty(height * width, np.float32)
    for t, z in slices:
        at = (t * depth + z) * height * width
        _filter(field, at, _Y, 0, height, width, stencil, halfway, 0)
        _filter(halfway, 0, _X, 0, height, width, stencil, out, at)


@compiled
def gradient(slices: np.ndarray, image: np.ndarray, slopes: np.ndarray, first: Stencil) -> None:
    n, _, depth, height, width = slopes.shape
    field = image.ravel()
    out = slopes.ravel()
    for t, z in slices:
        at = (t * depth + z) * height * width
        for i in range(n):
            _filter(field, at, 4 - n + i, t if n - i == 4 else z, height, width, first, out, i * image.size + at)


@part
def _slot(i: int, j: int, n: int) -> int:
    """The slot of (i, j) in a symmetric matrix that is stored as its upper triangle."""
    row = min(i, j)
    column = max(i, j)
    return row * n - row * (row - 1) // 2 + column - row


@part
def _copy(source: np.ndarray, at: int, out: np.ndarray, to: int, count: int) -> None:
    for i in range(count):
        out[_u(to + i)] = source[_u(at + i)]


@part
def _scale_and_clamp(source: np.ndarray, at: int, gain: Any, limit: Any, out: np.ndarray, to: int, count: int) -> None:
    for i in range(count):
        out[_u(to + i)] = min(max(gain * source[_u(at + i)], -limit), limit)


@compiled
def tensor(
    slices: np.ndarray,
    image: np.ndarray,
    slopes: np.ndarray,
    variance: np.ndarray,
    components: np.ndarray,
    first: Stencil,
    second: Stencil,
    gains: np.ndarray,
    axis_gains: np.ndarray,
) -> None:
    n, _, depth, height, width = slopes.shape
    size = height * width
    gradient_gain, hessian_gain, strongest = gains
    field = image.ravel()
    g = slopes.ravel()
    relative = variance.ravel()
    out = components.ravel()
    # Slices: the Hessian, the gradient, and zeros that stand for the Hessian along the axes that are not filtered.
    terms = np.zeros((len(components) + n + 1) * size, np.float32)
    raw = np.empty(size, np.float32)
    local = np.ones(size, np.float32)
    zeros = (len(components) + n) * size
    for t, z in slices:
        at = (t * depth + z) * size
        for v in range(size if len(relative) else 0):
            local[v] = np.float32(1) / relative[_u(at + v)]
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
                    total = terms[_u(a + v)] * terms[_u(b + v)]
                    total += terms[_u(a0 + v)] * terms[_u(b0 + v)] + terms[_u(a1 + v)] * terms[_u(b1 + v)]
                    total += terms[_u(a2 + v)] * terms[_u(b2 + v)] + terms[_u(a3 + v)] * terms[_u(b3 + v)]
                    out[_u(to + v)] = gain * local[v] * total


@part
def _sweep(work: np.ndarray, n: int) -> None:
    """Eliminate the first pivot of complex symmetric matrices, and move its row and column to the end.

    After `n` sweeps they are minus their inverses. `work` has rows of `_LANES`: ten real parts, then ten imaginary.
    """
    if n == 2:
        for v in range(_LANES):
            a = _get(work, 0, v)
            b = _get(work, 1, v)
            d = _get(work, 2, v)
            p = _reciprocal(a)
            _put3(work, 0, v, d - b * p * b, b * p, -p)
    elif n == 3:
        for v in range(_LANES):
            a = _get(work, 0, v)
            b = _get(work, 1, v)
            c = _get(work, 2, v)
            bb = _get(work, 3, v)
            bc = _get(work, 4, v)
            cc = _get(work, 5, v)
            p = _reciprocal(a)
            _put3(work, 0, v, bb - b * p * b, bc - b * p * c, b * p)
            _put3(work, 3, v, cc - c * p * c, c * p, -p)
    else:
        for v in range(_LANES):
            a = _get(work, 0, v)
            b = _get(work, 1, v)
            c = _get(work, 2, v)
            d = _get(work, 3, v)
            p = _reciprocal(a)
            _put3(work, 0, v, _get(work, 4, v) - b * p * b, _get(work, 5, v) - b * p * c, _get(work, 6, v) - b * p * d)
            _put3(work, 3, v, b * p, _get(work, 7, v) - c * p * c, _get(work, 8, v) - c * p * d)
            _put3(work, 6, v, c * p, _get(work, 9, v) - d * p * d, d * p)
            work[_u(9 * _LANES + v)] = -p.real
            work[_u(19 * _LANES + v)] = -p.imag


@part
def _get(work: np.ndarray, row: int, v: int) -> Any:
    return np.complex64(complex(work[_u(row * _LANES + v)], work[_u((row + 10) * _LANES + v)]))


@part
def _put3(work: np.ndarray, row: int, v: int, a: Any, b: Any, c: Any) -> None:
    at = row * _LANES + v
    apart = 10 * _LANES
    work[_u(at)] = a.real
    work[_u(at + _LANES)] = b.real
    work[_u(at + 2 * _LANES)] = c.real
    work[_u(at + apart)] = a.imag
    work[_u(at + apart + _LANES)] = b.imag
    work[_u(at + apart + 2 * _LANES)] = c.imag


@part
def _reciprocal(value: Any) -> Any:
    scale = np.float32(1) / (value.real * value.real + value.imag * value.imag)
    return np.complex64(complex(value.real * scale, -value.imag * scale))


@compiled
def steer(
    slices: np.ndarray,
    components: np.ndarray,
    stencil: Stencil,
    slopes: np.ndarray,
    diagonal: np.ndarray,
    noise_floor: Any,
    rounding: Any,
) -> None:
    """M is the real part of (I + iA)^-1; steps.cu says why."""
    n, frames, depth, height, width = slopes.shape
    size = height * width
    voxels = frames * depth * height * width
    count = len(components)
    field = components.ravel()
    flux = slopes.ravel()
    own = diagonal.ravel()
    halfway = np.empty(size, np.float32)
    smoothed = np.zeros(count * size + _LANES, np.float32)
    work = np.empty(20 * _LANES, np.float32)
    g = np.zeros(4 * _LANES, np.float32)
    shift = np.empty(_LANES, np.float32)
    for t, z in slices:
        at = (t * depth + z) * size
        for c in range(count):
            _filter(field, c * voxels + at, _Y, 0, height, width, stencil, halfway, 0)
            _filter(halfway, 0, _X, 0, height, width, stencil, smoothed, c * size)
        for start in range(0, size, _LANES):
            lanes = min(_LANES, size - start)
            work[: count * _LANES] = 0
            shift[:] = -noise_floor
            for c in range(count):
                _copy(smoothed, c * size + start, work, (10 + c) * _LANES, _LANES)
            for i in range(n):
                _copy(flux, i * voxels + at + start, g, i * _LANES, lanes)
                for v in range(_LANES):
                    shift[v] += rounding * work[_u((10 + _slot(i, i, n)) * _LANES + v)]
            for i in range(n):
                row = _slot(i, i, n) * _LANES
                for v in range(_LANES):
                    work[_u(row + v)] = 1
                    work[_u(row + 10 * _LANES + v)] += shift[v]
            for _ in range(n):
                _sweep(work, n)
            for i in range(n):
                to = i * voxels + at + start
                row = _slot(i, i, n) * _LANES
                for v in range(lanes):
                    own[_u(to + v)] = -work[_u(row + v)]
                work[row : row + _LANES] = 0
                m0 = _slot(i, 0, n) * _LANES
                m1 = _slot(i, 1, n) * _LANES
                m2, m3 = _slot(i, min(2, n - 1), n) * _LANES, _slot(i, n - 1, n) * _LANES  # g is 0 beyond n
                for v in range(lanes):
                    total = work[_u(m0 + v)] * g[v] + work[_u(m1 + v)] * g[_u(_LANES + v)]
                    total += work[_u(m2 + v)] * g[_u(2 * _LANES + v)] + work[_u(m3 + v)] * g[_u(3 * _LANES + v)]
                    flux[_u(to + v)] = -total


@part
def _inflow(p: np.ndarray, at: int, m: np.ndarray, there: int, before: int, after: int) -> Any:
    centre = p[_u(at)]
    own = m[_u(there)]
    from_before = (own + m[_u(there + before)]) * (p[_u(at + before)] - centre)
    return from_before + (own + m[_u(there + after)]) * (p[_u(at + after)] - centre)


@compiled
def diffuse(
    slices: np.ndarray,
    image: np.ndarray,
    flux: np.ndarray,
    diagonal: np.ndarray,
    first: Stencil,
    halves: np.ndarray,
    weight: Any,
    core: np.ndarray,
    corner: np.ndarray,
) -> None:
    n, _, depth, height, width = flux.shape
    size = height * width
    p = image.ravel()
    f = flux.ravel()
    m = diagonal.ravel()
    change = np.empty(size, np.float32)
    across = np.empty(size, np.float32)
    along = np.empty(size, np.float32)
    for t, z in slices:
        at = (t * depth + z) * size
        change[:] = 0
        for i in range(n):
            axis = 4 - n + i
            place = t if n - i == 4 else z
            there = i * image.size + at
            _filter(f, there, axis, place, height, width, first, across, 0)
            for number in range(_count_runs(axis, height, width, 1)):
                start, count, step, row = _run_along(number, axis, place, height, width, 1)
                before = first[0][axis, row, 1]
                after = first[0][axis, row, 2]
                if step == 1:
                    for v in range(start, start + count):
                        along[_u(v)] = _inflow(p, at + v, m, there + v, before, after)
                else:
                    for v in range(start, size, step):
                        along[_u(v)] = _inflow(p, at + v, m, there + v, before, after)
            for v in range(size):
                change[v] += across[v] + halves[i] * along[v]
        out = core[t - corner[0], z - corner[1]].ravel()
        columns = core.shape[3]
        for y in range(core.shape[2]):
            start = (y + corner[2]) * width + corner[3]
            for x in range(columns):
                out[_u(y * columns + x)] += weight * change[_u(start + x)]
