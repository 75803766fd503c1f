"""The hot loops of a permutation test, which each device provides. Maps are (shuffles, voxels) float32 arrays."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.stats.permutation.grid import Grid, Levels, Residual


class Loops(Protocol):
    def prepare_sweep(self, vectors: int) -> bool:
        """Get `sweep` ready for bases of so many vectors. Returns whether it takes them."""

    def bytes_per_map(self, grid: Grid) -> int:
        """The working memory that `cluster_maxima` and `tfce` take for each map."""

    def statistics(
        self, products: Array, residual: Residual, two_sided: bool, bar: Array, counts: Array, maps: Array, first: int
    ) -> None:
        """Turn (shuffles, vectors, width) products into the columns of `maps` from `first` on.

        Adds to each of those voxels' `counts` the shuffles whose statistic, or its magnitude, reaches its `bar`.
        The products may be overwritten.
        """

    def sweep(
        self,
        rows: np.ndarray,
        unit: Array,
        residual: Residual,
        two_sided: bool,
        bar: Array,
        counts: Array,
        maps: Array | None,
    ) -> Callable[[], np.ndarray]:
        """The products of the shuffled bases `rows` with all the `unit` residuals, and their `statistics`.

        What it returns gives the `peaks`, and waits for them in any thread.
        It knows no Welch's F, and no moved weights.
        """

    def peaks(self, maps: Array, side: int) -> Array:
        """The voxel of each map's largest value times `side`, or of its largest magnitude if `side` is 0."""

    def cluster_maxima(self, maps: Array, side: int, threshold: float, grid: Grid) -> np.ndarray:
        """(shuffles, 2): the most voxels, and the largest sum, of any cluster where `side * map > threshold`."""

    def tfce(self, maps: Array, side: int, levels: Levels, grid: Grid, *, whole: bool) -> Array:
        """The largest TFCE score of each `side * map`, or the `whole` maps of scores, for a step of 1."""


def loops_for(backend: Backend) -> Loops:
    if backend.is_gpu:
        from napari_medgpu.stats.permutation.loops_cuda import CudaLoops

        return CudaLoops(backend)
    from napari_medgpu.stats.permutation.loops_cpu import CpuLoops

    return CpuLoops()
