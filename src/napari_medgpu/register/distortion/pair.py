"""The shifts that make two images of opposite phase directions agree, found from coarse to fine."""

from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.filters.affine import sample
from napari_medgpu.register.distortion.grid import ColumnGrid, blurred
from napari_medgpu.register.distortion.pair_level import Level, Pair

_COARSEST = 16  # voxels along the longest axis
_BLUR = 0.5  # the sigma of a coarse level, in its voxels
_FINEST_BLUR = 0.4
_COARSE_SMOOTHNESS = 0.2  # a stiff field would leave its slope to be taken for a turn of the head
_MOST_STEPS = 12
_MOST_FINEST_STEPS = 6
_SAMPLE_STRIDE = 7


class PairFit(NamedTuple):
    shifts: Array
    """Of the forward image, in its voxels."""
    movement: np.ndarray
    """Takes a point of the head in the forward image to its place in the reverse one, in RAS mm."""


def level_sizes_mm(grid: ColumnGrid) -> list[float]:
    """The voxel sizes of the levels, from coarse to fine."""
    sizes = [float(grid.spacing_mm.min())]
    while max(grid.coarser(2 * sizes[0]).shape) >= 0.75 * _COARSEST:
        sizes.insert(0, 2 * sizes[0])
    return sizes


def fit_pair(backend: Backend, pair: Pair, smoothness: float, progress: Progress) -> PairFit:
    """Fit the shifts and the head's movement between the images. `progress` advances by 1 a level."""
    forward = _normalised(backend, pair.forward)
    reverse = _normalised(backend, pair.reverse)
    movement = np.eye(4)
    sizes = level_sizes_mm(pair.forward_grid)
    previous = None
    for size_mm in sizes:
        is_finest = size_mm == sizes[-1]
        sigma_mm = size_mm * (_FINEST_BLUR if is_finest else _BLUR)
        grid = pair.forward_grid.coarser(size_mm)
        reverse_grid = pair.reverse_grid.coarser(size_mm)
        images = Pair(
            blurred(backend, forward, pair.forward_grid, grid, sigma_mm),
            grid,
            blurred(backend, reverse, pair.reverse_grid, reverse_grid, sigma_mm),
            reverse_grid,
            pair.ratio,
        )
        stiffness = smoothness * (1 if is_finest else _COARSE_SMOOTHNESS)
        level = Level(backend, images, movement, stiffness, fits_movement=not is_finest or len(sizes) == 1)
        faces = _start(backend, previous, grid)
        faces, movement = level.fit(faces, _MOST_FINEST_STEPS if is_finest else _MOST_STEPS, progress)
        previous = faces, grid
        progress.advance()
    return PairFit((faces[1:] + faces[:-1]) / 2, movement)


def _normalised(backend: Backend, image: Array) -> Array:
    """Clip spikes, and scale the image so that the head's mean is about 1."""
    values = np.abs(backend.download(image.ravel()[::_SAMPLE_STRIDE].copy()))
    values = values[values > 0]
    if not len(values):
        return image
    limit = 3 * float(np.percentile(values, 99.5))
    values = values.clip(0, limit)
    return image.clip(-limit, limit) / float(values[values >= values.mean()].mean())


def _start(backend: Backend, previous: tuple[Array, ColumnGrid] | None, grid: ColumnGrid) -> Array:
    """The last level's shifts on the faces of this grid's voxels."""
    shape = (grid.shape[0] + 1, *grid.shape[1:])
    if previous is None:
        return backend.xp.zeros(shape, np.float32)
    faces, coarse = previous
    matrix = grid.reading(coarse)
    matrix[0, 0, 3] = 0  # the first faces coincide
    return sample(backend, faces[None], matrix, shape, order=1, reach=np.inf)[0] * (grid.shape[0] / coarse.shape[0])
