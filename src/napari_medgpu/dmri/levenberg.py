"""Least squares for any generated model, by Levenberg-Marquardt with bounds.

The damping is the same for every unknown, since all are about 1, and follows the ratio of the fall in cost to the
fall that was promised (Nielsen's rule). A parameter that a step would carry past a bound is held there while the
step is solved again for the others, and is let go as soon as the slope points inward. So a bound is reached exactly
and can be left, which a change of variable allows only in the limit.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend
from napari_medgpu.dmri import code_cache
from napari_medgpu.dmri.batches import Batch, whole_vectors
from napari_medgpu.dmri.model_code import ModelCode
from napari_medgpu.dmri.protocol import Protocol

LANES = 4
"""GPU threads that share a voxel: 1, 2, 4, 8, 16 or 32."""
BLOCK = 64


class Rules(NamedTuple):
    """Damping and `absolute_gain` are per measurement, for signals whose largest value is 1."""

    first_damping: float = 1e-3
    least_damping: float = 1e-10
    relative_gain: float = 1e-7
    """A fit has converged when a step promises less than this share of the cost, plus `absolute_gain`."""
    absolute_gain: float = 1e-14
    most_steps: float = 200.0


RULES = Rules()


@dataclass(frozen=True)
class Solution:
    """Arrays over a batch's voxels. They mean nothing where a voxel was skipped."""

    parameters: dict[str, Array]
    axes: Array
    """(axis, 3, voxel)"""
    cost: Array
    converged: Array
    at_bound: Array


def cuda_source(code: ModelCode) -> str:
    return code.cuda + compute.read_source(Path(__file__).with_suffix(".cu"))


def compile_for_cpu(code: ModelCode) -> None:
    code_cache.cpu_kernels("levenberg_cpu", code.numba)


class Solver:
    """One model and one protocol on one device."""

    def __init__(self, backend: Backend, code: ModelCode, protocol: Protocol) -> None:
        self._backend, self._names = backend, code.names
        self._bounds = backend.upload(np.array([code.lower, code.upper], np.float32))
        table = code.tabulate(protocol.b, protocol.vectors)
        if backend.is_gpu:
            quads = np.pad(table, ((0, -len(table) % 4), (0, 0))).reshape(-1, 4, len(protocol.b))
            self._table = backend.upload(quads.transpose(0, 2, 1))
            self._gpu = backend.load(cuda_source(code), LANES=LANES)
        else:
            self._table = whole_vectors(table)
            self._cpu = code_cache.cpu_kernels("levenberg_cpu", code.numba)

    def best_of(self, batch: Batch, scales: Array, starts: Iterable[Array]) -> Solution:
        """Descend from each start, and keep each voxel's lowest end.

        A start is (rows, voxels): the parameters, then x, y and z of each axis. A voxel's signal is divided by its
        scale, and skipped if that is not positive.
        """
        best = None
        for start in starts:
            if best is None:
                best = self._backend.xp.zeros((len(start) + 2, batch.voxels), np.float32)  # then cost and convergence
                best[-2] = np.inf
            self._descend(batch, scales, start, best)
        assert best is not None
        values = best[: len(self._names)]
        at_bound = (values <= self._bounds[0, :, None]) | (values >= self._bounds[1, :, None])
        return Solution(
            parameters={name: values[row] for row, name in enumerate(self._names)},
            axes=best[len(self._names) : -2].reshape(-1, 3, batch.voxels),
            cost=self._backend.xp.where(scales > 0, best[-2], np.float32(0)),
            converged=best[-1] > 0,
            at_bound=at_bound.any(axis=0),
        )

    def _descend(self, batch: Batch, scales: Array, start: Array, best: Array) -> None:
        if not self._backend.is_gpu:
            self._cpu.descend(batch.signals, scales, self._table, self._bounds, tuple(RULES), start, best)
            return
        rules = np.array([tuple(RULES)], [(name, np.float32) for name in Rules._fields])
        self._gpu.launch(
            "descend", compute.blocks(batch.voxels * LANES, BLOCK), BLOCK,
            batch.signals, scales, self._table, self._bounds, rules, batch.measurements, batch.voxels, start, best,
        )  # fmt: skip
