"""Where the centres start: by k-means++, or by splitting."""

import math

import numpy as np

from napari_medgpu.cluster.assignment import chooser_for
from napari_medgpu.cluster.lloyd import TooFewValues, lloyd
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array

_LEAST_SAMPLE = 1 << 15
_SAMPLE_PER_CENTRE = 32
_MOST_VALUES = 1 << 24
_ITERATIONS_PER_SPLIT = 10
_NUDGE = 0.01  # of a cluster's spread


def seed_centres(points: Points, k: int, rng: np.random.Generator) -> Array:
    """Greedy k-means++: each new centre is the best of a few points, drawn by their squared distance from the others.

    It works on a sample, since every point would cost as much as the fit. The draws are made on the host, so every
    device and budget starts alike. If the sample has fewer than `k` distinct points, some centres repeat, and the fit
    treats them as empty clusters.
    """
    backend, xp = points.backend, points.backend.xp
    size = min(points.count, max(min(_LEAST_SAMPLE, _MOST_VALUES // points.features), _SAMPLE_PER_CENTRE * k))
    trials = 2 + int(math.log(k))
    backend.how_many_fit(8 * (2 * points.features + 4 * trials), reserved=points.resident_bytes, least=size)
    sample = points.take(np.sort(rng.choice(points.count, size, replace=False, shuffle=False)))
    sample -= points.mean[:, None]
    lengths = (sample * sample).sum(axis=0)
    draws = backend.upload(rng.random((k, trials)))

    def squared_distances(chosen: Array) -> Array:
        distances = -2 * sample.take(chosen, axis=1).T @ sample
        distances += lengths
        distances += lengths.take(chosen)[:, None]
        return xp.maximum(distances, 0, out=distances)

    chosen = [backend.upload(rng.integers(size, size=1))]
    nearest = squared_distances(chosen[0])[0]
    for number in range(1, k):
        running = xp.cumsum(nearest)
        candidates = xp.searchsorted(running[:-1], draws[number] * running[-1], side="right")
        outcomes = xp.minimum(squared_distances(candidates), nearest)
        # Rounded, so that equally good candidates are not ranked by the order in which a device adds.
        best = outcomes.sum(axis=1).astype(np.float32).argmin(keepdims=True)
        chosen.append(candidates.take(best))
        nearest = outcomes.take(best, axis=0)[0]
        points.progress.advance(0)
    return sample.take(xp.concatenate(chosen), axis=1).T + points.mean


def split_centres(points: Points, metric: Metric, k: int, tol: float, rng: np.random.Generator) -> Array:
    """Linde, Buzo and Gray's growth from one centre: split the clusters of largest error, fit briefly, and repeat.

    A round splits at most half of the clusters, so that those which hold little error do not get as many centres.
    """
    backend, xp = points.backend, points.backend.xp
    centres = metric.constrained(points.mean[None])
    while (count := len(centres)) < k:
        try:
            chooser = chooser_for(points, count, "auto")
            fit = lloyd(points, metric, chooser, centres, _ITERATIONS_PER_SPLIT, tol, step=0)
        except TooFewValues as error:
            raise TooFewValues(k, error.distinct) from None
        del chooser
        exact, errors = backend.upload(fit.centres.T), np.zeros(count)
        for part, values in points:
            distances = points.loops.distances(values, exact, fit.labels[part])
            errors += backend.download(xp.bincount(fit.labels[part], distances, count))
        errors = errors.astype(np.float32)  # so that the order in which a device adds leaves no trace
        worst = np.argsort(-errors, kind="stable")[: min(k - count, max(1, count // 2))]
        shares = errors[worst] / np.maximum(fit.sizes[worst], 1) / max(points.variances.sum(), 1e-300)
        spreads = np.sqrt(np.outer(shares, points.variances)).astype(np.float32)
        nudges, rows = _NUDGE * spreads * rng.standard_normal(spreads.shape), fit.centres.copy()
        rows[worst] -= nudges
        centres = metric.constrained(backend.upload(np.concatenate([rows, rows[worst] + 2 * nudges])))
    return centres
