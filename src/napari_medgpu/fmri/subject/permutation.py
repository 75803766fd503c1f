"""The permutation test of all contrasts, from one pass over the permutations."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from napari_medgpu.compute import Array, Backend, Executor, Part, Progress, cancellable
from napari_medgpu.compute.memory import SHARED_PART
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.gaussian import MaskedGaussian
from napari_medgpu.fmri.subject import aliasing, innovations, noise, prewhitening
from napari_medgpu.fmri.subject.parametric import Neighbours
from napari_medgpu.fmri.subject.passes import smooth_in_place
from napari_medgpu.fmri.subject.prewhitening import Partition, WhitenedFit
from napari_medgpu.fmri.subject.runs import Fit, fit_design
from napari_medgpu.fmri.subject.series import MemoryNeeds, Series, Sums
from napari_medgpu.fmri.subject.space import Space
from napari_medgpu.fmri.subject.spatial_filters import Basis, Box, Gaussian, NoSmoothing, Smoother
from napari_medgpu.fmri.subject.statistics import LeastSquares, Prewhitened, RestrictedCorrelation, Statistic
from napari_medgpu.fmri.subject.sums import summer_for
from napari_medgpu.stats.analysis import Analysis
from napari_medgpu.stats.glm import Model
from napari_medgpu.stats.permutation.engine import Outcome, joined
from napari_medgpu.stats.permutation.enhancement import Clusters, Enhancer
from napari_medgpu.stats.permutation.loops import loops_for

_BLOCK = 32
"""Permutations drawn from one random stream. Changing it would change every seeded result."""
_PERFECT = 1e-11  # of a voxel's variance: a residual this small is rounding


@dataclass(frozen=True, eq=False)
class Plan:
    tested: np.ndarray
    scale: float
    factors: Sequence[float]
    space: Space
    partition: Partition
    null_model: noise.NullModel
    trs: Sequence[float]
    box: Box
    filters: Gaussian | Basis
    tests: Sequence[tuple[Analysis, Model]]
    prewhiten: bool
    aliasable: np.ndarray | None
    """The design matrix, if breathing is to be looked for at its frequencies."""


@dataclass(frozen=True)
class Tested:
    outcomes: list[Outcome]
    fwhm_voxels: np.ndarray
    """The smoothness of the smoothed residuals, along each axis of the box."""
    baseline: np.ndarray
    """Each voxel's smoothed mean in the effect's units, or NaN where that is lost in the noise."""
    whitened: list[WhitenedFit]
    """For each contrast of the linear model, with variances in the effect's units."""
    excesses: list[aliasing.Excess]


