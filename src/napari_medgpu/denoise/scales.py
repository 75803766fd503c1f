"""The constants of the multi-scale filter, for a given voxel shape and noise level (docs/methods/denoising.md)."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

SCALES = (0.5, 1.0, 2.0)
"""Widths of the Gaussians, in the finest voxel size. The unblurred image is a fourth band, steered like the first."""
TENSOR_SCALE = 1.0
THRESHOLD = 3.4
"""Structure this many times stronger than the noise floor is smoothed half as much as noise."""
GRADIENT_SHARE = 0.4
"""The gradient's share in the structure tensor of pure noise; the Hessian has the rest."""
FIRST_DERIVATIVE = np.array([1.0, -8.0, 0.0, 8.0, -1.0]) / 12
SECOND_DERIVATIVE = np.array([-1.0, 2.0, -1.0])

STRONGEST = 1e6
"""Derivatives, in units of their noise, are clamped to this so that their squares stay well inside float32."""
ROUNDING = 1e-6
"""Float32 cannot tell a tensor's small eigenvalues from this share of its trace. It is added to them, so that beside
extremely strong edges detail is kept rather than smoothed by chance."""

_CORRELATED_MARGIN = 0.35  # the tensor averages fewer independent values of such noise, so it strays further
_LOWEST_FREQUENCY = 0.25  # of the Laplacian's response; what lies below is never removed
_FREQUENCIES = {2: 128, 3: 32, 4: 16}  # along each axis, for the fit of the weights


def radius_of(scale: float) -> int:
    return int(3 * scale + 0.5)


def gaussian_taps(scale: float, rates: Sequence[float]) -> np.ndarray:
    """One row of taps for each axis, padded with zeros to the radius of `scale`."""
    offsets = np.arange(-radius_of(scale), radius_of(scale) + 1)
    rows = [
        np.exp(-0.5 * (offsets / sigma) ** 2) * (np.abs(offsets) <= radius_of(sigma)) if sigma > 0.2 else offsets == 0
        for sigma in scale * np.asarray(rates)
    ]
    return np.array([row / row.sum() for row in rows])


@dataclass(frozen=True)
class Band:
    """One scale. The tensor `gain_i gain_j ((a g)(a g)' + (b H)(b H))_ij` is up to `I / THRESHOLD` for noise."""

    taps: np.ndarray
    gradient_gain: float
    """a"""
    hessian_gain: float
    """b"""
    axis_gains: np.ndarray
    weight: float
    unblurred_weight: float


def design_bands(rates: Sequence[float], sigma: float, correlation: np.ndarray) -> list[Band]:
    """See `method.Task` for the arguments."""
    weights = band_weights(tuple(rates))
    sigma = max(sigma, 1e-30)  # keeps the gains finite in float32
    if correlation.shape[1] > 1:
        neighbours = np.sort(correlation[:, correlation.shape[1] // 2 + 1])[-2:].mean()
        sigma *= 1 + _CORRELATED_MARGIN * max(0.0, neighbours)
    bands = []
    is_finest = np.equal(rates, max(rates))
    for number, scale in enumerate(SCALES):
        taps = gaussian_taps(scale, rates)
        first, second = noise_variances(taps, rates, correlation)
        a = GRADIENT_SHARE / first.mean()
        b = (1 - GRADIENT_SHARE) / second.mean()
        floors = a * first + b * second
        # A coarse axis's own floor is so low that it would turn the tensor, and M would smooth across slanted edges.
        floors = np.where(is_finest, floors, np.maximum(floors, floors[is_finest][-1]))
        axis_gains = 1 / np.sqrt(THRESHOLD * floors)
        unblurred = weights[0] if number == 0 else 0.0
        bands.append(Band(taps, math.sqrt(a) / sigma, math.sqrt(b) / sigma, axis_gains, weights[number + 1], unblurred))
    return bands


def variance_after(kernel: np.ndarray, correlation: np.ndarray) -> float:
    """Of 1D noise with variance 1 and that autocorrelation, once it is filtered by `kernel`."""
    spread = np.convolve(np.convolve(kernel, kernel[::-1]), correlation)
    return float(spread[len(spread) // 2])


def noise_variances(taps: np.ndarray, rates: Sequence[float], correlation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For blurred noise of variance 1: the variance of each g_i, and the sum over j of that of H_ij."""

    def power(kernel: np.ndarray) -> np.ndarray:
        return np.array(
            [variance_after(np.convolve(row, kernel), own) for row, own in zip(taps, correlation, strict=True)]
        )

    blurred = power(np.ones(1))
    rate = np.asarray(rates)
    slope = rate**2 * power(FIRST_DERIVATIVE) / blurred
    curvature = rate**4 * power(SECOND_DERIVATIVE) / blurred
    return blurred.prod() * slope, blurred.prod() * (curvature + slope * (slope.sum() - slope))


@lru_cache(maxsize=32)
def band_weights(rates: tuple[float, ...]) -> tuple[float, ...]:
    """Weights, unblurred band first, with which the bands' Laplacians remove all but the lowest frequencies."""
    count = _FREQUENCIES[len(rates)]
    frequencies = np.pi * (np.arange(count) + 0.5) / count

    def response(scale: float) -> np.ndarray:
        cosines = np.cos(np.outer(np.arange(-radius_of(scale), radius_of(scale) + 1), frequencies))
        return np.asarray(math.prod(np.ix_(*(gaussian_taps(scale, rates) @ cosines))))

    laplacian = np.asarray(sum(np.ix_(*(4 * (rate * np.sin(frequencies / 2)) ** 2 for rate in rates))))
    removed = laplacian > _LOWEST_FREQUENCY
    bands = np.stack([laplacian[removed]] + [(laplacian * response(scale))[removed] for scale in SCALES], axis=1)
    return tuple(nonnegative_fit(bands, np.ones(len(bands))).tolist())


def nonnegative_fit(columns: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Least squares with no weight below 0, by trying each set of a few columns. SciPy's is slow to import."""
    count = columns.shape[1]
    reduced = np.asarray(np.linalg.qr(np.column_stack([columns, target]), mode="r"))
    fits = np.zeros((2**count, count))
    for weights, chosen in zip(fits, itertools.product((False, True), repeat=count), strict=True):
        if len(used := np.flatnonzero(chosen)):
            weights[used] = np.linalg.lstsq(reduced[:, used], reduced[:, -1], rcond=None)[0]
    fits = fits[(fits >= 0).all(axis=1)]
    return np.asarray(fits[np.linalg.norm(fits @ reduced[:, :-1].T - reduced[:, -1], axis=1).argmin()])
