"""Looks at each run's history and values before the test, and adds to the design what they call for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from napari_medgpu.compute import Progress, in_threads, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.fmri.subject.design import Regressors, Timing, with_columns
from napari_medgpu.fmri.subject.earlier_filtering import refuse_low_pass, removed_columns
from napari_medgpu.fmri.subject.outliers import refuse_shared_noise, wild_volumes
from napari_medgpu.fmri.subject.prewhitening import Partition, orthonormal
from napari_medgpu.fmri.subject.runs import spans_of
from napari_medgpu.fmri.subject.tested_voxels import sample_of
from napari_medgpu.stats.analysis import Design

_SAMPLED_VOXELS = 2048
_VOXELS_PER_VOLUME = 5
_FEWEST_PER_VOLUME = 3
_NOISELESS = 1e-3  # the share of a voxel's variance that the design leaves
_LEFT_BY_STRONG_ACTIVITY = 0.25  # the same, of what the drift and confounds leave
_MOST_LISTED = 10
_MOST_LOST = 2 / 3  # of a tested regressor's variance


@dataclass(frozen=True)
class Inspected:
    design: Design
    removed: list[int]
    """For each run, how many columns stand for what had been filtered or regressed out of it."""
    outliers: list[list[int]]
    """For each run, the volumes that were given a column of their own."""


def samples_of(runs: Sequence[Volume], tested: np.ndarray) -> list[np.ndarray]:
    """The time series of the same tested voxels in each run."""
    count = max(_SAMPLED_VOXELS, _VOXELS_PER_VOLUME * max(run.n_frames for run in runs))
    return [sample_of(run, tested, count) for run in runs]


def inspect_runs(
    runs: Sequence[Volume],
    timings: Sequence[Timing],
    samples: Sequence[np.ndarray],
    design: Design,
    has_confounds: bool,
    warnings: list[str],
    progress: Progress,
) -> Inspected:
    partition = Partition.of(design, spans_of(timings))
    added: list[Regressors] = []
    removed_counts = []
    outliers = []
    all_residuals = []
    for number, (run, timing, sample) in enumerate(zip(runs, timings, samples, strict=True)):
        basis = orthonormal(partition.of_run(number))
        residuals = sample - basis @ (basis.T @ sample)
        removed, has_noise = _check_filtering(run, timing, sample, residuals, partition.own[number], has_confounds)
        if removed.size:
            warnings.append(_about_removed(run.name, removed, partition.shared[partition.runs[number]]))
            basis = orthonormal(np.hstack([basis, removed]))
            residuals = sample - basis @ (basis.T @ sample)
        wild = wild_volumes(residuals.compress(has_noise, axis=1), basis)
        if wild:
            listed = ", ".join(map(str, wild[:_MOST_LISTED])) + (" and more" if len(wild) > _MOST_LISTED else "")
            warnings.append(
                f"Some volumes of {run.name} are far from the rest ({listed}; counted from 0), as dummy scans and "
                "jolts are. Each was given a column of its own, which leaves it out of the fit."
            )
        added.append(
            [(f"removed_{place}", column) for place, column in enumerate(removed.T, 1)]
            + [(f"outlier_{frame}", np.eye(1, run.n_frames, frame)[0]) for frame in wild]
        )
        removed_counts.append(removed.shape[1])
        outliers.append(wild)
        all_residuals.append(residuals.astype(np.float32))
        progress.advance(0)
    refuse_shared_noise([run.name for run in runs], all_residuals)
    return Inspected(with_columns(design, timings, added), removed_counts, outliers)


def _check_filtering(
    run: Volume, timing: Timing, sample: np.ndarray, residuals: np.ndarray, nuisance: np.ndarray, has_confounds: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Refuse a low-passed run. Returns the columns that were removed from it, and which sampled voxels have noise."""
    left = residuals.var(axis=0)
    is_noisy = left > _NOISELESS * sample.var(axis=0)
    has_noise = is_noisy | (np.sqrt(left) > 1e-5 * np.maximum(sample.max(axis=0), -sample.min(axis=0)))
    if sample.shape[1] < _FEWEST_PER_VOLUME * run.n_frames:
        series = _beyond_the_mask(run)
    else:
        series = sample.compress(has_noise, axis=1)

    def check_low_pass() -> None:
        # A response is slow, so a voxel that holds little else would look filtered. Its residuals stand in for it.
        with_task = sample - nuisance @ (nuisance.T @ sample)
        is_active = left < _LEFT_BY_STRONG_ACTIVITY * with_task.var(axis=0)
        refuse_low_pass(run, timing, np.where(is_active, residuals, sample)[:, is_noisy])

    checks: list[Callable[[], Any]] = [
        check_low_pass,
        partial(removed_columns, run, timing, series, nuisance, has_confounds),
    ]
    return in_threads(lambda check: check(), checks)[1], has_noise


def _beyond_the_mask(run: Volume) -> np.ndarray:
    """Time series from all of the image, since a small mask has too few to show what was done to them."""
    first, middle, last = (to_host(run.data[frame]) for frame in (0, run.n_frames // 2, -1))
    varying = (first != middle) | (middle != last)
    series = sample_of(run, varying & np.isfinite(first), _VOXELS_PER_VOLUME * run.n_frames)
    return series[:, np.isfinite(series).all(axis=0)]


def _about_removed(name: str, removed: np.ndarray, task: np.ndarray) -> str:
    text = (
        f"Drift or confounds had been removed from {name}. "
        f"The design has {removed.shape[1]} more column{'s' if removed.shape[1] > 1 else ''} for them."
    )
    lost = ((orthonormal(removed).T @ task) ** 2).sum() / max((task**2).sum(), 1e-30)
    if lost > _MOST_LOST:
        text += f" They took {lost:.0%} of the task with them: test the run from before, if you have it."
    return text
