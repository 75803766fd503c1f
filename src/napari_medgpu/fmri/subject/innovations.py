"""Smooths the residuals once, before they are permuted, and gives their innovations the slow noise's smoothness."""

import math

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, array_module, spans
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, MaskedGaussian, gaussian_taps
from napari_medgpu.fmri.subject.noise import Noise, sum_of_products
from napari_medgpu.fmri.subject.parametric import Neighbours
from napari_medgpu.fmri.subject.passes import over_voxels, smooth_in_place
from napari_medgpu.fmri.subject.spatial_filters import NoSmoothing

_WINDOW_SECONDS = 24.0  # a Hann window this long passes the frequencies of a haemodynamic response
_BANDS_HZ = (1 / 32, 1 / 16)  # each passed by a window twice as long
_FEWEST_WINDOWS = 8
_MOST_WINDOWS = 40
_SIGMAS = np.geomspace(0.2, 8, 64)  # voxels
_VARIANCES = [2 * taps @ np.arange(len(taps)) ** 2 for taps in (gaussian_taps(sigma, 100) for sigma in _SIGMAS)]
"""Of the sampled Gaussians, which is far below sigma squared for narrow ones."""
_FRAMES_AT_ONCE = 16


def whiten_to_slow_smoothness(
    backend: Backend, frames: Array, noise: Noise, tr: float, mask: np.ndarray, held: int, progress: Progress
) -> None:
    """Whiten a run's (frames, voxels) residuals, and smooth them until permuted maps are as smooth as the slow noise.

    A map of the statistic is made of slow noise, which is the smoothest. Permuting spreads all frequencies over the
    map, so its clusters would be too small.
    """
    xp = backend.xp
    length = max(3, round(_WINDOW_SECONDS / tr))
    starts = range(0, len(frames) - length + 1, max(1, length // 4))
    if len(starts) < _FEWEST_WINDOWS:
        noise.whiten(backend, frames)
        return
    starts = starts[:: math.ceil(len(starts) / _MOST_WINDOWS)]
    voxels = frames.shape[1]
    lengths = xp.maximum(_lengths(frames), 1e-30)
    neighbours = Neighbours(backend, mask)
    maps = backend.empty((len(starts), voxels))

    def variances() -> np.ndarray:
        """Of the Gaussian that has the maps' smoothness, in voxels squared."""
        widths = neighbours.smoothness(maps, NoSmoothing(2 * lengths.nbytes), held + maps.nbytes, standardised=True)
        return (widths / FWHM_PER_SIGMA) ** 2

    def variances_through(weights: np.ndarray) -> np.ndarray:
        window = backend.upload(weights, np.float32)
        firsts = np.linspace(0, len(frames) - len(weights), len(starts)).astype(int).tolist()

        def average(part: slice) -> None:
            for number, first in enumerate(firsts):
                maps[number, part] = window @ frames[first : first + len(weights), part]
            maps[:, part] /= lengths[part]

        over_voxels(backend, average, voxels)
        return variances()

    # Breathing that the TR aliases into one band is smoother than the rest, and a task may lie in any band.
    times = tr * np.arange(2 * length)
    bands = [np.hanning(2 * length + 2)[1:-1] * np.cos(2 * np.pi * hertz * times) for hertz in _BANDS_HZ]
    wanted = np.max([variances_through(weights) for weights in (np.hanning(length + 2)[1:-1], *bands)], axis=0)

    noise.whiten(backend, frames)
    real, imaginary = noise.response(tr)
    divisor = xp.maximum((real * real + imaginary * imaginary) * lengths, 1e-30)
    for number, start in enumerate(starts):  # what recolouring makes of two frames at a task's frequency
        maps[number] = (real * frames[start] + imaginary * frames[(start + len(frames) // 2) % len(frames)]) / divisor
    missing = np.clip(wanted - variances(), 0, None)
    if not missing.any():
        return
    smooth = MaskedGaussian(backend, mask, np.interp(missing, _VARIANCES, _SIGMAS))
    before = _lengths(frames)
    smooth_in_place(backend, frames, smooth, held + maps.nbytes + neighbours.nbytes, progress)
    frames *= before / xp.maximum(_lengths(frames), 1e-30)


def _lengths(frames: Array) -> Array:
    parts = (frames[part] for part in spans(len(frames), _FRAMES_AT_ONCE))
    return array_module(frames).sqrt(sum(sum_of_products(own, own) for own in parts))
