"""Measures of how well clusters stand apart, and of how well two clusterings agree."""

import numpy as np

from napari_medgpu.compute import Backend, spans

_ROWS_AT_ONCE = 256


def adjusted_rand(first: np.ndarray, second: np.ndarray) -> float:
    """1 for the same groups under any names, and 0 on average for unrelated ones (Hubert and Arabie 1985)."""

    def pairs(sizes: np.ndarray) -> int:
        return int(sizes @ (sizes - 1)) // 2

    both = pairs(np.unique(first.astype(np.int64) << 32 | second, return_counts=True)[1])
    one = pairs(np.bincount(first))
    other = pairs(np.bincount(second))
    chance = one * other / max(1, len(first) * (len(first) - 1) // 2)
    return 1.0 if both == one == other else (both - chance) / ((one + other) / 2 - chance)


def as_points(values: np.ndarray, metric: str) -> np.ndarray:
    """(voxels, features) values as points whose squared Euclidean distances are those of `metric`."""
    if metric == "correlation":
        values = values - values.mean(axis=1, keepdims=True)
    if metric in ("correlation", "axial"):
        values = values / np.linalg.norm(values, axis=1, keepdims=True)
        if metric == "axial":
            values = np.einsum("vi,vj->vij", values, values).reshape(-1, 9)
        return values / np.sqrt(2)
    return values


def silhouette(backend: Backend, points: np.ndarray, labels: np.ndarray) -> float:
    """The mean of (b - a) / max(a, b), where a is a point's mean distance from the others in its cluster, and b is that
    from the points of the nearest other cluster (Rousseeuw 1987). A point that is alone counts as 0."""
    xp = backend.xp
    order = np.argsort(labels, kind="stable")
    _, starts, own, sizes = np.unique(labels[order], return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return np.nan
    rows = backend.upload(points[order] - points.mean(axis=0))
    starts = backend.upload(starts)
    lengths = (rows * rows).sum(axis=1)

    widths = np.empty(len(own))

    def measure(part: slice) -> None:
        squares = lengths[part, None] + lengths - 2 * rows[part] @ rows.T
        sums = backend.download(xp.add.reduceat(xp.sqrt(xp.maximum(squares, 0)), starts, axis=1))
        others = sizes - (own[part, None] == np.arange(len(sizes)))
        widths[part] = np.where(others.all(axis=1), _contrast(sums / np.maximum(others, 1), own[part]), 0)

    step = backend.how_many_fit(40 * len(own) * backend.workers, reserved=rows.nbytes, most=_ROWS_AT_ONCE)
    backend.each(measure, spans(len(own), step))
    return float(widths.mean())


def subspace_silhouette(
    backend: Backend, points: np.ndarray, labels: np.ndarray, means: np.ndarray, bases: np.ndarray
) -> float:
    """The same with a point's distances from the clusters' subspaces, since two points of one may lie far apart."""
    if len(means) < 2:
        return np.nan
    rows = backend.upload(points)
    distances = []
    for mean, basis in zip(backend.upload(means), backend.upload(bases), strict=True):
        residuals = rows - mean
        residuals -= residuals @ basis.T @ basis
        distances.append(backend.xp.linalg.norm(residuals, axis=1))
    return float(_contrast(backend.download(backend.xp.stack(distances, axis=1)), labels).mean())


def _contrast(distances: np.ndarray, own: np.ndarray) -> np.ndarray:
    is_own = own[:, None] == np.arange(distances.shape[1])
    near = distances[is_own]
    other = np.where(is_own, np.inf, distances).min(axis=1)
    return (other - near) / np.maximum(np.maximum(near, other), np.finfo(float).tiny)
