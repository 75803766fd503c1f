"""The loops of `displacement.Field` on the CPU. See displacement.cu, which has the same steps."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled

_BEFORE = 0
_TO_VOXELS = 12
_TO_MM = 24
_TOLERANCE = 36


@compiled
def _turned(job: Any, at: int, v: Any) -> Any:
    return (
        job[at] * v[0] + job[at + 1] * v[1] + job[at + 2] * v[2],
        job[at + 4] * v[0] + job[at + 5] * v[1] + job[at + 6] * v[2],
        job[at + 8] * v[0] + job[at + 9] * v[1] + job[at + 10] * v[2],
    )


@compiled
def _mapped(job: Any, at: int, v: Any) -> Any:
    x, y, z = _turned(job, at, v)
    return x + job[at + 3], y + job[at + 7], z + job[at + 11]


@compiled
def _plus(a: Any, factor: float, b: Any) -> Any:
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@compiled
def _dot(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@compiled
def _cross(a: Any, b: Any) -> Any:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@compiled
def _is_inside(field: Any, p: Any) -> Any:
    _, depth, height, width = field.shape
    return -0.5 <= p[0] < width - 0.5 and -0.5 <= p[1] < height - 0.5 and -0.5 <= p[2] < depth - 0.5


@compiled
def _taps(place: float, length: int) -> Any:
    """The voxels on both sides, and the second one's weight. Beyond an end, both are the outermost voxel."""
    held = min(max(place, 0.0), length - 1.0)
    below = int(held)
    above = min(below + 1, length - 1) if place >= 0 else 0
    return np.uint64(below), np.uint64(above), held - below


@compiled
def _component(field: Any, axis: int, along_i: Any, along_j: Any, along_k: Any) -> Any:
    """The interpolated value, and its slopes along i, j and k."""
    i0, i1, s = along_i
    j0, j1, t = along_j
    k0, k1, u = along_k
    rise00 = field[axis, k0, j0, i1] - field[axis, k0, j0, i0]
    rise01 = field[axis, k0, j1, i1] - field[axis, k0, j1, i0]
    rise10 = field[axis, k1, j0, i1] - field[axis, k1, j0, i0]
    rise11 = field[axis, k1, j1, i1] - field[axis, k1, j1, i0]
    row00 = field[axis, k0, j0, i0] + s * rise00
    row01 = field[axis, k0, j1, i0] + s * rise01
    row10 = field[axis, k1, j0, i0] + s * rise10
    row11 = field[axis, k1, j1, i0] + s * rise11
    plane0 = row00 + t * (row01 - row00)
    plane1 = row10 + t * (row11 - row10)
    by_i = (1 - u) * (rise00 + t * (rise01 - rise00)) + u * (rise10 + t * (rise11 - rise10))
    by_j = (1 - u) * (row01 - row00) + u * (row11 - row10)
    return plane0 + u * (plane1 - plane0), by_i, by_j, plane1 - plane0


@compiled
def _sampled(field: Any, p: Any) -> Any:
    """The displacement in mm at a place in voxels, and its slopes along i, j and k."""
    along_i = _taps(p[0], field.shape[3])
    along_j = _taps(p[1], field.shape[2])
    along_k = _taps(p[2], field.shape[1])
    x = _component(field, 0, along_i, along_j, along_k)
    y = _component(field, 1, along_i, along_j, along_k)
    z = _component(field, 2, along_i, along_j, along_k)
    return (x[0], y[0], z[0]), (x[1], y[1], z[1]), (x[2], y[2], z[2]), (x[3], y[3], z[3])


@compiled
def _solved(field: Any, job: Any, target: Any, place: Any, most_steps: int) -> Any:
    """The place that the field takes to `target`, in voxels, by Newton's method with halved steps."""
    best = place
    least = 1e30
    step = (0.0, 0.0, 0.0)
    share = 1.0
    for _ in range(most_steps):
        shift, by_i, by_j, by_k = _sampled(field, place)
        miss = _plus(_plus(target, -1.0, place), -1.0, _turned(job, _TO_VOXELS, shift))
        error = _dot(miss, miss)
        if error < least:
            best = place
            least = error
            if error < job[_TOLERANCE] ** 2:
                break
            a = _plus((1.0, 0.0, 0.0), 1.0, _turned(job, _TO_VOXELS, by_i))
            b = _plus((0.0, 1.0, 0.0), 1.0, _turned(job, _TO_VOXELS, by_j))
            c = _plus((0.0, 0.0, 1.0), 1.0, _turned(job, _TO_VOXELS, by_k))
            determinant = _dot(a, _cross(b, c))
            step = miss
            share = 1.0
            if determinant > 1e-3:
                step = _dot(miss, _cross(b, c)), _dot(miss, _cross(c, a)), _dot(miss, _cross(a, b))
                share = 1 / determinant
        else:
            share *= 0.5
        place = _plus(best, share, step)
    return best


@compiled
def _point(points: Any, n: int, job: Any) -> Any:
    return _mapped(job, _BEFORE, (points[0, n], points[1, n], points[2, n]))


@compiled
def displace(points: Any, first: int, last: int, field: Any, job: Any) -> None:
    for n in range(first, last):
        point = _point(points, n, job)
        place = _mapped(job, _TO_VOXELS, point)
        if _is_inside(field, place):
            point = _plus(point, 1.0, _sampled(field, place)[0])
        points[0, n], points[1, n], points[2, n] = point


@compiled
def undo(
    points: Any, first: int, last: int, field: Any, start: Any, has_start: bool, job: Any, most_steps: int
) -> None:
    for n in range(first, last):
        point = _point(points, n, job)
        target = _mapped(job, _TO_VOXELS, point)
        if _dot(target, target) < 1e12:
            guess = _plus(target, 1.0 if has_start else -1.0, _turned(job, _TO_VOXELS, _sampled(start, target)[0]))
            place = _solved(field, job, target, guess, most_steps)
            if _is_inside(field, place) or _is_inside(field, target):
                point = _mapped(job, _TO_MM, place)
        points[0, n], points[1, n], points[2, n] = point
