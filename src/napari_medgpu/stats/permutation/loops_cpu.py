"""The loops of a permutation test on the CPU.

Clusters and TFCE are by union-find. Voxels are ranked, for TFCE highest first, and a root is the lowest rank.
A root's component has had `size` voxels since the level `since`, and `score` is what came before that.
For whole maps, a former root has the root that it joined as its `size`, and its lead over that as its `score`.
"""

from collections.abc import Callable

import numpy as np

from napari_medgpu.compute.jit import compiled
from napari_medgpu.compute.rows import ROW_BYTES, blocks_of
from napari_medgpu.stats.glm import LEAST_RSS
from napari_medgpu.stats.permutation import voxelwise_cpu
from napari_medgpu.stats.permutation.grid import NO_RANK, Grid, Levels, Residual
from napari_medgpu.stats.permutation.voxelwise_cpu import BLOCK
from napari_medgpu.stats.permutation.welch_cpu import welch_f


class CpuLoops:
    """See `loops.Loops`."""

    def prepare_sweep(self, vectors: int) -> bool:
        return True

    def bytes_per_map(self, grid: Grid) -> int:
        return 0  # maps are taken one at a time

    def statistics(
        self,
        products: np.ndarray,
        residual: Residual,
        two_sided: bool,
        bar: np.ndarray,
        counts: np.ndarray,
        maps: np.ndarray,
        first: int,
    ) -> None:
        outputs = bar[first:], counts[first:], maps, first
        if residual.groups:
            welch_f(products, residual.totals, residual.signs, *residual.groups, *_limits(residual), *outputs)
        else:
            room = np.empty(products.shape[2], np.float32)
            voxelwise_cpu.statistics(products, residual.totals, *_statistic(residual, two_sided), *outputs, room)

    def sweep(
        self,
        rows: np.ndarray,
        unit: np.ndarray,
        residual: Residual,
        two_sided: bool,
        bar: np.ndarray,
        counts: np.ndarray,
        maps: np.ndarray | None,
    ) -> Callable[[], np.ndarray]:
        """It is one call without the GIL, so it keeps many cores busy."""
        shuffles, vectors, count = rows.shape
        bases = np.ascontiguousarray(rows.reshape(-1, count), np.float32)
        peaks = np.zeros(shuffles, np.intp)
        strips = 4 * BLOCK // ROW_BYTES
        panel, products, lines = blocks_of(np.float32, count * strips, shuffles * vectors * strips, 2 * strips)
        room = panel, products.reshape(-1, BLOCK), lines.reshape(-1, BLOCK), np.full(shuffles, -np.inf, np.float32)
        outputs = bar, counts, unit[:0] if maps is None else maps, peaks
        voxelwise_cpu.sweep(bases, unit, residual.totals[0, 0], *_statistic(residual, two_sided), *outputs, room)
        return lambda: peaks

    def peaks(self, maps: np.ndarray, side: int) -> np.ndarray:
        if side:
            return np.asarray(maps.argmax(axis=1) if side > 0 else maps.argmin(axis=1))
        highest = maps.argmax(axis=1)
        lowest = maps.argmin(axis=1)
        rows = np.arange(len(maps))
        return np.where(maps[rows, highest] >= -maps[rows, lowest], highest, lowest)

    def cluster_maxima(self, maps: np.ndarray, side: int, threshold: float, grid: Grid) -> np.ndarray:
        ranks = np.full(grid.cells, NO_RANK, np.int32)
        return np.asarray(
            _cluster_maxima(maps, np.float32(side), np.float32(threshold), grid.places, grid.offsets, ranks)
        )

    def tfce(self, maps: np.ndarray, side: int, levels: Levels, grid: Grid, *, whole: bool) -> np.ndarray:
        out = np.zeros(maps.shape if whole else (len(maps), 1), np.float32)
        ranks = np.full(grid.cells, NO_RANK, np.int32)
        scales = np.float32(side) * levels.per_step
        extents = np.arange(maps.shape[1] + 1.0) ** levels.extent_power
        _tfce(
            maps,
            scales,
            np.float32(levels.rounding),
            levels.below,
            extents,
            grid.places,
            grid.offsets,
            ranks,
            whole,
            out,
        )
        return out if whole else out[:, 0]


def _limits(residual: Residual) -> tuple[np.float32, np.float32]:
    return np.float32(residual.model.df), np.float32(LEAST_RSS[4])


