"""A subject's runs: their timing, and the fit of the design."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, spans, to_host
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.fmri.preprocessing.slice_timing import middle
from napari_medgpu.fmri.subject.design import Timing
from napari_medgpu.fmri.subject.space import Space
from napari_medgpu.io import as_mask, as_volume
from napari_medgpu.io.formats.headers import LONGEST_TR

FEWEST_VOLUMES = 20
_VALUES_PER_TASK = 1 << 21
_VALUES_PER_COPY = 1 << 25


def as_runs(bold: Image | Sequence[Image]) -> list[Volume]:
    """One run or a list of them, all on the grid of the first."""
    if isinstance(bold, list | tuple):
        runs = [as_volume(run, f"bold[{number}]") for number, run in enumerate(bold)]
    else:
        runs = [as_volume(bold, "bold")]
    if not runs:
        raise MedGPUError("No runs were given.")
    for run in runs:
        run.require_frames(FEWEST_VOLUMES, "a single-subject test", "Give a whole run, with time as its first axis.")
    first = runs[0]
    return [first, *(_in_order_of(first, run) for run in runs[1:])]


def _in_order_of(first: Volume, run: Volume) -> Volume:
    data = run.data_on_grid_of(first)
    covered = None if run.covered is None else run.map_of(run.covered, run.name).data_on_grid_of(first)
    return run.with_data(data, affine=first.affine).knowing(covered=covered)


def timings_of(runs: Sequence[Volume], tr: float | None, warnings: list[str]) -> list[Timing]:
    timings = []
    for run in runs:
        seconds = _tr_of(run, tr, warnings)
        timings.append(Timing(run.name, run.n_frames, seconds, _start_of(run, seconds, warnings)))
    return timings


def spans_of(timings: Sequence[Timing]) -> list[slice]:
    """Each run's rows of the design."""
    stops = np.cumsum([timing.volumes for timing in timings]).tolist()
    return [slice(stop - timing.volumes, stop) for stop, timing in zip(stops, timings, strict=True)]


def _start_of(run: Volume, tr: float, warnings: list[str]) -> float:
    """The time within a volume at which the model is sampled."""
    if run.start_time is not None:
        return run.start_time
    if not run.slice_times:
        return run.offset_in_frame
    if not all(0 <= time < tr for time in run.slice_times):
        warnings.append(f"The slice times of {run.name} are not seconds within its TR of {tr:g} s. Is the TR right?")
        return 0.0
    return run.offset_in_frame + middle(run.slice_times)


def _tr_of(run: Volume, tr: float | None, warnings: list[str]) -> float:
    if tr is None:
        if run.tr is None:
            raise MedGPUError(f"The TR of {run.name} is not known. Give tr, the seconds from one volume to the next.")
        tr = run.tr
    if tr > LONGEST_TR:
        raise MedGPUError(f"A TR of {tr:g} s is not plausible. If it is in ms, give {tr / 1000:g}.")
    if run.tr is not None and not math.isclose(tr, run.tr, rel_tol=1e-3):
        warnings.append(f"The TR of {run.name} is taken as {tr:g} s, as given; the scan itself says {run.tr:g} s.")
    return tr


def mask_for(runs: Sequence[Volume], mask: Image | None) -> np.ndarray | None:
    if not (isinstance(mask, str) and mask == "auto"):
        return as_mask(mask, runs[0])
    sample = to_host(runs[0].data[:: max(1, runs[0].n_frames // 32)])
    found = brain_in(sample.mean(axis=0, dtype=np.float32), runs[0])
    if not found.any():
        raise MedGPUError(f"No brain was found in the mean of {runs[0].name}. Give a mask, or leave it out.")
    return found


@dataclass(frozen=True, eq=False)
class Fit:
    """The least-squares fit of the unsmoothed data, times each run's factor and divided by `scale`, on the device."""

    residuals: Array
    """(frames, voxels)"""
    coefficients: Array
    """(columns, voxels), of the space's basis."""
    scale: float


def fit_design(
    backend: Backend,
    runs: Sequence[Volume],
    tested: np.ndarray,
    scale: float,
    factors: Sequence[float],
    space: Space,
    progress: Progress,
) -> Fit:
    frames, columns = space.basis.shape
    voxels = int(tested.sum())
    held = 4 * (frames + columns) * voxels
    width = backend.how_many_fit(32 * frames * backend.workers, reserved=held, most=voxels)
    width = min(width, max(1, (_VALUES_PER_COPY if backend.is_gpu else _VALUES_PER_TASK // 16) // frames))
    values = backend.empty((frames, voxels))
    coefficients = backend.empty((columns, voxels))
    at_once = max(1, min(_VALUES_PER_COPY, (backend.budget - held) // 8) // tested.size)
    backend.synchronise()
    for run, place in zip(runs, space.runs, strict=True):
        for part in spans(run.n_frames, at_once):
            gathered = run.with_data(run.data[part]).gather(None if voxels == tested.size else tested)
            backend.copy(gathered, values[place][part])
            progress.advance(0)
    basis = backend.upload(space.basis)
    gains = backend.upload(np.repeat(factors, [run.n_frames for run in runs])[:, None] / scale)

    def fit(part: slice) -> None:  # in float64, once, since a scan's mean may be a million times its noise
        data = values[:, part].astype(np.float64) * gains
        coefficients[:, part] = found = basis.T @ data
        data -= basis @ found
        values[:, part] = data

    backend.each(fit, spans(voxels, width), lambda _: progress.advance(0))
    return Fit(values, coefficients, scale)
