"""The kernels and constants of the monomial method, for a given voxel shape (docs/methods/denoising.md).

`rates` holds, for each axis, the finest voxel size over that axis's. Tensors hold their upper triangle row by row.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np

TENSOR_TAPS = 7
RECONSTRUCTION_TAPS = 11
CENTRE_FREQUENCY, BANDWIDTH = 3 * math.pi / 5, 2.5
"""Of the lognormal band-pass, in radians a voxel and in octaves."""
LOW_PASS_SCALE = 1.0
"""The width of the Gaussian low-pass, in the finest voxel size. Its gain is a half at 1.18 radians a voxel."""
TENSOR_SCALE = 0.77
THRESHOLD, STEEPNESS = 2.6, 5.2
"""Of the m-function: structure this many times stronger than the noise gets half of its detail back."""
UNTOUCHED = 15.0
"""Beside structure this many times stronger than the noise, only half as much is removed. The reconstruction's own
error grows with the structure, and would soon be worse than the noise."""
MOST_REMOVED = 4.0
"""Standard deviations of the noise."""
MEAN_SCALE = 1.15
"""The width of the Gaussian over which the mean is kept."""
STRONGEST = 1e6
"""Responses, in units of their noise, are clamped to this so that their squares stay well inside float32."""

_FREQUENCIES = 16  # along each axis, from 0 to pi
_FLATTEST = 0.5  # radians a voxel; the fit's weight stops rising below this


def pairs(n: int) -> list[tuple[int, int]]:
    return list(itertools.combinations_with_replacement(range(n), 2))


@lru_cache(maxsize=8)
def monomial_kernels(rates: tuple[float, ...]) -> np.ndarray:
    """The odd kernels, with responses R u_i, and then the even ones, R u_i u_j; u is the frequency's direction."""
    radius, direction = _polar(rates)
    band = np.exp(-4 * np.log(radius / CENTRE_FREQUENCY) ** 2 / (BANDWIDTH**2 * math.log(2)))
    monomials = [(i,) for i in range(len(rates))] + pairs(len(rates))
    return np.stack([_fitted(band, direction, axes, rates, TENSOR_TAPS) for axes in monomials])


@lru_cache(maxsize=8)
def reconstruction_kernels(rates: tuple[float, ...]) -> np.ndarray:
    """The low-pass L, and then the high-passes (1 - L) u_i u_j. L and those with i = j add up to an impulse."""
    rows = _low_pass(rates, RECONSTRUCTION_TAPS)
    high = 1 - _outer(rows @ _waves(RECONSTRUCTION_TAPS, odd=False).T)
    direction = _polar(rates)[1]
    return np.stack(
        [_outer(rows), *(_fitted(high, direction, axes, rates, RECONSTRUCTION_TAPS) for axes in pairs(len(rates)))]
    )


def noise_floor(rates: Sequence[float], correlation: np.ndarray) -> float:
    """The largest eigenvalue of the expected structure tensor of noise with variance 1 and this autocorrelation."""
    from scipy import ndimage

    n = len(rates)
    kernels = monomial_kernels(tuple(rates))
    coloured = kernels
    for axis, row in enumerate(correlation, 1):
        coloured = ndimage.convolve1d(coloured, row, axis, mode="constant")
    variances = (kernels * coloured).reshape(len(kernels), -1).sum(axis=1)
    return max(variances[i] + sum(variances[n:][[i in pair for pair in pairs(n)]]) for i in range(n))


def _frequencies() -> np.ndarray:
    return np.pi * (np.arange(_FREQUENCIES) + 0.5) / _FREQUENCIES


def _polar(rates: Sequence[float]) -> tuple[np.ndarray, list[np.ndarray]]:
    along = np.ix_(*(rate * _frequencies() for rate in rates))
    radius = np.sqrt(sum(u**2 for u in along))
    return radius, [u / radius for u in along]


def _waves(taps: int, *, odd: bool) -> np.ndarray:
    """The response of each tap at each frequency, (frequencies, taps)."""
    return (np.sin if odd else np.cos)(np.outer(_frequencies(), np.arange(taps) - taps // 2))


def _outer(rows: np.ndarray) -> np.ndarray:
    return reduce(np.multiply.outer, rows)


def _low_pass(rates: Sequence[float], taps: int) -> np.ndarray:
    rows = np.exp(-0.5 * np.outer(1 / (LOW_PASS_SCALE * np.asarray(rates)), np.arange(taps) - taps // 2) ** 2)
    return rows / rows.sum(axis=1, keepdims=True)


def _fitted(
    radial: np.ndarray, direction: list[np.ndarray], axes: tuple[int, ...], rates: Sequence[float], taps: int
) -> np.ndarray:
    """The kernel nearest to the response `radial` times the direction's components along `axes`, with no gain at 0.

    The response is even or odd along each axis, and the weight of the least squares is a product over the axes that
    favours low frequencies, where images have their energy. So the fit is made one axis at a time.
    """
    kernel = radial * math.prod(direction[axis] for axis in axes)
    root_weight = 1 / np.sqrt(_frequencies() + _FLATTEST)
    odd = [axes.count(axis) == 1 for axis in range(len(rates))]
    for is_odd in odd:
        solve = np.linalg.pinv(root_weight[:, None] * _waves(taps, odd=is_odd), rcond=1e-9) * root_weight
        kernel = np.tensordot(kernel, solve, (0, 1))
    if sum(odd) == 2:
        kernel = -kernel  # each sine brings a factor of i
    return kernel - kernel.sum() * _outer(_low_pass(rates, taps))
