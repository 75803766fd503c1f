"""Grids as the kernels take them (frames.cuh)."""

import numpy as np

from napari_medgpu.errors import MedGPUError

_MOST_VOXELS = 2**31 - 1


def frame_of(affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The frame of a (k, j, i) grid."""
    if np.prod(np.add(shape, 2), dtype=float) > _MOST_VOXELS:
        raise MedGPUError(f"A grid of {'x'.join(map(str, shape[::-1]))} voxels is too large for streamlines. Crop it.")
    to_voxels = np.linalg.inv(affine)[:3]
    to_voxels[:, 3] += 0.5
    return np.concatenate([to_voxels.ravel(), shape[::-1]]).astype(np.float32)
