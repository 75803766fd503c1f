"""Even real spherical harmonics in MRtrix3's basis, in scanner (RAS) axes, and directions to sample them in.

On the unit sphere, the harmonics up to an even order L are the homogeneous polynomials of degree L. Kernels evaluate
them in that form, which needs no angles (harmonics.cuh, harmonics_cpu.py).
"""

import math
from functools import cache

import numpy as np

_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))
_RELAXATIONS = 30


def coefficient_count(order: int) -> int:
    return (order + 1) * (order + 2) // 2


def order_of(count: int) -> int | None:
    """The even order that has so many coefficients, if there is one."""
    order = (math.isqrt(8 * count + 1) - 3) // 2
    return order if order % 2 == 0 and coefficient_count(order) == count else None


def degrees(order: int) -> np.ndarray:
    """The l of each coefficient."""
    even = np.arange(0, order + 1, 2)
    return np.repeat(even, 2 * even + 1)


def basis(directions: np.ndarray, order: int) -> np.ndarray:
    """(directions, coefficients) for (n, 3) unit vectors. The coefficient of l and m stands at l (l + 1) / 2 + m."""
    x, y, z = np.asarray(directions, np.float64).T
    values = np.empty((len(z), coefficient_count(order)))
    diagonal = 1 / math.sqrt(4 * math.pi)
    for m in range(order + 1):
        if m:
            diagonal *= -math.sqrt((2 * m + 1) / (2 * m))
        around = (x + 1j * y) ** m * (math.sqrt(2) if m else 1)
        lower = np.zeros_like(z)
        legendre = np.full_like(z, diagonal)  # normalised, and without the power of the sine that `around` holds
        for degree in range(m, order + 1):
            if degree % 2 == 0:
                centre = degree * (degree + 1) // 2
                values[:, centre - m] = legendre * around.imag
                values[:, centre + m] = legendre * around.real
            rise = math.sqrt((4 * (degree + 1) ** 2 - 1) / ((degree + 1) ** 2 - m**2))
            fall = math.sqrt((degree**2 - m**2) / abs(4 * degree**2 - 1))
            higher = rise * (z * legendre - fall * lower)
            lower = legendre
            legendre = higher
    return values


@cache
def basis_on_axes(count: int, order: int) -> np.ndarray:
    """`basis` along `axes(count)`. All callers share it, so never write to it."""
    return basis(axes(count), order)


def zonal_basis(cosines: np.ndarray, order: int) -> np.ndarray:
    """(cosines, order / 2 + 1): the harmonics of m = 0, in which a response is written."""
    even = np.arange(0, order + 1, 2)
    return np.polynomial.legendre.legvander(cosines, order)[:, even] * np.sqrt((2 * even + 1) / (4 * np.pi))


@cache
def to_polynomial(order: int, degree: int) -> np.ndarray:
    """The float32 matrix that takes a row of coefficients to a polynomial's of `degree`, which is at least `order`.

    The terms x^i y^j z^k stand by falling i, and within that by falling j.
    """
    points = spiral(4 * coefficient_count(degree))
    powers = [(i, j, degree - i - j) for i in range(degree, -1, -1) for j in range(degree - i, -1, -1)]
    terms = (points[:, None] ** np.array(powers)).prod(axis=2)
    return np.ascontiguousarray(np.linalg.lstsq(terms, basis(points, order), rcond=None)[0].T, np.float32)


def spiral(count: int, lowest_z: float = 0) -> np.ndarray:
    """(count, 3) unit vectors that cover the cap above `lowest_z` evenly: by default a hemisphere."""
    z = 1 - (1 - lowest_z) * (np.arange(count) + 0.5) / count
    angles = _GOLDEN_ANGLE * np.arange(count)
    return np.column_stack([np.sqrt(1 - z * z) * np.cos(angles), np.sqrt(1 - z * z) * np.sin(angles), z])


@cache
def axes(count: int) -> np.ndarray:
    """(count, 3) axes spread evenly by repulsion, which mends the seam where a spiral meets its opposite."""
    points = spiral(count)
    spacing = math.sqrt(2 * math.pi / count)
    for _ in range(_RELAXATIONS):
        cosines = points @ points.T
        np.fill_diagonal(cosines, 0)
        closeness = spacing**2 / (1 - cosines * cosines)
        push = (cosines * closeness * closeness) @ points
        push -= points * (push * points).sum(axis=1, keepdims=True)
        points = points - 0.1 * push / (1 + np.linalg.norm(push, axis=1, keepdims=True) / spacing)
        points /= np.linalg.norm(points, axis=1, keepdims=True)
    return points
