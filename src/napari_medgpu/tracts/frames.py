"""Grids as the kernels take them (frames.cuh)."""

import numpy as np
from nibabel import orientations

from napari_medgpu.errors import MedGPUError

_MOST_VOXELS = 2**31 - 1


def frame_of(affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The frame of a (k, j, i) grid."""
    if np.prod(np.add(shape, 2), dtype=float) > _MOST_VOXELS:
        raise MedGPUError(f"A grid of {'x'.join(map(str, shape[::-1]))} voxels is too large for streamlines. Crop it.")
    to_voxels = np.linalg.inv(affine)[:3]
    to_voxels[:, 3] += 0.5
    return np.concatenate([to_voxels.ravel(), shape[::-1]]).astype(np.float32)


def in_ras_order(values: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A (k, j, i) image and its affine with i, j and k nearest to R, A and S, so that its storage has no effect."""
    order = orientations.io_orientation(affine)
    turned = orientations.apply_orientation(values.T, order).T
    return turned, affine @ orientations.inv_ornt_aff(order, values.shape[::-1])
