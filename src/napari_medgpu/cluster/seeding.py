"""Where the centres start: by k-means++, or by splitting."""

import math
from functools import partial
from pathlib import Path

import numpy as np

from napari_medgpu.cluster.assignment import chooser_for
from napari_medgpu.cluster.lloyd import TooFewValues, lloyd
from napari_medgpu.cluster.metrics import Metric
from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array, blocks, in_threads, read_source, spans

_LEAST_SAMPLE = 1 << 15
_SAMPLE_PER_CENTRE = 32
_MOST_VALUES = 1 << 24
_VALUES_PER_TASK = 1 << 19
_ITERATIONS_PER_SPLIT = 10
_WARP = 32
_NUDGE = 0.01  # of a cluster's spread


def seed_centres(points: Points, k: int, rng: np.random.Generator) -> Array:
    """Greedy k-means++: each new centre is the best of a few points, drawn by their squared distance from the others.

    It works on a sample, since every point would cost as much as the fit. The draws are made on the host, so every
    device and budget starts alike. If the sample has fewer than `k` distinct points, some centres repeat, and the fit
    treats them as empty clusters.
    """
    backend = points.backend
    size = min(points.count, max(min(_LEAST_SAMPLE, _MOST_VALUES // points.features), _SAMPLE_PER_CENTRE * k))
    trials = 2 + int(math.log(k))
    backend.how_many_fit(8 * (2 * points.features + 4 * trials), reserved=points.resident_bytes, least=size)
    sample = points.take(np.sort(rng.choice(points.count, size, replace=False, shuffle=False)))
    sample -= points.mean[:, None]
    draws = rng.random((k, trials))
    first = int(rng.integers(size))
    chosen = (_chosen_on_gpu if backend.is_gpu else _chosen_on_cpu)(points, sample, first, draws)
    return sample.take(chosen, axis=1).T + points.mean


def _chosen_on_cpu(points: Points, sample: np.ndarray, first: int, draws: np.ndarray) -> list[int]:
    lengths = np.einsum("fp,fp->p", sample, sample)
    chosen = []
    candidates = np.array([first])
    nearest = np.full(len(lengths), np.inf)
    parts = spans(len(lengths), max(1, _VALUES_PER_TASK // len(sample)))
    for shares in np.roll(draws, -1, axis=0):
        outcomes = np.empty((len(candidates), len(lengths)))
        in_threads(partial(_try_candidates, sample, lengths, candidates, nearest, outcomes), parts)
        # Rounded, so that equally good candidates are not ranked by the order in which a device adds.
        best = (outcomes.sum(axis=1) / (points.variances.sum() or 1)).astype(np.float32).argmin()
        chosen.append(candidates[best])
        running = np.cumsum(nearest := outcomes[best])
        candidates = np.searchsorted(running[:-1], shares * running[-1], side="right")
        if running[-1] == 0:  # the sample has no other value, and every further draw would be this one
            return chosen + [candidates[0]] * (len(draws) - len(chosen))
        points.progress.advance(0)
    return chosen


def _try_candidates(
    sample: np.ndarray, lengths: np.ndarray, candidates: np.ndarray, nearest: np.ndarray, out: np.ndarray, part: slice
) -> None:
    """Write these points' squared distances from their nearest centre, if each candidate were added."""
    distances = np.matmul(-2 * sample[:, candidates].T, sample[:, part], out=out[:, part])
    distances += lengths[part]
    distances += lengths[candidates, None]
    np.maximum(np.minimum(distances, nearest[part], out=distances), 0, out=distances)


def _chosen_on_gpu(points: Points, sample: Array, first: int, draws: np.ndarray) -> Array:
    backend = points.backend
    features, size = sample.shape
    k, trials = draws.shape
    slices = 8 if features >= 32 else 1
    strips = blocks(size, _WARP)
    kernels = backend.load(read_source(Path(__file__).with_suffix(".cu")), TRIALS=trials, SLICES=slices)
    outcomes = [backend.empty((trials, size), np.float64) for _ in range(2)]
    sums = backend.empty((trials, strips), np.float64)
    candidates = backend.xp.full(trials, first, np.int32)
    taken = backend.empty(1, np.int32)
    chosen = backend.empty(k, np.int32)
    shares = backend.upload(np.roll(draws, -1, axis=0))
    unit = points.variances.sum() or 1
    for number in range(k):
        now = outcomes[number % 2]
        before = outcomes[1 - number % 2] if number else None
        kernels.launch(
            "try_candidates", strips, _WARP * slices, sample, size, features, candidates, before, taken, now, sums
        )
        kernels.launch(
            "draw_candidates",
            1,
            _WARP * trials,
            now,
            sums,
            size,
            unit,
            shares[number],
            candidates,
            taken,
            chosen[number:],
        )
        points.progress.advance(0)
    return chosen


def split_centres(points: Points, metric: Metric, k: int, tol: float, rng: np.random.Generator) -> Array:
    """Linde, Buzo and Gray's growth from one centre: split the clusters of largest error, fit briefly, and repeat.

    A round splits at most half of the clusters, so that those which hold little error do not get as many centres.
    """
    backend = points.backend
    xp = points.backend.xp
    centres = metric.constrained(points.mean[None])
    while (count := len(centres)) < k:
        try:
            chooser = chooser_for(points, count, "auto")
            fit = lloyd(points, metric, chooser, centres, _ITERATIONS_PER_SPLIT, tol, step=0)
        except TooFewValues as error:
            raise TooFewValues(k, error.distinct) from None
        del chooser
        exact = backend.upload(fit.centres.T)
        errors = np.zeros(count)
        for part, values in points:
            distances = points.loops.distances(values, exact, fit.labels[part])
            errors += backend.download(xp.bincount(fit.labels[part], distances, count))
        # Rounded, so that the order in which a device adds leaves no trace.
        errors = (errors / (points.variances.sum() or 1)).astype(np.float32)
        worst = np.argsort(-errors, kind="stable")[: min(k - count, max(1, count // 2))]
        shares = errors[worst] / np.maximum(fit.sizes[worst], 1)
        spreads = np.sqrt(np.outer(shares, points.variances)).astype(np.float32)
        nudges = _NUDGE * spreads * rng.standard_normal(spreads.shape)
        rows = fit.centres.copy()
        rows[worst] -= nudges
        centres = metric.constrained(backend.upload(np.concatenate([rows, rows[worst] + 2 * nudges])))
    return centres
