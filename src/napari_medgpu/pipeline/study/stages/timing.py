"""Whether a run's events fit it: they must start within the scan, and not suit another TR or unit far better."""

import math
from collections.abc import Mapping

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.subject.design import Timing
from napari_medgpu.fmri.subject.response import RESPONSE_SECONDS, regressors
from napari_medgpu.io.tables.events import Events

_BLOCK_MM = 7.0  # the side of the blocks that are averaged, in place of smoothing
_TOP = 0.003  # the share of them that is scored
_FEWEST_TOP = 5
_STEP_SECONDS = 3.0  # by which one trial TR moves the run's end against the last
_WIDEST_RATIO = 1.35
_MOST_TRIALS = 150
_OTHER_RATIOS = (0.5, 2.0)
_SHIFTS = (-16, -12, -10, -8, -6, -4, 4, 6, 8, 10, 12, 16)  # s
_CLEAR_FIT = 50.0  # a score that noise does not reach: a t of 7
_FAR_BETTER = 3.0
_MOST_CONDITIONS = 12
_EARLY_END = 0.7  # of the run
_OVERRULE = "If the timing is right, turn off check_timing."


def check_overrun(events: Mapping[str, Events], volumes: int, tr: float) -> str:
    """What is wrong if events start after the scan has ended, or an empty string."""
    onsets = np.concatenate([own[:, 0] for own in events.values()])
    seconds = volumes * tr
    if not (late := int((onsets > seconds + tr).sum())):
        return ""
    return (
        f"Its {volumes} volumes at a TR of {tr:g} s last {seconds:g} s, but {late} of its events start "
        f"later, up to {onsets.max():g} s."
    )


def check_timing(
    run: Volume, brain: np.ndarray, events: Mapping[str, Events], timing: Timing, confounds: np.ndarray
) -> list[str]:
    """Refuse events that overrun the scan, or fit it far better at another TR or counted in volumes.

    Returns a warning if a shift fits far better, or if they look like volumes and the run's activity does not decide.
    """
    fit = _Fit(_blocks(run, brain), events, timing, confounds)
    clear = _CLEAR_FIT + 2 * fit.columns
    as_given = fit.score(1, 0)
    enough = max(clear, _FAR_BETTER * as_given)
    step = max(_STEP_SECONDS / (timing.volumes * timing.tr), 2 * math.log(_WIDEST_RATIO) / _MOST_TRIALS)
    ratios = [*np.exp(np.arange(-math.log(_WIDEST_RATIO), math.log(_WIDEST_RATIO), step)), *_OTHER_RATIOS]
    best, ratio = max((fit.score(ratio, 0), ratio) for ratio in ratios)
    shifted, shift = max((fit.score(1, shift), shift) for shift in _SHIFTS)
    in_volumes = max(fit.score(1, 0, (timing.tr, unit)) for unit in (1, timing.tr))
    if in_volumes > max(enough, best, shifted):
        raise MedGPUError(
            f"Its events fit it far better if their onsets count volumes of {timing.tr:g} s. "
            f"Give onsets and durations in seconds. {_OVERRULE}"
        )
    faults = [check_overrun(events, timing.volumes, timing.tr)]
    if best > max(enough, shifted):
        ratio = max(ratio * np.exp(np.linspace(-step, step, 9)), key=lambda near: fit.score(near, 0))
        faults.append(f"Its events fit it far better at a TR of {ratio * timing.tr:.3g} s than at {timing.tr:g} s.")
    if any(faults):
        fault = " ".join(filter(None, faults))
        raise MedGPUError(f"{fault} Correct its RepetitionTime, or its events. {_OVERRULE}")
    if shifted <= enough:
        return [] if as_given > max(clear, in_volumes) else _warnings_of_early_end(events, timing)
    return [
        f"The events of {timing.name} fit it far better {abs(shift)} s {'later' if shift > 0 else 'earlier'}. "
        "Check that their onsets count from the first volume in the file."
    ]


