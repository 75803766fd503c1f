"""Fits of a signal whose logarithm is linear in the unknowns, as array code in float64.

Signals are (voxel, measurement) in units of each voxel's peak, and solutions are (voxel, unknown).
"""

from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.dmri.solvers.criteria import LEAST_VARIANCE
from napari_medgpu.dmri.solvers.tensor import HIGHEST_LOG
from napari_medgpu.filters import rician

_RIDGE = 1e-13  # of the diagonal; it keeps a voxel whose weights vanish from being singular
_LEAST_LOG = -40  # of a signal over its voxel's largest, so that no weight is 0
_ROUNDS = 6  # more would only move signals that are far below the floor, and follow the noise there
_DAMPING = 0.02  # a measurement holds its signal in place as if that were at least 0.14 sigma


class Fit(NamedTuple):
    solution: Array
    cost: Array
    """The sum of squares of the measured values less those that are expected."""
    sigma: Array


class LogLinear:
    """One design on one device."""

    def __init__(self, backend: Backend, design: np.ndarray, constraints: np.ndarray) -> None:
        """In `refined`, each row of `constraints` times the solution should not be below 0.

        One that is costs as much as an error of that size in the logarithm of the voxel's largest signal.
        """
        self._unknowns = design.shape[1]
        self.freedom = max(len(design) - self._unknowns, 1)
        rows = np.vstack([design, constraints])
        products = rows[:, :, None] * rows[:, None] * (1 + _RIDGE * np.eye(self._unknowns))
        self._rows = backend.upload(rows)
        self._design = self._rows[: len(design)]
        self._constraints = self._rows[len(design) :]
        self._inverse = backend.upload(np.linalg.pinv(design).T)
        self._products = backend.upload(products.reshape(len(rows), -1))

    def predict(self, solution: Array) -> Array:
        xp = array_module(solution)
        return xp.exp(xp.clip(solution @ self._design.T, _LEAST_LOG, HIGHEST_LOG))

    def weighted(self, signals: Array) -> Fit:
        """By the two passes that tensor.py describes."""
        xp = array_module(signals)
        least = xp.where(signals > 0, signals, 1).min(axis=1, keepdims=True)
        logs = xp.log(xp.maximum(signals, least))
        predicted = logs @ self._inverse @ self._design.T
        weights = xp.exp(2 * xp.maximum(predicted - predicted.max(axis=1, keepdims=True), _LEAST_LOG))
        solution = self._solve(weights, weights * logs)
        cost = _squares(signals - self.predict(solution))
        return Fit(solution, cost, xp.sqrt(cost / self.freedom))

    def refined(self, signals: Array, start: Fit, floor_sigma: Array | None) -> Fit:
        """Constrained least squares of the Rician mean, by Gauss-Newton.

        A `floor_sigma` of 0 is no floor. Without one, the scatter gives it.
        """
        xp = array_module(signals)
        sigma = xp.maximum(start.sigma if floor_sigma is None else floor_sigma, LEAST_VARIANCE**0.5)
        solution = start.solution
        reach = xp.ones(len(signals))
        for _ in range(_ROUNDS):
            fitted, means = self._in_sigmas(solution, sigma)
            measured = signals / sigma[:, None]
            slopes = fitted * fitted / means  # of the mean by the log signal, to within a quarter
            breaches = self._breaches(solution)
            stiffness = 1 / (sigma * sigma)
            weights = xp.hstack([slopes * slopes + _DAMPING, (breaches < 0) * stiffness[:, None]])
            step = self._solve(weights, xp.hstack([slopes * (measured - means), -breaches * stiffness[:, None]]))
            trial = solution + reach[:, None] * step
            before = _squares(measured - means)
            after = _squares(measured - self._in_sigmas(trial, sigma)[1])
            is_better = after - before < stiffness * (_squares(breaches) - _squares(self._breaches(trial)))
            solution = xp.where(is_better[:, None], trial, solution)
            reach = xp.where(is_better, 1, reach / 4)
            cost = xp.where(is_better, after, before) * sigma * sigma
            if floor_sigma is None:
                relative_variance = (2 + fitted * fitted - means * means).mean(axis=1)
                variance = cost / (self.freedom * xp.clip(relative_variance, 2 - rician.FLOOR**2, 1))
                sigma = xp.sqrt(xp.maximum(variance, LEAST_VARIANCE))
        return Fit(solution, cost, sigma)

    def _breaches(self, solution: Array) -> Array:
        return array_module(solution).minimum(solution @ self._constraints.T, 0)

    def _in_sigmas(self, solution: Array, sigma: Array) -> tuple[Array, Array]:
        """The signals, and their mean magnitudes."""
        fitted = self.predict(solution) / sigma[:, None]
        return fitted, rician.mean(fitted)

    def _solve(self, weights: Array, weighted_values: Array) -> Array:
        """There is a column for each measurement, and may be one for each constraint after those."""
        count = weights.shape[1]
        normal = (weights @ self._products[:count]).reshape(-1, self._unknowns, self._unknowns)
        right = weighted_values @ self._rows[:count]
        return array_module(normal).linalg.solve(normal, right[:, :, None])[:, :, 0]


def _squares(values: Array) -> Array:
    return (values * values).sum(axis=1)
