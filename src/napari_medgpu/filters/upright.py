"""An image on cubic voxels along the scanner's axes."""

import itertools

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.affine import sample

_REVERSED = np.eye(4)[[2, 1, 0, 3]]


def resampled(
    backend: Backend, values: Array, affine: np.ndarray, origin_mm: np.ndarray, voxel_mm: float, shape: tuple[int, ...]
) -> Array:
    """An image on the device, interpolated linearly on a grid along the scanner's axes."""
    grid = np.diag([voxel_mm, voxel_mm, voxel_mm, 1])
    grid[:3, 3] = origin_mm
    matrix = _REVERSED @ np.linalg.solve(affine, grid) @ _REVERSED
    return sample(backend, values[None], matrix[None], shape, order=1)[0]


def corners_mm(shape: tuple[int, ...], affine: np.ndarray) -> np.ndarray:
    return np.array(list(itertools.product(*((-0.5, n - 0.5) for n in shape[::-1]), [1]))) @ affine[:3].T
