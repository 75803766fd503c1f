"""How much smoothing suits an fMRI scan."""

import numpy as np

from napari_medgpu.volume import Volume

HUMAN_FWHM = 6.0
_HUMAN_FIELD_OF_VIEW_MM = 120.0  # a human brain is longer than this, and a macaque's is shorter
_HUMAN_VOXEL_MM = 1.9  # voxels this large are taken for human even in a crop
_VOXELS_PER_FWHM = 2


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
