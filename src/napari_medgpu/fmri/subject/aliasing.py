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
_QUANTILES = np.array([0.5, 0.9, 0.99])
_LEAST_OUTSIDE = 0.5  # of a course's energy; otherwise the design fits it, as a derivative or a third condition does
_RELATED = 0.2  # a column's correlation with the task or with that course
_HARMLESS = 1.5  # in one run, the tests hold their level up to this excess, which a response of another shape can give
_HARMLESS_IF_FITTED = 2.0  # the noise models then take up none of it


@dataclass(frozen=True)
class Excess:
    """How many times as much one contrast's estimate varies as the noise models say."""

    plain: float = 1.0
    """Of the estimate by least squares."""
    most: float = 1.0
    """What breathing can account for. More than that is activity."""
    runs: int = 1
    """How many were searched together."""
    is_in_maxima: bool = False
    """Whether the residuals keep so much of the breathing that the largest permuted t allows for it already."""

    def in_fit(self, fit: WhitenedFit, model: Model) -> WhitenedFit:
        """The prewhitened fit has an excess of its own."""
        from scipy import special

        f = fit.statistic if model.is_f else fit.statistic**2
        ratios = np.quantile(f, _QUANTILES) / special.fdtri(model.rank, fit.df, _QUANTILES)
        own = float(np.clip(ratios.max(), 1, self.most))
        statistic = fit.statistic / (own if model.is_f else math.sqrt(own))
        plain = fit.plain_statistic / math.sqrt(self.plain)
        if self.runs > 1 and not model.is_f:  # it trusts most the runs whose design has absorbed the breathing
            statistic = np.clip(statistic, -np.abs(plain), np.abs(plain))
        return WhitenedFit(statistic, fit.df, fit.variance * own, fit.plain_variance * self.plain, plain)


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
        courses, is_fitted = _out_of_step(model.tested, design, runs)
        if not courses.size:
            return Excess()
        in_step = z_maps(model.tested)
        out_of_step = z_maps(courses)
        # A response that comes early or late shows out of step too, but in the pattern of the activity.
        pattern = np.vstack([in_step, np.ones(in_step.shape[1])])
        unlike_activity = out_of_step - np.linalg.lstsq(pattern.T, out_of_step.T)[0].T @ pattern
        shares = _QUANTILES[: 1 if len(runs) == 1 else 2]  # one run's upper tenth may be another condition's activity
        observed = _variance_by(shares, in_step)
        evidence = min(_variance_by(shares, z) for z in (out_of_step, unlike_activity))
        if evidence <= (1 if len(runs) > 1 else _HARMLESS_IF_FITTED if is_fitted else _HARMLESS):
            return Excess(runs=len(runs))
        return Excess(float(np.clip(observed, 1, evidence)), evidence, len(runs), not is_fitted and len(runs) == 1)

    return [excess(model) for model in models]


def _variance_by(shares: np.ndarray, z: np.ndarray) -> float:
    """The largest variance that these quantiles of the squares imply."""
    from scipy import special

    return float((np.quantile(z * z, shares) / special.chdtri(1, 1 - shares)).max())


def _spectrum(coefficients: np.ndarray, residuals: np.ndarray, design: np.ndarray) -> np.ndarray:
    """(bands, voxels): one run's noise power, from its model and its residuals' sum of squares."""
    real, imaginary = np.split(waves(len(coefficients)) @ np.vstack([np.ones(coefficients.shape[1]), -coefficients]), 2)
    shape = 1 / np.maximum(real**2 + imaginary**2, 1e-12)
    kept = len(residuals) / len(shape) - sum(map(passed_power, design.T))
    return np.asarray(shape * (residuals**2).sum(axis=0) / np.maximum(kept @ shape, 1e-12))


def _out_of_step(tested: np.ndarray, design: np.ndarray, runs: Sequence[slice]) -> tuple[np.ndarray, bool]:
    """Time courses with the tested ones' frequencies, a quarter of a period later; and whether the design fits those.

    With several runs, they hold only what differs between the runs: a response is the same in each.
    """
    courses = np.zeros((len(tested), len(runs), tested.shape[1]))
    for number, run in enumerate(runs):
        count = run.stop - run.start
        courses[run, number] = np.fft.irfft(1j * np.fft.rfft(tested[run], 2 * count, axis=0), axis=0)[:count]
    flat = courses.reshape(len(tested), -1)
    columns = design / np.maximum(np.linalg.norm(design, axis=0), math.ulp(0))

    def without(*known: np.ndarray) -> np.ndarray:
        basis = orthonormal(np.hstack(known))
        return np.asarray(flat - basis @ (basis.T @ flat))

    if len(runs) > 1:
        return orthonormal(without(columns, courses.sum(axis=1))), False
    outside = without(columns)
    if np.square(outside).sum() > _LEAST_OUTSIDE * np.square(flat).sum():
        return orthonormal(outside), False
    is_unrelated = np.abs(columns.T @ np.hstack([flat, tested])).max(axis=1) < _RELATED
    return orthonormal(without(columns[:, is_unrelated], tested)), True
