"""Breathing that a long TR aliases onto the task, which no autoregressive model resolves (docs/methods/subject.md).

It shows all over the brain, as much out of step with the task as in step, and in another phase in each run.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, spans
from napari_medgpu.fmri.subject.noise import Noise
from napari_medgpu.fmri.subject.prewhitening import WhitenedFit, orthonormal, passed_power, waves
from napari_medgpu.fmri.subject.space import Space
from napari_medgpu.fmri.subject.spatial_filters import Smoother
from napari_medgpu.stats.glm import Model

_MOST_VOXELS = 4096
_FEWEST_VOXELS = 100
_FRAMES_AT_ONCE = 8
_MOST_OF_ONE_SIGN = 0.8  # of the voxels; more is a response of the whole brain, as to holding the breath
_LEAST_OUTSIDE = 0.5  # of a course's energy; otherwise the design fits it, as a derivative or a third condition does
_RELATED = 0.2  # a column's correlation with the task or with that course
# In one run, motion and a response of another shape give up to the first of these variances out of step, and the tests
# hold their level that far. From the second on, it counts in full.
_HARMLESS, _HARMFUL = 2.0, 3.0


@dataclass(frozen=True)
class Excess:
    factor: float = 1.0
    """How many times as much one contrast's estimate varies as the noise models say."""
    runs: int = 1
    """How many were searched together."""

    def in_fit(self, fit: WhitenedFit, model: Model) -> WhitenedFit:
        statistic = fit.statistic / (self.factor if model.is_f else math.sqrt(self.factor))
        plain = fit.plain_statistic / math.sqrt(self.factor)
        if self.runs > 1 and not model.is_f:  # it trusts most the runs whose design has absorbed the breathing
            statistic = np.clip(statistic, -np.abs(plain), np.abs(plain))
        return WhitenedFit(statistic, fit.df, fit.variance * self.factor, fit.plain_variance * self.factor, plain)


def sample_of(backend: Backend, maps: Array, smooth: Callable[[Array], Array] = lambda maps: maps) -> np.ndarray:
    """Some voxels of the (maps, voxels), on the host."""
    step = math.ceil(maps.shape[1] / _MOST_VOXELS)
    parts = (backend.upload(smooth(maps[part])[:, ::step]) for part in spans(len(maps), _FRAMES_AT_ONCE))
    return np.vstack([backend.download(part).astype(np.float64) for part in parts])


def excesses_of(
    backend: Backend,
    residuals: Array,
    smooth: Smoother,
    explained: np.ndarray,
    design: np.ndarray,
    space: Space,
    noises: Sequence[Noise],
    models: Sequence[Model],
) -> list[Excess]:
    """`explained` is the `sample_of` the smoothed data's fit by the `design`."""
    if residuals.shape[1] < _FEWEST_VOXELS:
        return [Excess()] * len(models)
    unexplained = sample_of(backend, residuals, smooth)
    values = explained + unexplained
    spectra = [
        _spectrum(sample_of(backend, noise.coefficients), unexplained[run], space.basis[run])
        for noise, run in zip(noises, space.runs, strict=True)
    ]

    def z_maps(courses: np.ndarray) -> np.ndarray:
        variances = np.zeros((courses.shape[1], values.shape[1]))
        for run, spectrum in zip(space.runs, spectra, strict=True):
            variances += np.array([passed_power(course) for course in courses[run].T]) @ spectrum
        return np.asarray(courses.T @ values / np.sqrt(np.maximum(variances, 1e-60)))

    def excess(model: Model) -> Excess:
        runs = [run for run in space.runs if np.abs(model.tested[run]).max() > 1e-9]
        courses = _out_of_step(model.tested, design, runs)
        if not courses.size:
            return Excess()
        in_step = z_maps(model.tested)
        if np.abs(np.sign(in_step).mean(axis=1)).max() > 2 * _MOST_OF_ONE_SIGN - 1:
            return Excess(runs=len(runs))
        shares = [0.5] if len(runs) == 1 else [0.5, 0.75]  # in a sum over runs, it is stronger in fewer voxels
        pattern, out_of_step = in_step, z_maps(courses)
        if courses is model.tested:  # the strongest mixture of its columns stands for the task
            mixtures = np.linalg.eigh(in_step @ in_step.T)[1].T @ in_step
            pattern, out_of_step = mixtures[-1:], mixtures[:-1]
        # A response that comes early or late shows out of step too, but in the pattern of the activity.
        pattern = np.vstack([pattern, np.ones(pattern.shape[1])])
        unlike_activity = out_of_step - np.linalg.lstsq(pattern.T, out_of_step.T)[0].T @ pattern
        evidence = min(_variance_by(shares, out_of_step), _variance_by(shares, unlike_activity))
        if len(runs) == 1 and evidence < _HARMFUL:
            evidence = float(np.interp(evidence, [_HARMLESS, _HARMFUL], [1, _HARMFUL]))
        return Excess(max(1.0, min(evidence, _variance_by(shares, in_step))), len(runs))

    return [excess(model) for model in models]


