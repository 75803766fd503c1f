"""Generalised least squares with each voxel's noise model: the fit behind the z map and the parametric p values.

Whitening is conditional on a run's first frames, as many as the model's order. Each run's own nuisance columns are
eliminated within the run, so the cost grows only in proportion to the number of runs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, array_module, spans
from napari_medgpu.fmri.subject.noise import Noise, sum_of_products
from napari_medgpu.fmri.subject.passes import over_voxels, smoothed_stretches
from napari_medgpu.fmri.subject.spatial_filters import Smoother
from napari_medgpu.stats.analysis import Design
from napari_medgpu.stats.glm import Model

_LEAST_PIVOT = 1e-10  # of a unit column's square: less of it than this survives the whitening
_LEAST_RSS = 1e-12  # of the explained sum of squares: a perfect fit's statistic is huge, but finite
_TINY = 1e-30
_FEWEST_DF = 4.0  # random field theory needs more than the dimensions
_FREQUENCIES = 256
_VALUES_IN_CACHE = 1 << 19


@dataclass(frozen=True, eq=False)
class Partition:
    """The design's space as orthonormal columns: for each run those that are its own and untested, and the rest."""

    runs: Sequence[slice]
    own: Sequence[np.ndarray]
    shared: np.ndarray

    @classmethod
    def of(cls, design: Design, runs: Sequence[slice]) -> "Partition":
        matrix = design.matrix / np.maximum(np.linalg.norm(design.matrix, axis=0), math.ulp(0))
        present = np.array([matrix[run].any(axis=0) for run in runs])
        is_shared = (present.sum(axis=0) > 1) | np.vstack([each.weights for each in design.contrasts]).any(axis=0)
        own = [orthonormal(matrix[run][:, here & ~is_shared]) for run, here in zip(runs, present, strict=True)]
        shared = matrix[:, is_shared]
        for run, basis in zip(runs, own, strict=True):
            shared[run] -= basis @ (basis.T @ shared[run])
        return cls(runs, own, orthonormal(shared))

    def of_run(self, number: int) -> np.ndarray:
        return np.hstack([self.own[number], self.shared[self.runs[number]]])


def orthonormal(columns: np.ndarray) -> np.ndarray:
    """A basis of the space of columns whose lengths are at most about 1."""
    left, singular, _ = np.linalg.svd(columns, full_matrices=False)
    return np.asarray(left[:, singular > 2e-6])


@dataclass(frozen=True, eq=False)
class WhitenedFit:
    """Of one contrast, on the host."""

    statistic: np.ndarray
    """t or F"""
    df: float
    variance: np.ndarray
    """Of a t contrast's effect by generalised least squares."""
    plain_variance: np.ndarray
    """Of its effect by ordinary least squares, in the same noise."""
    plain_statistic: np.ndarray
    """That effect over its SD."""


def whitened_sums(
    backend: Backend,
    frames: Array,
    columns: np.ndarray,
    noise: Noise,
    smooth: Smoother,
    held: int,
    progress: Progress,
) -> Array:
    """(columns + 1, voxels): the products of a run's smoothed, whitened residuals with each whitened column, and with
    themselves."""
    order = len(noise.coefficients)
    regressors = backend.upload(np.pad(columns, [(order, 0), (0, 0)]).T.copy(), np.float32)
    sums = backend.xp.zeros((columns.shape[1] + 1, frames.shape[1]), np.float32)

    def add(recent: Array, start: int, part: slice) -> None:
        count = len(recent) - order
        coefficients = noise.coefficients[:, part]
        white = recent[order:, part].copy()
        for lag, coefficient in enumerate(coefficients, 1):
            white -= coefficient * recent[order - lag : order - lag + count, part]
        white[: max(0, order - start)] = 0
        totals = sums[:-1, part]
        totals += regressors[:, start + order : start + order + count] @ white
        for lag, coefficient in enumerate(coefficients, 1):
            first = start + order - lag
            products = regressors[:, first : first + count] @ white
            products *= coefficient
            totals -= products
        sums[-1, part] += sum_of_products(white, white)

    start = 0
    for _, recent in smoothed_stretches(backend, [frames], order, smooth, held + 2 * sums.nbytes, progress):
        over_voxels(backend, partial(add, recent, start), frames.shape[1])
        start += len(recent) - order
    return sums


