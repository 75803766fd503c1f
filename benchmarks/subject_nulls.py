"""Simulated fMRI runs without activity, raw and as other tools leave them. None carries a history."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import ndimage, signal

import napari_medgpu as mg

SHAPE, BASELINE, SECONDS = (6, 16, 16), 1000, 240
GRID = np.diag([3, 3, 3, 1])
BLUR = 0.7  # voxels: the standard deviation by which the slow noise is smoothed
Maker = Callable[[np.random.Generator], mg.Volume | list[mg.Volume]]


def _slow_noise(rng: np.random.Generator, shape: tuple[int, ...], rho: float | np.ndarray, blur: float) -> np.ndarray:
    slow = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), (0, blur, blur, blur), mode="wrap")
    slow /= slow.std()
    for t in range(1, len(slow)):
        slow[t] = rho * slow[t - 1] + np.sqrt(1 - rho**2) * slow[t]
    return slow


def simulated(
    rng: np.random.Generator, volumes: int = 120, shape: tuple[int, ...] = SHAPE, blur: float = BLUR
) -> mg.Volume:
    """Drift, white noise, and as much smooth noise whose AR(1) coefficient varies from 0.1 to 0.7 over space."""
    field = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    slow = _slow_noise(rng, (volumes, *shape), 0.1 + 0.6 * (field - field.min()) / np.ptp(field), blur)
    drift = np.multiply.outer(np.linspace(-1, 1, volumes) ** 2, 3 * rng.normal(size=shape))
    return mg.Volume(BASELINE + slow + drift + rng.normal(size=slow.shape), GRID, tr=2)


def physiological(rng: np.random.Generator, tr: float, shape: tuple[int, ...] = SHAPE, blur: float = 0) -> mg.Volume:
    """White noise, slow noise with a time constant of 6 s and half its SD, breathing at 0.3 Hz, and a pulse."""
    volumes = round(SECONDS / tr)
    values = rng.standard_normal((volumes, *shape), np.float32)
    values += 0.5 * _slow_noise(rng, values.shape, np.exp(-tr / 6), blur)
    for hertz, amplitude in ((0.3, 0.7), (rng.uniform(0.9, 1.3), 0.5)):
        phase = 2 * np.pi * hertz * tr * np.arange(volumes) + np.cumsum(rng.normal(0, 0.15 * np.sqrt(tr), volumes))
        for wave in (np.cos(phase), np.sin(phase)):
            field = ndimage.gaussian_filter(rng.normal(size=shape), 1, mode="wrap")
            values += np.multiply.outer(wave, amplitude / np.sqrt(2) * field / field.std()).astype(np.float32)
    return mg.Volume(BASELINE + values, GRID, tr=tr)


def _without(run: mg.Volume, columns: np.ndarray) -> mg.Volume:
    """With these time courses regressed out, and the mean kept."""
    basis = np.linalg.qr(columns - columns.mean(axis=0))[0]
    return run.with_data(run.data - np.tensordot(basis @ basis.T, run.data, 1))


def _filtered(run: mg.Volume, band: float | tuple[float, float], kind: str) -> mg.Volume:
    mean = run.data.mean(axis=0)
    sections = signal.butter(5, band, kind, fs=1 / (run.tr or 1), output="sos")
    return run.with_data(mean + signal.sosfiltfilt(sections, run.data - mean, axis=0))


def smoothed_and_detrended(rng: np.random.Generator) -> mg.Volume:
    run = simulated(rng)
    run = run.with_data(ndimage.gaussian_filter(run.data, (0, 0.85, 0.85, 0.85)))  # 6 mm
    return _without(run, np.vander(np.linspace(-1, 1, run.n_frames), 4)[:, :3])


def without_cosines(rng: np.random.Generator) -> mg.Volume:
    """Up to 0.01 Hz, as by SPM or nilearn."""
    run = simulated(rng)
    return _without(run, np.cos(np.pi / run.n_frames * np.outer(np.arange(run.n_frames) + 0.5, np.arange(1, 5))))


def without_a_running_line(rng: np.random.Generator) -> mg.Volume:
    """A line that is fitted with Gaussian weights, for a cut-off of 100 s, as by FSL."""
    run = simulated(rng)
    lags = 2.0 * np.subtract.outer(np.arange(run.n_frames), np.arange(run.n_frames))
    weights = np.exp(-((lags / 50) ** 2) / 2)
    total, first, second = ((weights * lags**power).sum(axis=1, keepdims=True) for power in range(3))
    line = weights * (second - first * lags) / (total * second - first**2)
    return run.with_data(run.data - np.tensordot(line, run.data, 1) + run.data.mean(axis=0))


def high_passed(rng: np.random.Generator) -> mg.Volume:
    return _filtered(simulated(rng), 0.01, "highpass")


def band_passed(rng: np.random.Generator) -> mg.Volume:
    return _filtered(simulated(rng), (0.01, 0.08), "bandpass")


def cleaned(rng: np.random.Generator) -> mg.Volume:
    """Of six wandering motion parameters, their steps, and the squares of both."""
    run = simulated(rng)
    motion = signal.lfilter([1], [1, -0.9], rng.normal(size=(run.n_frames, 6)), axis=0)
    twelve = np.hstack([motion, np.diff(motion, axis=0, prepend=motion[:1])])
    return _without(run, np.hstack([twelve, twelve**2]))


def with_dummy_scans(rng: np.random.Generator) -> mg.Volume:
    run = simulated(rng)
    run.data[:3] += np.multiply.outer([60, 20, 7], rng.uniform(0.5, 1.5, SHAPE))
    return run


def unequal_runs(rng: np.random.Generator) -> list[mg.Volume]:
    """The second has four times the gain, and the third twice the noise."""
    first, second, third = (simulated(rng, 80) for _ in range(3))
    return [first, second.with_data(4 * second.data), third.with_data(2 * third.data - BASELINE)]


def breathing_runs(rng: np.random.Generator, count: int) -> list[mg.Volume]:
    """At a TR of 3 s, where the breathing repeats every 30 s."""
    return [physiological(rng, 3) for _ in range(count)]


_ALIASED = {
    f"TR 3 s, blocks every {period} s{f', {runs} runs' * (runs > 1)}": (period, runs)
    for period, runs in ((28, 1), (30, 1), (32, 1), (30, 2), (30, 4))
}
PERIODS = {name: period for name, (period, _) in _ALIASED.items()}
"""The cases whose task has the breathing's pace."""
CASES: dict[str, Maker] = {
    **{f"TR {tr:g} s, breathing and pulse": partial(physiological, tr=tr) for tr in (0.4, 0.5, 0.72, 1, 2, 3)},
    **{name: partial(breathing_runs, count=runs) for name, (_, runs) in _ALIASED.items()},
    "TR 0.5 s, the slow noise smooth": partial(physiological, tr=0.5, blur=BLUR),
    "Smoothed and detrended": smoothed_and_detrended,
    "Cosines removed": without_cosines,
    "Running line removed": without_a_running_line,
    "High-passed (Butterworth)": high_passed,
    "Band-passed": band_passed,
    "Cleaned of 24 confounds": cleaned,
    "Dummy scans": with_dummy_scans,
    "Three unequal runs": unequal_runs,
    "40 volumes": partial(simulated, volumes=40),
}
