"""The autoregressive model of each voxel's noise, by which residuals are whitened and permutations recoloured.

It is fitted to the residuals as the statistic sees them, smoothed: the noise that survives smoothing is slower than the
rest. Their autocorrelations are pooled over neighbours and corrected for what the fit of the design took out of them.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, array_module, blocks, read_source, spans
from napari_medgpu.filters.gaussian import MaskedGaussian
from napari_medgpu.fmri.subject.design import Timing
from napari_medgpu.fmri.subject.passes import VOXELS_IN_CACHE, over_voxels, smoothed_stretches
from napari_medgpu.fmri.subject.space import LONGEST_LAG, Space
from napari_medgpu.fmri.subject.spatial_filters import Smoother

LOWEST_ORDER = 4
POOLING_FWHM = 8.0  # mm, in a human head
_SPAN_SECONDS = 8.0
_ALIASED_ORDER = 6  # at a long TR, it takes this many lags to follow both breathing and pulse, which are aliased
_ALIASING_TR = 2.2  # s. Beyond it, breathing is aliased to the frequencies of a task
_HIGHEST_ORDER = 80
_VOLUMES_PER_LAG = 8
_VOLUMES_PER_ALIASED_LAG = 13
_LEAST_ERROR = 0.7  # of the uncorrected model's error variance
_LEAST_ERROR_SHARE = 1e-3
_TASK_HZ = 0.02
_LARGEST_REFLECTION = 0.97
_CHANCE_SHARE = 0.1  # of the variance between neighbours: the halves of a run may agree on this much by chance
_CORRECTIONS = 3
_FRAMES_AT_ONCE = 8
_THREADS = 128


@dataclass(frozen=True)
class NullModel:
    order: int
    """Of the model that recolours the permutations."""
    whitening_order: int
    """Of the model behind the parametric p values, which have no maximum over voxels to make up for its errors."""
    adaptive: bool
    """If not, the plain AR(4) recipe, in which each permutation is smoothed."""
    is_aliased: bool = False
    """Whether the TR is so long that breathing may appear at the task's frequency."""

    @classmethod
    def of(cls, name: str, timings: Sequence[Timing]) -> "NullModel":
        """Adaptive lags span a fixed time, as far as the shortest run allows."""
        if name != "adaptive":
            return cls(LOWEST_ORDER, LOWEST_ORDER, False)
        wanted = math.ceil(_SPAN_SECONDS / min(timing.tr for timing in timings) - 1e-3)
        volumes = min(timing.volumes for timing in timings)
        order = max(LOWEST_ORDER, min(wanted, volumes // _VOLUMES_PER_LAG, _HIGHEST_ORDER))
        whitening_order = max(order, min(_ALIASED_ORDER, volumes // _VOLUMES_PER_ALIASED_LAG))
        is_aliased = max(timing.tr for timing in timings) > _ALIASING_TR
        return cls(whitening_order if is_aliased else order, whitening_order, True, is_aliased)


def longest_lag(order: int) -> int:
    """Beyond this, a model's autocorrelations are taken as 0."""
    return max(LONGEST_LAG, 6 * order)


def sum_of_products(left: Array, right: Array) -> Array:
    """Over the first axis of two (terms, voxels) arrays."""
    if isinstance(left, np.ndarray):
        return np.einsum("kv,kv->v", left, right)
    return left[0] * right[0] if len(left) == 1 else (left * right).sum(axis=0)


@dataclass(frozen=True, eq=False)
class Noise:
    coefficients: Array
    """(order, voxels)"""

    def response(self, tr: float) -> tuple[Array, Array]:
        """The real and imaginary parts of the whitening filter's response at a task's frequency."""
        xp = array_module(self.coefficients)
        angles = 2 * np.pi * _TASK_HZ * tr * np.arange(1, len(self.coefficients) + 1)
        real, imaginary = xp.asarray(np.array([np.cos(angles), np.sin(angles)], np.float32)) @ self.coefficients
        return 1 - real, imaginary

    def slowness(self, tr: float) -> Array:
        """The power at a task's frequency, against that of white noise of the same variance."""
        real, imaginary = self.response(tr)
        excess = deque(_lower_orders(self.coefficients), maxlen=1)[0][1]
        return 1 / (excess * (real * real + imaginary * imaginary))

    def or_slower(self, other: "Noise", tr: float) -> "Noise":
        """In each voxel, the slower of two models."""
        is_slower = other.slowness(tr) > self.slowness(tr)
        return Noise(array_module(is_slower).where(is_slower, other.coefficients, self.coefficients))

    def whiten(self, backend: Backend, frames: Array) -> None:
        """Replace a run's frames by their prediction errors, which have one variance."""
        over_voxels(backend, lambda part: _whiten(frames[:, part], self.coefficients[:, part]), frames.shape[1])


def _whiten(frames: Array, coefficients: Array) -> None:
    xp = array_module(frames)
    lags = len(coefficients)
    for stop in range(len(frames), lags, -_FRAMES_AT_ONCE):  # backwards, so the past is still there
        start = max(lags, stop - _FRAMES_AT_ONCE)
        predicted = coefficients[0] * frames[start - 1 : stop - 1]
        for lag, coefficient in enumerate(coefficients[1:], 2):
            predicted += coefficient * frames[start - lag : stop - lag]
        frames[start:stop] -= predicted
    for predictor, excess in _lower_orders(coefficients):
        t = len(predictor)
        if t < lags:
            frames[t] -= (predictor * frames[:t][::-1]).sum(axis=0)
            frames[t] /= xp.sqrt(excess)


def _lower_orders(coefficients: Array) -> Iterator[tuple[Array, Array]]:
    """The best predictor of each order down to 0, and how many times the model's error variance it leaves."""
    xp = array_module(coefficients)
    predictor = coefficients
    excess = xp.ones(coefficients.shape[1], np.float32)
    yield predictor, excess
    while len(predictor):
        reflection = xp.clip(predictor[-1], -_LARGEST_REFLECTION, _LARGEST_REFLECTION)
        left = 1 - reflection * reflection
        predictor = (predictor[:-1] + reflection * predictor[:-1][::-1]) / left
        excess = excess / left
        yield predictor, excess


def fit_noise(
    backend: Backend,
    frames: Array,
    run: slice,
    space: Space,
    order: int,
    pool: MaskedGaussian,
    smooth: Smoother,
    held: int,
    progress: Progress,
) -> Noise:
    """The model of the (frames, voxels) residuals of one run."""
    voxels = frames.shape[1]
    longest = longest_lag(order)
    working = 4 * voxels * 4 * (order + 1)
    halves = frames[: len(frames) // 2], frames[len(frames) // 2 :]
    lagged = backend.xp.zeros((2, order + 1, voxels), np.float32)
    for number, recent in smoothed_stretches(backend, halves, order, smooth, held + working // 2, progress):
        over_voxels(backend, partial(_add_lagged, recent, lagged[number]), voxels)
    del recent
    has_peaks = order > LOWEST_ORDER  # fewer lags cannot resolve a narrow peak in the spectrum
    pooled = _pooled(backend, pool, lagged, has_peaks)
    del lagged

    # The bias depends on all lags. Those beyond the model's order follow from the model, and so are found in turns.
    expected = np.array([space.expected_lagged(run, lag, longest) for lag in range(order + 1)])
    undo = np.linalg.inv(expected[:, : order + 1])
    tail = undo @ expected[:, order + 1 :]
    if has_peaks:  # fade it out, since a pulse outlasts any lag
        tail *= np.sin(np.pi / 2 * np.minimum(np.linspace(2, 0, longest - order), 1)) ** 2
    from_tail = backend.upload(tail, np.float32)
    without_tail = backend.upload(undo, np.float32) @ pooled
    coefficients = backend.empty((order, voxels))
    most = voxels if backend.is_gpu else VOXELS_IN_CACHE
    for part in spans(voxels, backend.how_many_fit(8 * (longest + 4 * order), reserved=held + working, most=most)):
        covariances = without_tail[:, part]
        plain = pooled[:, part] / float(expected[0, 0])
        for _ in range(_CORRECTIONS):
            usable = _tamed(backend, covariances, plain) if has_peaks else covariances
            predictor, correlations, _ = _levinson(backend, usable)
            correlations = _extended(backend, correlations, predictor)
            covariances = without_tail[:, part] - covariances[0] * (from_tail @ correlations[order + 1 :])
        usable = _tamed(backend, covariances, plain) if has_peaks else covariances
        coefficients[:, part] = _levinson(backend, usable)[0]
        progress.advance(0)
    return Noise(coefficients)


def _add_lagged(recent: Array, lagged: Array, part: slice) -> None:
    """Add these voxels' products of the frames with those before them, at each lag."""
    order = len(lagged) - 1
    for lag, total in enumerate(lagged[:, part]):
        total += sum_of_products(recent[order:, part], recent[order - lag : len(recent) - lag, part])


def _pooled(backend: Backend, pool: MaskedGaussian, halves: Array, by_pattern: bool) -> Array:
    """Autocorrelations, smoothed over space to be rid of their sampling error.

    That also evens out true differences between neighbours, and the maximum depends on the extremes. As much variance
    is therefore given back as the run's two halves agree on. Judging that `by_pattern` over the lags, and not lag
    by lag, gives back whole a pulse whose strength varies between neighbours.
    """
    xp = backend.xp
    whole = halves.sum(axis=0)
    for sums in (whole, *halves):
        sums /= xp.maximum(sums[0], 1e-30)
    pooled = xp.empty_like(whole)
    for lags in spans(len(whole), LOWEST_ORDER + 1):
        pooled[lags] = pool(whole[lags])
        whole[lags] -= pooled[lags]
        for half in halves:
            half[lags] -= pool(half[lags])
    own = whole[1:]
    total = backend.download(own @ own.T).astype(np.float64)
    agreed = backend.download(halves[0, 1:] @ halves[1, 1:].T).astype(np.float64)
    if not by_pattern:
        total = np.diag(np.diag(total))
        agreed = np.diag(np.diag(agreed))
    variances, axes = np.linalg.eigh(total)
    spreads = np.sqrt(np.maximum(variances, 1e-5 * variances[-1] + 1e-30))
    standardise = (axes / spreads).T
    agreements, patterns = np.linalg.eigh(standardise @ (agreed + agreed.T) @ standardise.T / 2)
    shares = np.clip((agreements - _CHANCE_SHARE) / (1 - _CHANCE_SHARE), 0, 1)
    give_back = (axes * spreads) @ (patterns * np.sqrt(shares)) @ patterns.T @ standardise
    if not by_pattern:
        pooled[1:] += backend.upload(give_back, np.float32) @ own
        return pooled
    # A voxel's own autocorrelations are always those of some noise. A part of them need not be.
    for part in spans(pooled.shape[1], VOXELS_IN_CACHE * (8 if backend.is_gpu else 1)):
        measured = pooled[:, part] + whole[:, part]
        pooled[1:, part] += backend.upload(give_back, np.float32) @ own[:, part]
        pooled[:, part] = _tamed(backend, pooled[:, part], measured)
    return pooled


def _tamed(backend: Backend, corrected: Array, plain: Array) -> Array:
    """The corrected autocovariances, drawn back towards the plain ones where they would make the noise predictable.

    Where the design has taken most of a peak, the correction can overshoot to what no noise could give.
    """
    xp = array_module(plain)
    least = _LEAST_ERROR * plain[0] * _levinson(backend, plain)[2]
    for kept in (0.5, 0.5, 0.5, 0):
        overshoots = corrected[0] * _levinson(backend, corrected)[2] < least
        if not overshoots.any():
            break
        corrected = xp.where(overshoots, plain + kept * (corrected - plain), corrected)
    return corrected


def _levinson(backend: Backend, covariances: Array) -> tuple[Array, Array, Array]:
    """The model with these autocovariances, or the nearest stable one; its autocorrelations; and the share of the
    variance that it leaves.

    A model is stable exactly if each reflection coefficient lies between -1 and 1.
    """
    xp = backend.xp
    if backend.is_gpu:
        rows, voxels = covariances.shape
        found = backend.empty((rows - 1, voxels)), backend.empty((rows, voxels)), backend.empty(voxels)
        limits = _LARGEST_REFLECTION, LOWEST_ORDER, _LEAST_ERROR_SHARE
        _launch(backend, "levinson", voxels, backend.upload(covariances), rows - 1, voxels, *limits, *found)
        return found
    correlations = xp.ones(covariances.shape, np.float32)
    wanted = covariances / xp.maximum(covariances[0], 1e-30)
    predictor = correlations[:0].copy()
    error = correlations[0].copy()
    for lag in range(1, len(covariances)):
        predicted = (predictor[::-1] * correlations[1:lag]).sum(axis=0)
        reflection = xp.clip((wanted[lag] - predicted) / error, -_LARGEST_REFLECTION, _LARGEST_REFLECTION)
        if lag > LOWEST_ORDER:  # a model that predicts almost everything would blow up in float32
            reflection *= error * (1 - reflection * reflection) > _LEAST_ERROR_SHARE
        correlations[lag] = predicted + reflection * error
        predictor = xp.concatenate([predictor - reflection * predictor[::-1], reflection[None]])
        error = xp.maximum(error * (1 - reflection * reflection), 1e-30)
    return predictor, correlations, error


def _extended(backend: Backend, known: Array, coefficients: Array) -> Array:
    """The autocorrelations, with those beyond the model's order."""
    order, voxels = coefficients.shape
    correlations = backend.empty((longest_lag(order) + 1, voxels))
    correlations[: order + 1] = known
    if backend.is_gpu:
        _launch(backend, "extend", voxels, coefficients, order, voxels, longest_lag(order), correlations)
        return correlations
    backwards = coefficients[::-1].copy()
    for lag in range(order + 1, len(correlations)):
        correlations[lag] = sum_of_products(backwards, correlations[lag - order : lag])
    return correlations


def _launch(backend: Backend, name: str, voxels: int, *arguments: object) -> None:
    kernels = backend.load(read_source(Path(__file__).with_name("levinson.cu")))
    kernels.launch(name, blocks(voxels, _THREADS), _THREADS, *arguments)
