"""Telling correlated noise from texture with much the same spectrum, such as the folds of a cortex.

Noise is everywhere, and new in each frame. Texture leaves flat patches, such as white matter, and stands still.
"""

import math

import numpy as np

from napari_medgpu.denoise.correlation import Correlation, probe_lags
from napari_medgpu.denoise.sample import second_differences, shifted, spread, spreads

_PATCH_SIDES = {1: 9, 2: 5, 3: 3}  # by the number of axes
_FLATTEST = 0.01  # a quantile
_FOREGROUND = 0.4  # of the way from the darkest patches to the bright ones; air may well have less noise
_SIMULATED_VOXELS = 80_000
_STILL = 0.5  # of the change between frames that noise would make


def flattest_patches(values: np.ndarray, found: Correlation, axes: list[int]) -> float:
    """How much the flattest patches of a `Sample`'s foreground vary, over what noise like `found` alone would give.

    It is about 1 or more if `found` is noise.
    """
    means, variances = _patches(values, axes)
    if not len(means) or not found.level > 0:
        return 0.0
    darkest = np.quantile(means, _FLATTEST)
    bright = means[means >= min(means.mean(), means.max())].mean()
    variances = variances[means >= min(darkest + _FOREGROUND * (bright - darkest), means.max())]
    noise = _simulated((*values.shape[1:4], 1), found.rows)
    noise *= found.level / spread(second_differences(noise, probe_lags(noise.shape, axes)))
    expected = np.quantile(_patches(noise, axes)[1], _FLATTEST)
    return math.sqrt(max(0.0, np.quantile(variances, _FLATTEST)) / expected)


def stands_still(values: np.ndarray, axes: list[int]) -> bool:
    """Whether the fine detail of a `Sample` is much the same from frame to frame."""
    if len(values) < 2:
        return False
    detail = second_differences(values, probe_lags(values.shape, axes))
    return spread(np.diff(detail, axis=0)) < _STILL * math.sqrt(2) * spread(detail)


def limited(differences: np.ndarray, most: float) -> np.ndarray:
    """Scale down the differences of each block whose spread exceeds `most`."""
    if not 0 < most < math.inf:
        return differences
    levels, _ = spreads(differences.reshape(-1, differences.shape[-1]))
    return np.asarray(differences / np.fmax(1, levels / most).astype(np.float32))


def _simulated(block: tuple[int, ...], rows: dict[int, np.ndarray]) -> np.ndarray:
    """Blocks of normal noise with that correlation."""
    noise = np.random.default_rng(0).standard_normal((1 + _SIMULATED_VOXELS // math.prod(block), *block))
    for axis, row in rows.items():
        length = noise.shape[axis]
        angles = 2 * math.pi * np.outer(np.fft.rfftfreq(length), np.arange(1, len(row) + 1))
        gains = np.sqrt(np.maximum(0, 1 + 2 * np.cos(angles) @ row))
        spectrum = np.fft.rfft(noise, axis=axis) * gains.reshape(-1, *[1] * (noise.ndim - 1 - axis))
        noise = np.fft.irfft(spectrum, length, axis=axis)
    return noise


def _patches(values: np.ndarray, axes: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of every small patch that holds no NaN."""
    means = values.astype(float)
    squares = means**2
    for axis in axes:
        means = _moving_mean(means, axis, _PATCH_SIDES[len(axes)])
        squares = _moving_mean(squares, axis, _PATCH_SIDES[len(axes)])
    usable = ~np.isnan(means)
    return means[usable], squares[usable] - means[usable] ** 2


def _moving_mean(values: np.ndarray, axis: int, width: int) -> np.ndarray:
    width = min(width, values.shape[axis])
    length = values.shape[axis] - width + 1
    return np.asarray(sum(shifted(values, axis, start, length) for start in range(width)) / width)
