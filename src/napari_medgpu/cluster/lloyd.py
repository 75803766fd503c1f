"""Lloyd's algorithm, with results that do not depend on the device, the threads or the memory budget.

Labels come from float32 products, but any point whose two best centres are within rounding of each other is decided
again in float64. Each cluster's sum is kept in 64-bit fixed point, so the order of additions does not matter, and only
the points that change cluster need to be added and taken away.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, spans
from napari_medgpu.errors import MedGPUError

_BYTES_PER_POINT = 12  # its label in this fit, in the best fit so far, and in the result
_WORKING_BYTES_PER_POINT = 12  # a new label and a distance
_BYTES_PER_CENTRE_VALUE = 64
_MOST_POINTS = 1 << 30  # in one launch, whose indices are 32-bit


@dataclass(frozen=True)
class Centres:
    """The centres in the forms that assignment needs. With x and c measured from the points' mean, a point's float32
    score for a centre is `|c|^2 - 2 x.c`."""

    exact: Array
    """(features, k), float64, in the data's own units."""
    table: Any
    """The float32 terms of the scores, as `Loops.tabulate` lays them out."""
    rounding: float
    """A bound on the error of the difference of two scores, as a share of `|c|^2 + 2 |x| |c|`."""


class Loops(Protocol):
    """The loops over a (features, points) float32 array that each device provides."""

    def summarise(self, values: Array) -> np.ndarray:
        """For each feature: the sum and the sum of squares about its first value, and the least and largest value."""

    def tabulate(self, lengths: Array, minus_twice: Array, mean: Array) -> Any:
        """Lay out each centre's |c|^2 and (k, features) -2c, and the points' mean, in float32."""

    def assign(self, values: Array, mean: Array, scale: Array, centres: Centres, labels: Array, sums: Array) -> None:
        """Move each point to its nearest centre, the first of equals. A label of -1 is no cluster yet.

        `sums` is flat: for each cluster the sums of `round((value - mean) * scale)` and the count, and after all of
        them a tally of the points that have moved.
        """

    def distances(self, values: Array, centres: Centres, labels: Array) -> Array:
        """Each point's squared distance from its own centre, in float64."""


class Points:
    """The points of a job: on the device if they fit in its budget, and otherwise sent there part by part."""

    def __init__(self, backend: Backend, values: Array, k: int, progress: Progress) -> None:
        self.backend = backend
        self.features, self.count = values.shape
        self.resident_bytes = self.count * _BYTES_PER_POINT + k * self.features * _BYTES_PER_CENTRE_VALUE
        in_place = not backend.is_gpu or (compute.is_cupy(values) and values.device == backend.xp.cuda.Device())
        copied = 0 if in_place else values.nbytes
        if self.resident_bytes + copied + self.count * _WORKING_BYTES_PER_POINT <= 0.8 * backend.budget or in_place:
            self.resident_bytes += copied
            backend.how_many_fit(_WORKING_BYTES_PER_POINT, reserved=self.resident_bytes, least=self.count)
            self._values, per_part = backend.upload(values), _MOST_POINTS
        else:
            each = 2 * (4 * self.features + _WORKING_BYTES_PER_POINT)  # a part is freed only once the next has come
            least = min(self.count, 256)
            self._values = values
            per_part = backend.how_many_fit(each, reserved=self.resident_bytes, least=least, most=_MOST_POINTS)
        self._parts = spans(self.count, per_part)
        self.loops = _loops(backend, self.features, k, progress)
        self._describe()

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        return ((part, self.backend.upload(self._values[:, part])) for part in self._parts)

    def take(self, indices: np.ndarray) -> Array:
        """A float64 copy of some points on the device, as (features, points)."""
        return self.backend.upload(self._values.take(indices, axis=1), np.float64)

    def _describe(self) -> None:
        firsts = compute.to_host(self._values[:, [part.start for part in self._parts]]).T.astype(np.float64)
        counts = np.array([[part.stop - part.start] for part in self._parts])
        sums, squares, least, most = np.array([self.loops.summarise(values) for _, values in self]).transpose(2, 0, 1)
        self.largest = float(np.abs([least, most]).max()) if np.isfinite(sums).all() else math.inf
        if math.isinf(self.largest):
            return
        means = firsts + sums / counts
        mean = (counts * means).sum(axis=0) / self.count
        scatter = squares - sums**2 / counts + counts * (means - mean) ** 2
        self.variance = float(scatter.sum(axis=0).mean() / self.count)
        mean = mean.astype(np.float32).astype(np.float64)  # so that float32 code centres on exactly the same point
        reach = np.maximum(most.max(axis=0) - mean, mean - least.min(axis=0))
        scale = np.ldexp(1.0, min(52, 62 - self.count.bit_length()) - np.frexp(reach)[1])
        self.resolution = float(np.sum(scale[reach > 0] ** -2.0))
        """A squared distance below this is rounding in the fixed-point sums."""
        self.mean, self.scale = self.backend.upload(mean), self.backend.upload(scale)


