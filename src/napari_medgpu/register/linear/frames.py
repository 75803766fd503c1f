"""The coordinates in which two images are compared: RAS mm, or for two single slices, mm within their planes."""

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.linear.pyramid import Grid

_SHORTEST = 8  # voxels along the two longest axes


def dimensions_of(moving: Volume, fixed: Volume) -> int:
    """2 for two single slices and 3 for two volumes. Refuses anything else."""
    counts = []
    for image in moving, fixed:
        if image.n_frames > 1:
            raise MedGPUError(f"{image.name} is 4D, but registration needs a 3D image. Give one frame, or the mean.")
        if sorted(image.grid_shape)[-2] < _SHORTEST:
            raise MedGPUError(f"{image.name} is too small to align. Give {_SHORTEST} or more voxels along two axes.")
        counts.append(sum(length > 1 for length in image.grid_shape))
    if counts[0] != counts[1]:
        raise MedGPUError(
            f"{moving.name} is {counts[0]}D and {fixed.name} is {counts[1]}D. Give two volumes, or two single slices."
        )
    return counts[0]


def frames_of(moving: Volume, fixed: Volume, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """For each image, the rigid matrix from its coordinates to RAS. A slice lies where the third coordinate is 0."""
    if dimensions == 3:
        return np.eye(4), np.eye(4)
    own = _plane(fixed, None)
    return _plane(moving, own), own


def grid_of(image: Volume, frame: np.ndarray) -> Grid:
    shape = (1, *image.grid_shape)[-3:]
    to_mm = np.linalg.solve(frame, image.affine)[:, [2, 1, 0, 3]]
    if 1 in shape:
        to_mm[:3, shape.index(1)] = (0, 0, 1)
    return Grid(image.data.reshape(shape), to_mm)


def _plane(image: Volume, like: np.ndarray | None) -> np.ndarray:
    """Axes within a slice and across it, turned as little as can be from those of the frame `like`."""
    lengths = np.array((*image.grid_shape[::-1], 1)[:3])
    within = np.linalg.qr(image.affine[:3, :3][:, lengths > 1])[0]
    if like is not None:
        left, _, right = np.linalg.svd(within.T @ like[:3, :2])
        within = within @ left @ right
    frame = np.eye(4)
    frame[:3, :2] = within
    frame[:3, 2] = np.cross(*within.T)
    frame[:3, 3] = frame[:3, 2] * (frame[:3, 2] @ image.affine[:3, 3])
    return frame
