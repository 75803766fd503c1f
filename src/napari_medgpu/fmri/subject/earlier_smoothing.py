"""How much a run has been smoothed already."""

import math

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, bounding_box, gaussian_taps

_PAIRS = 4  # of consecutive frames
_FEWEST_VALUES = 1000
_INTERPOLATED = 1.35  # voxels: the width up to which the scanner and resampling alone may blur the noise
_WIDTHS = np.geomspace(0.5, 12, 48)  # voxels


def earlier_fwhm(run: Volume, inside: np.ndarray, *, guess: bool) -> float:
    """In mm, from the history. It is measured if that lacks a width or, with `guess`, tells of no smoothing."""
    steps = run.known.steps("smoothed")
    if steps and all("fwhm_mm" in step.details for step in steps):
        return run.known.smoothed_mm
    if not (steps or guess):
        return 0.0
    widths = _measured_widths(run, inside)
    if not widths:
        return run.known.smoothed_mm
    finest = min(run.spacing_mm[axis] for axis in widths)
    fwhm = min(width * run.spacing_mm[axis] for axis, width in widths.items() if run.spacing_mm[axis] < 1.2 * finest)
    if steps or fwhm > _INTERPOLATED * finest:
        return max(float(f"{fwhm:.2g}"), run.known.smoothed_mm)
    return 0.0


def _measured_widths(run: Volume, inside: np.ndarray) -> dict[int, float]:
    """For each axis that is long enough, the FWHM in voxels of the Gaussian that would make white noise this smooth.

    It goes by the finest detail of the change from frame to frame, which is thermal noise. The brain's own
    fluctuations are smooth in any run.
    """
    box = bounding_box(inside)
    starts = np.linspace(run.n_frames // 4, run.n_frames - 2, _PAIRS).astype(int).tolist()
    pairs = np.array([to_host(run.data[(slice(start, start + 2), *box)]) for start in starts], np.float32)
    with np.errstate(invalid="ignore"):
        changes = np.where(inside[box], pairs[:, 1] - pairs[:, 0], np.float32(np.nan))
    widths = {}
    for axis in range(3):
        slopes = np.diff(changes, axis=axis + 1)
        bends = np.diff(slopes, axis=axis + 1)
        if np.isfinite(bends).sum() >= _FEWEST_VALUES and (slope := np.nanmean(np.abs(slopes), dtype=np.float64)):
            ratio = np.nanmean(np.abs(bends), dtype=np.float64) / slope
            widths[axis] = float(np.interp(-ratio, -_RATIOS, _WIDTHS))
    return widths


def _ratio_at(fwhm_voxels: float) -> float:
    """The size of smoothed white noise's second differences against that of its first."""
    taps = gaussian_taps(fwhm_voxels / FWHM_PER_SIGMA, 100)
    kernel = np.pad(np.concatenate([taps[:0:-1], taps]), 2)
    return math.sqrt((np.diff(kernel, 2) ** 2).sum() / (np.diff(kernel) ** 2).sum())


_RATIOS = np.array([_ratio_at(width) for width in _WIDTHS])