def _warnings_of_early_end(events: Mapping[str, Events], timing: Timing) -> list[str]:
    """For events that leave the run's end empty, and would fill it if their onsets counted volumes."""
    onsets, durations, _ = np.vstack(list(events.values())).T
    seconds = timing.volumes * timing.tr
    end = (onsets + durations).max()
    if end > _EARLY_END * seconds or end < _EARLY_END * timing.volumes or onsets.max() > timing.volumes:
        return []
    return [
        f"The events of {timing.name} end at {end:g} s, but it lasts {seconds:g} s. "
        "Check that their onsets are in seconds, and do not count volumes."
    ]


def _blocks(run: Volume, brain: np.ndarray) -> np.ndarray:
    """(volumes, blocks): the means of small blocks of the brain."""
    sides = np.maximum(np.rint(_BLOCK_MM / run.spacing_mm), 1).astype(int)
    places = np.nonzero(brain)
    blocks = np.ravel_multi_index([place // side for place, side in zip(places, sides, strict=True)], brain.shape)
    _, blocks = np.unique(blocks, return_inverse=True)
    sums = np.array([np.bincount(blocks, np.asarray(volume)[brain]) for volume in run.data])
    return np.asarray(sums[:, np.isfinite(sums).all(axis=0)])


class _Fit:
    """Scores a timing by what it explains, in units of the noise, where it explains most."""

    def __init__(self, series: np.ndarray, events: Mapping[str, Events], timing: Timing, confounds: np.ndarray) -> None:
        self._timing = timing
        self._events = list(events.values())
        if len(self._events) > _MOST_CONDITIONS:
            self._events = [np.vstack(self._events)]
        self.columns = len(self._events)
        drift = np.polynomial.legendre.legvander(np.linspace(-1, 1, timing.volumes), 3)
        nuisance = np.column_stack([drift, confounds])
        basis = _orthonormal(nuisance)
        residuals = series - basis @ (basis.T @ series)
        squares = (residuals**2).sum(axis=0)
        lagged = (residuals[1:] * residuals[:-1]).sum(axis=0)[squares > 0] / squares[squares > 0]
        self._memory = float(np.clip(np.quantile(lagged, 0.75), 0, 0.9)) if len(lagged) else 0.0
        self._nuisance = _orthonormal(self._whitened(nuisance))
        residuals = self._cleaned(residuals[:, squares > 0])
        self._series = (residuals / np.linalg.norm(residuals, axis=0)).astype(np.float32)

    def score(self, ratio: float, shift: float, units: tuple[float, float] = (1, 1)) -> float:
        """For a TR that is `ratio` times the stated one, and events that are `shift` seconds later.

        `units` are those of the onsets and the durations, in seconds.
        """
        events = [own * [*units, 1] for own in self._events]
        times = ratio * self._timing.times - shift
        offset = times[0]
        times = times - offset
        task = [
            regressors(own - [offset, 0, 0], times, "spm", derivative=False, earliest=-RESPONSE_SECONDS)
            for own in (own[own[:, 0] - offset < times[-1]] for own in events)
            if len(own)
        ]
        if not task or not self._series.size:
            return 0.0
        basis = _orthonormal(self._cleaned(np.hstack(task))).astype(np.float32)
        explained = np.minimum(((basis.T @ self._series) ** 2).sum(axis=0), 0.999)
        top = np.sort(explained)[-max(_FEWEST_TOP, round(_TOP * len(explained))) :]
        df = len(self._series) - self._nuisance.shape[1] - basis.shape[1]
        return float((df * top / (1 - top)).mean())

    def _whitened(self, columns: np.ndarray) -> np.ndarray:
        return np.asarray(columns[1:] - self._memory * columns[:-1])

    def _cleaned(self, columns: np.ndarray) -> np.ndarray:
        whitened = self._whitened(columns)
        return np.asarray(whitened - self._nuisance @ (self._nuisance.T @ whitened))


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    scaled = columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-12)
    left, singular, _ = np.linalg.svd(scaled, full_matrices=False)
    return np.asarray(left[:, singular > 1e-6])
