"""Fits that allow for the floor of a magnitude image, by rounds of least squares on adjusted signals.

Under Rician noise, the part of a magnitude y that is in phase with the fitted signal S is expected to be
y I1(z) / I0(z), with z = y S / sigma^2. A least-squares fit to those values raises the likelihood
(expectation-maximisation). A value below 0 counts as 0.

A denoised magnitude is near the Rician mean of S. Each round then takes from y the excess of that mean over S, for a
sigma that is given, so that in the end it is the mean that is fitted.

The rounds run in `refine` of rician.cu and levenberg_cpu.py. Arrays here are (measurement, voxel), in units of the
voxels' scales.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.dmri.generation.model_code import special
from napari_medgpu.dmri.solvers.batches import Batch
from napari_medgpu.dmri.solvers.criteria import LEAST_VARIANCE
from napari_medgpu.dmri.solvers.levenberg import Solver

BYTES_PER_VALUE = 40
_SERIES_FROM = 50  # from 89 on, CuPy's Bessel functions overflow


class Rounds(NamedTuple):
    most: float = 100.0
    settled: float = 1e-3
    """A voxel is done when a round moves its values, and its sigma, by less than this many sigmas (rms)."""
    patience: float = 10.0
    """That grows by the factor 1 + (round / patience)^2, since rounds are slow only where the likelihood is flat."""
    least_variance: float = LEAST_VARIANCE


def magnitudes(backend: Backend, batch: Batch, scales: Array) -> Array:
    signals = batch.signals if backend.is_gpu else batch.signals.T
    return backend.xp.maximum(signals / scales, 0)


def refine(solver: Solver, batch: Batch, scales: Array, best: Array, floors: Array) -> tuple[Batch, Array]:
    """Take `best` (see forward.py) on from least squares. Return the batch without its floor, and sigma.

    `floors` has each voxel's sigma in the scan's units. Where it is 0, the noise is Rician and its level is fitted.
    """
    start = best[:-2].copy()
    signals, variances = solver.refine(batch, scales, floors, best, Rounds())
    adjusted = replace(batch, signals=signals)
    solver.enforce(adjusted, scales, best, start)
    return adjusted, array_module(variances).sqrt(variances)


def deviance(measured: Array, signal: Array, sigma: Array) -> Array:
    """-2 log likelihood. The density at 0 is 0 whatever the fit, so its factor y takes the least positive y there."""
    xp = array_module(measured)
    signal = abs(signal)
    variance = sigma * sigma
    least = xp.where(measured > 0, measured, np.float32(1)).min(axis=0)
    density = _scaled_bessel(measured * signal / variance) * (xp.maximum(measured, least) / variance)
    return _sum(xp.square(measured - signal) / variance - 2 * xp.log(density))


def _scaled_bessel(z: Array) -> Array:
    """exp(-z) I0(z)"""
    xp = array_module(z)
    inverse = 1 / xp.maximum(z, _SERIES_FROM)
    series = xp.sqrt(inverse / (2 * np.pi)) * (1 + inverse * (1 / 8 + inverse * (9 / 128)))
    return xp.where(z < _SERIES_FROM, special(xp).i0e(xp.minimum(z, _SERIES_FROM)), series)


def _sum(values: Array) -> Array:
    """In float64, so that its order, which depends on the batch, leaves no trace."""
    return values.sum(axis=0, dtype=np.float64).astype(np.float32)
