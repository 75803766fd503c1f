"""The likeliest settings of a covariance matrix, by damped Fisher scoring within bounds."""

from collections.abc import Callable

import numpy as np

_MOST_TRIALS = 40
_NUDGE = 1e-5  # of a setting, for the covariance's slope
_FIRST_DAMPING = 1e-3
_LONGEST_STEP = 2.0
_LEAST_GAIN = 1e-5


def likeliest(
    covariance: Callable[[np.ndarray], np.ndarray], moments: np.ndarray, start: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """For Gaussian values whose mean products are `moments`. `bounds` has each setting's least and most."""
    least, most = bounds.T
    settings, damping = start, _FIRST_DAMPING
    cost = cost_of(covariance(settings), moments)
    slopes, information = _equations(covariance, moments, settings)
    for _ in range(_MOST_TRIALS):
        is_free = np.where(slopes > 0, settings > least, settings < most)
        step = np.linalg.solve(
            information * np.outer(is_free, is_free) + damping * np.eye(len(start)), slopes * is_free
        )
        trial = np.clip(settings - step / max(1, abs(step).max() / _LONGEST_STEP), least, most)
        gain = cost - cost_of(covariance(trial), moments)
        if not gain >= 0:
            damping *= 10
            continue
        settings, cost, damping = trial, cost - gain, damping / 3
        if gain < _LEAST_GAIN:
            break
        slopes, information = _equations(covariance, moments, settings)
    return settings


def cost_of(covariance: np.ndarray, moments: np.ndarray) -> float:
    """Twice the negative log likelihood of a value, less a constant."""
    return float(np.trace(np.linalg.solve(covariance, moments)) + np.linalg.slogdet(covariance)[1]) / len(moments)


def _equations(
    covariance: Callable[[np.ndarray], np.ndarray], moments: np.ndarray, settings: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The cost's slopes, and its expected curvatures."""
    matrix = covariance(settings)
    precision = np.linalg.inv(matrix)
    changes = np.array([covariance(settings + nudge) - matrix for nudge in _NUDGE * np.eye(len(settings))])
    relative = precision @ changes / _NUDGE
    slopes = np.einsum("sij,ji->s", relative, np.eye(len(matrix)) - precision @ moments)
    return slopes / len(matrix), np.tensordot(relative, relative, ([1, 2], [2, 1])) / len(matrix)
