"""Least squares for any generated model, by Levenberg-Marquardt with bounds.

The damping is the same for every unknown, since all are about 1, and follows the ratio of the fall in cost to the
fall that was promised (Nielsen's rule). A parameter that a step would carry past a bound is held there while the
step is solved again for the others, and is let go as soon as the slope points inward. So a bound is reached exactly
and can be left, which a change of variable allows only in the limit.

A constraint is a steep penalty that begins just inside it, so that a fit slides along it and still ends inside. Where
the data pull it across even so, `enforce` goes on with a steeper one.
"""

from typing import Any, NamedTuple

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array
from napari_medgpu.dmri.solvers.batches import Batch
from napari_medgpu.dmri.solvers.forward import unsolved
from napari_medgpu.dmri.solvers.problem import Problem, cpu_kernels, cuda_source, lanes_within

MEASUREMENTS_PER_LANE = 25
"""The fastest, as measured in docs/benchmarks.md."""
BLOCK = 64


class Rules(NamedTuple):
    """Damping and `absolute_gain` are per measurement, for signals whose largest value is 1."""

    first_damping: float = 1e-3
    least_damping: float = 1e-10
    relative_gain: float = 1e-7
    """A fit has converged when a step promises less than this share of the cost, plus `absolute_gain`."""
    absolute_gain: float = 1e-14
    most_steps: float = 200.0
    margin: float = 2e-4
    """The distance from a constraint at which its penalty begins."""
    stiffness: float = 300.0
    """Per measurement, the penalty for a distance of 1."""


RULES = Rules()
_NEAR_DAMPING = 1e-5  # for a start that is all but the end
_STIFFER = (10, 100, 1000)


def lanes_for(measurements: int) -> int:
    return lanes_within(measurements, MEASUREMENTS_PER_LANE)


class Solver:
    def __init__(self, problem: Problem, *, refines: bool = False) -> None:
        self._backend = problem.backend
        self._table = problem.table
        self._code = problem.code
        freedoms = problem.layout.freedoms
        bounds = np.tile([[-np.inf], [np.inf]], len(freedoms))
        bounds[:, : problem.bounds.shape[1]] = problem.bounds
        # With its bounds the wrong way round, an unknown is at the one that its slope points to, and so is held.
        bounds[:, [name in problem.fixed for name in freedoms]] = [[np.inf], [-np.inf]]
        self._bounds = self._backend.upload(bounds, np.float32)
        if self._backend.is_gpu:
            self._lanes = lanes_for(problem.measurements)
            self._gpu = self._backend.load(cuda_source(problem.code, "levenberg"), LANES=self._lanes)
            if refines:
                self._refining = self._backend.load(cuda_source(problem.code, "rician"), LANES=self._lanes)
        else:
            self._cpu = cpu_kernels(problem.code, "levenberg")

    def descend(self, batch: Batch, scales: Array, start: Array, best: Array) -> None:
        """Improve `best` (see forward.py) from a start. Its last row becomes 2 for convergence at a constraint."""
        self._descend(batch, scales, start, best, RULES)

    def enforce(self, batch: Batch, scales: Array, best: Array, start: Array) -> None:
        """Bring the states of `best` that break a constraint inside it.

        A state that went far outside can come back to a poor minimum, so `start` gets a second, stiffer descent.
        """
        xp = self._backend.xp
        for factor in _STIFFER:
            limits = self._code.on_arrays.limits(xp, best)
            if not limits or not (is_outside := (xp.stack(limits) < 0).any(axis=0) & (scales > 0)).any():
                return
            found = unsolved(best[:-2])
            rules = RULES._replace(stiffness=factor * RULES.stiffness)
            wanted = xp.where(is_outside, scales, np.float32(-1))
            self._descend(batch, wanted, best[:-2], found, rules)
            if factor == _STIFFER[0]:
                self._descend(batch, wanted, start, found, rules)
            best[...] = xp.where(is_outside, found, best)

    def refine(self, batch: Batch, scales: Array, floors: Array, best: Array, rounds: Any) -> tuple[Array, Array]:
        """Take `best` through the `Rounds` of rician.py. Return the signals as last adjusted, and the variances."""
        adjusted = batch.signals.copy()
        variances = self._backend.xp.ones(batch.voxels, np.float32)
        rules = RULES._replace(first_damping=_NEAR_DAMPING)
        inputs = (batch.signals, scales, floors, self._table, self._bounds)
        outputs = (best.copy(), best, adjusted, variances)
        if self._backend.is_gpu:
            self._refining.launch(
                "refine", compute.blocks(batch.voxels * self._lanes, BLOCK), BLOCK,
                *inputs, _packed(rules), _packed(rounds), batch.measurements, batch.voxels, *outputs,
            )  # fmt: skip
        else:
            self._cpu.refine(
                *inputs, tuple(rules), tuple(rounds), *outputs, *np.zeros((2, self._table.shape[1]), np.float32)
            )
        return adjusted, variances

    def _descend(self, batch: Batch, scales: Array, start: Array, best: Array, rules: Rules) -> None:
        if not self._backend.is_gpu:
            values = np.zeros_like(self._table[0])
            self._cpu.descend(batch.signals, scales, self._table, self._bounds, tuple(rules), start, best, values)
            return
        self._gpu.launch(
            "descend", compute.blocks(batch.voxels * self._lanes, BLOCK), BLOCK,
            batch.signals, scales, self._table, self._bounds, _packed(rules),
            batch.measurements, batch.voxels, start, best,
        )  # fmt: skip


def _packed(numbers: Any) -> np.ndarray:
    """A named tuple as a kernel's struct of floats."""
    return np.array([tuple(numbers)], [(name, np.float32) for name in numbers._fields])
