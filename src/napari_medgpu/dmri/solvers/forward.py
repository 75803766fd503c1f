"""A model's signal without derivatives: predictions, costs and grid search.

A solver keeps its best in an array whose rows are a state, its sum of squares, and whether it converged. A voxel's
signal is divided by its scale, and skipped if that is not positive.
"""

import itertools
import math
from collections.abc import Collection

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.solvers.batches import Batch
from napari_medgpu.dmri.solvers.problem import Problem, cpu_kernels, cuda_source
from napari_medgpu.errors import MedGPUError

BLOCK = 64
_MOST_POINTS = 100_000


def unsolved(start: Array) -> Array:
    """A best that anything finite improves on."""
    best = compute.array_module(start).zeros((len(start) + 2, start.shape[1]), np.float32)
    best[:-2] = start
    best[-2] = np.inf
    return best


def grid_of(layout: Layout, given: Collection[str]) -> np.ndarray | None:
    """(points, rows): every combination of the parameters' grids, and NaN where a voxel keeps its own start."""
    grids = [[] if item.name in given else [value / item.size for value in item.grid] for item in layout.parameters]
    if not any(grids):
        return None
    grids = [grid or [math.nan] for grid in grids] + [[math.nan]] * (3 * len(layout.axes))
    if (count := math.prod(map(len, grids))) > _MOST_POINTS:
        raise MedGPUError(f"The grids of {layout.name} make {count:,} points. Thin them to {_MOST_POINTS:,} or fewer.")
    return np.array(list(itertools.product(*grids)), np.float32)


class Forward:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._backend = problem.backend
        if self._backend.is_gpu:
            self._gpu = self._backend.load(cuda_source(problem.code, "forward"))
        else:
            self._cpu = cpu_kernels(problem.code, "forward")

    def predict(self, states: Array) -> Array:
        """(measurements, voxels), in units of the voxels' scales."""
        problem = self._problem
        voxels = states.shape[1]
        signals = self._backend.empty((problem.measurements, voxels))
        if self._backend.is_gpu:
            grid = compute.blocks(voxels, BLOCK)
            self._gpu.launch("predict", grid, BLOCK, problem.table, problem.measurements, voxels, states, signals)
        else:
            self._cpu.predict(problem.table, states, signals, np.empty_like(problem.table[0]))
        return signals

    def cost(self, batch: Batch, scales: Array, states: Array) -> Array:
        best = unsolved(states)
        own = self._backend.xp.full((1, len(states)), np.nan, np.float32)
        self._search(batch, scales, own, False, False, states, best)
        return best[-2]

    def search(self, batch: Batch, scales: Array, points: Array, start: Array, best: Array) -> None:
        """Improve `best` with each point that meets the constraints. A free s0 is solved for at each."""
        for part in compute.spans(len(points), self._problem.repeats_per_launch(batch.voxels)):
            self._search(batch, scales, points[part], "s0" not in self._problem.fixed, True, start, best)
            batch.report(0)

    def _search(
        self, batch: Batch, scales: Array, points: Array, fits_s0: bool, constrained: bool, start: Array, best: Array
    ) -> None:
        inputs = (batch.signals, scales, self._problem.table, points)
        if not self._backend.is_gpu:
            self._cpu.search(*inputs, fits_s0, constrained, start, best, np.empty_like(self._problem.table[0]))
            return
        self._gpu.launch(
            "search", compute.blocks(batch.voxels, BLOCK), BLOCK,
            *inputs, len(points), fits_s0, constrained, batch.measurements, batch.voxels, start, best,
        )  # fmt: skip