def draw_orders(runs: Sequence[slice], seed: int, part: slice) -> np.ndarray:
    """The time orders of these permutations. Frames stay within their run."""
    first = part.start // _BLOCK
    drawn = []
    for block in range(first, (part.stop - 1) // _BLOCK + 1):
        rng = np.random.default_rng([seed, block])
        frames = (np.tile(np.arange(run.start, run.stop), (_BLOCK, 1)) for run in runs)
        drawn.append(np.hstack([rng.permuted(own, axis=1) for own in frames]))
    return np.vstack(drawn)[part.start - first * _BLOCK : part.stop - first * _BLOCK]


def run_tests(executor: Executor, plan: Plan, runs: Sequence[Volume], progress: Progress) -> Tested:
    """Each of the executor fits the design and the noise for itself, and takes a share of the permutations."""
    arrays = [run.data for run in runs]
    shares = executor.split(max(1, plan.tests[0][0].n_permutations))
    found = executor.run([Part(partial(_run_share, plan, s), arrays, s.stop - s.start) for s in shares], progress)
    return replace(found[0], outcomes=[joined(each) for each in zip(*(own.outcomes for own in found), strict=True)])


def _run_share(plan: Plan, share: slice, backend: Backend, progress: Progress, *arrays: Array) -> Tested:
    space = plan.space
    box = plan.box
    filters = plan.filters
    tests = plan.tests
    prewhiten = plan.prewhiten
    fit = fit_design(
        backend, [Volume(array) for array in arrays], plan.tested, plan.scale, plan.factors, space, progress
    )
    xp = backend.xp
    frames, voxels = fit.residuals.shape
    columns = space.basis.shape[1]
    regressors = Prewhitened.regressors(space) if prewhiten else space.basis
    colourless = xp.zeros((noise.LOWEST_ORDER, voxels), np.float32)
    shared = plan.partition.shared.shape[1]
    kept = (
        noise.LOWEST_ORDER
        + (plan.null_model.whitening_order + shared + 2) * len(space.runs)
        + 2 * columns
        + 11 * len(tests)
    )
    held = 4 * voxels * (frames + kept) + 16 * box.mask.size
    if backend.is_gpu:  # the noise models are made among many temporaries, and then the permutations fill the budget
        held += backend.budget // SHARED_PART

    def sums_of(values: Array, runs: Sequence[slice], against: np.ndarray) -> Sums:
        series = Series(values, runs, [colourless] * len(runs), against)
        needs = MemoryNeeds(held, 4 * voxels * (filters.count + 6) * regressors.shape[1], 1)
        return summer_for(backend, box, filters, series, needs, steps=prewhiten)(np.arange(len(values))[None])

    def filtered(maps: Array) -> Array:
        return sums_of(maps, [slice(0, len(maps))], np.eye(len(maps), regressors.shape[1])).products[: len(maps)]

    observe = partial(sums_of, fit.residuals, space.runs, regressors)
    observed = observe() if backend.is_gpu else cancellable(observe, progress)  # Numba may have to compile
    fitted = filtered(fit.coefficients)
    unit = fit.scale / backend.download(filtered(xp.ones((1, voxels), np.float32))[0, 0, 0])
    perfect = int((observed.squares[0, 0] <= _PERFECT * (fitted[:, 0, 0] ** 2).sum(axis=0)).sum())
    mean = backend.upload(space.basis.mean(axis=0), np.float32) @ fitted[:, 0, 0]
    baseline = backend.download(xp.where(mean > xp.sqrt(observed.squares[0, 0] / frames), mean, np.nan)) * unit
    tallies = []
    for analysis, model in tests:
        statistic: Statistic
        effect = np.empty(0)
        if isinstance(filters, Basis):
            statistic = RestrictedCorrelation(backend, space, model, filters.count, analysis.two_sided)
            model = replace(model, is_f=False)  # TFCE takes a correlation as it is
        else:
            statistic = (Prewhitened if prewhiten else LeastSquares)(backend, space, model)
            effect = backend.download(statistic.effect(observed, fitted)) * unit
        values = backend.download(statistic(observed, fitted))[0]
        outcome = Outcome(values, effect, perfect, {}, {}, {})
        tallies.append(_Tally(backend, box, analysis, model, statistic, outcome, share))
    del observed, fitted, mean

    smooth: Smoother = MaskedGaussian(backend, box.mask, filters.sigma_voxels)
    shared_fit = backend.upload(plan.partition.shared.T @ space.basis, np.float32) @ fit.coefficients
    smooth_in_place(backend, shared_fit, smooth, held, progress)
    explained = np.empty(0)
    if plan.aliasable is not None:
        explained = space.basis @ aliasing.sample_of(backend, fit.coefficients, smooth)
    smooth_once = plan.null_model.adaptive and isinstance(filters, Gaussian)
    if smooth_once:
        if filters.sigma_voxels.any():
            smooth_in_place(backend, fit.residuals, smooth, held, progress)
        smooth = NoSmoothing(8 * voxels)
        filters = Gaussian.of(box, 0)
    fwhm_voxels = Neighbours(backend, box.mask).smoothness(fit.residuals, smooth, held)
    null = plan.null_model
    pool = MaskedGaussian(backend, box.mask, box.sigma_voxels(noise.POOLING_FWHM * box.size_of_head))

    def noise_models(order: int, smooth: Smoother) -> list[noise.Noise]:
        return [
            noise.fit_noise(backend, fit.residuals[run], run, space, order, pool, smooth, held, progress)
            for run in space.runs
        ]

    noises = []
    whitened = []
    models = [model for _, model in tests]
    excesses = [aliasing.Excess()] * len(tests)
    if plan.aliasable is not None:  # both orders are then the same
        noises = noise_models(null.order, smooth)
        excesses = aliasing.excesses_of(
            backend, fit.residuals, smooth, explained, plan.aliasable, space, noises, models
        )
        for tally, excess in zip(tallies, excesses, strict=True):
            tally.allow_for(excess)
    if share.start == 0 and isinstance(filters, Gaussian):
        noises = noises or noise_models(null.whitening_order, smooth)
        whitened = _fit_whitened(backend, plan, fit, shared_fit, noises, smooth, held, progress)
        whitened = list(map(aliasing.Excess.in_fit, excesses, whitened, models))
    if not tests[0][0].n_permutations:
        progress.advance()
        return Tested([tally.outcome() for tally in tallies], fwhm_voxels, baseline, whitened, excesses)
    if not noises or null.order != null.whitening_order:
        noises = noise_models(null.order, smooth)
    if isinstance(filters, Basis) and null.adaptive:
        # Breathing and pulse are spread wide, so they dilute the slow noise least in the narrowest filter.
        central = noise_models(null.order, MaskedGaussian(backend, box.mask, filters.central_sigma_voxels))
        noises = [own.or_slower(other, tr) for own, other, tr in zip(noises, central, plan.trs, strict=True)]
        del central
    del shared_fit
    for run, own, tr in zip(space.runs, noises, plan.trs, strict=True):
        if smooth_once:
            innovations.whiten_to_slow_smoothness(backend, fit.residuals[run], own, tr, box.mask, held, progress)
        else:
            own.whiten(backend, fit.residuals[run])
    colours = [own.coefficients for own in noises]

    stop = share.stop
    seed = tests[0][0].seed
    needs = MemoryNeeds(held, max(tally.bytes_per_map for tally in tallies), stop - share.start)
    summer = summer_for(
        backend, box, filters, Series(fit.residuals, space.runs, colours, regressors), needs, steps=prewhiten
    )

    turns = threading.Semaphore(summer.calls)
    drawn: dict[int, np.ndarray] = {}

    def part_from(start: int) -> slice:
        return slice(start, min(stop, start + summer.batch))

    def evaluate(part: slice) -> None:
        with turns:
            sums = summer(drawn.pop(part.start) if part.start in drawn else draw_orders(space.runs, seed, part))
            if backend.is_gpu and part.stop < stop:  # while its kernels run
                drawn[part.stop] = draw_orders(space.runs, seed, part_from(part.stop))
            for tally in tallies:
                tally.add(sums, part)

    progress.advance(share.start == 0)  # the first "permutation" is the observed data
    parts = map(part_from, range(max(1, share.start), stop, summer.batch))
    backend.each(evaluate, parts, lambda part: progress.advance(part.stop - part.start))
    return Tested([tally.outcome() for tally in tallies], fwhm_voxels, baseline, whitened, excesses)


def _fit_whitened(
    backend: Backend,
    plan: Plan,
    fit: Fit,
    fitted: Array,
    noises: Sequence[noise.Noise],
    smooth: Smoother,
    held: int,
    progress: Progress,
) -> list[WhitenedFit]:
    partition = plan.partition
    sums = [
        prewhitening.whitened_sums(backend, fit.residuals[run], partition.of_run(number), own, smooth, held, progress)
        for number, (run, own) in enumerate(zip(partition.runs, noises, strict=True))
    ]
    models = [model for _, model in plan.tests]
    found = prewhitening.fit_whitened(backend, partition, noises, sums, fitted, models, held, progress)
    square = np.float64(fit.scale) ** 2
    return [replace(own, variance=own.variance * square, plain_variance=own.plain_variance * square) for own in found]


class _Tally:
    """One contrast's observed scores, and the maxima and counts that the permutations add to them."""

    def __init__(
        self,
        backend: Backend,
        box: Box,
        analysis: Analysis,
        model: Model,
        statistic: Statistic,
        observed: Outcome,
        share: slice,
    ) -> None:
        self._backend = backend
        self._statistic = statistic
        self._ceiling = model.ceiling
        self._is_f = model.is_f
        self._widening = 1.0
        self._two_sided = analysis.two_sided
        self._observed = observed
        self._loops = loops_for(backend)
        self._clusters = self._enhancer = None
        values = observed.statistic.astype(np.float64)
        self._scores = {"voxel": np.abs(values) if analysis.two_sided else values}
        heights = np.clip(values, -model.ceiling, model.ceiling)
        if analysis.extent_threshold is not None or analysis.mass_threshold is not None:
            self._clusters = Clusters(backend, self._loops, box.mask, analysis)
            self._scores |= self._clusters.observed(heights)
        if analysis.tfce is not None:
            self._enhancer = Enhancer(backend, self._loops, box.mask, model, analysis.two_sided, analysis.tfce)
            self._scores["tfce"] = self._enhancer.observed(heights)
        self._maxima = {kind: np.full(share.stop - share.start, score.max()) for kind, score in self._scores.items()}
        self._first = share.start
        self._bar = backend.upload(self._scores["voxel"], np.float32)
        self._counts = backend.xp.full(len(values), share.start == 0, np.int32)
        self._adding = threading.Lock()
        spatial = max(part.bytes_per_map if part else 0 for part in (self._clusters, self._enhancer))
        self.bytes_per_map = 4 * len(values) * (statistic.maps_needed + 2) + spatial

    def allow_for(self, excess: aliasing.Excess) -> None:
        """Give the permuted maps the variance that they lack."""
        self._widening = excess.factor if self._is_f else excess.factor**0.5

    def add(self, sums: Sums, part: slice) -> None:
        backend = self._backend
        xp = self._backend.xp
        maps = self._statistic(sums)
        if self._widening > 1:
            maps *= self._widening
        scores = xp.abs(maps) if self._two_sided else maps
        reached = (scores >= self._bar).sum(axis=0, dtype=np.int32)
        with self._adding:
            self._counts += reached
        found = {"voxel": backend.download(scores[xp.arange(len(scores)), self._loops.peaks(scores, 1)])}
        if np.isnan(found["voxel"]).any():  # the loops of clusters and TFCE would index with it
            raise FloatingPointError("A permuted map holds NaN.")
        if found["voxel"].max() > self._ceiling:
            xp.clip(maps, -self._ceiling, self._ceiling, out=maps)
        found |= self._clusters.maxima(maps) if self._clusters else {}
        if self._enhancer:
            found["tfce"] = backend.download(self._enhancer.scores(maps, whole=False))
        for kind, largest in found.items():
            self._maxima[kind][part.start - self._first : part.stop - self._first] = largest

    def outcome(self) -> Outcome:
        counts = {"voxel": self._backend.download(self._counts)}
        return replace(self._observed, scores=self._scores, maxima=self._maxima, counts=counts)
