"""voxelwise.cu for the CPU, and a sweep that also takes the products, so that nothing large passes through memory."""

import numpy as np

from napari_medgpu.compute.blocks_cpu import product
from napari_medgpu.compute.jit import compiled_across_files, part
from napari_medgpu.compute.numba_internals.lanes import load, store_row
from napari_medgpu.compute.rows import ROW_BYTES

BLOCK = 256
"""The voxels that a sweep takes at a time."""
_LANES = ROW_BYTES // 4


@compiled_across_files
def statistics(
    products: np.ndarray,
    totals: np.ndarray,
    signs: np.ndarray,
    f_rank: int,
    limits: tuple[float, float],
    mirror: float,
    bar: np.ndarray,
    counts: np.ndarray,
    maps: np.ndarray,
    first: int,
    explained: np.ndarray,
) -> None:
    """`limits` are the degrees of freedom and the least sum of squares. `mirror` is -1 for two sides, and else 1."""
    width = products.shape[2]
    for s in range(len(products)):
        out = maps[s, first : first + width]
        _statistic(products[s], totals[min(s, len(totals) - 1), 0], signs, f_rank, limits, explained, out)
        _count(out, mirror, bar, counts)


@compiled_across_files
def sweep(
    bases: np.ndarray,
    unit: np.ndarray,
    totals: np.ndarray,
    signs: np.ndarray,
    f_rank: int,
    limits: tuple[float, float],
    mirror: float,
    bar: np.ndarray,
    counts: np.ndarray,
    maps: np.ndarray,
    peaks: np.ndarray,
    room: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> None:
    """`statistics` of `bases @ unit`, and the voxel of each map's peak. `maps` may have no rows, and is then not kept.

    `bases` are (shuffles x vectors, maps).
    `room` is for a block's values, its products, two rows of it, and each map's height, which starts at minus infinity.
    """
    panel, products, rows, heights = room
    vectors = len(signs)
    voxels = unit.shape[1]
    for first in range(0, voxels, BLOCK):
        width = min(BLOCK, voxels - first)
        _pack(unit, first, width, panel)
        for column in range(0, width, _LANES):
            product(bases, panel[column // _LANES * len(unit) :], products, column)
        for s in range(len(peaks)):
            out = maps[s, first : first + width] if len(maps) else rows[1, :width]
            _statistic(products[s * vectors : (s + 1) * vectors], totals[first:], signs, f_rank, limits, rows[0], out)
            _count(out, mirror, bar[first:], counts[first:])
            if _any_above(out, mirror, heights[s]):
                for v in range(width):
                    height = max(out[v], mirror * out[v])
                    if height > heights[s]:
                        heights[s] = height
                        peaks[s] = first + v


@part
def _pack(unit: np.ndarray, first: int, width: int, panel: np.ndarray) -> None:
    """`panel` has a block of all the maps for each lanes' worth of voxels."""
    count, voxels = unit.shape
    for row in range(count):
        for strip in range(width // _LANES):
            store_row(panel, strip * count + row, load(unit, row * voxels + first + strip * _LANES, _LANES))
        for v in range(width - width % _LANES, width):
            panel[v // _LANES * count + row, v % _LANES] = unit[row, first + v]


@part
def _statistic(
    products: np.ndarray,
    total: np.ndarray,
    signs: np.ndarray,
    f_rank: int,
    limits: tuple[float, float],
    explained: np.ndarray,
    out: np.ndarray,
) -> None:
    df, least_rss = limits
    width = len(out)
    for v in range(width):
        explained[v] = 0
    for k in range(len(products)):
        row = products[k]
        sign = signs[k]
        for v in range(width):
            explained[v] += sign * row[v] * row[v]
        if k == f_rank - 1:
            for v in range(width):
                out[v] = explained[v] / np.float32(f_rank)
    if f_rank:
        for v in range(width):
            out[v] *= df / max(total[v] - explained[v], least_rss)
    else:
        tested = products[0]
        for v in range(width):
            out[v] = tested[v] * np.sqrt(df / max(total[v] - explained[v], least_rss))


@part
def _count(values: np.ndarray, mirror: float, bar: np.ndarray, counts: np.ndarray) -> None:
    for v in range(len(values)):
        counts[v] += np.int32((values[v] >= bar[v]) | (mirror * values[v] >= bar[v]))


@part
def _any_above(values: np.ndarray, mirror: float, height: float) -> bool:
    found = False
    for v in range(len(values)):
        found |= (values[v] > height) | (mirror * values[v] > height)
    return found