def _statistic(residual: Residual, two_sided: bool) -> tuple[object, ...]:
    """What tells the voxelwise loops which statistic to make."""
    model = residual.model
    return residual.signs, model.rank * model.is_f, _limits(residual), np.float32(-1 if two_sided else 1)


@compiled
def _root_of(parent: np.ndarray, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node


@compiled
def _cluster_maxima(
    maps: np.ndarray, side: float, threshold: float, places: np.ndarray, offsets: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    maxima = np.zeros((len(maps), 2))
    voxels = maps.shape[1]
    place = np.empty(voxels, np.int32)
    parent = np.empty(voxels, np.int32)
    size = np.empty(voxels, np.int32)
    mass = np.empty(voxels)
    for s in range(len(maps)):
        values = maps[s]
        count = 0
        for v in range(voxels):
            if side * values[v] <= threshold:
                continue
            own = count
            count += 1
            place[own] = places[v]
            parent[own] = own
            size[own] = 1
            mass[own] = side * values[v]
            ranks[places[v]] = own
            for offset in offsets[: len(offsets) // 2]:  # those that come earlier in the grid
                if ranks[places[v] + offset] == NO_RANK:
                    continue
                other = _root_of(parent, np.int64(ranks[places[v] + offset]))
                if other != own:
                    own, lost = min(own, other), max(own, other)
                    parent[lost] = own
                    size[own] += size[lost]
                    mass[own] += mass[lost]
        for r in range(count):
            ranks[place[r]] = NO_RANK
            if parent[r] == r:
                maxima[s, 0], maxima[s, 1] = max(maxima[s, 0], size[r]), max(maxima[s, 1], mass[r])
    return maxima


@compiled
def _tfce(
    maps: np.ndarray,
    scales: np.ndarray,
    rounding: float,
    below: np.ndarray,
    extents: np.ndarray,
    places: np.ndarray,
    offsets: np.ndarray,
    ranks: np.ndarray,
    whole: bool,
    out: np.ndarray,
) -> None:
    voxels = maps.shape[1]
    top = np.float32(len(below) - 1)
    levels = np.empty(voxels, np.int32)
    place = np.empty(voxels, np.int32)
    parent = np.empty(voxels, np.int32)
    size = np.empty(voxels, np.int32)
    since = np.empty(voxels, np.int32)
    score = np.empty(voxels)
    earlier = np.empty(len(offsets) + 1, np.int64)
    for s in range(len(maps)):
        values = maps[s]
        scale = scales[s]
        stop_of = np.zeros(len(below) + 1, np.int64)
        for v in range(voxels):
            levels[v] = np.int32(min(max(values[v] * scale + rounding, np.float32(0)), top))
        for v in range(voxels):
            stop_of[levels[v]] += 1
        start = 0
        for level in range(len(below) - 1, -1, -1):
            stop_of[level], start = start, start + stop_of[level]
        for v in range(voxels):  # level 0 is ranked too, last, and never visited
            r = stop_of[levels[v]]
            stop_of[levels[v]] = r + 1
            ranks[places[v]] = r
            place[r] = places[v]

        for level in range(len(below) - 1, 0, -1):
            for r in range(stop_of[level + 1], stop_of[level]):
                own = r
                count = 0
                parent[r] = r
                size[r] = 1
                since[r] = level
                score[r] = 0
                for offset in offsets:  # gathered without a branch, since which ones count is unpredictable
                    earlier[count] = ranks[place[r] + offset]
                    count += earlier[count] < r
                for k in range(count):
                    other = np.int64(parent[earlier[k]])
                    if other == own:
                        continue
                    other = parent[earlier[k]] = _root_of(parent, other)
                    if other == own:
                        continue
                    score[other] += extents[size[other]] * (below[since[other]] - below[level])
                    since[other] = level
                    own, lost = min(own, other), max(own, other)
                    parent[lost] = own
                    size[own] += size[lost]
                    if whole:
                        size[lost] = own
                        score[lost] = score[lost] - score[own]
                    else:
                        score[own] = max(score[own], score[lost])

        active = stop_of[1]
        for r in range(active):
            if parent[r] == r:
                score[r] += extents[size[r]] * below[since[r]]
                out[s, 0] = max(out[s, 0], score[r])
            elif whole:
                score[r] += score[size[r]]
        if whole:
            for v in range(voxels):
                out[s, v] = score[ranks[places[v]]] if ranks[places[v]] < active else 0
