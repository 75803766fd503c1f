"""Images and displacement fields on coarser and finer grids that cover one box."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from napari_medgpu.compute import Array, Backend, all_true
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import without_tiny_weights
from napari_medgpu.filters.separable import along_axes

_SAMPLED_VOXELS = 200_000
_BLUR_PER_SPACING = 0.4
_LEAST_WEIGHT = np.float32(1e-4)


@dataclass(frozen=True, eq=False)
class Raster:
    shape: tuple[int, ...]
    """(z, y, x); a 2D image has one plane."""
    affine: np.ndarray

    @classmethod
    def of(cls, volume: Volume) -> "Raster":
        return cls((1, *volume.grid_shape)[-3:], volume.affine)

    @property
    def lengths(self) -> np.ndarray:
        """The voxels along x, y and z."""
        return np.array(self.shape[::-1])

    @property
    def spacing_mm(self) -> np.ndarray:
        """Along x, y and z."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def finest_mm(self) -> float:
        return float(self.spacing_mm[self.lengths > 1].min())

    @property
    def voxels_per_unit(self) -> np.ndarray:
        """How many voxels along x, y and z make the finest spacing. An axis of one voxel has none."""
        return np.where(self.lengths > 1, self.finest_mm / self.spacing_mm, 0)

    def coarsened(self, spacing_mm: float) -> "Raster":
        """The same box, in voxels of about that size along the axes on which they are now smaller."""
        lengths = np.round(self.lengths * np.minimum(self.spacing_mm / spacing_mm, 1))
        lengths = np.maximum(lengths, np.minimum(self.lengths, 2)).astype(int)
        ratio = self.lengths / lengths
        to_own = np.diag([*ratio, 1])
        to_own[:3, 3] = (ratio - 1) / 2
        return Raster(tuple(lengths[::-1].tolist()), self.affine @ to_own)


@dataclass(frozen=True, eq=False)
class Scan:
    """An image on the device, with values from 0 to 1."""

    grid: Raster
    values: Array
    weight: Array | None
    """How much each voxel counts, from 0 to 1. None stands for 1 everywhere."""

    def cropped(self, backend: Backend, box: tuple[slice, ...]) -> "Scan":
        to_own = np.eye(4)
        to_own[:3, 3] = [part.start for part in box[::-1]]
        values = backend.upload(self.values[box])
        weight = None if self.weight is None else backend.upload(self.weight[box])
        return Scan(Raster(values.shape, self.grid.affine @ to_own), values, weight)

    def reduced(self, backend: Backend, grid: Raster, detail_mm: float) -> "Scan":
        """Blur away what is finer than `detail_mm`, and sample on `grid`. Voxels without weight do not contribute."""
        sigma = _BLUR_PER_SPACING * np.sqrt(np.maximum((detail_mm / self.grid.spacing_mm) ** 2 - 1, 0))
        if grid.shape == self.grid.shape and sigma[self.grid.lengths > 1].max() < 0.2:
            return self
        sizes = zip(self.grid.shape, grid.shape, sigma[::-1], strict=True)
        matrices = [backend.upload(_resampling(old, new, width)) for old, new, width in sizes]
        if self.weight is None:
            return Scan(grid, backend.upload(along_axes(self.values[None], matrices)[0]), None)
        weight = backend.upload(along_axes(self.weight[None], matrices)[0])
        values = backend.upload(along_axes((self.values * self.weight)[None], matrices)[0])
        return Scan(grid, values / backend.xp.maximum(weight, _LEAST_WEIGHT), weight)


def prepare(
    backend: Backend,
    data: Array,
    grid: Raster,
    mask: np.ndarray | None,
    name: str,
    window: tuple[float, float] | None = None,
) -> Scan:
    """Upload an image and scale its `window` to 0 to 1. Voxels outside the mask, and NaN, get no weight."""
    xp = backend.xp
    values, valid = _uploaded(backend, data, grid, mask)
    low, high = window or _window(backend, values, valid, name)
    values = xp.clip(values, np.float32(low), np.float32(high))
    values -= np.float32(low)
    values *= np.float32(1 / (high - low))
    if valid is None:
        return Scan(grid, values, None)
    scan = Scan(grid, xp.where(valid, values, np.float32(0)), valid.astype(np.float32))
    # Slopes and interpolation reach just beyond the mask, and must find no edge there.
    filled = scan.reduced(backend, grid, 3 * float(grid.spacing_mm[grid.lengths > 1].max()))
    return Scan(grid, xp.where(valid, values, filled.values), scan.weight)


def intensity_window(backend: Backend, data: Array, grid: Raster, name: str) -> tuple[float, float]:
    """The window that `prepare` would choose, for frames that must share one."""
    return _window(backend, *_uploaded(backend, data, grid, None), name)


def _uploaded(backend: Backend, data: Array, grid: Raster, mask: np.ndarray | None) -> tuple[Array, Array | None]:
    """The values as float32, and which of them count, or None if all do."""
    values = backend.upload(data, np.float32).reshape(grid.shape)
    valid = backend.xp.isfinite(values)
    if mask is not None:
        valid &= backend.upload(mask, bool).reshape(grid.shape)
    return values, None if all_true(valid) else valid


def _window(backend: Backend, values: Array, valid: Array | None, name: str) -> tuple[float, float]:
    """From the 0.5th percentile to the 99.5th of what lies above that, so that a wide background does not matter."""
    for stride in (sampling_stride(values.size), 1):
        sample = backend.download(values.ravel()[::stride])
        if valid is not None:
            sample = sample[backend.download(valid.ravel()[::stride])]
        if sample.size and sample.max() > sample.min():
            low = np.percentile(sample, 0.5)
            low = low if low < sample.max() else sample.min()
            return float(low), float(np.percentile(sample[sample > low], 99.5))
    raise MedGPUError(f"{name} has no contrast, so it cannot be registered. Check the image and its mask.")


def sampling_stride(voxels: int) -> int:
    """A step through a flat image that leaves enough voxels for a percentile, and does not keep to a few columns."""
    stride = max(1, voxels // _SAMPLED_VOXELS)
    while math.gcd(stride, voxels) > 1:
        stride += 1
    return stride


def regridded(backend: Backend, field: Array, old: Raster, new: Raster) -> Array:
    """A field in the voxels of one grid, interpolated to another grid of the same box and given in its voxels."""
    if old.shape == new.shape:
        return field
    matrices = [backend.upload(_resampling(*lengths, 0)) for lengths in zip(old.shape, new.shape, strict=True)]
    field = backend.upload(along_axes(field, matrices))
    field *= backend.upload(new.lengths / old.lengths, np.float32).reshape(3, 1, 1, 1)
    return field


@lru_cache(64)
def _resampling(old: int, new: int, sigma: float) -> np.ndarray:
    """The (new, old) matrix of a Gaussian blur and then linear interpolation along one axis."""
    index = np.arange(old)
    places = np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1)
    matrix = np.maximum(1 - np.abs(places[:, None] - index), 0)
    if sigma > 0:
        blur = np.exp(-0.5 * np.minimum(np.abs(index[:, None] - index) / sigma, 10) ** 2)
        matrix = matrix @ (blur / blur.sum(axis=1, keepdims=True))
    return without_tiny_weights(matrix)
