"""What a run's history leaves for preprocessing to do, and what preprocessing adds to it."""

import math
from collections.abc import Collection

from napari_medgpu.core.known import Action, Known
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.head_size import default_fwhm

OPERATOR = "fmri.preprocess"

_SIGNS: dict[str, tuple[Action, ...]] = {
    "slice-timing": ("slice-time-corrected",),
    "motion": ("motion-corrected",),
    "detrend": ("detrended", "band-passed"),
}


def done_already(known: Known) -> list[str]:
    """The steps that the history shows, other than smoothing, which is done by degrees."""
    return [step for step, actions in _SIGNS.items() if known.steps(*actions)]


def missing_fwhm(volume: Volume) -> float:
    """The smoothing in mm that brings the scan to its default. None is added to smoothing of unknown width."""
    if any("fwhm_mm" not in step.details for step in volume.known.steps("smoothed")):
        return 0.0
    return round(math.sqrt(max(default_fwhm(volume) ** 2 - volume.known.smoothed_mm**2, 0)), 3)


def with_steps(run: Volume, steps: Collection[str], fwhm: float, is_masked: bool) -> Volume:
    """Add the steps to the run's history."""
    if "slice-timing" in steps:
        run = run.after("slice-time-corrected", OPERATOR)
    if "motion" in steps:
        run = run.after("motion-corrected", OPERATOR)
    if "smooth" in steps:
        run = run.after("smoothed", OPERATOR, fwhm_mm=fwhm)
    if is_masked:
        run = run.after("masked", OPERATOR)
    if "detrend" in steps:
        run = run.after("detrended", OPERATOR, drift="cubic", high_pass=None)
    return run
