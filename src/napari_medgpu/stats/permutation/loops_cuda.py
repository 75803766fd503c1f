"""The loops of a permutation test on a GPU."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source
from napari_medgpu.stats.glm import LEAST_RSS
from napari_medgpu.stats.permutation.grid import LEVELS, NO_RANK, Grid, Levels, Residual

_THREADS = 256
_RUN = 16
_SPATIAL_THREADS = 512
_WORK_INTS = 7  # for each voxel of each map: a node of up to 16 bytes, and three lists
_MASS_UNIT = 2.0**-20


class CudaLoops:
    """See `loops.Loops`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._voxelwise = self._load("voxelwise.cu", THREADS=_THREADS, RUN=_RUN)

    def bytes_per_map(self, grid: Grid) -> int:
        return 4 * (grid.cells + _WORK_INTS * len(grid.places) + 1)

    def statistics(
        self, products: Array, residual: Residual, two_sided: bool, bar: Array, counts: Array, maps: Array, first: int
    ) -> None:
        shuffles, _, width = products.shape
        model = residual.model
        launch = (blocks(width, _THREADS), blocks(shuffles, _RUN)), _THREADS
        inputs = products, *products.shape, residual.totals, len(residual.totals), residual.signs
        outputs = bar, counts, maps, maps.shape[1], first
        if residual.groups:
            kernels = self._load(
                "welch.cu", THREADS=_THREADS, RUN=_RUN, RANK=model.rank, GROUPS=len(residual.groups[0])
            )
            kernels.launch("welch_f", *launch, *inputs, *residual.groups, model.df, LEAST_RSS[4], *outputs)
        else:
            options = model.rank * model.is_f, model.df, LEAST_RSS[4], two_sided
            self._voxelwise.launch("statistics", *launch, *inputs, *options, *outputs)

    def peaks(self, maps: Array, side: int) -> Array:
        out = self._backend.empty(len(maps), np.int32)
        self._voxelwise.launch("peaks", len(maps), _THREADS, maps, maps.shape[1], side, out)
        return out

    def cluster_maxima(self, maps: Array, side: int, threshold: float, grid: Grid) -> np.ndarray:
        maxima = self._backend.xp.zeros((len(maps), 2), np.uint64)
        arguments = maps, maps.shape[1], side, threshold, *self._workspace(maps, grid), _MASS_UNIT, maxima
        self._spatial(grid, False).launch("cluster_maxima", len(maps), _SPATIAL_THREADS, *arguments)
        return self._backend.download(maxima) * (1, _MASS_UNIT)

    def tfce(self, maps: Array, side: int, levels: Levels, grid: Grid, *, whole: bool) -> Array:
        out = self._backend.xp.zeros(maps.shape if whole else len(maps), np.float32)
        self._spatial(grid, whole).launch(
            "tfce",
            len(maps),
            _SPATIAL_THREADS,
            *(maps, maps.shape[1], side, levels.per_step, levels.rounding, levels.below, levels.extent_power),
            *(*self._workspace(maps, grid), out),
        )
        return out

    def _workspace(self, maps: Array, grid: Grid) -> tuple[object, ...]:
        ranks = self._backend.xp.full((len(maps), grid.cells), NO_RANK, np.int32)
        size = 2 * blocks(_WORK_INTS * maps.shape[1], 2)  # even, so that each map's 64-bit values are aligned
        return grid.places, grid.offsets, grid.cells, ranks, self._backend.empty((len(maps), size), np.int32), size

    def _spatial(self, grid: Grid, whole: bool) -> Kernels:
        return self._load(
            "spatial.cu", THREADS=_SPATIAL_THREADS, NEIGHBOURS=len(grid.offsets), LEVELS=LEVELS, WHOLE_MAPS=whole
        )

    def _load(self, name: str, **defines: int) -> Kernels:
        return self._backend.load(read_source(Path(__file__).with_name(name)), **defines)
