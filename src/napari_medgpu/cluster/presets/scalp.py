"""Tells a whole human head from a brain."""

import numpy as np

from napari_medgpu.compute import Backend
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.skull import foreground, without_skull
from napari_medgpu.filters.upright import corners_mm, resampled

_BRAIN_MM3 = 0.7e6, 2.4e6  # the least and the most; a template's brain is among the largest
_VOXEL_MM = 3.0
_MOST_VOXELS = 200  # along a side: an image of more than 600 mm shows more than a head


def has_scalp(backend: Backend, volume: Volume, frame: np.ndarray, inside: np.ndarray) -> bool:
    """Whether the voxels `inside` are too many for a brain, and hold one within a skull."""
    least, most = _BRAIN_MM3
    if frame.ndim < 3 or not volume.placed or np.count_nonzero(inside) * volume.voxel_mm3 <= most:
        return False
    corners = corners_mm(frame.shape, volume.affine)
    shape = tuple(np.ceil(np.ptp(corners, axis=0)[::-1] / _VOXEL_MM).astype(int).tolist())
    if max(shape) > _MOST_VOXELS:
        return False
    values = backend.upload(np.nan_to_num(frame, posinf=0, neginf=0), np.float32)
    coarse = backend.download(resampled(backend, values, volume.affine, corners.min(axis=0), _VOXEL_MM, shape))
    if np.count_nonzero(foreground(coarse)) * _VOXEL_MM**3 <= most:
        return False
    brain = without_skull(coarse, _VOXEL_MM)
    return brain is not None and bool(least < np.count_nonzero(brain) * _VOXEL_MM**3 < most)
