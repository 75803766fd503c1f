"""Clustered PCA (Kambhatla and Leen 1997): each cluster is a mean and the leading eigenvectors of its scatter.

A point's distance is its squared residual from that affine subspace. As in `lloyd`, it is scored in float32, and again
in float64 where two clusters are within rounding of each other. Points and means are measured from the points' mean.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_medgpu import compute
from napari_medgpu.cluster.lloyd import Fit
from napari_medgpu.cluster.metrics import with_largest_positive
from napari_medgpu.cluster.points import IN_DOUBT, UNDERFLOW, Points
from napari_medgpu.compute import Array, all_true, array_module, blocks, spans

_THREADS, _POINTS, _ROWS = 128, 4, 12  # a thread projects so many points on so many rows at once
_GPU_VALUES, _CPU_VALUES = 1 << 23, 1 << 18  # in a block of points
_LEAST_SAMPLE = 8192
_NEIGHBOURS_PER_UNKNOWN = 3
_SAMPLE_PER_NEIGHBOUR = 16
_EXACT = 1e-12  # of the variance: a residual below this is rounding


@dataclass(frozen=True)
class Subspaces:
    means: Array
    """(k, features), float64."""
    components: Array
    """(k, components, features), orthonormal."""

    def rows(self) -> Array:
        """(k, 1 + components, 1 + features): times (1, x), first |m|^2 - 2 x.m and then each projection of x - m."""
        xp = array_module(self.means)
        means = self.means[:, None]
        slopes = xp.concatenate([-2 * means, self.components], axis=1)
        offsets = (xp.concatenate([means, -self.components], axis=1) * means).sum(axis=2, keepdims=True)
        return xp.concatenate([offsets, slopes], axis=2)


def _scores(rows: Array, x: Array) -> Array:
    """(k, points): the residuals less |x|^2, in the precision of the arguments."""
    products = (rows[:, :, 1:].reshape(-1, len(x)) @ x).reshape(*rows.shape[:2], -1)
    products += rows[:, :, :1]
    return products[:, 0] - (products[:, 1:] * products[:, 1:]).sum(axis=1)


def seed_subspaces(points: Points, k: int, components: int, rng: np.random.Generator) -> Subspaces:
    """As k-means++, where a candidate is the subspace through a drawn point's nearest neighbours in a sample."""
    backend = points.backend
    xp = points.backend.xp
    trials = 2 + int(math.log(k))
    neighbours = min(points.count, _NEIGHBOURS_PER_UNKNOWN * (components + 1))
    size = min(points.count, max(_LEAST_SAMPLE, _SAMPLE_PER_NEIGHBOUR * neighbours * k))
    each = 8 * (2 * points.features + 3 * trials * (components + 2))
    backend.how_many_fit(each, reserved=points.resident_bytes, least=size)
    sample = points.take(np.sort(rng.choice(points.count, size, replace=False, shuffle=False))) - points.mean[:, None]
    lengths = (sample * sample).sum(axis=0)
    draws = backend.upload(rng.random((k, trials)))
    nearest = lengths
    means = []
    bases = []
    for number in range(k):
        running = xp.cumsum(nearest)
        drawn = xp.searchsorted(running[:-1], draws[number] * running[-1], side="right")
        around = xp.argsort(lengths - 2 * sample.take(drawn, axis=1).T @ sample, axis=1)[:, :neighbours]
        patches = sample.take(around, axis=1).transpose(1, 0, 2)
        centres = patches.mean(axis=2)
        patches = patches - centres[:, :, None]
        # The patches' own small scatter is cheap to decompose. A direction that a patch lacks comes out as zeros.
        squares, weights = xp.linalg.eigh(patches.transpose(0, 2, 1) @ patches)
        squares = squares[:, None, ::-1][..., :components]
        weights = weights[:, :, ::-1][..., :components]
        gains = (squares > _EXACT * squares[..., :1]) / xp.sqrt(xp.maximum(squares, 1e-300))
        candidates = Subspaces(centres, (patches @ (weights * gains)).transpose(0, 2, 1))
        outcomes = xp.maximum(_scores(candidates.rows(), sample) + lengths, 0)
        outcomes = xp.minimum(outcomes, nearest) if number else outcomes
        best = (outcomes.sum(axis=1) / (points.variances.sum() or 1)).astype(np.float32).argmin(keepdims=True)
        nearest = outcomes.take(best, axis=0)[0]
        means.append(centres.take(best, axis=0))
        bases.append(candidates.components.take(best, axis=0))
        points.progress.advance(0)
    return Subspaces(xp.concatenate(means), xp.concatenate(bases))


