"""Maximum likelihood under Rician noise, by expectation-maximisation around least squares.

Given the fit so far, the part of a magnitude y that is in phase with the signal S is expected to be y I1(z) / I0(z),
with z = y S / sigma^2. A least-squares fit to those values raises the likelihood. Arrays are (measurement, voxel), in
units of the voxels' scales, and a value below 0 counts as 0.
"""

from dataclasses import replace

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module
from napari_medgpu.dmri.batches import Batch
from napari_medgpu.dmri.criteria import LEAST_VARIANCE
from napari_medgpu.dmri.forward import Forward, unsolved
from napari_medgpu.dmri.levenberg import Solver
from napari_medgpu.dmri.model_code import special

BYTES_PER_VALUE = 40
_MOST_ROUNDS = 200
_SETTLED = 1e-3
"""A voxel is done when a round moves its signal, and its sigma, by less than this many sigmas (root mean square)."""
_SERIES_FROM = 50  # where 1 - I1 / I0 has lost seven bits to rounding; from 89 on, CuPy's functions overflow


def magnitudes(backend: Backend, batch: Batch, scales: Array) -> Array:
    signals = batch.signals if backend.is_gpu else batch.signals.T
    return backend.xp.maximum(signals / scales, 0)


def refine(backend: Backend, solver: Solver, forward: Forward, batch: Batch, scales: Array, best: Array) -> Array:
    """Take `best` (see forward.py) from least squares to the maximum of the likelihood, and return sigma."""
    xp, measured = backend.xp, magnitudes(backend, batch, scales)
    variance = xp.maximum(best[-2] / np.float32(batch.measurements), LEAST_VARIANCE)
    active = xp.flatnonzero((scales > 0) & xp.isfinite(variance))
    measured, signal = measured[:, active], abs(forward.predict(xp.ascontiguousarray(best[:-2, active])))
    for _ in range(_MOST_ROUNDS):
        if not len(active):
            break
        before = variance[active]
        z = measured * signal / before
        lost = _out_of_phase(z)
        # Rearranged so that, where the signal is far above the noise, one step gives the mean square.
        after = _sum(xp.square(measured - signal)) / (2 * batch.measurements - 2 * _sum(z * lost))
        variance[active] = after = xp.maximum(after, LEAST_VARIANCE)
        in_phase = measured * (1 - lost)
        part = replace(
            batch, signals=xp.ascontiguousarray(in_phase if backend.is_gpu else in_phase.T), voxels=len(active)
        )
        start, ones = xp.ascontiguousarray(best[:-2, active]), xp.ones(len(active), np.float32)
        solver.descend(part, ones, start, found := unsolved(start))
        solver.enforce(part, ones, found)
        best[:, active], earlier = found, signal
        signal = abs(forward.predict(xp.ascontiguousarray(found[:-2])))
        change = _sum(xp.square(signal - earlier)) / batch.measurements + xp.square(xp.sqrt(after) - xp.sqrt(before))
        moving = change > _SETTLED**2 * after + LEAST_VARIANCE
        active, measured, signal = active[moving], measured[:, moving], signal[:, moving]
        batch.report(0)
    best[-1, active] = 0
    return xp.sqrt(variance)


def deviance(measured: Array, signal: Array, sigma: Array) -> Array:
    """-2 log likelihood. The density at 0 is 0 whatever the fit, so its factor y takes the least positive y there."""
    xp, signal, variance = array_module(measured), abs(signal), sigma * sigma
    least = xp.where(measured > 0, measured, np.float32(1)).min(axis=0)
    density = _scaled_bessel(measured * signal / variance) * (xp.maximum(measured, least) / variance)
    return _sum(xp.square(measured - signal) / variance - 2 * xp.log(density))


def _scaled_bessel(z: Array) -> Array:
    """exp(-z) I0(z)"""
    xp = array_module(z)
    inverse = 1 / xp.maximum(z, _SERIES_FROM)
    series = xp.sqrt(inverse / (2 * np.pi)) * (1 + inverse * (1 / 8 + inverse * (9 / 128)))
    return xp.where(z < _SERIES_FROM, special(xp).i0e(xp.minimum(z, _SERIES_FROM)), series)


def _out_of_phase(z: Array) -> Array:
    """1 - I1(z) / I0(z)"""
    xp = array_module(z)
    near, inverse = xp.minimum(z, _SERIES_FROM), 1 / xp.maximum(z, _SERIES_FROM)
    series = inverse * (1 / 2 + inverse * (1 / 8 + inverse / 8))
    return xp.where(z < _SERIES_FROM, 1 - special(xp).i1e(near) / special(xp).i0e(near), series)


def _sum(values: Array) -> Array:
    """In float64, so that its order, which depends on the batch, leaves no trace."""
    return values.sum(axis=0, dtype=np.float64).astype(np.float32)
