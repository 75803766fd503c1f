"""The peaks of a statistic within its clusters, and how far each stands out (docs/methods/regions.md)."""

import itertools
from typing import NamedTuple

import numpy as np

from napari_medgpu.stats.permutation.grid import CONNECTIVITIES

LEAST_PROMINENCE = 0.1
"""The share of a sub-peak's height by which the statistic must fall on every path to a higher peak."""
LEAST_DISTANCE_MM = 8.0
MOST_SUBPEAKS = 15


class Peaks(NamedTuple):
    voxels: np.ndarray
    """Indices of the given voxels, the highest first."""
    sizes: np.ndarray
    """How many voxels rise to each peak, or to the lesser ones that hang from it."""


def peaks_of(
    index: np.ndarray, heights: np.ndarray, clusters: np.ndarray, points_mm: np.ndarray, connectivity: int
) -> Peaks:
    """Each cluster's peak and sub-peaks, among voxels at the (n, 3) `index` that belong to `clusters`."""
    if not len(heights):
        return Peaks(np.empty(0, np.intp), np.empty(0, np.intp))
    order = np.argsort(-heights, kind="stable")  # from here on a voxel goes by its rank, which breaks ties
    heights = heights[order]
    clusters = clusters[order]
    points_mm = points_mm[order]
    lower, higher = _neighbours(index[order], clusters, connectivity)
    summits = np.arange(len(order))
    np.minimum.at(summits, lower, higher)
    while ((further := summits[summits]) != summits).any():
        summits = further
    saddles, parents = _merges(summits, lower, higher)

    listed: dict[int, list[int]] = {}
    for peak in np.unique(summits).tolist():
        if peak not in saddles:
            listed[clusters[peak]] = [peak]
    prominence = {peak: heights[peak] - heights[saddle] for peak, saddle in saddles.items()}
    for peak in sorted(prominence, key=lambda peak: (-prominence[peak], peak)):
        others = listed[clusters[peak]]
        if len(others) > MOST_SUBPEAKS or not prominence[peak] > LEAST_PROMINENCE * heights[peak]:
            continue
        if np.linalg.norm(points_mm[others] - points_mm[peak], axis=1).min() >= LEAST_DISTANCE_MM:
            others.append(peak)
    chosen = np.sort(np.concatenate(list(listed.values())))
    owners = np.arange(len(order))
    owners[list(parents)] = list(parents.values())
    owners[chosen] = chosen
    while ((further := owners[owners]) != owners).any():
        owners = further
    return Peaks(order[chosen], np.bincount(owners[summits])[chosen])


def _neighbours(index: np.ndarray, clusters: np.ndarray, connectivity: int) -> tuple[np.ndarray, np.ndarray]:
    """Every pair of touching voxels of one cluster: the later of each, and the earlier."""
    index = index - index.min(axis=0) + 1
    shape = index.max(axis=0) + 2
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    places = index @ strides
    own = np.arange(len(index), dtype=np.int32)
    box = np.full(shape.prod(), -1, np.int32)
    box[places] = own
    lower = []
    higher = []
    for step in itertools.product((-1, 0, 1), repeat=3):
        if step > (0, 0, 0) and np.abs(step).sum() <= CONNECTIVITIES[connectivity]:
            other = box[places + strides @ step]
            touches = (other >= 0) & (clusters[other] == clusters)
            lower.append(np.maximum(own, other)[touches])
            higher.append(np.minimum(own, other)[touches])
    return np.concatenate(lower), np.concatenate(higher)


def _merges(summits: np.ndarray, lower: np.ndarray, higher: np.ndarray) -> tuple[dict[int, int], dict[int, int]]:
    """As the level falls, each lesser summit joins a higher one: at which voxel, and to which summit."""
    crosses = summits[lower] != summits[higher]
    order = np.argsort(lower[crosses], kind="stable")
    passes = lower[crosses][order]
    pairs = np.sort([summits[passes], summits[higher[crosses][order]]], axis=0)
    highest = np.sort(np.unique(pairs[0] * len(summits) + pairs[1], return_index=True)[1])
    roots: dict[int, int] = {}

    def root_of(summit: int) -> int:
        while summit in roots:
            roots[summit] = roots.get(roots[summit], roots[summit])
            summit = roots[summit]
        return summit

    saddles = {}
    parents = {}
    for saddle, pair in zip(passes[highest].tolist(), pairs[:, highest].T.tolist(), strict=True):
        across, own = sorted(pair, key=root_of)
        if (top := root_of(own)) != root_of(across):
            roots[top] = root_of(across)
            saddles[top] = saddle
            parents[top] = across
    return saddles, parents
