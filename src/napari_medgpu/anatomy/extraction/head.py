"""A head at the resolutions that the fit works at."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.affine import without_tiny_weights
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.separable import along_axes

_AIR = 0.2  # of the tissue around
_SHADING_MM = 12.0
_BRIGHTEST = 1.7  # of the tissue around; fat, vessels and fluid may be several times that


@dataclass(frozen=True)
class Head:
    values: Array
    """(z, y, x) float32, on the device."""
    affine: np.ndarray

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.affine[:3, :3], axis=0)[::-1]

    def reduced(self, backend: Backend, voxel_mm: float) -> "Head":
        """Averaged over voxels of about this size, along each axis on which they are smaller."""
        old = np.array(self.values.shape)
        new = np.clip(np.rint(old * self.spacing_mm / voxel_mm), 2, old).astype(int)
        if (new == old).all():
            return self
        means = [backend.upload(_means(*lengths)) for lengths in zip(old, new, strict=True)]
        ratio = (old / new)[::-1]
        to_old = np.diag([*ratio, 1])
        to_old[:3, 3] = (ratio - 1) / 2
        return Head(along_axes(self.values[None], means)[0], self.affine @ to_old)

    def smoothed(self, backend: Backend, sigma_mm: float) -> "Head":
        gaussian = Gaussian(backend, self.values.shape, sigma_mm / self.spacing_mm)
        return Head(gaussian(self.values[None])[0], self.affine)

    def shading(self, backend: Backend) -> Array:
        """The mean of the tissue around each voxel."""
        xp = backend.xp
        values = self.values
        level = float((values * values).sum() / values.sum())
        gaussian = Gaussian(backend, values.shape, _SHADING_MM / self.spacing_mm)
        local: Array = level
        for _ in range(2):
            tissue = (values > _AIR * local).astype(np.float32)
            total, weight = gaussian(xp.stack([xp.minimum(values, 2 * local) * tissue, tissue]))
            local = (total + 0.02 * level) / (weight + 0.02)
        return local

    def flattened(self, backend: Backend, shading: Array) -> "Head":
        return Head(backend.xp.minimum(self.values / shading, np.float32(_BRIGHTEST)), self.affine)


def _means(old: int, new: int) -> np.ndarray:
    """(new, old): how much of each new voxel an old one fills."""
    edges = np.linspace(0, old, new + 1)[:, None]
    filled = np.diff(np.clip(edges - np.arange(old), 0, 1), axis=0)
    return without_tiny_weights(filled * new / old)