@dataclass(frozen=True)
class Fit:
    labels: Array
    """From 0, on the device."""
    centres: np.ndarray
    sizes: np.ndarray
    error: float
    iterations: int
    converged: bool


def lloyd(points: Points, centres: Array, max_iter: int, tol: float, progress: Progress) -> Fit:
    """Alternate between assigning points and averaging them, from (k, features) float64 `centres` on the device."""
    backend, xp, k = points.backend, points.backend.xp, len(centres)
    labels = xp.full(points.count, -1, np.int32)
    sums = xp.zeros(k * (points.features + 1) + 1, np.int64)
    by_cluster = sums[:-1].reshape(k, -1)

    def assign(to: Centres) -> None:
        sums[-1:].fill(0)
        for part, values in points:
            points.loops.assign(values, points.mean, points.scale, to, labels[part], sums)

    def average(totals: Array, old: Centres) -> Centres:
        means = points.mean + totals[:, :-1] / (xp.maximum(totals[:, -1:], 1) * points.scale)
        return _prepare(points, xp.where(totals[:, -1:] > 0, means, old.exact.T))

    current, iterations, converged = _prepare(points, centres), 0, False
    while iterations < max_iter and not converged:
        assign(current)
        # The next centres are queued before anything is read back, so that a GPU need not wait for Python.
        following = average(by_cluster, current)
        shift = ((following.exact - current.exact) ** 2).sum(keepdims=True)[0]
        moved, movement, smallest = backend.download(
            xp.concatenate([sums[-1:], shift, by_cluster[:, -1].min(keepdims=True)])
        )
        if smallest == 0:
            following = average(_refill_empty(points, current, labels, by_cluster), current)
        converged = bool(smallest > 0 and (moved == 0 or movement <= tol * points.variance))
        current, iterations = following, iterations + 1
        progress.advance()
    if moved or not converged:
        assign(current)
    error = sum(float(points.loops.distances(values, current, labels[part]).sum()) for part, values in points)
    return Fit(
        labels, backend.download(current.exact).T, backend.download(by_cluster[:, -1]), error, iterations, converged
    )


def _prepare(points: Points, centres: Array) -> Centres:
    xp, centred = points.backend.xp, centres - points.mean
    roundings = min(points.features, 2 * math.sqrt(points.features)) + 4  # in a long sum they mostly cancel
    return Centres(
        xp.ascontiguousarray(centres.T),
        points.loops.tabulate((centred * centred).sum(axis=1), -2 * centred, points.mean),
        2 * roundings * 2.0**-24,
    )


def _refill_empty(points: Points, centres: Centres, labels: Array, by_cluster: Array) -> Array:
    """The clusters' sums once each empty one has taken one of the points that are farthest from their own centres."""
    backend, xp = points.backend, points.backend.xp
    sizes = backend.download(by_cluster[:, -1])
    empty = np.flatnonzero(sizes == 0)
    found = []
    for part, values in points:
        distances = points.loops.distances(values, centres, labels[part])
        for _ in empty:
            at = int(distances.argmax())
            found.append((-float(distances[at]), part.start + at))
            distances[at] = 0
    farthest = np.array([at for negated, at in sorted(found)[: len(empty)] if -negated > points.resolution])
    if len(farthest) == 0:
        distinct = np.count_nonzero(sizes)
        raise MedGPUError(f"k is {len(sizes)}, but the voxels have only {distinct} distinct value(s). Lower k.")
    moving = xp.ones((len(farthest), points.features + 1), np.int64)
    moving[:, :-1] = xp.rint((points.take(farthest).T - points.mean) * points.scale)
    totals = by_cluster.copy()
    for row, old, new in zip(moving, backend.download(labels.take(farthest)).tolist(), empty.tolist(), strict=False):
        totals[old] -= row
        totals[new] = row
    return totals


def _loops(backend: Backend, features: int, k: int, progress: Progress) -> Loops:
    if backend.is_gpu:
        from napari_medgpu.cluster.loops_cuda import CudaLoops

        return CudaLoops(backend, features, k)
    from napari_medgpu.cluster.loops_cpu import CpuLoops

    return CpuLoops(lambda: progress.advance(0))
