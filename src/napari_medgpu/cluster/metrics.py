"""Each metric as a squared Euclidean distance between embedded points, so that one engine serves them all.

Time courses that are centred and of length 1/sqrt(2) are 1 - r apart. The outer products vv'/sqrt(2) of unit vectors
are 1 - (v.c)^2 apart. The best centre is then the mean of a cluster, moved to the nearest point of the same form.
"""

import math
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.errors import MedGPUError, check_amount, check_choice

NAMES = ("euclidean", "correlation", "axial", "subspace")
_LENGTH = math.sqrt(0.5)
_ENTRIES = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))
_FLAT = 1e-12  # of a time course's length; less variation than this is rounding in its mean


@dataclass(frozen=True)
class Metric:
    name: str
    frames: int
    position_weight: float
    """Unless it is 0, three more features follow: x, y and z in mm, times this."""

    @classmethod
    def checked(cls, name: str, frames: int, position_weight: float, image: str) -> "Metric":
        check_choice("metric", name, NAMES)
        metric = cls(name, frames, check_amount("position_weight", position_weight))
        if name == "axial" and frames != 3:
            raise MedGPUError(
                f"The axial metric needs 3 frames, x, y and z, and {image} has {frames}. Give directions."
            )
        if name == "correlation" and frames < 3:
            raise MedGPUError(f"Correlation needs 3 frames or more, and {image} has {frames}. Give a 4D image.")
        if name == "subspace" and metric.position_weight:
            raise MedGPUError("The subspace metric takes no position_weight. Leave it out.")
        return metric

    @property
    def is_constrained(self) -> bool:
        return self.name in ("correlation", "axial")

    @property
    def is_plain(self) -> bool:
        return not (self.is_constrained or self.position_weight)

    @property
    def columns(self) -> int:
        """Of a point or a centre as the user has it."""
        return self.frames + 3 * bool(self.position_weight)

    @property
    def resolution(self) -> float:
        """A distance below this is the float32 rounding of embedded points."""
        return 1e-13 * self.is_constrained

    @property
    def unusable(self) -> str:
        more = {"correlation": ", or with a constant time course,", "axial": ", or with a zero vector,"}
        return f"with NaN, infinite or huge (1e15) values{more.get(self.name, '')}"

    def embedded(self, columns: Array) -> Array:
        """(columns, points) in float64 as the engine's features. A point that the metric cannot use gets NaN."""
        xp = array_module(columns)
        values = columns[: self.frames]
        with np.errstate(all="ignore"):
            if self.name == "correlation":
                size = (values * values).sum(axis=0)
                values = values - values.mean(axis=0)
                spread = (values * values).sum(axis=0)
                values = values * (_LENGTH / xp.sqrt(xp.where(spread > _FLAT**2 * size, spread, np.nan)))
            elif self.name == "axial":
                values = xp.stack([values[i] * values[j] * (_LENGTH if i == j else 1) for i, j in _ENTRIES])
                values = values / (values[:3].sum(axis=0) / _LENGTH)
        return (
            xp.concatenate([values, columns[self.frames :] * self.position_weight]) if self.position_weight else values
        )

    def constrained(self, means: Array) -> Array:
        """The best (k, features) centres for clusters that have these means."""
        if not self.is_constrained:
            return means
        xp = array_module(means)
        rows = self.readable(means)
        if self.name == "correlation":  # time courses that cancel leave every centre as good as any other
            is_flat = ~xp.isfinite(rows[:, : self.frames]).all(axis=1, keepdims=True)
            rows[:, : self.frames] = xp.where(is_flat, xp.arange(self.frames), rows[:, : self.frames])
        return self.embedded(rows.T).T

    def readable(self, centres: Array) -> Array:
        """As (k, columns): time courses with a standard deviation of 1, or unit vectors; and then positions in mm."""
        xp = array_module(centres)
        count = centres.shape[1] - 3 * bool(self.position_weight)
        values = centres[:, :count]
        if self.name == "correlation":
            with np.errstate(all="ignore"):
                values = (values - values.mean(axis=1, keepdims=True)) / values.std(axis=1, keepdims=True)
        elif self.name == "axial":
            entries = xp.concatenate([values[:, :3], values[:, 3:] * _LENGTH], axis=1)
            matrices = entries[:, [0, 3, 4, 3, 1, 5, 4, 5, 2]].reshape(-1, 3, 3)
            values = with_largest_positive(xp.linalg.eigh(matrices)[1][:, :, 2])
        return xp.concatenate([values, centres[:, count:] / (self.position_weight or 1)], axis=1)


def with_largest_positive(vectors: Array) -> Array:
    """Vectors along the last axis whose sign means nothing, in the form in which results give them."""
    xp = array_module(vectors)
    return xp.where(vectors.max(axis=-1, keepdims=True) >= -vectors.min(axis=-1, keepdims=True), vectors, -vectors)
