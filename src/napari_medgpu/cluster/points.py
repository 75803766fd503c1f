"""The points of a job, and the loops over them that each device provides."""

import math
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Backend, Progress, spans

IN_DOUBT = -1
"""In place of a point's choice of centre, where float32 cannot tell which is the nearest."""

UNDERFLOW = 1e-33
"""Scores nearer than this are always in doubt, since float32 loses the digits of such small products."""

_BYTES_PER_POINT = 12  # its label in this fit, in the best fit so far, and in the result
_WORKING_BYTES_PER_POINT = 12  # a new label and a distance
_BYTES_PER_CENTRE_VALUE = 64
_SAMPLE = 4096
_MOST_POINTS = 1 << 30  # in one launch, whose indices are 32-bit


class Loops(Protocol):
    """`values` are (features, points) in float32, and `centres` are (features, k) in float64."""

    def summarise(self, values: Array) -> np.ndarray:
        """For each feature: the sum and the sum of squares about its first value, and the least and largest value."""

    def settle(
        self, values: Array, mean: Array, scale: Array, centres: Array, choices: Array, labels: Array, sums: Array
    ) -> None:
        """Move each point to the centre of its choice or, in doubt, to the nearest in float64, the first of equals.

        A label of -1 is no cluster yet. `sums` is flat: for each cluster the sums of `round((value - mean) * scale)`
        and the count, and after all of them a tally of the points that have moved.
        """

    def distances(self, values: Array, centres: Array, labels: Array) -> Array:
        """Each point's squared distance from its own centre, in float64."""


class Points:
    """The points of a job: on the device if they fit in its budget, and otherwise sent there part by part."""

    def __init__(self, backend: Backend, values: Array, k: int, progress: Progress, *, is_ours: bool = False) -> None:
        """`is_ours` says that `values`, if they are on the device already, came out of the budget."""
        self.backend = backend
        self.progress = progress
        self.features, self.count = values.shape
        self.resident_bytes = self.count * _BYTES_PER_POINT + k * self.features * _BYTES_PER_CENTRE_VALUE
        in_place = not backend.is_gpu or (compute.is_cupy(values) and values.device == backend.xp.cuda.Device())
        copied = values.nbytes if not in_place or (is_ours and backend.is_gpu) else 0
        if self.resident_bytes + copied + self.count * _WORKING_BYTES_PER_POINT <= 0.8 * backend.budget or in_place:
            self.resident_bytes += copied
            backend.how_many_fit(_WORKING_BYTES_PER_POINT, reserved=self.resident_bytes, least=self.count)
            self._values = backend.upload(values)
            per_part = _MOST_POINTS
        else:
            each = 2 * (4 * self.features + _WORKING_BYTES_PER_POINT)  # a part is freed only once the next has come
            least = min(self.count, 256)
            self._values = values
            per_part = backend.how_many_fit(each, reserved=self.resident_bytes, least=least, most=_MOST_POINTS)
        self._parts = spans(self.count, per_part)
        self.whole: Array = self._values if per_part == _MOST_POINTS >= self.count else None
        """All the values, if they stay on the device, and otherwise None."""
        self.loops = _loops(backend)
        self._describe()

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        return ((part, self.backend.upload(self._values[:, part])) for part in self._parts)

    def take(self, indices: np.ndarray) -> Array:
        """A float64 copy of some points on the device, as (features, points)."""
        return self.backend.upload(self._values.take(indices, axis=1), np.float64)

    def sample_of(self, feature: int) -> np.ndarray:
        """Some thousands of one feature's values, on the host."""
        return compute.to_host(self._values[feature, :: self.count // _SAMPLE | 1].copy())

    def has_room(self, bytes_each: int) -> bool:
        """Whether the points stay on the device, and the budget has so much more for each of them."""
        needed = self.resident_bytes + self.count * (bytes_each + _WORKING_BYTES_PER_POINT)
        return self.whole is not None and needed <= 0.8 * self.backend.budget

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
        self.variances = np.maximum(scatter.sum(axis=0) / self.count, 0)
        mean = mean.astype(np.float32).astype(np.float64)  # so that float32 code centres on exactly the same point
        self.reach = np.maximum(most.max(axis=0) - mean, mean - least.min(axis=0))
        """How far each feature gets from its mean."""
        scale = np.ldexp(1.0, min(52, 62 - self.count.bit_length()) - np.frexp(self.reach)[1])
        self.steps = (self.reach > 0) / scale
        """What each feature is rounded to in the fixed-point sums."""
        self.resolution = float(np.sum(self.steps**2))
        """A squared distance below this is rounding in the fixed-point sums."""
        self.mean = self.backend.upload(mean)
        self.scale = self.backend.upload(scale)
        self.single_mean = self.backend.upload(mean, np.float32)

    @property
    def rounding(self) -> float:
        """The error of the difference of two float32 sums over the features, as a share of their size.

        It is no strict bound, since it takes the errors in a long sum to mostly cancel.
        """
        return 2 * (min(self.features, 2 * math.sqrt(self.features)) + 4) * 2.0**-24


def _loops(backend: Backend) -> Loops:
    if backend.is_gpu:
        from napari_medgpu.cluster.loops_cuda import CudaLoops

        return CudaLoops(backend)
    from napari_medgpu.cluster.loops_cpu import CpuLoops

    return CpuLoops()
