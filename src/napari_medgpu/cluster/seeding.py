"""Greedy k-means++: each new centre is the best of a few points, drawn by their squared distance from the others."""

import math

import numpy as np

from napari_medgpu.cluster.lloyd import Points
from napari_medgpu.compute import Array, Progress

_LEAST_SAMPLE = 1 << 15
_SAMPLE_PER_CENTRE = 32
_MOST_VALUES = 1 << 24


def seed_centres(points: Points, k: int, rng: np.random.Generator, progress: Progress) -> Array:
    """`k` starting centres, from a sample: seeding on every point would cost as much as the fit.

    The draws are made on the host, so every device and budget starts alike. If the sample has fewer than `k` distinct
    points, some centres repeat, and the fit treats them as empty clusters.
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
        progress.advance(0)
    return sample.take(xp.concatenate(chosen), axis=1).T + points.mean
