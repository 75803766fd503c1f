"""Planes through the scanner's space, and the values of a volume on them."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume

AXES = {"sagittal": 0, "coronal": 1, "axial": 2}

_IN_PLANE = ((1, 2), (0, 2), (0, 1))  # the horizontal and the vertical axis, for each normal
_LETTERS = ("LR", "PA", "IS")
_MOST_SLAB_SLICES = 16
_NAMED_SHARE = 0.4  # of a direction, from which a side gets a second letter
_ALIGNED = 1e-3


def single_frame(volume: Volume, frame: int = 0) -> Volume:
    """One frame as a 3D NumPy array. A 2D image becomes one slice."""
    data = to_host(volume.data[frame] if volume.ndim == 4 else volume.data)
    data = data.astype(np.float32) if data.dtype == np.float16 else data
    data = data.astype(data.dtype.newbyteorder("="), copy=False)
    return replace(volume, data=data.reshape((1, *data.shape)[-3:]), gradients=None)


def is_cut_aslant(volume: Volume) -> bool:
    """Whether a figure's planes pass through its voxels at an angle."""
    return not Space.of(volume).is_along(volume)


def points_mm(volume: Volume, indices: np.ndarray) -> np.ndarray:
    """The RAS places of (n, 3) indices in the array's order."""
    return np.asarray(np.asarray(indices)[..., ::-1] @ volume.affine[:3, :3].T + volume.affine[:3, 3])


def slab_axis(volume: Volume) -> int | None:
    """i, j or k, as 0, 1 or 2, if there are too few slices along it for a cut across them to show anything."""
    sizes = np.array(volume.grid_shape[::-1])
    thinnest = 2 - int(sizes[::-1].argmin())
    is_slab = sizes[thinnest] == 1 or sizes[thinnest] <= min(_MOST_SLAB_SLICES, np.median(sizes) / 4)
    return thinnest if is_slab else None


@dataclass(frozen=True, eq=False)
class Space:
    """The three perpendicular axes that a figure is cut along."""

    basis: np.ndarray
    """Its rows are unit vectors in RAS, the nearest to x, y and z."""
    is_oriented: bool = True
    """Whether left and right are known."""
    is_placed: bool = True
    """False for a plain array, which is drawn with its first row on top."""
    radiological: bool = False

    @classmethod
    def of(cls, volume: Volume, *, radiological: bool = False) -> "Space":
        """The scanner's axes, or for a slab its own, since a tilted cut would leave it at once."""
        is_oriented = volume.placed and volume.header.has_orientation
        thin = slab_axis(volume)
        basis = np.eye(3) if thin is None else _own_axes(volume.affine, thin)
        return cls(basis, is_oriented, volume.placed, radiological and is_oriented)

    @property
    def is_scanners(self) -> bool:
        return self.is_placed and bool(np.allclose(self.basis, np.eye(3), atol=_ALIGNED))

    def is_along(self, volume: Volume) -> bool:
        """Whether the volume's rows, columns and slices run along these axes."""
        directions = np.abs(self.basis @ volume.affine[:3, :3]) / np.linalg.norm(volume.affine[:3, :3], axis=0)
        return bool(np.allclose(directions, directions.round(), atol=_ALIGNED))

    def normal_of(self, volume: Volume, voxel_axis: int) -> int:
        """The axis that slices along i, j or k are stacked on."""
        return int(np.abs(self.basis @ np.linalg.inv(volume.affine)[voxel_axis, :3]).argmax())

    def box(self, volume: Volume, inside: np.ndarray | None = None) -> np.ndarray:
        """(2, 3): the least and the greatest coordinates of the voxels `inside`, or of all."""
        if inside is None or not inside.any():
            indices = np.array(list(itertools.product(*((0, n - 1) for n in volume.grid_shape))))
        else:  # only the ends of each row can be extreme
            k, j = np.nonzero(inside.any(axis=2))
            first = inside.argmax(axis=2)[k, j]
            last = inside.shape[2] - 1 - inside[..., ::-1].argmax(axis=2)[k, j]
            indices = np.concatenate([np.stack([k, j, i], axis=1) for i in (first, last)])
        places = points_mm(volume, indices) @ self.basis.T
        half_voxel = np.abs(self.basis @ volume.affine[:3, :3]).sum(axis=1) / 2
        return np.array([places.min(axis=0) - half_voxel, places.max(axis=0) + half_voxel])

    def plane(self, normal: int, position: float, box: np.ndarray) -> "Plane":
        """The part of a plane that lies in `box`. A sagittal one faces left."""
        horizontal, vertical = _IN_PLANE[normal]
        left, right = box[:, horizontal]
        bottom, top = box[:, vertical]
        if self.is_placed and (normal == AXES["sagittal"] or self.radiological):
            left, right = right, left
        if not self.is_placed:
            bottom, top = top, bottom
        return Plane(self, normal, float(position), (float(left), float(right), float(bottom), float(top)))


