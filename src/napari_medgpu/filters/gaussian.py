"""Gaussian smoothing on a device, of whole volumes or of a mask's voxels."""

import math

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.separable import Separable, along_axes

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))


def bounding_box(mask: np.ndarray) -> tuple[slice, ...]:
    """The smallest box that holds every true voxel of a mask that has some."""
    axes = range(mask.ndim)
    filled = (np.flatnonzero(mask.any(axis=tuple(other for other in axes if other != axis))) for axis in axes)
    return tuple(slice(int(places[0]), int(places[-1]) + 1) for places in filled)


class MaskedGaussian:
    """Smooths many maps of a 3D mask's voxels. Only those contribute, so the mask's edge is not darkened."""

    def __init__(self, backend: Backend, mask: np.ndarray, sigma_voxels: np.ndarray) -> None:
        box = mask[bounding_box(mask)]
        self._shape = box.shape
        self._places = backend.upload(np.flatnonzero(box))
        self._sources = backend.upload((np.cumsum(box) - 1).clip(0))
        self._inside = backend.upload(box.ravel())
        self._bands = Separable(backend, [_band(n, sigma) for n, sigma in zip(box.shape, sigma_voxels, strict=True)])
        self._weight = self._blur(backend.xp.ones((1, len(self._places)), np.float32))
        self.bytes_per_map = 4 * (3 * box.size + len(self._places))

    def __call__(self, maps: Array) -> Array:
        """`maps` are (maps, the mask's voxels), in float32 or float64."""
        return self._blur(maps) / self._weight

    def _blur(self, maps: Array) -> Array:
        if len(self._places) == len(self._sources):  # the mask fills its box
            return self._bands(maps.reshape(-1, *self._shape)).reshape(len(maps), -1)
        grid = maps.take(self._sources, axis=1)
        grid *= self._inside
        return self._bands(grid.reshape(-1, *self._shape)).reshape(len(maps), -1).take(self._places, axis=1)


class Gaussian:
    """Smooths (n, z, y, x) float32 volumes. Nothing is assumed beyond their faces, so these are not darkened."""

    BYTES_PER_VOXEL = 28
    """The most that a call takes, with its input."""

    def __init__(self, backend: Backend, shape: tuple[int, ...], sigma_voxels: np.ndarray) -> None:
        bands = [_band(n, sigma) for n, sigma in zip(shape, sigma_voxels, strict=True)]
        self._xp = backend.xp
        self._bands = [backend.upload(band / band.sum(axis=1, keepdims=True)) for band in bands]

    def __call__(self, volumes: Array, inside: Array | None = None) -> Array:
        """Only voxels `inside` contribute, and the others become 0. It is one volume of booleans for all, or n."""
        if inside is None:
            return along_axes(volumes, self._bands)
        zero = np.float32(0)
        weight = along_axes(inside.astype(np.float32), self._bands)
        smoothed = along_axes(self._xp.where(inside, volumes, zero), self._bands)
        smoothed /= self._xp.where(inside, weight, np.float32(1))
        return self._xp.where(inside, smoothed, zero)


def gaussian_taps(sigma: float, length: int) -> np.ndarray:
    """From the centre outwards, to four standard deviations or across an axis of `length`. Both sides sum to 1."""
    distance = np.arange(min(int(4 * sigma + 0.5), length - 1) + 1)
    taps = np.exp(-0.5 * (distance / max(sigma, 1e-3)) ** 2)
    return (taps / (2 * taps.sum() - 1)).astype(np.float32)


def _band(length: int, sigma: float) -> np.ndarray:
    taps = gaussian_taps(sigma, length)
    return np.pad(taps, (0, length - len(taps)))[np.abs(np.subtract.outer(np.arange(length), np.arange(length)))]
