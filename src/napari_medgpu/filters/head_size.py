"""Lengths in mm that are usual for a human head, scaled for a smaller one."""

import numpy as np

from napari_medgpu.core.volume import Volume

HUMAN_FWHM = 6.0
_HUMAN_FIELD_OF_VIEW_MM = 120.0  # a human brain is longer than this, and a macaque's is shorter
_HUMAN_VOXEL_MM = 1.9  # voxels this large are taken for human even in a crop
_VOXELS_PER_FWHM = 2
HUMAN_RADIUS_MM = 50.0  # Power et al. 2012, doi 10.1016/j.neuroimage.2011.10.018
_HUMAN_MOTION_LIMIT_MM = 0.5


def default_fwhm(volume: Volume) -> float:
    """The total width in mm that suits the scan: 6 mm for a human head, and two voxels for a smaller one.

    Smoothing that the scan has had already is not subtracted.
    """
    shape = np.array(volume.grid_shape)
    if not volume.placed:
        return float(_VOXELS_PER_FWHM)
    sizes = np.sort(volume.spacing_mm[shape > 1] if (shape > 1).any() else volume.spacing_mm)
    voxel_mm = float(sizes[(len(sizes) - 1) // 2])  # within the slices, which are often thicker
    if voxel_mm >= _HUMAN_VOXEL_MM or (shape * volume.spacing_mm).max() >= _HUMAN_FIELD_OF_VIEW_MM:
        return HUMAN_FWHM
    return float(f"{_VOXELS_PER_FWHM * voxel_mm:.2g}")


def head_scale(volume: Volume) -> float:
    """1 for a human head, and less for a smaller one, as the default smoothing is."""
    return min(default_fwhm(volume) / HUMAN_FWHM, 1.0)


def head_radius_for(volume: Volume, given: float | None) -> float:
    """The radius in mm at which rotations count in the framewise displacement."""
    if given is not None:
        return given
    return float(f"{HUMAN_RADIUS_MM * head_scale(volume):.2g}")


def motion_limit_for(head_radius: float) -> float:
    """The framewise displacement in mm that counts as large for a head of this size."""
    return float(f"{_HUMAN_MOTION_LIMIT_MM * head_radius / HUMAN_RADIUS_MM:.2g}")
