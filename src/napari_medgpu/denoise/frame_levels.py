"""How strong each frame's noise is, as when a gated CT scan lowers the dose in some phases."""

import math
from collections.abc import Callable

import numpy as np

from napari_medgpu.denoise import correlation
from napari_medgpu.denoise.sample import local_means, second_differences, spreads, thinning

_UNEQUAL = 1.25  # times the median frame's level, or that much less; within it one level serves as well
_CHANCE = 4.0  # standard errors
_TEXTURE = 1.15  # times the growth of the frames with the least; more is due to anatomy
_LEAST_IN_A_FRAME = 100
_MOST_IN_A_FRAME = 5000
_LEAK_FRAMES = 0.7  # the width of a Gaussian
_FAINTEST = 1e-3  # of the noisiest frame's level

Explain = Callable[[np.ndarray, np.ndarray], np.ndarray | None]
"""From differences and local means, the relative variance that the intensity accounts for, if any."""


def find_frame_levels(
    values: np.ndarray, axes: list[int], keep_noise: Callable[[np.ndarray], object], explain: Explain, *, always: bool
) -> np.ndarray | None:
    """Estimate each frame's noise level over the median frame's. None if they are alike, unless `always`.

    `values` are those of a `Sample` with every frame, and `axes` are spatial. `keep_noise` sets to NaN the differences
    that are not noise.
    """

    def differences_over(lags: dict[int, int]) -> np.ndarray:
        differences = second_differences(values, lags)
        keep_noise(differences)
        return differences

    lags = dict.fromkeys(axes, 1)
    differences = differences_over(lags)
    near, counts = _each_frame(differences)
    if not always and not _differ(near, counts):
        return None
    # Anatomy's differences grow with distance faster than the noise's, so a frame with more of it is scaled down.
    far, _ = _each_frame(differences_over(correlation.probe_lags(values.shape, axes)))
    growth = far / near
    if not np.isfinite(growth).any():
        return None
    least = max(1.0, float(np.nanquantile(growth, 0.1)))
    texture = np.fmax(1, growth / (_TEXTURE * least))
    if (variance := explain(differences, local_means(values, lags))) is not None:
        near, counts = _each_frame(differences / np.sqrt(variance, dtype=np.float32))
    found = np.maximum(near / texture, np.fmin.reduce(near))
    if not np.isfinite(found).any() or not (always or _differ(found, counts)):
        return None
    found = np.maximum(found, _FAINTEST * np.nanmax(found))
    return np.asarray(np.nan_to_num(found / np.nanmedian(found), nan=1.0))


def leakage(frame_levels: np.ndarray, *, cyclic: bool) -> np.ndarray:
    """The factor by which a filter across time finds each frame's variance raised by its noisier neighbours'."""
    from scipy import ndimage

    variances = frame_levels**2
    nearby = ndimage.gaussian_filter1d(variances, _LEAK_FRAMES, mode="wrap" if cyclic else "reflect")
    return np.asarray(np.maximum(1, nearby / variances))


def _each_frame(differences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The spread of each frame, NaN where it has too few differences or no noise, and how many it has."""
    rows = differences.reshape(len(differences), -1)
    usable = np.flatnonzero(~np.isnan(rows).all(axis=0))
    found, counts = spreads(rows[:, usable[thinning(len(usable), _MOST_IN_A_FRAME)]].T)
    return np.where((counts >= _LEAST_IN_A_FRAME) & (found > 0), found, np.nan), counts


def _differ(found: np.ndarray, counts: np.ndarray) -> bool:
    known = ~np.isnan(found)
    if np.count_nonzero(known) < 2:
        return False
    deviations = np.abs(np.log(found[known] / np.median(found[known])))
    errors = np.sqrt(2.5 / counts[known])  # of a median's logarithm, from overlapping differences
    return bool((deviations > np.maximum(math.log(_UNEQUAL), 0.1 + _CHANCE * errors)).any())
