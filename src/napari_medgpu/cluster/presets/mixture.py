"""A Gaussian mixture with a Potts prior on the voxel grid, fitted by mean-field EM.

The classes share one covariance. With one each, the class that holds the partial-volume voxels can grow wide and take
over its neighbours. Voxels are updated as the two colours of a chessboard in turn, so that no two neighbours change at
once: the iterations cannot oscillate, and the order within a colour does not matter.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from napari_medgpu.cluster.presets.shared import parts
from napari_medgpu.compute import Array, Backend, Progress, array_module

_LEAST_VARIANCE = 1e-4  # of scaled features; it keeps noise-free or duplicated ones from having infinite weight
_LEAST_SCORE = -60.0  # exp of less would lead to subnormal numbers, which are slow on a CPU


@dataclass(frozen=True)
class Classes:
    weights: np.ndarray
    """The summed memberships."""
    means: np.ndarray
    covariance: np.ndarray
    log_priors: np.ndarray


class Field:
    """The memberships of some voxels, kept on a grid with a rim of zeros so that every voxel has all its neighbours."""

    def __init__(
        self, backend: Backend, values: Array, inside: np.ndarray, spacing_mm: np.ndarray, k: int, progress: Progress
    ) -> None:
        """`values` are the scaled (features, voxels) values of the voxels `inside`, on the device."""
        xp = backend.xp
        features, count = values.shape
        self._backend = backend
        self._progress = progress
        self._k = k
        axes = [axis for axis, length in enumerate(inside.shape) if length > 1]
        # With odd lengths every stride is odd, so the parity of a voxel's flat index is its colour.
        rim = [(1, 1 + (length + 1) % 2) if length > 1 else (0, 0) for length in inside.shape]
        grid = backend.upload(np.pad(inside, rim))
        self._shape = grid.shape
        self._crop = tuple(slice(before, before + n) for (before, _), n in zip(rim, inside.shape, strict=True))
        closest = min(spacing_mm[axis] for axis in axes)
        self._neighbours = [(math.prod(grid.shape[axis + 1 :]), float(closest / spacing_mm[axis])) for axis in axes]
        places = xp.flatnonzero(grid)
        self._colours = []
        for colour in (0, 1):
            chosen = xp.flatnonzero((places & 1) == colour)
            self._colours.append((places.take(chosen), values.take(chosen, axis=1)))
        self._memberships = xp.zeros((k, grid.size), np.float32)
        self._reserved = self.resident_bytes(inside.shape, features, count, k)
        self._count = count

    @staticmethod
    def resident_bytes(shape: tuple[int, ...], features: int, count: int, k: int) -> int:
        return math.prod(n + 3 if n > 1 else 1 for n in shape) * (4 * k + 8) + count * (12 * features + 32)

    def update(self, classes: Classes, smoothness: float, scatter: np.ndarray) -> tuple[Classes, float]:
        """One round of EM, given the values' mean outer product. Also the mean share of a voxel that changed class."""
        backend = self._backend
        xp = self._backend.xp
        features = classes.means.shape[1]
        slopes = np.linalg.solve(classes.covariance + _LEAST_VARIANCE * np.eye(features), classes.means.T).T
        offsets = backend.upload(-0.5 * (slopes * classes.means).sum(axis=1, keepdims=True), np.float32)
        slopes = backend.upload(slopes, np.float32)
        log_priors = backend.upload(classes.log_priors[:, None], np.float32)
        totals: dict[tuple[int, int], Array] = {}

        def work(job: tuple[int, slice]) -> None:
            colour, part = job
            places = self._colours[colour][0][part]
            values = self._colours[colour][1][:, part]
            scores = xp.repeat(log_priors, len(places), axis=1)
            for stride, weight in self._neighbours:
                around = self._memberships.take(places - stride, axis=1)
                around += self._memberships.take(places + stride, axis=1)
                around *= smoothness * weight
                scores += around
            shares = _softmax(scores + offsets + (slopes @ values if features > 1 else slopes * values))
            moved = abs(shares - self._memberships.take(places, axis=1))
            for row, new in zip(self._memberships, shares, strict=True):
                row[places] = new
            terms = itertools.chain([moved, _softmax(scores), shares], (shares * feature for feature in values))
            totals[colour, part.start] = xp.stack([term.sum(axis=1, dtype=np.float64) for term in terms], axis=1)

        for colour, (places, _) in enumerate(self._colours):
            jobs = [(colour, part) for part in parts(backend, len(places), self._k, 64, self._reserved, scale=2)]
            backend.each(work, jobs, lambda _: self._progress.advance(0))
        total = backend.download(xp.stack([totals[key] for key in sorted(totals)])).sum(axis=0)
        moved, expected, weights = total.T[:3]
        following = classes_of(weights, total[:, 3:] / weights[:, None], scatter)
        # A step of iterative scaling: the prior alone should expect as much of each class as there is.
        following = replace(following, log_priors=classes.log_priors + np.log(weights / expected))
        return following, moved.sum() / (2 * self._count)

    def memberships(self, label: int) -> Array:
        """One class's memberships on the image's own grid."""
        return self._backend.xp.ascontiguousarray(self._memberships[label].reshape(self._shape)[self._crop])

    def likeliest(self) -> Array:
        """Each voxel's likeliest class, counted from 1, on the image's own grid."""
        xp = self._backend.xp
        labels = xp.zeros(self._memberships.shape[1], np.uint8)

        def work(places: Array) -> None:
            labels[places] = self._memberships.take(places, axis=1).argmax(axis=0) + 1

        for places, _ in self._colours:
            jobs = [places[part] for part in parts(self._backend, len(places), self._k, 64, self._reserved)]
            self._backend.each(work, jobs, lambda _: self._progress.advance(0))
        return labels.reshape(self._shape)[self._crop]


def classes_of(weights: np.ndarray, means: np.ndarray, scatter: np.ndarray) -> Classes:
    """The covariance within the classes is what their means leave of the whole."""
    return Classes(weights, means, scatter - (means.T * weights / weights.sum()) @ means, np.zeros(len(means)))


def _softmax(scores: Array) -> Array:
    """Log odds as probabilities along the first axis, in place."""
    xp = array_module(scores)
    scores -= scores.max(axis=0)
    xp.exp(xp.maximum(scores, _LEAST_SCORE, out=scores), out=scores)
    scores /= scores.sum(axis=0)
    return scores