def _variance_by(shares: list[float], z: np.ndarray) -> float:
    """The largest variance that these quantiles of the squares imply."""
    from scipy import special

    return float((np.quantile(z * z, shares) / special.chdtri(1, np.subtract(1, shares))).max())


def _spectrum(coefficients: np.ndarray, residuals: np.ndarray, design: np.ndarray) -> np.ndarray:
    """(bands, voxels): one run's noise power, from its model and its residuals' sum of squares."""
    real, imaginary = np.split(waves(len(coefficients)) @ np.vstack([np.ones(coefficients.shape[1]), -coefficients]), 2)
    shape = 1 / np.maximum(real**2 + imaginary**2, 1e-12)
    kept = len(residuals) / len(shape) - sum(map(passed_power, design.T))
    return np.asarray(shape * (residuals**2).sum(axis=0) / np.maximum(kept @ shape, 1e-12))


def _out_of_step(tested: np.ndarray, design: np.ndarray, runs: Sequence[slice]) -> np.ndarray:
    """Orthonormal time courses with the tested ones' frequencies, a quarter of a period later.

    With several runs, they hold only what differs between the runs: each condition's response is the same in all.
    """
    courses = np.hstack([_quarter_later(tested, run) for run in runs])
    columns = _unit(design)

    def without(*known: np.ndarray) -> np.ndarray:
        basis = orthonormal(np.hstack(known))
        return np.asarray(courses - basis @ (basis.T @ courses))

    def is_related(these: np.ndarray, *those: np.ndarray) -> np.ndarray:
        return np.asarray(np.abs(these.T @ _unit(np.hstack(those))).max(axis=1) > _RELATED)

    if len(runs) > 1:
        late = np.sum([_quarter_later(np.hstack([tested, columns]), run) for run in runs], axis=0)
        return orthonormal(without(columns, late[:, is_related(late, courses)]))
    least = _LEAST_OUTSIDE * np.square(courses).sum()
    if np.square(outside := without(columns)).sum() > least:
        return orthonormal(outside)
    if tested.shape[1] > 1 and np.square(without(tested)).sum() <= least:  # an F test of both phases
        return tested
    return orthonormal(without(columns[:, ~is_related(columns, courses, tested)], tested))


def _quarter_later(columns: np.ndarray, run: slice) -> np.ndarray:
    """In one run, and 0 in the others."""
    own = columns[run] - columns[run].mean(axis=0)
    later = np.zeros_like(columns)
    later[run] = np.fft.irfft(1j * np.fft.rfft(own, 2 * len(own), axis=0), axis=0)[: len(own)]
    return later


def _unit(columns: np.ndarray) -> np.ndarray:
    return np.asarray(columns / np.maximum(np.linalg.norm(columns, axis=0), math.ulp(0)))