def fit_subspaces(points: Points, model: Subspaces, max_iter: int, tol: float) -> Fit:
    """Stops when no label changes, or the error falls by at most the share `tol`. With `max_iter` 0 it only assigns."""
    backend = points.backend
    xp = points.backend.xp
    components = model.components.shape[1]
    moments = _Moments(points, len(model.means), components)
    labels = moments.assign(model)
    iterations = 0
    converged = False
    error = moments.error(model)
    while iterations < max_iter and not converged:
        was_empty = moments.refill_empty(model, labels)
        model = moments.fitted(model)
        earlier = labels
        labels = moments.assign(model)
        before = error
        error = moments.error(model)
        iterations = iterations + 1
        converged = not was_empty and (all_true(labels == earlier) or before - error <= tol * before)
        points.progress.advance()
    variances = moments.along(model) / xp.maximum(moments.sizes, 1)[:, None]
    arrays = (
        model.means + points.mean,
        moments.sizes,
        with_largest_positive(model.components),
        xp.maximum(variances, 0),
    )
    centres, sizes, bases, variances = map(backend.download, arrays)
    return Fit(labels, centres, sizes.astype(np.int64), error, iterations, converged, bases, variances)


class _Moments:
    """Each cluster's size, sum and sum of outer products, in float64."""

    def __init__(self, points: Points, k: int, components: int) -> None:
        backend = points.backend
        features = points.features
        self._points = points
        self._backend = backend
        self._k = k
        width = max(features, k * (components + 1))
        reserved = points.resident_bytes + 48 * k * features**2
        most = max(256, (_GPU_VALUES if backend.is_gpu else _CPU_VALUES) // width)
        self._block = backend.how_many_fit(64 * width * backend.workers, reserved=reserved, most=most)
        self.sizes = backend.empty(k, np.float64)
        self._sums = backend.empty((k, features), np.float64)
        self._products = backend.empty((k, features, features), np.float64)

    def assign(self, model: Subspaces) -> Array:
        """The labels under `model`, whose moments these become."""
        labels = self._backend.empty(self._points.count, np.int32)
        rows = model.rows()
        longest = math.sqrt(float(rows[:, 0, 0].max()))
        for array in (self.sizes, self._sums, self._products):
            array.fill(0)
        for part, values in self._points:
            choices = self._choose(values, rows, longest)
            for at, x in self._blocks(values, self._backend.xp.flatnonzero(choices == IN_DOUBT)):
                choices[at] = _scores(rows, x).argmin(axis=0)
            labels[part] = choices
            self._add(values, choices)
        return labels

    def _blocks(self, values: Array, chosen: Array) -> Iterator[tuple[Array, Array]]:
        for span in spans(len(chosen), self._block):
            yield chosen[span], values.take(chosen[span], axis=1) - self._points.mean[:, None]

    def _choose(self, values: Array, rows: Array, longest: float) -> Array:
        points = self._points
        backend = self._backend
        features, count = values.shape
        choices = backend.empty(count, np.int32)
        single = rows.astype(np.float32)
        rounding = points.rounding * (1 + 2 * math.sqrt(rows.shape[1]))
        if backend.is_gpu:
            groups = blocks(rows.shape[1], _ROWS)
            table = backend.xp.zeros((self._k, groups * _ROWS, features + 1), np.float32)
            table[:, : rows.shape[1]] = single
            table = table.reshape(-1, _ROWS, features + 1).transpose(0, 2, 1).copy(order="C")
            backend.load(compute.read_source(Path(__file__).with_suffix(".cu")), POINTS=_POINTS, ROWS=_ROWS).launch(
                "nearest_subspace", blocks(count, _POINTS * _THREADS), _THREADS,
                values, count, features, points.single_mean, table, self._k, groups, longest, rounding, choices,
            )  # fmt: skip
            return choices

        def work(span: slice) -> None:
            scores = _scores(single, x := values[:, span] - points.single_mean[:, None])
            margins = rounding * (np.sqrt(np.einsum("fp,fp->p", x, x)) + longest) ** 2 + UNDERFLOW
            near = scores <= scores.min(axis=0) + margins
            choices[span] = np.where(near.sum(axis=0) == 1, near.argmax(axis=0), IN_DOUBT)

        backend.each(work, spans(count, self._block), lambda _: points.progress.advance(0))
        return choices

    def _add(self, values: Array, choices: Array) -> None:
        xp = self._backend.xp
        order = xp.argsort(choices, kind="stable")
        sizes = xp.bincount(choices, minlength=self._k)
        self.sizes += sizes
        edges = np.cumsum([0, *sizes.tolist()]).tolist()

        def add(cluster: int) -> None:
            for _, x in self._blocks(values, order[edges[cluster] : edges[cluster + 1]]):
                self._sums[cluster] += x.sum(axis=1)
                self._products[cluster] += x @ x.T

        self._backend.each(add, range(self._k), lambda _: self._points.progress.advance(0))

    def _about(self, means: Array) -> Array:
        mixed = means[:, :, None] * (self._sums - self.sizes[:, None] * means / 2)[:, None]
        return self._products - mixed - mixed.transpose(0, 2, 1)

    def along(self, model: Subspaces) -> Array:
        """(k, components): the summed squared projections."""
        return (model.components @ self._about(model.means) * model.components).sum(axis=2)

    def error(self, model: Subspaces) -> float:
        return max(0.0, float(self._about(model.means).trace(axis1=1, axis2=2).sum() - self.along(model).sum()))

    def fitted(self, old: Subspaces) -> Subspaces:
        xp = self._backend.xp
        is_filled = self.sizes[:, None] > 0
        means = xp.where(is_filled, self._sums / xp.maximum(self.sizes, 1)[:, None], old.means)
        vectors = xp.linalg.eigh(self._about(means))[1]
        return Subspaces(means, vectors[:, :, : -old.components.shape[1] - 1 : -1].transpose(0, 2, 1).copy(order="C"))

    def refill_empty(self, model: Subspaces, labels: Array) -> bool:
        """Give each empty cluster one of the points of largest residual, unless all fit exactly. Says if any moved."""
        points = self._points
        xp = self._backend.xp
        empty = np.flatnonzero(self._backend.download(self.sizes) == 0).tolist()
        if not empty:
            return False
        rows = model.rows()
        found = []
        for _, values in points:
            blocks_of_part = self._blocks(values, xp.arange(values.shape[1]))
            found += [
                self._backend.download(_scores(rows, x).min(axis=0) + (x * x).sum(axis=0)) for _, x in blocks_of_part
            ]
        residuals = np.concatenate(found)
        worst = np.argsort(-residuals, kind="stable")[: len(empty)]
        worst = worst[residuals[worst] > _EXACT * points.variances.sum()]
        for at, new in zip(worst.tolist(), empty, strict=False):
            x = points.take(np.array([at]))[:, 0] - points.mean
            for cluster, sign in ((int(labels[at]), -1), (new, 1)):
                self.sizes[cluster] += sign
                self._sums[cluster] += sign * x
                self._products[cluster] += sign * xp.outer(x, x)
        return len(worst) > 0
