"""Lengths in mm that are usual for a human head, scaled for a smaller one."""

from napari_medgpu.errors import check_amount
from napari_medgpu.fmri.subject.default_smoothing import HUMAN_FWHM, default_fwhm
from napari_medgpu.volume import Volume

HUMAN_RADIUS_MM = 50.0  # Power et al. 2012, doi 10.1016/j.neuroimage.2011.10.018
_HUMAN_MOTION_LIMIT_MM = 0.5


def head_scale(volume: Volume) -> float:
    """1 for a human head, and less for a smaller one, as the default smoothing is."""
    return min(default_fwhm(volume) / HUMAN_FWHM, 1.0)


def head_radius_for(volume: Volume, given: float | None) -> float:
    """The radius in mm at which rotations count in the framewise displacement."""
    if given is not None:
        return check_amount("head_radius", given, zero=False)
    return float(f"{HUMAN_RADIUS_MM * head_scale(volume):.2g}")


def motion_limit_for(head_radius: float) -> float:
    """The framewise displacement in mm that counts as large for a head of this size."""
    return float(f"{_HUMAN_MOTION_LIMIT_MM * head_radius / HUMAN_RADIUS_MM:.2g}")
