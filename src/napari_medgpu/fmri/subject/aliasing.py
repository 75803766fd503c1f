"""Breathing that a long TR aliases onto the task, which no autoregressive model resolves (docs/methods/subject.md).

It shows all over the brain, as much out of step with the task as in step, and in another phase in each run.
"""

import math
from collections.abc import Sequence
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
_BULK = np.array([0.5, 0.9])
_INTO_THE_TAIL = np.array([0.5, 0.9, 0.99])
_HARMLESS = 1.5  # in one run, the tests hold their level up to this excess, which a response of another shape can give


@dataclass(frozen=True)
class Excess:
    """How many times as much one contrast's estimate varies as the noise models say."""

    plain: float = 1.0
    """Of the estimate by least squares."""
    most: float = 1.0
    """What breathing can account for. More than that is activity."""
    runs: int = 1
    """How many were searched together."""

    def in_fit(self, fit: WhitenedFit, model: Model) -> WhitenedFit:
        """The prewhitened fit has an excess of its own."""
        from scipy import special

        f = fit.statistic if model.is_f else fit.statistic**2
        ratios = np.quantile(f, _INTO_THE_TAIL) / special.fdtri(model.rank, fit.df, _INTO_THE_TAIL)
        own = float(np.clip(ratios.max(), 1, self.most))
        statistic = fit.statistic / (own if model.is_f else math.sqrt(own))
        plain = fit.plain_statistic / math.sqrt(self.plain)
        if self.runs > 1 and not model.is_f:  # it trusts most the runs whose design has absorbed the breathing
            statistic = np.clip(statistic, -np.abs(plain), np.abs(plain))
        return WhitenedFit(statistic, fit.df, fit.variance * own, fit.plain_variance * self.plain, plain)


def excesses_of(
    backend: Backend,
    residuals: Array,
    smooth: Smoother,
    fitted: tuple[np.ndarray, Array],
    space: Space,
    noises: Sequence[Noise],
    models: Sequence[Model],
) -> list[Excess]:
    """`fitted` are orthonormal columns that span the contrasts, and the smoothed data's products with them."""
    voxels = residuals.shape[1]
    if voxels < _FEWEST_VOXELS:
        return [Excess()] * len(models)
    step = math.ceil(voxels / _MOST_VOXELS)

    def sample(values: Array) -> np.ndarray:
        return backend.download(backend.upload(values[:, ::step])).astype(np.float64)

    unexplained = np.vstack([sample(smooth(residuals[part])) for part in spans(len(residuals), _FRAMES_AT_ONCE)])
    explained = fitted[0] @ sample(fitted[1])
    spectra = [
        _spectrum(sample(noise.coefficients), unexplained[run], space.basis[run])
        for noise, run in zip(noises, space.runs, strict=True)
    ]

    def z_maps(courses: np.ndarray, values: np.ndarray) -> np.ndarray:
        variances = np.zeros((courses.shape[1], values.shape[1]))
        for run, spectrum in zip(space.runs, spectra, strict=True):
            variances += np.array([passed_power(course) for course in courses[run].T]) @ spectrum
        return np.asarray(courses.T @ values / np.sqrt(np.maximum(variances, 1e-60)))

    def excess(model: Model) -> Excess:
        runs = [run for run in space.runs if np.abs(model.tested[run]).max() > 1e-9]
        courses = _out_of_step(model.tested, space.basis, runs)
        if not courses.size:
            return Excess()
        in_step = z_maps(model.tested, explained)
        out_of_step = z_maps(courses, unexplained)
        # A response that comes early or late shows out of step too, but in the pattern of the activity.
        pattern = np.vstack([in_step, np.ones(in_step.shape[1])])
        evidence = _bulk_variance(out_of_step - np.linalg.lstsq(pattern.T, out_of_step.T)[0].T @ pattern)
        if evidence <= (_HARMLESS if len(runs) == 1 else 1):
            return Excess(runs=len(runs))
        return Excess(float(np.clip(_bulk_variance(in_step), 1, evidence)), evidence, len(runs))

    return [excess(model) for model in models]


def _bulk_variance(z: np.ndarray) -> float:
    from scipy import special

    return float((np.quantile(z * z, _BULK) / special.chdtri(1, 1 - _BULK)).max())


def _spectrum(coefficients: np.ndarray, residuals: np.ndarray, design: np.ndarray) -> np.ndarray:
    """(bands, voxels): one run's noise power, from its model and its residuals' sum of squares."""
    real, imaginary = np.split(waves(len(coefficients)) @ np.vstack([np.ones(coefficients.shape[1]), -coefficients]), 2)
    shape = 1 / np.maximum(real**2 + imaginary**2, 1e-12)
    kept = len(residuals) / len(shape) - sum(map(passed_power, design.T))
    return np.asarray(shape * (residuals**2).sum(axis=0) / np.maximum(kept @ shape, 1e-12))


def _out_of_step(tested: np.ndarray, design: np.ndarray, runs: Sequence[slice]) -> np.ndarray:
    """Time courses outside the design, with the tested ones' frequencies a quarter of a period later.

    With several runs, they hold only what differs between the runs: a response is the same in each.
    """
    rank = tested.shape[1]
    courses = np.zeros((len(tested), len(runs), rank))
    for number, run in enumerate(runs):
        count = run.stop - run.start
        courses[run, number] = np.fft.irfft(1j * np.fft.rfft(tested[run], 2 * count, axis=0), axis=0)[:count]
    known = design if len(runs) == 1 else orthonormal(np.hstack([design, courses.sum(axis=1)]))
    flat = courses.reshape(len(tested), -1)
    return orthonormal(flat - known @ (known.T @ flat))
