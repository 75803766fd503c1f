"""Autoregressive models of the noise: their fit, their autocorrelations and their spectra."""

import numpy as np

from napari_medgpu.compute import Array, array_module

_LARGEST_REFLECTION = 0.98  # a model is stable exactly if each reflection coefficient lies between -1 and 1
_CORRECTIONS = 8
_LEAST_FLOOR = 0.7  # of the white noise that the residuals themselves show


def whitening_filter(correlations: Array) -> tuple[Array, Array]:
    """The taps that whiten noise with these (lags from 0, ...) autocorrelations, and the variance that they leave.

    It is the recursion of Levinson and Durbin. The first tap is 1, and the last is the last reflection coefficient.
    """
    xp = array_module(correlations)
    taps = xp.zeros_like(correlations)
    taps[0] = 1
    variance = xp.ones_like(correlations[0])
    for lag in range(1, len(correlations)):
        unexplained = (taps[:lag] * correlations[lag:0:-1]).sum(axis=0)
        reflection = xp.clip(-unexplained / variance, -_LARGEST_REFLECTION, _LARGEST_REFLECTION)
        taps[1 : lag + 1] += reflection * taps[:lag][::-1]
        variance = variance * (1 - reflection * reflection)
    return taps, variance


def correlations_of(taps: np.ndarray, count: int) -> np.ndarray:
    """The first `count` autocorrelations of the noise that these taps whiten."""
    spectrum = np.abs(np.fft.rfft(taps, max(4096, 2 * count))) ** -2.0
    covariances = np.fft.irfft(spectrum)[:count]
    return np.asarray(covariances / covariances[0])


def unbiased_filter(observed: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The taps for noise whose residuals have the `observed` lagged sums.

    A fit takes slow noise out of the residuals. `expected` takes the noise's autocovariances to the residuals' sums
    (Worsley et al. 2002, doi 10.1006/nimg.2001.0933). The lags beyond the model's order follow from the model, and so
    are found in turns.
    """
    known = len(observed)
    undo = np.linalg.pinv(expected[:, :known])
    without_tail = undo @ observed
    from_tail = undo @ expected[:, known:]
    least = _LEAST_FLOOR * max(_floor_of(observed), 0) / expected[0, 0]
    taps = _filter_with_floor(without_tail, least)
    for _ in range(_CORRECTIONS):
        tail = from_tail @ correlations_of(taps, expected.shape[1])[known:]
        taps = _filter_with_floor(without_tail - tail * without_tail[0] / max(1 + tail[0], 0.1), least)
    return taps


def _floor_of(covariances: np.ndarray) -> float:
    """The variance of the most white noise that these autocovariances can hold. It is negative if no noise has them."""
    lags = np.arange(len(covariances))
    return float(np.linalg.eigvalsh(covariances[np.abs(lags[:, None] - lags)])[0])


def _filter_with_floor(covariances: np.ndarray, least: float) -> np.ndarray:
    """Beside strong breathing or a pulse, the correction can leave less white noise than `least`, or less than none.

    The shortfall shows how far it errs, so the floor is put as far above `least`.
    """
    raised = covariances.copy()
    raised[0] += 2 * max(least - _floor_of(covariances), 0)
    return np.asarray(whitening_filter(raised / raised[0])[0])


def waves_at(frequencies: np.ndarray, order: int) -> np.ndarray:
    """The cosines, and below them the sines, that take a filter's taps to its response. Frequencies are per volume."""
    phases = 2 * np.pi * np.outer(frequencies, np.arange(order + 1))
    return np.vstack([np.cos(phases), np.sin(phases)])


def spectrum(correlations: Array, waves: Array) -> Array:
    """The power, at the frequencies of `waves_at`, of the model with these autocorrelations."""
    taps, variance = whitening_filter(correlations)
    response = waves @ taps
    response *= response
    return variance / (response[: len(waves) // 2] + response[len(waves) // 2 :])
