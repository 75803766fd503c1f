"""A condition's expected signal: its events, convolved with a haemodynamic response.

The sampling is that of nilearn's regressors, which the tests compare these with. Importing nilearn takes over a second.
"""

import math
from typing import NamedTuple

import numpy as np

RESPONSE_SECONDS = 32.0

_STEPS_PER_VOLUME = 50
_DERIVATIVE_STEP = 0.1  # s


class _TwoGammas(NamedTuple):
    """A peak less an undershoot, each a gamma density with its mean in seconds."""

    peak: float
    undershoot: float
    scale: float
    undershoot_share: float


_RESPONSES = {"spm": _TwoGammas(6, 16, 1, 0.167), "glover": _TwoGammas(6, 12, 0.9, 0.48)}


def regressors(events: np.ndarray, times: np.ndarray, hrf: str, *, derivative: bool, earliest: float) -> np.ndarray:
    """(volumes, 1 or 2) at `times`, for rows of onset, duration and height.

    The model begins `earliest` seconds from the first volume. The derivative is made orthogonal to the regressor.
    """
    intervals = len(times) - 1
    end = times[-1] * (1 + 1 / intervals)
    count = intervals / (times[-1] - times[0]) * ((end - times[0] - earliest) * _STEPS_PER_VOLUME) + 1
    fine_times = np.linspace(times[0] + earliest, end, round(count))
    stimulus = _stimulus(events, fine_times)
    if hrf == "none":
        return np.interp(times, fine_times, stimulus)[:, None]

    step = np.diff(times).min() / _STEPS_PER_VOLUME
    kernels = [_kernel(_RESPONSES[hrf], step, 0)]
    if derivative:
        kernels.append((kernels[0] - _kernel(_RESPONSES[hrf], step, _DERIVATIVE_STEP)) / _DERIVATIVE_STEP)
    columns = [np.interp(times, fine_times, np.convolve(stimulus, kernel)[: len(stimulus)]) for kernel in kernels]
    if derivative and (size := columns[0] @ columns[0]):
        columns[1] -= columns[0] * (columns[0] @ columns[1]) / size
    return np.column_stack(columns)


def _stimulus(events: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The summed heights of the events that are on at each time. One with no duration lasts a step."""
    onsets, durations, heights = events.T
    last = len(times) - 1
    starts = np.minimum(np.searchsorted(times, onsets), last)
    stops = np.clip(np.searchsorted(times, onsets + durations), starts + 1, last)
    return np.cumsum(np.bincount(starts, heights, last + 1) - np.bincount(stops, heights, last + 1))


def _kernel(response: _TwoGammas, step: float, delay: float) -> np.ndarray:
    """It sums to 1, so a long block's plateau is its height."""
    scaled = np.maximum(np.linspace(0, RESPONSE_SECONDS, round(RESPONSE_SECONDS / step)) - delay - step, 0)
    scaled /= response.scale

    def density(mean: float) -> np.ndarray:
        shape = mean / response.scale
        return np.asarray(scaled ** (shape - 1) * np.exp(-scaled) / math.gamma(shape))

    kernel = density(response.peak) - response.undershoot_share * density(response.undershoot)
    return np.asarray(kernel / kernel.sum())
