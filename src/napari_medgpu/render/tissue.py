"""An anatomy made ready for lighting: the brain alone, on cubic voxels along the scanner's axes."""

import math
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.filters.skull import foreground, grey_and_white, surface_share, without_skull
from napari_medgpu.filters.upright import corners_mm, resampled
from napari_medgpu.render.blocks import BLOCK

REACH = 12
"""The furthest that light may travel, in voxels of the grid."""
MARGIN = REACH + 1

_FEWEST, _MOST = 176, 256  # voxels along the anatomy's longest side
_SURVEY_MM = 2.0
_SURVEY_SIDE = 100
_BYTES_PER_VOXEL = 40
_AS_NAPARI_SHOWS = np.diag([-1.0, -1.0, -1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Tissue:
    values: Array
    """(z, y, x) on the device. White matter is near 1, and the outer `MARGIN` voxels are 0."""
    level: float
    """The value at the surface that is shown."""
    origin_mm: np.ndarray
    """Of the first voxel, as x, y and z."""
    voxel_mm: float
    outline_mm: np.ndarray
    """(n, 3) points on the brain's outside, for framing it."""
    stripped: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def box_mm(self) -> np.ndarray:
        return self.origin_mm + np.outer([0, self.voxel_mm], np.array(self.shape[::-1]) - 1)


def affine_of(volume: Volume) -> np.ndarray:
    """An array with no place is seen the way round in which napari shows it."""
    return volume.affine if volume.placed else _AS_NAPARI_SHOWS


def finite_values(volume: Volume, role: str) -> np.ndarray:
    """A 3D image in float32 on the host, with 0 for NaN and the most extreme finite value for infinity."""
    if volume.ndim < 3 or volume.n_frames > 1:
        raise MedGPUError(f"{volume.name} is {volume.ndim}D, but the {role} must be 3D. Give a single volume.")
    with np.errstate(over="ignore"):
        values = np.asarray(to_host(volume.data), np.float32).reshape(volume.grid_shape)
    if not (finite := np.isfinite(values)).all():
        most = float(np.abs(values[finite]).max(initial=0)) or 1.0
        values = np.nan_to_num(values, posinf=most, neginf=-most)
    return values


def prepare(backend: Backend, anatomy: Volume, mask: np.ndarray | None, strip: bool, level: float | None) -> Tissue:
    values = finite_values(anatomy, "anatomy")
    affine = affine_of(anatomy)
    backend.how_many_fit(12 * values.size)
    floor = max(float(values.min()), -1000.0) if (values[::4, ::4, ::4] < -500).mean() > 0.1 else 0.0  # CT's air
    values = backend.upload((values - floor if floor else values) if mask is None else (values - floor) * mask)

    # A coarse copy shows where the brain is and how bright.
    corners = corners_mm(values.shape, affine)
    extent = np.ptp(corners, axis=0)
    finest = float(anatomy.spacing_mm.min())
    coarse_mm = max(min(finest, _SURVEY_MM), extent.max() / _SURVEY_SIDE)
    first = corners.min(axis=0) + coarse_mm / 2
    coarse = backend.download(resampled(backend, values, affine, first, coarse_mm, _sides(extent / coarse_mm)))
    brain = without_skull(coarse, coarse_mm) if strip and mask is None else None
    inside = foreground(coarse) if brain is None else foreground(coarse) & brain
    if not inside.any():
        raise MedGPUError(
            f"{anatomy.name} has nothing brighter than 0 to show. Give a T1-weighted scan as the anatomy."
        )
    grey, white = grey_and_white(coarse[inside])

    box = np.array([(part.start - 1, part.stop) for part in bounding_box(inside)[::-1]]).T * coarse_mm + first
    extent = box[1] - box[0]
    voxel_mm = max(min(finest, extent.max() / _FEWEST), finest / 3, (extent.max() - 4 * coarse_mm) / _MOST)
    inner = _sides(extent / voxel_mm + 1)
    shape = tuple(BLOCK * math.ceil((side + 2 * MARGIN) / BLOCK) for side in inner)
    backend.how_many_fit(_BYTES_PER_VOXEL * math.prod(shape), reserved=values.nbytes)
    values = resampled(backend, values, affine, box[0], voxel_mm, inner)
    if brain is not None:
        from scipy import ndimage

        place = np.diag([coarse_mm, coarse_mm, coarse_mm, 1])
        place[:3, 3] = first
        soft = backend.upload(ndimage.gaussian_filter(brain.astype(np.float32), 0.8))
        values *= (2 * resampled(backend, soft, place, box[0], voxel_mm, inner)).clip(0, 1)
    sigma = max(0.6, 0.4 * finest / voxel_mm)  # hides noise, and the facets of linear interpolation
    bands = [backend.upload(_padding_blur(n, side, sigma)) for n, side in zip(inner, shape, strict=True)]
    values = along_axes((values / np.float32(white)).clip(0, 2)[None], bands)[0]
    return Tissue(
        values,
        surface_share(grey / white) if level is None else max((level - floor) / white, 1e-3),
        box[0] - MARGIN * voxel_mm,
        voxel_mm,
        _outline(inside) * coarse_mm + first,
        brain is not None,
    )


def _sides(lengths: np.ndarray) -> tuple[int, ...]:
    return tuple(max(1, math.ceil(length - 1e-6)) for length in lengths[::-1])


def _padding_blur(length: int, padded: int, sigma: float) -> np.ndarray:
    distance = np.subtract.outer(np.arange(length), np.arange(length))
    band = np.exp(-0.5 * (distance / sigma) ** 2) * (np.abs(distance) < 4 * sigma)
    return np.pad(band / band.sum(axis=1).max(), ((MARGIN, padded - length - MARGIN), (0, 0))).astype(np.float32)


def _outline(inside: np.ndarray) -> np.ndarray:
    """(x, y, z) of the two ends of each row, and of places a voxel around them."""
    z, y = np.nonzero(inside.any(axis=2))
    ends = inside.argmax(axis=2)[z, y], inside.shape[2] - 1 - inside[..., ::-1].argmax(axis=2)[z, y]
    points = np.concatenate([np.column_stack([x, y, z]) for x in ends])
    return (points[:, None] + np.concatenate([np.eye(3), -np.eye(3)])).reshape(-1, 3)
