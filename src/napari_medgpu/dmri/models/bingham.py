"""Means over a Bingham distribution, without eigenvalues or branches.

The mean of exp(n'Zn) over the sphere is, but for a factor, the inverse Laplace transform of det(sI - Z)^(-1/2) at 1.
With Z = -diag(0, primary, secondary), a stick takes x gg' from Z, which multiplies that determinant by
1 + x sum(g_i^2 / (s - Z_ii)). Every singularity lies on the negative real axis, so the midpoint rule on Talbot's
contour, with the constants of Trefethen, Weideman and Schmelzer, gains a factor of 15 with each pair of nodes.
"""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import sympy
from sympy import Expr

from napari_medgpu.dmri.models.primitives import ComplexRoot

_PAIRS = 5  # of conjugate nodes, of which one is computed

Complex: TypeAlias = tuple[Expr, Expr]


class Bingham:
    """The density exp(-primary n_2^2 - secondary n_3^2) about a first axis. `squares` are g_1^2 and g_2^2."""

    def __init__(self, primary: Expr, secondary: Expr, squares: tuple[Expr, Expr]) -> None:
        self._weights: list[Complex] = []
        self._spreads: list[Complex] = []
        for node, weight in _contour():
            roots = [_inverse_root(node.real + concentration, node.imag) for concentration in (primary, secondary)]
            self._weights.append(_product(_parts(weight / node**0.5), _product(*roots)))
            poles = zip(_parts(1 / node), *(_product(root, root) for root in roots), strict=True)
            real, imaginary = (c + (a - c) * squares[0] + (b - c) * squares[1] for a, b, c in poles)
            self._spreads.append((real, imaginary))

    def sticks(self, attenuation: Expr) -> Expr:
        """The mean of exp(-attenuation (g.n)^2)."""
        return self._mean([_inverse_root(1 + attenuation * x, attenuation * y) for x, y in self._spreads])

    def mean_square(self) -> Expr:
        """The mean of (g.n)^2: minus the slope of `sticks` at 0."""
        return self._mean(self._spreads) / 2

    def _mean(self, values: list[Complex]) -> Expr:
        terms = (_product(weight, value)[0] for weight, value in zip(self._weights, values, strict=True))
        return sympy.Add(*terms) / sympy.Add(*(real for real, _ in self._weights))


def _contour() -> Iterator[tuple[complex, complex]]:
    angles = (np.arange(_PAIRS) + 0.5) * np.pi / _PAIRS
    cotangents = 1 / np.tan(0.6407 * angles)
    nodes = 2 * _PAIRS * (0.5017 * angles * cotangents - 0.6122 + 0.2645j * angles)
    slopes = 0.5017 * (cotangents - 0.6407 * angles * (1 + cotangents**2)) + 0.2645j
    return zip(nodes.tolist(), (np.exp(nodes) * slopes / 1j).tolist(), strict=True)


def _parts(number: complex) -> Complex:
    return sympy.Float(number.real), sympy.Float(number.imag)


def _inverse_root(x: Expr, y: Expr) -> Complex:
    return ComplexRoot(1, 0, x, y), ComplexRoot(1, 1, x, y)


def _product(a: Complex, b: Complex) -> Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
