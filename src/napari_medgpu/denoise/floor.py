"""The noise floor of a scan with several frames, such as a diffusion scan: whether it has one, and how high it is."""

import numpy as np

from napari_medgpu.compute import in_threads
from napari_medgpu.denoise import rician
from napari_medgpu.denoise.sample import local_means, shifted, spread, thinning

_FRAMES = 16  # so many stand for all
_VOXELS = 5000
_LEAST_NEGATIVE = 10
_OF_THE_EXPECTED = 0.6  # interpolating a magnitude image also gives values below 0, but fewer
_ROUNDS = 8


def typical_frames(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Choose frames of a `Sample`'s values, from dark to bright, each as often as its weight asks."""
    rows = values.reshape(len(values), -1)
    order = np.argsort(np.nansum(rows[:, thinning(rows.shape[1], _VOXELS)], axis=1))
    totals = np.cumsum(weights[order])
    return np.asarray(values[order[np.searchsorted(totals, (np.arange(_FRAMES) + 0.5) / _FRAMES * totals[-1])]])


def is_real_valued(values: np.ndarray, axes: list[int], sigma: float) -> bool:
    """Whether about as many values are below 0 as Gaussian noise around their local means gives."""
    if not sigma > 0 or np.count_nonzero(values < 0) < _LEAST_NEGATIVE:
        return False
    from scipy.special import ndtr

    means = np.concatenate(in_threads(lambda frame: local_means(frame[None], dict.fromkeys(axes, 1)), values))
    for axis in axes:
        values = shifted(values, axis, 1, means.shape[axis])
    found = np.count_nonzero((values < 0) & ~np.isnan(means))
    some = means.ravel()[thinning(means.size)]
    expected = np.nansum(ndtr(-some / sigma)) * means.size / len(some)
    return bool(found >= max(_LEAST_NEGATIVE, _OF_THE_EXPECTED * expected))


def complex_sigma(differences: np.ndarray, means: np.ndarray) -> float:
    """Estimate the complex signal's sigma from components that mix magnitudes with these local `means`.

    A magnitude varies less where it is weak, so a component has the mean of its channels' variances.
    """
    differences = differences.reshape(len(differences), -1)
    usable = np.flatnonzero(~np.isnan(differences).all(axis=0))
    usable = usable[thinning(len(usable), _VOXELS)]
    differences = differences[:, usable]
    means = means.reshape(len(means), -1)[:, usable]
    sigma = spread(differences)
    for _ in range(_ROUNDS):
        sigma = spread(differences / np.sqrt(rician.variance(means / sigma).mean(axis=0))) if sigma > 0 else 0.0
    return sigma
