"""Lloyd's algorithm, with results that do not depend on the device, the threads or the memory budget.

Labels come from products in low precision, but any point whose two best centres are within rounding of each other is
decided again in float64. Each cluster's sum is kept in 64-bit fixed point, so the order of additions does not matter,
and only the points that change cluster need to be added and taken away.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from napari_medgpu.cluster.assignment import Chooser
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array
from napari_medgpu.errors import MedGPUError


class TooFewValues(MedGPUError):
    def __init__(self, k: int, distinct: int) -> None:
        super().__init__(k, distinct)
        self.k = k
        self.distinct = distinct

    def __str__(self) -> str:
        return f"k is {self.k}, but the voxels have only {self.distinct} distinct value(s). Lower k."


@dataclass(frozen=True)
class Fit:
    labels: Array
    """From 0, on the device."""
    centres: np.ndarray
    sizes: np.ndarray
    error: float
    iterations: int
    converged: bool
    components: np.ndarray | None = None
    """Of subspaces: (k, components, features)."""
    variances: np.ndarray | None = None
    """Along each of those."""
    unsettled: float = 0
    """The share of the points that the last assignment moved."""


class _Centres(NamedTuple):
    exact: Array
    """(features, k), float64."""
    choose: Callable[[Array], Array]


def lloyd(
    points: Points, metric: Metric, chooser: Chooser, centres: Array, max_iter: int, tol: float, step: int = 1
) -> Fit:
    """Alternate between assigning points and averaging them, from (k, features) float64 `centres` on the device.

    With a `max_iter` of 0 the points are only assigned. Each iteration counts as `step` in the progress.
    """
    backend = points.backend
    xp = points.backend.xp
    k = len(centres)
    labels = xp.full(points.count, -1, np.int32)
    sums = xp.zeros(k * (points.features + 1) + 1, np.int64)
    by_cluster = sums[:-1].reshape(k, -1)
    still = tol * points.variances.mean()

    def prepared(rows: Array) -> _Centres:
        return _Centres(xp.ascontiguousarray(rows.T), chooser(rows))

    def assign(to: _Centres) -> None:
        sums[-1:].fill(0)
        for part, values in points:
            points.loops.settle(values, points.mean, points.scale, to.exact, to.choose(values), labels[part], sums)

    def average(totals: Array, old: _Centres) -> _Centres:
        means = metric.constrained(points.mean + totals[:, :-1] / (xp.maximum(totals[:, -1:], 1) * points.scale))
        return prepared(xp.where(totals[:, -1:] > 0, means, old.exact.T))

    current = prepared(centres)
    iterations = 0
    converged = False
    moved = 1
    while iterations < max_iter and not converged:
        assign(current)
        # The next centres are queued before anything is read back, so that a GPU need not wait for Python.
        following = average(by_cluster, current)
        shift = ((following.exact - current.exact) ** 2).sum(axis=0).sum(keepdims=True)
        moved, movement, smallest = backend.download(
            xp.concatenate([sums[-1:], shift, by_cluster[:, -1].min(keepdims=True)])
        )
        if smallest == 0:
            following = average(_refill_empty(points, metric, current.exact, labels, by_cluster), current)
        converged = bool(smallest > 0 and (moved == 0 or movement <= still))
        current = following
        iterations = iterations + 1
        points.progress.advance(step)
    if moved or not converged:
        assign(current)
    error = sum(float(points.loops.distances(values, current.exact, labels[part]).sum()) for part, values in points)
    tallies = backend.download(xp.concatenate([by_cluster[:, -1], sums[-1:]]))
    centres = backend.download(current.exact).T
    unsettled = float(tallies[-1] / points.count)
    return Fit(labels, centres, tallies[:-1], error, iterations, converged, unsettled=unsettled)


def _refill_empty(points: Points, metric: Metric, centres: Array, labels: Array, by_cluster: Array) -> Array:
    """The clusters' sums once each empty one has taken one of the points that are farthest from their own centres."""
    backend = points.backend
    xp = points.backend.xp
    sizes = backend.download(by_cluster[:, -1])
    empty = np.flatnonzero(sizes == 0)
    found = []
    resolution = points.resolution + metric.resolution
    for part, values in points:
        distances = points.loops.distances(values, centres, labels[part])
        for _ in empty:
            if (distance := float(distances[at := int(distances.argmax())])) <= resolution:
                break
            found.append((-distance, part.start + at))
            distances[distances == distance] = 0  # copies of one point can fill only one cluster
            points.progress.advance(0)
    firsts = dict(sorted(found, reverse=True))
    farthest = np.array([firsts[negated] for negated in sorted(firsts)[: len(empty)]])
    if len(farthest) == 0:
        raise TooFewValues(len(sizes), int(np.count_nonzero(sizes)))
    moving = xp.ones((len(farthest), points.features + 1), np.int64)
    moving[:, :-1] = xp.rint((points.take(farthest).T - points.mean) * points.scale)
    totals = by_cluster.copy()
    for row, old, new in zip(moving, backend.download(labels.take(farthest)).tolist(), empty.tolist(), strict=False):
        totals[old] -= row
        totals[new] = row
    return totals
