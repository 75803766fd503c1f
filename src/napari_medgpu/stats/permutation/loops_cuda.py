"""The loops of a permutation test on a GPU."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source
from napari_medgpu.stats.glm import LEAST_RSS
from napari_medgpu.stats.permutation.grid import LEVELS, NO_RANK, Grid, Levels, Residual

_THREADS = 256
_RUN = 16
_SWEEP_WARPS = 4
_SWEPT_ROWS = 16  # of the shuffled bases, for each thread
_SWEPT_VOXELS = 4  # the same
_STAGED_MAPS = 32
_CLUSTER_THREADS = 512
_RESIDENT_THREADS = 2048  # of a multiprocessor, which TFCE's blocks share out so that all maps run at once
_VOXELS_PER_THREAD = 128  # the fewest there: a level has only a small part of them
_CHUNK = 4096  # voxels of a map, for a block that finds their basins
_CLUSTER_INTS = 5  # for each voxel of each map: a mass of two, and three lists
_TFCE_INTS = 7  # the same: an entry of two, a node of three, and two lists
_MASS_UNIT = 2.0**-20


class CudaLoops:
    """See `loops.Loops`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._voxelwise = self._load("voxelwise.cu", THREADS=_THREADS, RUN=_RUN)

    def prepare_sweep(self, vectors: int) -> bool:
        if vectors <= _SWEPT_ROWS:
            self._sweeping(vectors)
        return vectors <= _SWEPT_ROWS

    def bytes_per_map(self, grid: Grid) -> int:
        return 6 * grid.cells + 4 * (_TFCE_INTS * len(grid.places) + LEVELS + 3)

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
        shuffles, vectors, n = rows.shape
        run = _SWEPT_ROWS // vectors
        runs = blocks(shuffles, run)
        bases = np.zeros((runs, n, _SWEPT_ROWS), np.float32)
        for place in range(run):
            own = rows[place::run]
            bases[: len(own), :, place * vectors : (place + 1) * vectors] = own.transpose(0, 2, 1)
        peaks = self._backend.xp.zeros(shuffles, np.uint64)
        model = residual.model
        voxels = unit.shape[1]
        self._sweeping(vectors).launch(
            "sweep",
            blocks(runs, _SWEEP_WARPS) * blocks(voxels, 32 * _SWEPT_VOXELS),
            32 * _SWEEP_WARPS,
            *(self._backend.upload(bases), shuffles, n, unit, voxels, residual.totals, residual.signs),
            *(model.rank * model.is_f, model.df, LEAST_RSS[4], two_sided, bar, counts, maps, peaks),
        )
        found = self._backend.download_later(peaks)
        return lambda: (~found()).astype(np.uint32).astype(np.intp)

    def peaks(self, maps: Array, side: int) -> Array:
        out = self._backend.empty(len(maps), np.int32)
        self._voxelwise.launch("peaks", len(maps), _THREADS, maps, maps.shape[1], side, out)
        return out

    def cluster_maxima(self, maps: Array, side: int, threshold: float, grid: Grid) -> np.ndarray:
        xp = self._backend.xp
        maxima = xp.zeros((len(maps), 2), np.uint64)
        ranks = xp.full((len(maps), grid.cells), NO_RANK, np.int32)
        size = 2 * blocks(_CLUSTER_INTS * maps.shape[1], 2)  # even, so that each map's 64-bit values are aligned
        room = ranks, self._backend.empty((len(maps), size), np.int32), size
        arguments = maps, maps.shape[1], side, threshold, grid.places, grid.offsets, grid.cells, *room, _MASS_UNIT
        kernels = self._load("clusters.cu", THREADS=_CLUSTER_THREADS, NEIGHBOURS=len(grid.offsets))
        kernels.launch("cluster_maxima", len(maps), _CLUSTER_THREADS, *arguments, maxima)
        return self._backend.download(maxima) * (1, _MASS_UNIT)

    def tfce(self, maps: Array, side: int, levels: Levels, grid: Grid, *, whole: bool) -> Array:
        xp = self._backend.xp
        count, voxels = maps.shape
        sizes = {"NEIGHBOURS": len(grid.offsets), "LEVELS": LEVELS}
        kernels = self._load("basins.cu", THREADS=_THREADS, CHUNK=_CHUNK, **sizes)
        descents = [self._load("tfce.cu", WHOLE_MAPS=own, **sizes) for own in (False, True)]
        heights = xp.zeros((count, grid.cells), np.int16)
        basins = self._backend.empty((count, grid.cells), np.int32)
        stops = xp.zeros((count, LEVELS + 1), np.int32)
        n_basins = xp.zeros(count, np.int32)
        entries = self._backend.empty((count, voxels, 2), np.int32)
        owners = self._backend.empty((count, voxels), np.int32) if whole else None

        chunks = count * blocks(voxels, _CHUNK), _THREADS, grid.places, voxels, grid.cells, heights
        kernels.launch("set_levels", *chunks, maps, side, levels.per_step, levels.rounding, stops)
        kernels.launch("look_uphill", *chunks, grid.offsets, basins, n_basins, stops)
        kernels.launch("climb", *chunks, basins)
        kernels.launch("list_by_level", *chunks, grid.offsets, basins, stops, entries, owners)

        out = xp.zeros(maps.shape if whole else count, np.float32)
        nodes = self._backend.empty((count, voxels, 3 + whole), np.int32)
        lists = self._backend.empty((count, 2, voxels), np.int32)
        missed = self._backend.empty((count, voxels), np.float64) if whole else None
        landscape = voxels, grid.cells, heights, grid.offsets, basins, n_basins, stops, entries, owners
        arguments = *landscape, levels.below, levels.extent_power, nodes, lists, missed, out
        room = min(_RESIDENT_THREADS * self._backend.multiprocessors // count, voxels // _VOXELS_PER_THREAD)
        threads = next((size for size in (1024, 512, 256) if size <= room), 128)
        descents[whole].launch("tfce", count, threads, *arguments)
        return out

    def _sweeping(self, vectors: int) -> Kernels:
        sizes = {"THREADS": 32 * _SWEEP_WARPS, "ROWS": _SWEPT_ROWS, "OWN": _SWEPT_VOXELS, "STAGE": _STAGED_MAPS}
        return self._load("sweep.cu", VECTORS=vectors, **sizes)

    def _load(self, name: str, **defines: int) -> Kernels:
        return self._backend.load(read_source(Path(__file__).with_name(name)), **defines)
