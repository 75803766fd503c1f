"""The two kinds of constrained deconvolution.

Signals are (measurements, voxels). Solutions have the FOD's coefficients, and then a row for each isotropic tissue.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.compute.rows import blocks_of
from napari_medgpu.core import harmonics
from napari_medgpu.dmri.deconvolution.systems import CONSTRAINED_AXES, Systems

_MOST_ROUNDS = 50
_STARTING_ORDER = 4
_PENALTY = 50  # times the response's first coefficient, over the number of axes, as MRtrix weighs it
_RIDGE = 2e-4  # of the first coefficient's own weight, as in MRtrix
_LEAST_RIDGE = 1e-10
_GAP = 1e-10  # of the signal's sum of squares
_TO_THE_EDGE = 0.99


class Solver(Protocol):
    bytes_per_voxel: int

    def __call__(self, signals: Array) -> Array: ...


def fibre_design(vectors: np.ndarray, responses: np.ndarray, order: int) -> np.ndarray:
    """(measurements, coefficients): the signal of an FOD, given each measurement's vector and row of the response."""
    degrees = harmonics.degrees(order)
    return np.asarray(
        harmonics.basis(vectors, order) * responses[:, degrees // 2] * np.sqrt(4 * np.pi / (2 * degrees + 1))
    )


class OneShell:
    """One tissue on one shell: the negative lobes are penalised until they stay where they are (Tournier 2007)."""

    def __init__(self, backend: Backend, vectors: np.ndarray, response: np.ndarray, order: int) -> None:
        design = fibre_design(vectors, response[None], order) / response[0]
        normal = design.T @ design
        normal += _RIDGE * normal[0, 0] * np.eye(len(normal))
        amplitudes = harmonics.basis_on_axes(CONSTRAINED_AXES, order)
        # With few directions, the start must be of a lower order, or it would be noise.
        low = next(own for own in range(min(order, _STARTING_ORDER), -1, -2) if _is_determined(vectors, own))
        count = harmonics.coefficient_count(low)
        self._start = backend.upload(amplitudes[:, :count] @ np.linalg.pinv(design[:, :count]), np.float32)
        self._sides = backend.upload(design.T / response[0], np.float32)
        self._amplitudes = backend.upload(amplitudes, np.float32)
        self._systems = Systems(backend, normal, order, np.float32, scale=_PENALTY / CONSTRAINED_AXES)
        self.bytes_per_voxel = 20 * CONSTRAINED_AXES

    def __call__(self, signals: Array) -> Array:
        first = signals.T @ self._start.T
        return self._systems.penalised(first, self._amplitudes, self._sides @ signals, _MOST_ROUNDS)


class SeveralShells:
    """Least squares with no negative amplitude or tissue (Jeurissen 2014), by Mehrotra's interior-point method.

    It is in float64: a response's highest order weighs a millionth of its lowest in the normal equations.
    """

    def __init__(self, backend: Backend, vectors: np.ndarray, responses: Sequence[np.ndarray], order: int) -> None:
        """Each of `responses` has a row for each measurement. The first is the fibres', and the rest are isotropic."""
        self._xp = backend.xp
        self._minimised = self._on_gpu if backend.is_gpu else self._on_cpu
        design = np.column_stack([fibre_design(vectors, responses[0], order), *(own[:, 0] for own in responses[1:])])
        count = harmonics.coefficient_count(order)
        tissues = [0, *range(count, design.shape[1])]
        sizes = np.full(design.shape[1], np.linalg.norm(design[:, 0]))
        sizes[tissues] = np.linalg.norm(design[:, tissues], axis=0)
        design /= sizes
        constraints = np.zeros((CONSTRAINED_AXES + len(tissues) - 1, design.shape[1]))
        constraints[:CONSTRAINED_AXES, :count] = harmonics.basis_on_axes(CONSTRAINED_AXES, order)
        constraints[CONSTRAINED_AXES:, count:] = np.eye(len(tissues) - 1)
        normal = design.T @ design + _LEAST_RIDGE * np.eye(design.shape[1])
        self._start = backend.upload(np.isin(np.arange(len(sizes)), tissues)[:, None] / len(tissues))
        self._sizes = backend.upload(sizes[:, None])
        self._design = backend.upload(design)
        self._normal = backend.upload(normal)
        self._constraints = backend.upload(constraints)
        self._systems = Systems(backend, normal, order, np.float64)
        self.bytes_per_voxel = 4 * normal.size + 100 * len(constraints)

    def __call__(self, signals: Array) -> Array:
        xp = self._xp
        signals = signals.astype(np.float64)
        lengths = xp.sqrt((signals * signals).sum(axis=0))
        sides = self._design.T @ signals / xp.maximum(lengths, 1e-300)
        return (self._minimised(sides) * lengths / self._sizes).astype(np.float32)

    def _starts(self, voxels: int) -> tuple[Array, Array, Array]:
        x = self._xp.repeat(self._start, voxels, axis=1)
        slack = self._constraints @ x
        return x, slack, 0.01 / len(slack) / slack

    def _on_cpu(self, sides: np.ndarray) -> np.ndarray:
        from napari_medgpu.dmri.deconvolution.interior_cpu import minimise

        solutions = sides.copy(order="C")
        constraints, unknowns = self._constraints.shape
        matrices = self._normal, self._constraints, self._constraints.T.copy()
        state = blocks_of(np.float64, unknowns, unknowns, constraints, constraints, 1)
        room = blocks_of(np.float64, unknowns, unknowns, constraints, constraints, constraints)
        places = np.zeros((2, room[0].shape[1]), int)
        limits = _MOST_ROUNDS, _GAP, _TO_THE_EDGE
        minimise(self._systems.for_lanes(), matrices, self._starts(1), limits, solutions, places, state, room)
        return solutions

    def _on_gpu(self, sides: Array) -> Array:
        xp = self._xp
        solutions = xp.empty_like(sides)
        open_voxels = xp.arange(sides.shape[1])
        x, slack, duals = self._starts(sides.shape[1])
        for _ in range(_MOST_ROUNDS):
            x, slack, duals = self._step(sides, x, slack, duals)
            solutions[:, open_voxels] = x
            left = xp.flatnonzero((slack * duals).sum(axis=0) > _GAP)
            if not len(left):
                break
            if len(left) < len(open_voxels):
                open_voxels = open_voxels[left]
                sides, x, slack, duals = (array.take(left, axis=1) for array in (sides, x, slack, duals))
        return solutions

    def _step(self, sides: Array, x: Array, slack: Array, duals: Array) -> tuple[Array, Array, Array]:
        """Predict the step to the optimum, and correct it towards the central path. Changes are relative."""
        inverse = 1 / slack
        products = slack * duals
        gap = products.sum(axis=0)
        downhill = sides - self._normal @ x
        factors = self._systems.room_for_factors(len(gap))
        change = self._constraints @ self._systems.solve(duals * inverse, downhill, factors)
        change *= inverse  # and the duals would change by -1 - change
        share = 1 / self._xp.maximum(self._xp.maximum(-change.min(axis=0), 1 + change.max(axis=0)), 1)
        targets = change * (1 + change) * products
        left = self._xp.clip(1 - share - share * share * targets.sum(axis=0) / gap, 0, 1)
        targets += left**3 * gap / len(slack)
        targets *= inverse
        step = self._systems.solve_again(factors, downhill + self._constraints.T @ targets)
        change = self._constraints @ step
        change *= inverse
        dual_change = targets / duals
        dual_change -= change
        steepest = self._xp.maximum(-change.min(axis=0), 1 - dual_change.min(axis=0))
        share = _TO_THE_EDGE / self._xp.maximum(steepest, _TO_THE_EDGE)
        return x + share * step, slack * (1 + share * change), duals * ((1 - share) + share * dual_change)


def _is_determined(vectors: np.ndarray, order: int) -> bool:
    values = harmonics.basis(vectors, order)
    return bool(np.linalg.matrix_rank(values, rtol=0.01) == values.shape[1])