def fit_whitened(
    backend: Backend,
    columns: Partition,
    noises: Sequence[Noise],
    sums: Sequence[Array],
    fitted: Array,
    models: Sequence[Model],
    held: int,
    progress: Progress,
) -> list[WhitenedFit]:
    """`fitted` are the (shared columns, voxels) coefficients of the smoothed data by ordinary least squares."""
    xp = backend.xp
    order, voxels = noises[0].coefficients.shape
    runs = range(len(columns.runs))
    lagged = [backend.upload(_lagged_grams(columns.of_run(number), order)) for number in runs]
    df = max(models[0].df - order * len(runs), _FEWEST_DF)
    run_dfs = [max(len(own) - order - own.shape[1] - columns.shared.shape[1] / len(runs), 1) for own in columns.own]
    # Weights that are estimated make a weighted mean less certain than it seems (Meier 1953).
    inflation = 1 + 4 * (1 - 1 / len(runs)) / float(np.mean(run_dfs))
    rotations = [backend.upload(_tested_last(model.tested.T @ columns.shared)) for model in models]
    estimators = backend.upload(np.array([model.estimator[0] for model in models]) @ columns.shared, np.float32)
    harmonics = backend.upload(waves(order), np.float32)
    passed = [
        backend.upload(np.array([passed_power(model.estimator[0, run]) for model in models]), np.float32)
        for run in columns.runs
    ]
    out = backend.empty((len(models), 4, voxels))

    def fit(part: slice) -> None:
        total: Array = 0
        plain: Array = 0
        for number, noise in enumerate(noises):
            system = _system(lagged[number], noise.coefficients[:, part], sums[number][:, part])
            system = _eliminated(system, columns.own[number].shape[1])
            innovation = xp.maximum(system[-1, -1], _TINY) / run_dfs[number]
            total = total + (system / innovation if len(runs) > 1 else system)
            response = harmonics[:, :1] - harmonics[:, 1:] @ noise.coefficients[:, part]
            response *= response
            spectrum = 1 / xp.maximum(response[:_FREQUENCIES] + response[_FREQUENCIES:], 1e-12)
            plain = plain + passed[number] @ spectrum * innovation
        for number, (model, rotation) in enumerate(zip(models, rotations, strict=True)):
            statistic, variance = _test(total, rotation, fitted[:, part], model, df / inflation)
            out[number, 0, part] = statistic
            out[number, 1, part] = variance * float((model.estimator[0] ** 2).sum())
            out[number, 2, part] = plain[number]
            out[number, 3, part] = estimators[number] @ fitted[:, part] / xp.sqrt(xp.maximum(plain[number], _TINY))

    values = (order + 1) ** 2 + 4 * max(len(own) for own in sums) ** 2 + 2 * _FREQUENCIES
    most = voxels if backend.is_gpu else max(256, _VALUES_IN_CACHE // values)
    size = backend.how_many_fit(12 * values * backend.workers, reserved=held, most=most)
    backend.each(fit, spans(voxels, size), lambda _: progress.advance(0))
    return [
        WhitenedFit(statistic, _effective_df(df, model, columns.runs, order), *others)
        for model, (statistic, *others) in zip(models, backend.download(out), strict=True)
    ]


def _effective_df(df: float, model: Model, runs: Sequence[slice], order: int) -> float:
    """Fewer, since the noise model is itself an estimate (Worsley 2005, doi 10.1016/j.neuroimage.2005.02.007).

    Its pooling over space earns nothing back: noise that neighbours share, such as breathing, errs alike in all.
    """
    courses = [column[run] for run in runs for column in model.tested.T]
    correlations = np.sum([np.correlate(np.pad(own, (0, order)), own)[1:] for own in courses], axis=0) / model.rank
    return max(df / (1 + 2 * float(correlations @ correlations)), _FEWEST_DF)


def waves(order: int) -> np.ndarray:
    """(cosines and then sines, lags from 0), at the middles of equal bands up to the Nyquist frequency."""
    angles = np.outer(np.pi * (np.arange(_FREQUENCIES) + 0.5) / _FREQUENCIES, np.arange(order + 1))
    return np.vstack([np.cos(angles), np.sin(angles)])


def passed_power(estimator: np.ndarray) -> np.ndarray:
    """The variance of a weighted sum over time, as weights on the noise's spectrum in those bands."""
    points = _FREQUENCIES * math.ceil(len(estimator) / _FREQUENCIES)
    power = np.abs(np.fft.rfft(estimator, 4 * points)[1::2]) ** 2
    return np.asarray(power.reshape(_FREQUENCIES, -1).sum(axis=1) / points)


def _lagged_grams(columns: np.ndarray, order: int) -> np.ndarray:
    """(pairs of columns, pairs of lags): the products of the delayed columns."""
    count = columns.shape[1]
    delayed = np.hstack([columns[order - lag : len(columns) - lag] for lag in range(order + 1)])
    grams = (delayed.T @ delayed).reshape(order + 1, count, order + 1, count)
    return grams.transpose(1, 3, 0, 2).reshape(count * count, -1)


def _system(lagged: Array, coefficients: Array, sums: Array) -> Array:
    """(columns + 1, columns + 1, voxels): all products among the whitened columns and residuals."""
    xp = array_module(sums)
    size, voxels = sums.shape
    taps = xp.concatenate([xp.ones((1, voxels)), -coefficients.astype(np.float64)])
    system = xp.empty((size, size, voxels))
    system[:-1, :-1] = (lagged @ (taps[:, None] * taps).reshape(-1, voxels)).reshape(size - 1, size - 1, voxels)
    system[-1] = sums
    system[:, -1] = sums
    return system


def _eliminated(system: Array, count: int) -> Array:
    """The products that are left when the first columns are regressed out of the others. `system` is overwritten."""
    xp = array_module(system)
    for _ in range(count):
        pivot = system[0, 0]
        share = system[1:, 0] * ((pivot > _LEAST_PIVOT) / xp.maximum(pivot, _LEAST_PIVOT))
        system[1:, 1:] -= share[:, None] * system[0, 1:]
        system = system[1:, 1:]
    return system


def _tested_last(tested: np.ndarray) -> np.ndarray:
    """A rotation of the shared columns that ends with these orthonormal rows, and leaves the residuals as they are."""
    others = np.linalg.svd(tested)[2][len(tested) :]
    rotation = np.eye(tested.shape[1] + 1)
    rotation[:-1, :-1] = np.vstack([others, tested])
    return rotation


def _test(total: Array, rotation: Array, fitted: Array, model: Model, df: float) -> tuple[Array, Array]:
    """t or F, and the variance of the first tested coefficient."""
    xp = array_module(total)
    size = len(rotation)
    rotated = total
    for _ in range(2):
        rotated = (rotation @ rotated.reshape(size, -1)).reshape(size, size, -1).transpose(1, 0, 2).copy()
    system = _eliminated(rotated, size - 1 - model.rank)
    rss = _eliminated(system.copy(), model.rank)[0, 0]
    information = xp.maximum(system[0, 0], _TINY)
    plain = rotation[-1 - model.rank : -1, :-1] @ fitted.astype(np.float64)
    scores = system[:-1, -1] + (system[:-1, :-1] * plain).sum(axis=1)
    system[:-1, -1] = scores
    system[-1, :-1] = scores
    system[-1, -1] = 0
    explained = -_eliminated(system, model.rank)[0, 0]
    variance = xp.maximum(rss, _LEAST_RSS * explained + _TINY) / df
    if model.is_f:
        return explained / model.rank / variance, variance / information
    return scores[0] / xp.sqrt(information * variance), variance / information
