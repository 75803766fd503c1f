"""An image at several resolutions, with its values from 0 to 1 and NaN where it has none that count."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from napari_medgpu.compute import Array, Backend, all_true, product, spans, to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import without_tiny_weights
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.register.linear import loops

_BLUR = 0.6  # a level's standard deviation, in its steps
_OWN_BLUR = 0.4  # what a scan has already, in its voxels
_LOCAL = 0.8  # the standard deviation of a local mean, in steps
_GRID = 0.8  # a level's voxels, in its steps
_VOXELS_PER_SLAB = 1 << 22
_SAMPLE = 50_000  # voxels from which the range of values is taken
_SURVEY = 40  # steps along the longest axis, for finding the object
_FOREGROUND = 0.12  # of the range of values, away from the background


@dataclass(frozen=True, eq=False)
class Grid:
    """(z, y, x) values, and the matrix that takes an index (z, y, x, 1) to mm."""

    values: Array
    to_mm: np.ndarray

    @cached_property
    def to_index(self) -> np.ndarray:
        return np.linalg.inv(self.to_mm)

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.asarray(np.linalg.norm(self.to_mm[:3, :3], axis=0))

    @property
    def extent_mm(self) -> np.ndarray:
        return np.asarray(self.spacing_mm * self.values.shape)

    def points(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(indices @ self.to_mm[:3, :3].T + self.to_mm[:3, 3])

    def probe(self, backend: Backend, points: Array) -> Array:
        """The value and the gradient per mm at (n, 3) points in mm, as (n, 4) on the device."""
        return loops.probe(backend, self.values, self.to_index, backend.upload(points, np.float32))


class Pyramid:
    """Gives an image at any step from `finest_mm` up, and says where in it the object lies."""

    def __init__(self, backend: Backend, image: Grid, mask: np.ndarray | None, finest_mm: float, name: str) -> None:
        self._backend = backend
        self._finest_mm = finest_mm
        self.finest = level_of(backend, image, mask, finest_mm, name)
        self._levels = {finest_mm: self.finest}
        self._details: dict[float, Grid] = {}
        self.survey = self.at(max(finest_mm, self.finest.extent_mm.max() / _SURVEY))
        self.foreground = _foreground(backend.download(self.survey.values), name)
        """The indices of the voxels of `survey` that lie in the object."""
        points = self.survey.points(self.foreground)
        self.centre = points.mean(axis=0)
        self.covariance = np.cov(points.T)
        self.radius_mm = math.sqrt(np.linalg.eigvalsh(self.covariance)[-1])
        """The object's standard deviation along its longest axis, which is about 40 mm for a human brain."""
        self.size = len(points) * float(self.survey.spacing_mm[np.array(image.values.shape) > 1].prod())
        """The object's volume, or its area in a single slice."""

    def at(self, step_mm: float) -> Grid:
        if step_mm not in self._levels:
            sigma_mm = np.full(3, _BLUR * math.sqrt(step_mm**2 - self._finest_mm**2))
            self._levels[step_mm] = _shrunk(self._backend, self.finest, None, (0, 1), step_mm, sigma_mm)
        return self._levels[step_mm]

    def detail(self, step_mm: float) -> Grid:
        """A level less its local mean. Any two slopes correlate, so a scalp would otherwise pass for a brain's edge."""
        if step_mm not in self._details:
            level = self.at(step_mm)
            sigma_voxels = _LOCAL * step_mm / level.spacing_mm
            mean = local_mean(self._backend, level.values, ~self._backend.xp.isnan(level.values), sigma_voxels)
            self._details[step_mm] = Grid(level.values - mean, level.to_mm)
        return self._details[step_mm]


def level_of(backend: Backend, image: Grid, mask: np.ndarray | None, step_mm: float, name: str) -> Grid:
    """An image on the device at this step, with values from 0 to 1."""
    sigma_mm = np.sqrt(np.maximum((_BLUR * step_mm) ** 2 - (_OWN_BLUR * image.spacing_mm) ** 2, 0))
    return _shrunk(backend, image, mask, _value_range(image.values, mask, name), step_mm, sigma_mm)


def _value_range(values: Array, mask: np.ndarray | None, name: str) -> tuple[float, float]:
    """The 0.5th and 99.5th percentiles. The least value, which is often padding, has no say in them."""
    shape = np.array(values.shape)
    counted = shape.prod() if mask is None else np.count_nonzero(mask)
    stride = math.ceil((counted / _SAMPLE) ** (1 / np.count_nonzero(shape > 1)))
    for step in stride, 1:  # a small object may fall between the samples
        some = tuple(slice(None, None, step if length > 4 * step else 1) for length in values.shape)
        sample = to_host(values[some]).astype(np.float64)
        usable = np.abs(sample) <= LARGEST_VALUE
        sample = sample[usable if mask is None else usable & mask[some]]
        if sample.size and sample.min() < sample.max():
            low, high = np.percentile(sample[sample > sample.min()], [0.5, 99.5])
            return float(low if low < high / 2 else sample.min()), float(high)
    where = "" if mask is None else " within its mask"
    cause = "has the same value everywhere" if sample.size else "holds only NaN or infinite values"
    raise MedGPUError(f"{name} {cause}{where}, so it cannot be aligned. Check the image.")