def _own_axes(affine: np.ndarray, thin: int) -> np.ndarray:
    first, second = (affine[:3, axis] for axis in range(3) if axis != thin)
    normal = np.cross(first, second)
    axes = np.array([first, np.cross(normal, first), normal])
    axes /= np.linalg.norm(axes, axis=1, keepdims=True)
    order = max(itertools.permutations(range(3)), key=lambda order: np.abs(axes[list(order)].diagonal()).sum())
    axes = axes[list(order)]
    return np.asarray(axes * np.where(axes.diagonal() < 0, -1, 1)[:, None])


@dataclass(frozen=True, eq=False)
class Plane:
    """A rectangle at `position` mm along the axis `normal` of a space."""

    space: Space
    normal: int
    position: float
    extent: tuple[float, float, float, float]
    """The coordinates of its left, right, bottom and top edges."""

    @property
    def in_plane(self) -> tuple[int, int]:
        """The horizontal and the vertical axis."""
        return _IN_PLANE[self.normal]

    @property
    def size_mm(self) -> tuple[float, float]:
        """Its width and height."""
        left, right, bottom, top = self.extent
        return abs(right - left), abs(top - bottom)

    @property
    def sides(self) -> tuple[str, str]:
        """The letters of its left and right sides. They are empty where the orientation is not known."""
        if not self.space.is_oriented:
            return "", ""
        rightward = self.space.basis[self.in_plane[0]] * np.sign(self.extent[1] - self.extent[0])
        named = [axis for axis in np.argsort(-np.abs(rightward)) if abs(rightward[axis]) > _NAMED_SHARE]
        left = "".join(_LETTERS[axis][int(rightward[axis] < 0)] for axis in named)
        right = "".join(_LETTERS[axis][int(rightward[axis] > 0)] for axis in named)
        return left, right

    def shape_for(self, pixel_mm: float) -> tuple[int, int]:
        width, height = self.size_mm
        return max(math.ceil(height / pixel_mm), 1), max(math.ceil(width / pixel_mm), 1)

    def sample(self, volume: Volume, shape: tuple[int, int], *, smooth: bool = False) -> np.ndarray:
        """A 3D volume's values at (rows, columns) pixels, the top row first. NaN lies outside it.

        Each pixel takes the value of its voxel, unless they are to be `smooth`, which interpolates linearly.
        """
        left, right, bottom, top = self.extent
        across = left + (np.arange(shape[1]) + 0.5) * (right - left) / shape[1]
        down = top + (np.arange(shape[0]) + 0.5) * (bottom - top) / shape[0]
        to_index = np.linalg.inv(volume.affine)[2::-1]
        steps = to_index[:, :3] @ self.space.basis.T
        horizontal, vertical = self.in_plane
        start = to_index[:, 3] + steps[:, self.normal] * self.position
        index = np.multiply.outer(steps[:, horizontal], across)[:, None]
        index = index + (start[:, None] + np.multiply.outer(steps[:, vertical], down))[:, :, None]
        nearest = np.floor(index + 0.5).astype(np.intp)
        inside = ((nearest >= 0) & (nearest < np.reshape(volume.shape, (3, 1, 1)))).all(axis=0)
        values = np.full(shape, np.nan)
        values[inside] = volume.data[tuple(nearest[:, inside])]
        if smooth:
            data = volume.data.view(np.uint8) if volume.data.dtype == bool else volume.data
            between = ndimage.map_coordinates(data, index[:, inside], float, order=1, mode="nearest")
            values[inside] = np.where(np.isfinite(between), between, values[inside])  # or NaN would eat into a map
        return values
