"""The magnitude of a complex signal with Gaussian noise, as in MRI.

Signals and means are in units of sigma, the standard deviation of the real and of the imaginary part.
"""

import math
from functools import cache

import numpy as np

from napari_medgpu.compute import Array, array_module

FLOOR = math.sqrt(math.pi / 2)
"""The mean where there is no signal."""

_ANGLES = 256  # exact to rounding, for signals up to 100
_STEPS = 512
_KNEE = 4.0  # the squared signal that lies halfway along the steps


@cache
def _table() -> tuple[np.ndarray, np.ndarray]:
    """Signals, and the mean magnitude of each."""
    signal = np.concatenate([np.linspace(0.02, 6, 300), np.geomspace(6.1, 100, 40)])
    return signal, _exact_mean(signal)


def _exact_mean(signals: np.ndarray) -> np.ndarray:
    """FLOOR e^-x ((1 + 2x) I0(x) + 2x I1(x)), with the Bessel functions as means over a half circle."""
    x = signals[:, None] ** 2 / 4
    cosines = np.cos((np.arange(_ANGLES) + 0.5) * np.pi / _ANGLES)
    return np.asarray(FLOOR * (np.exp(x * (cosines - 1)) * (1 + 2 * x * (1 + cosines))).mean(axis=1))


def mean(signals: Array) -> Array:
    """The mean magnitudes of these signals."""
    xp = array_module(signals)
    starts, rises = map(xp.asarray, _excesses())
    squares = signals * signals
    places = xp.fmin(_STEPS * _KNEE / (_KNEE + squares), _STEPS)  # NaN too gets a place
    steps = places.astype(np.intp)
    return xp.sqrt(squares + starts.take(steps) + rises.take(steps) * (places - steps))


@cache
def _excesses() -> tuple[np.ndarray, np.ndarray]:
    """mean² - signal², and its rise to the next, in even steps from an endless signal to none. They need no search."""
    squares = _KNEE * (_STEPS / np.arange(1, _STEPS + 1) - 1)
    excesses = np.append(1.0, _exact_mean(np.sqrt(squares)) ** 2 - squares)
    return excesses, np.diff(excesses, append=excesses[-1])


def variance(means: Array) -> Array:
    """The variance of magnitudes that have these means."""
    xp = array_module(means)
    signal, mean = _table()
    return xp.asarray(xp.interp(means, xp.asarray(mean), xp.asarray(signal**2 + 2 - mean**2)))


@cache
def polynomial() -> list[float]:
    """p, highest power first and with p(0) = 1, such that signal² = mean² (1 - t) p(t) for t = (FLOOR / mean)²."""
    signal, mean = _table()
    t = (FLOOR / mean) ** 2
    return [*np.polyfit(t, ((signal / mean) ** 2 / (1 - t) - 1) / t, 4).tolist(), 1.0]


def remove_floor(means: Array, sigma: Array | float, t: Array, factor: Array) -> None:
    """Replace mean magnitudes, in the image's units, by the signals that give them. `t` and `factor` are scratch."""
    xp = array_module(means)
    xp.maximum(means, FLOOR * sigma, out=means)
    xp.divide(FLOOR * sigma, means, out=t)
    t *= t
    factor.fill(polynomial()[0])
    for coefficient in polynomial()[1:]:
        factor *= t
        factor += coefficient
    factor *= xp.subtract(1, t, out=t)
    means *= xp.sqrt(factor, out=factor)
