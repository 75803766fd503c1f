"""The autoregressive model of each voxel's noise, by which residuals are whitened and permutations recoloured.

It is fitted to the residuals as the statistic sees them, smoothed: the noise that survives smoothing is slower than the
rest. Their autocorrelations are pooled over neighbours and corrected for what the fit of the design took out of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, array_module, spans
from napari_medgpu.filters.gaussian import MaskedGaussian
from napari_medgpu.fmri.subject.space import LONGEST_LAG, Space
from napari_medgpu.fmri.subject.spatial_filters import Box

LAGS = 4
POOLING_FWHM = 8.0
_LARGEST_REFLECTION = 0.97
_CHANCE_SHARE = 0.1  # of the variance between neighbours: the halves of a run may agree on this much by chance
_CORRECTIONS = 3
_FRAMES_AT_ONCE = 32
_MAPS_NEEDED = LONGEST_LAG + 16 * LAGS


@dataclass(frozen=True, eq=False)
class Noise:
    predictors: list[Array]
    """The (order, voxels) coefficients of each order from 0. The last are the model; a run's start needs the others."""
    errors: list[Array]
    """The variance that each order leaves."""

    def whiten(self, frames: Array) -> None:
        """Replace a run's frames by their prediction errors, which have one variance."""
        xp, lags = array_module(frames), len(self.predictors) - 1
        for stop in range(len(frames), lags, -_FRAMES_AT_ONCE // 4):  # backwards, so the past is still there
            start = max(lags, stop - _FRAMES_AT_ONCE // 4)
            frames[start:stop] -= sum(
                coefficient * frames[start - lag : stop - lag] for lag, coefficient in enumerate(self.predictors[-1], 1)
            )
        for t in range(lags - 1, -1, -1):
            frames[t] -= (self.predictors[t] * frames[:t][::-1]).sum(axis=0)
            frames[t] *= xp.sqrt(self.errors[-1] / self.errors[t])


def fit_noise(
    backend: Backend,
    residuals: Array,
    run: slice,
    space: Space,
    box: Box,
    smooth: MaskedGaussian,
    held: int,
    progress: Progress,
) -> Noise:
    """The model of one run of the (frames, voxels) residuals."""
    frames = residuals[run]
    backend.how_many_fit(4 * _MAPS_NEEDED * frames.shape[1], reserved=held)
    halves = frames[: len(frames) // 2], frames[len(frames) // 2 :]
    pooled = _pooled(backend, box, _lagged_products(backend, halves, smooth, held, progress))

    # The bias depends on all lags. Those beyond the model's order follow from the model, and so are found in turns.
    expected = np.array([space.expected_lagged(run, lag) for lag in range(LAGS + 1)])
    undo = np.linalg.inv(expected[:, : LAGS + 1])
    from_tail = backend.upload(undo @ expected[:, LAGS + 1 :], np.float32)
    covariances = without_tail = backend.upload(undo, np.float32) @ pooled
    for _ in range(_CORRECTIONS):
        noise, correlations = _levinson(covariances)
        for lag in range(LAGS + 1, LONGEST_LAG + 1):
            correlations[lag] = (noise.predictors[-1][::-1] * correlations[lag - LAGS : lag]).sum(axis=0)
        covariances = without_tail - covariances[0] * (from_tail @ correlations[LAGS + 1 :])
        del noise, correlations
    return _levinson(covariances)[0]


def _lagged_products(
    backend: Backend, stretches: Sequence[Array], smooth: MaskedGaussian, held: int, progress: Progress
) -> Array:
    """(stretches, lags from 0, voxels): the sums of each smoothed frame times those before it."""
    xp, voxels, each = backend.xp, stretches[0].shape[1], 2 * smooth.bytes_per_map
    size = backend.how_many_fit(each, reserved=held + LAGS * each, most=_FRAMES_AT_ONCE * (8 if backend.is_gpu else 1))
    lagged, recent = xp.zeros((len(stretches), LAGS + 1, voxels), np.float32), xp.zeros((LAGS, voxels), np.float32)
    for sums, frames in zip(lagged, stretches, strict=True):
        for part in spans(len(frames), size):
            recent = xp.concatenate([recent[-LAGS:], smooth(frames[part])])
            for lag in range(LAGS + 1):
                sums[lag] += (recent[LAGS:] * recent[LAGS - lag : len(recent) - lag]).sum(axis=0)
            progress.advance(0)
    return lagged


def _pooled(backend: Backend, box: Box, halves: Array) -> Array:
    """Autocorrelations, smoothed over space to be rid of their sampling error.

    That also evens out true differences between neighbours, and the maximum depends on the extremes. As much variance
    is therefore given back as the run's two halves agree on.
    """
    xp, pool = backend.xp, MaskedGaussian(backend, box.mask, box.sigma_voxels(POOLING_FWHM))
    whole, first, second = (sums / xp.maximum(sums[0], 1e-30) for sums in (halves.sum(axis=0), *halves))
    pooled = pool(whole)
    own, agreed = whole - pooled, ((first - pool(first)) * (second - pool(second))).sum(axis=1)
    share = (agreed / xp.maximum((own * own).sum(axis=1), 1e-30) - _CHANCE_SHARE) / (1 - _CHANCE_SHARE)
    return pooled + xp.sqrt(xp.clip(share, 0, 1))[:, None] * own


def _levinson(covariances: Array) -> tuple[Noise, Array]:
    """The model with these autocovariances, or the nearest stable one, and room for its autocorrelations, begun.

    A model is stable exactly if each reflection coefficient lies between -1 and 1.
    """
    xp = array_module(covariances)
    correlations = xp.ones((LONGEST_LAG + 1, covariances.shape[1]), np.float32)
    wanted = covariances / xp.maximum(covariances[0], 1e-30)
    predictors, errors = [correlations[:0].copy()], [correlations[0].copy()]
    for lag in range(1, len(covariances)):
        last = predictors[-1]
        predicted = (last[::-1] * correlations[1:lag]).sum(axis=0)
        reflection = xp.clip((wanted[lag] - predicted) / errors[-1], -_LARGEST_REFLECTION, _LARGEST_REFLECTION)
        correlations[lag] = predicted + reflection * errors[-1]
        predictors.append(xp.concatenate([last - reflection * last[::-1], reflection[None]]))
        errors.append(errors[-1] * (1 - reflection * reflection))
    return Noise(predictors, errors), correlations
