"""The Legendre spectrum of a stick's signal, in float64 on the host."""

from functools import cache

import numpy as np
from numpy.polynomial import legendre

_NODES = 96  # exact to rounding for attenuations up to 100 and orders up to 40


def stick_moment(order: int, attenuation: np.ndarray) -> np.ndarray:
    """The integral from 0 to 1 of exp(-attenuation t^2) P_order(t) dt, for an even order."""
    nodes, weights = _half_rule()
    weighted = weights * legendre.legval(nodes, np.eye(order + 1)[order])
    return (np.exp(-attenuation[:, None] * nodes**2) * weighted).sum(axis=1)


@cache
def _half_rule() -> tuple[np.ndarray, np.ndarray]:
    """The integrand is even, so the positive half of a Gauss-Legendre rule covers 0 to 1."""
    nodes, weights = legendre.leggauss(_NODES)
    return nodes[_NODES // 2 :], weights[_NODES // 2 :]
