"""Vectors as tuples of three float32 values, for Numba loops. They equal those of vectors.cuh."""

import math
from typing import Any, TypeAlias

from numpy import float32

from napari_medgpu.compute.jit import inlined

Vector: TypeAlias = tuple[Any, Any, Any]

ZERO = float32(0)
HALF = float32(0.5)
ONE = float32(1)


@inlined
def moved(start: Vector, distance: Any, way: Vector) -> Vector:
    return start[0] + distance * way[0], start[1] + distance * way[1], start[2] + distance * way[2]


@inlined
def scaled(factor: Any, a: Vector) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]


@inlined
def dot(a: Vector, b: Vector) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inlined
def unit(a: Vector) -> Vector:
    return scaled(ONE / math.sqrt(dot(a, a)), a)


@inlined
def across(v: Vector) -> tuple[Vector, Vector]:
    """Two unit vectors at right angles to a unit vector and to each other (Duff et al. 2017)."""
    x, y, z = v
    sign = -ONE if z < 0 else ONE
    a = -ONE / (sign + z)
    b = x * y * a
    return (ONE + sign * x * x * a, sign * b, -sign * x), (b, sign + y * y * a, -y)
