"""Seeds and regions, from images on any grid or from spheres."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.storage_order import in_ras_order
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import as_volume
from napari_medgpu.regions.options import COORDINATES
from napari_medgpu.regions.spaces import check_same_space
from napari_medgpu.regions.spheres import LARGEST_RADIUS_MM, Spheres, spheres_in
from napari_medgpu.tracts.frames import frame_of

_VOXELS_PER_RADIUS = 16
_MOST_SPHERE_VOXELS = 200  # along an axis
_LEAST_RADIUS_MM = 0.25


@dataclass(frozen=True, eq=False)
class Region:
    name: str
    voxels: np.ndarray
    """Booleans in RAS order, cut to the box around them."""
    affine: np.ndarray
    spheres: np.ndarray | None = None
    """If it was drawn from spheres: the x, y, z and radius of each."""

    @classmethod
    def of_voxels(cls, name: str, voxels: np.ndarray, affine: np.ndarray) -> "Region":
        box = []
        for others in ((1, 2), (0, 2), (0, 1)):
            filled = np.flatnonzero(voxels.any(axis=others))
            box.append(slice(filled[0], filled[-1] + 1))
            voxels = np.moveaxis(np.moveaxis(voxels, len(box) - 1, 0)[box[-1]], 0, len(box) - 1)
        shift = np.eye(4)
        shift[:3, 3] = [part.start for part in box[::-1]]
        return cls(name, *in_ras_order(voxels, affine @ shift))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Its frame and its flat voxels, for the kernels."""
        return frame_of(self.affine, self.voxels.shape), self.voxels.astype(np.uint8, order="C").ravel()

    @property
    def voxel_mm(self) -> float:
        return float(np.linalg.norm(self.affine[:3, :3], axis=0).min())

    @property
    def detail_mm(self) -> float:
        """The thickness of its thinnest part, at worst."""
        return self.voxel_mm if self.spheres is None else max(float(self.spheres[:, 3].min()), _LEAST_RADIUS_MM)

    def centres(self) -> np.ndarray:
        """Of its voxels, as (n, 3) in mm."""
        k, j, i = np.nonzero(self.voxels)
        return np.asarray(np.column_stack([i, j, k]) @ self.affine[:3, :3].T + self.affine[:3, 3])

    def holds(self, points: np.ndarray) -> np.ndarray:
        to_voxels = np.linalg.inv(self.affine)
        index = np.floor(points @ to_voxels[:3, :3].T + to_voxels[:3, 3] + 0.5).astype(np.intp)[:, ::-1]
        is_held: np.ndarray = ((index >= 0) & (index < self.voxels.shape)).all(axis=1)
        is_held[is_held] = self.voxels[tuple(index[is_held].T)]
        return is_held


@dataclass(frozen=True, eq=False)
class Placer:
    """Makes regions in the space of an image."""

    image: Volume
    radius_mm: float
    check_space: bool
    warn: Callable[[str], object]
    note_input: Callable[[Any], object]

    def region(self, given: Any, role: str) -> Region:
        """`role` names the option in messages."""
        if (spheres := _spheres(given, self.radius_mm, role)) is not None:
            return _drawn(spheres)
        volume = self.volume(as_volume(given, role))
        values = to_host(volume.data)
        voxels = (values != 0) & (values == values) if values.dtype.kind == "f" else values != 0
        if not voxels.any():
            raise MedGPUError(f"The image for {role}, {volume.name}, is empty. Mark some voxels in it.")
        if volume.ndim == 4:
            voxels = np.asarray(volume.mask_from(volume))
        return Region.of_voxels(volume.name, voxels.reshape(Grid.of(volume).shape_3d), volume.affine)

    def regions(self, given: Any, role: str) -> list[Region]:
        """For an option that takes one region or several."""
        is_several = isinstance(given, list | tuple) and not (given and all(isinstance(own, Real) for own in given))
        return [self.region(own, role) for own in (given if is_several else [] if given is None else [given])]

    def volume(self, volume: Volume) -> Volume:
        """An image with a place: a plain array takes that of the image's grid, if it has its shape."""
        for note in volume.notes:
            self.warn(note)
        self.note_input(volume.origin)
        if not (volume.placed and self.image.placed):
            if Grid.of(volume).shape_3d != Grid.of(self.image).shape_3d:
                lost = self.image if volume.placed else volume
                raise MedGPUError(
                    f"{lost.name} has no affine, and {volume.name} and {self.image.name} differ in shape. "
                    "Pass mg.Volume(array, affine)."
                )
            return replace(volume, affine=self.image.affine)
        if self.check_space:
            check_same_space(volume, self.image, self.warn)
        return volume


def _spheres(given: Any, radius_mm: float, role: str) -> Spheres | None:
    """As `spheres_in`, where each centre may also be followed by its radius."""
    rows = given
    if isinstance(given, str) and COORDINATES.fullmatch(given):
        rows = [re.split(r"[,\s]+", own.strip()) for own in given.split(";") if own.strip()]
    if isinstance(rows, list | tuple) or (isinstance(rows, np.ndarray) and rows.shape[1:] in ((), (4,))):
        try:
            numbers = np.atleast_2d(np.array(rows, np.float64))
        except (TypeError, ValueError):
            raise MedGPUError(f"{role} takes one image, or spheres as x,y,z,radius in mm. Correct it.") from None
        if numbers.shape[1:] == (4,) and (found := spheres_in(numbers[:, :3], radius_mm)):
            if not ((numbers[:, 3] >= 0) & (numbers[:, 3] <= LARGEST_RADIUS_MM)).all():
                raise MedGPUError(f"Each radius in {role} must be from 0 to {LARGEST_RADIUS_MM} mm. Correct it.")
            return replace(found, radii_mm=numbers[:, 3])
    return spheres_in(given, radius_mm)


def _drawn(spheres: Spheres) -> Region:
    radii = np.maximum(spheres.radii_mm, _LEAST_RADIUS_MM)[:, None]
    least = (spheres.centres_mm - radii).min(axis=0)
    extent = (spheres.centres_mm + radii).max(axis=0) - least
    voxel_mm = max(radii.min() / _VOXELS_PER_RADIUS, extent.max() / _MOST_SPHERE_VOXELS)
    voxels = np.zeros(np.ceil(extent / voxel_mm).astype(int), bool)
    for centre, radius in zip((spheres.centres_mm - least) / voxel_mm, radii[:, 0] / voxel_mm, strict=True):
        box = [
            slice(max(0, math.floor(own - radius)), min(n, math.ceil(own + radius)))
            for own, n in zip(centre, voxels.shape, strict=True)
        ]
        squares = sum((axis + 0.5 - own) ** 2 for axis, own in zip(np.ogrid[tuple(box)], centre, strict=True))
        voxels[tuple(box)] |= squares <= max(radius**2, 0.75)
    affine = np.diag([voxel_mm, voxel_mm, voxel_mm, 1])
    affine[:3, 3] = least + voxel_mm / 2
    name = f"the sphere at {spheres.names[0]}" + (f" and {len(radii) - 1} more" if len(radii) > 1 else "")
    return Region(name, voxels.T, affine, np.column_stack([spheres.centres_mm, spheres.radii_mm]))
