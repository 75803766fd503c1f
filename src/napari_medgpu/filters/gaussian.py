"""Gaussian smoothing inside a mask."""

import math

import numpy as np

from napari_medgpu.compute import Array, Backend

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """The smallest box that holds every true voxel of a mask that has some."""
    axes = range(mask.ndim)
    filled = (np.flatnonzero(mask.any(axis=tuple(other for other in axes if other != axis))) for axis in axes)
    return tuple(slice(int(places[0]), int(places[-1]) + 1) for places in filled)


class MaskedGaussian:
    """Smooths many maps of a 3D mask's voxels. Only those contribute, so the mask's edge is not darkened.

    Each axis is one product with a banded matrix, which BLAS does faster than a loop over taps on either device.
    """

    def __init__(self, backend: Backend, mask: np.ndarray, sigma_voxels: np.ndarray) -> None:
        box = mask[bounding_box(mask)]
        self._backend, self._shape = backend, box.shape
        self._places = backend.upload(np.flatnonzero(box))
        self._bands = [backend.upload(_band(n, sigma)) for n, sigma in zip(box.shape, sigma_voxels, strict=True)]
        self._weight = self._blur(backend.xp.ones((1, len(self._places)), np.float32))
        self.bytes_per_map = 4 * (3 * box.size + len(self._places))

    def __call__(self, maps: Array) -> Array:
        """`maps` are (maps, the mask's voxels), in float32 or float64."""
        return self._blur(maps) / self._weight

    def _blur(self, maps: Array) -> Array:
        (depth, height, width), count = self._shape, len(maps)
        along_z, along_y, along_x = (band.astype(maps.dtype, copy=False) for band in self._bands)
        grid = self._backend.xp.zeros((count, depth * height * width), maps.dtype)
        grid[:, self._places] = maps
        grid = grid.reshape(-1, width) @ along_x
        grid = along_y @ grid.reshape(-1, height, width)
        grid = along_z @ grid.reshape(count, depth, -1)
        return grid.reshape(count, -1).take(self._places, axis=1)


def _band(length: int, sigma: float) -> np.ndarray:
    distance = np.abs(np.subtract.outer(np.arange(length), np.arange(length)))
    return (np.exp(-0.5 * (distance / max(sigma, 1e-3)) ** 2) * (distance <= 4 * sigma + 0.5)).astype(np.float32)
