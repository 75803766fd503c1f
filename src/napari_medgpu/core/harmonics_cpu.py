"""harmonics.cuh for Numba loops.

A polynomial's degree is given as the length of a tuple, which the compiler knows, so that it unrolls the loops.
"""

import math
from typing import Any

from numpy import array, float32

from napari_medgpu.compute.jit import inlined, shared
from napari_medgpu.compute.numba_internals.lanes import inverse_root, load, multiply, multiply_add, store, subtract
from napari_medgpu.compute.numba_internals.polynomials import polynomial
from napari_medgpu.compute.numba_internals.stack import Floats, scratch
from napari_medgpu.core.vectors_cpu import HALF, ONE, ZERO, Vector, across, moved, unit

MOST_TERMS = 160

_H = float32(0.02)
_LONGEST: Any = float32(0.2)
_ARRIVED = float32(0.01)
_TWO = float32(2)
_LANES = 8
_ALONG_U = _H * array([0, 1, -1, 0, 0, 1, 0, 0], float32)
_ALONG_W = _H * array([0, 0, 0, 1, -1, 1, 0, 0], float32)


@inlined
def amplitude(terms: Floats, degree: tuple[int, ...], v: Vector) -> Any:
    """The terms must be filled up with zeros to a multiple of 16."""
    return polynomial(terms, degree, v[0], v[1], v[2])


@inlined
def _around(terms: Floats, degree: tuple[int, ...], axis: Vector, u: Vector, w: Vector) -> tuple[Any, ...]:
    """The amplitudes at six points about `axis`, all at once. The points lie in the tangent plane."""
    found = scratch(_LANES)
    along_u = load(_ALONG_U, 0, _LANES)
    along_w = load(_ALONG_W, 0, _LANES)
    shrink = inverse_root(multiply_add(along_u, along_u, multiply_add(along_w, along_w, ONE)))
    x = multiply(shrink, multiply_add(along_u, u[0], multiply_add(along_w, w[0], axis[0])))
    y = multiply(shrink, multiply_add(along_u, u[1], multiply_add(along_w, w[1], axis[1])))
    z = multiply(shrink, multiply_add(along_u, u[2], multiply_add(along_w, w[2], axis[2])))
    nothing = subtract(z, z)
    total = nothing
    for rest in range(len(degree) + 1):
        inner = nothing
        power = multiply_add(nothing, z, ONE)
        for k in range(len(degree) + 1):
            if k <= rest:
                inner = multiply_add(inner, y, multiply(power, terms[rest * (rest + 1) // 2 + k]))
                power = multiply(power, z)
        total = multiply_add(total, x, inner)
    store(found, 0, total)
    return found[0], found[1], found[2], found[3], found[4], found[5]


@shared
def climb(terms: Floats, degree: tuple[int, ...], axis: Vector, roundness: Any) -> tuple[Any, Vector]:
    """The height and the axis of the peak above `axis`. The height is 0 if none is reached, or if it is a ridge."""
    for _ in range(50):
        u, w = across(axis)
        here, u_up, u_down, w_up, w_down, both_up = _around(terms, degree, axis, u, w)
        gu = (u_up - u_down) * (HALF * _H)
        gw = (w_up - w_down) * (HALF * _H)
        uu = _TWO * here - u_up - u_down
        ww = _TWO * here - w_up - w_down
        uw = u_up + w_up - both_up - here
        determinant = uu * ww - uw * uw
        is_cap = uu > 0 and determinant > 0
        if is_cap:
            a = (ww * gu - uw * gw) / determinant
            b = (uu * gw - uw * gu) / determinant
        else:
            slope = gu * gu + gw * gw
            if not slope > 0:
                break
            bend = abs(uu * gu * gu + _TWO * uw * gu * gw + ww * gw * gw) / slope
            scale = ONE / max(bend, math.sqrt(slope) / _LONGEST)
            a = gu * scale
            b = gw * scale
        length = math.sqrt(a * a + b * b)
        share = _LONGEST / max(length, _LONGEST)
        axis = unit(moved(moved(axis, share * a, u), share * b, w))
        if length < (_ARRIVED if is_cap else _ARRIVED * _ARRIVED):
            if roundness > 0 and determinant < roundness * (uu + ww) * (uu + ww):
                break
            return here + (gu * a + gw * b) * (HALF / (_H * _H)), axis
    return ZERO, axis