def _shrunk(
    backend: Backend,
    image: Grid,
    mask: np.ndarray | None,
    value_range: tuple[float, float],
    step_mm: float,
    sigma_mm: np.ndarray,
) -> Grid:
    """Clip, smooth and subsample an image, slab by slab. Missing and masked voxels do not contribute."""
    xp = backend.xp
    shape = np.array(image.values.shape)
    lengths = np.minimum(shape, np.maximum(np.ceil(image.extent_mm / (_GRID * step_mm)), 3)).astype(int)
    ratios = shape / lengths
    sigmas = sigma_mm / image.spacing_mm
    along_z, along_y, along_x = (backend.upload(_band(*axis)) for axis in zip(shape, lengths, sigmas, strict=True))
    low, high = map(np.float32, value_range)
    planes = backend.empty((2, int(shape[0]), int(lengths[1]), int(lengths[2])))

    def within_slices(slab: Array) -> Array:
        return along_y @ (slab.reshape(-1, slab.shape[2]) @ along_x.T).reshape(len(slab), slab.shape[1], -1)

    def work(part: slice) -> None:
        with np.errstate(over="ignore"):
            slab = backend.upload(image.values[part], np.float32)
        usable = xp.abs(slab) <= np.float32(LARGEST_VALUE)
        if mask is not None:
            usable &= backend.upload(mask[part])
        slab = xp.clip(slab, low, high)
        slab -= low
        slab /= high - low
        if all_true(usable):
            planes[1, part] = 1
        else:
            slab = xp.where(usable, slab, np.float32(0))
            planes[1, part] = within_slices(usable.astype(np.float32))
        planes[0, part] = within_slices(slab)

    backend.each(work, spans(int(shape[0]), max(1, _VOXELS_PER_SLAB // int(shape[1:].prod()))))
    sums, weights = product(along_z, planes.reshape(2, int(shape[0]), -1)).reshape(2, *lengths.tolist())
    values = xp.where(weights > 0.4, sums / xp.maximum(weights, np.float32(0.4)), np.float32(np.nan))
    to_old = np.diag([*ratios, 1.0])
    to_old[:3, 3] = (ratios - 1) / 2
    return Grid(values, image.to_mm @ to_old)


def local_mean(backend: Backend, values: Array, inside: Array, sigma_voxels: np.ndarray) -> Array:
    """The mean of the values `inside` under a Gaussian about each voxel of a volume."""
    xp = backend.xp
    bands = [backend.upload(_band(n, n, sigma)) for n, sigma in zip(values.shape, sigma_voxels, strict=True)]
    if all_true(inside):
        return along_axes(values[None], bands)[0]
    sums, weights = along_axes(xp.stack([xp.where(inside, values, np.float32(0)), inside.astype(np.float32)]), bands)
    return sums / xp.maximum(weights, np.float32(1e-12))


@lru_cache(128)
def _band(old: int, new: int, sigma: float) -> np.ndarray:
    """A (new, old) matrix that smooths an axis and samples it over the same extent."""
    places = (np.arange(new) + 0.5) * old / new - 0.5
    distance = places[:, None] - np.arange(old)
    # A narrower Gaussian would draw a sample between two voxels towards the nearer.
    weights = np.exp(-0.5 * np.minimum((distance / max(sigma, 0.1 if new == old else 0.55)) ** 2, 100))
    return without_tiny_weights(weights / weights.sum(axis=1, keepdims=True))


def _foreground(values: np.ndarray, name: str) -> np.ndarray:
    """The indices of the voxels that differ from the image's faces, or of all that count if a mask has hidden those."""
    usable = np.isfinite(values)
    faces = np.concatenate([values.take([0, -1], axis).ravel() for axis in range(3) if values.shape[axis] > 1])
    inside = usable
    if np.isfinite(faces).mean() > 0.5:
        background = np.nanmedian(faces)
        if np.nanpercentile(faces, 25) < _FOREGROUND:  # air, though a slab's faces are largely tissue
            background = np.nanpercentile(faces, 25)
        inside = np.abs(values - background) > _FOREGROUND
    if np.count_nonzero(inside) < 20:
        inside = usable
    if np.count_nonzero(inside) < 20:
        raise MedGPUError(f"Too little of {name} has values and lies within its mask to align it. Give a larger mask.")
    return np.argwhere(inside)
