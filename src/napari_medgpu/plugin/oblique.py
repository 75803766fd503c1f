"""Cutting a voxel grid along planes that are not its own. Only the voxels that a plane passes through are read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_PARALLEL = 1e-8  # napari's own tolerance
_PIXELS_PER_VOXEL = 4  # at most; they draw the voxels' slanted edges


@dataclass(frozen=True, eq=False)
class Plane:
    """A plane of the world, as a layer meets it. With three displayed axes it is a volume."""

    to_world: np.ndarray
    """Takes the layer's index, with a 1 appended, to the world."""
    point: np.ndarray
    """Any place on it, in the world."""
    displayed: Sequence[int]
    """The world's axes that lie in it."""

    @property
    def across(self) -> list[int]:
        return [axis for axis in range(len(self.point)) if axis not in self.displayed]

    @property
    def is_oblique(self) -> bool:
        """Whether it is not one of the layer's own slices."""
        blocks = (np.ix_(self.across, self.displayed), np.ix_(self.displayed, self.across))
        return any((np.abs(self.to_world[block]) > _PARALLEL).any() for block in blocks)


@dataclass(frozen=True, eq=False)
class Cut:
    """Values on a plane, along the world's displayed axes."""

    values: np.ndarray
    first: np.ndarray
    """The centre of the first pixel."""
    steps: np.ndarray


def cut(
    data: Any,
    plane: Plane,
    *,
    background: int | None = None,
    smooth: bool = False,
    least_side: int = 1,
    longest_side: int = 400,
) -> Cut:
    """The values of the voxels that a plane passes through.

    Parameters
    ----------
    data
        It may be lazy, and may have a last axis of colours.
    background
        For labels, the value outside the grid. An image is NaN there, and colours are transparent.
    smooth
        Interpolate linearly. Labels and colours never are.
    least_side, longest_side
        In pixels. A side is longer if it would otherwise skip voxels.
    """
    shape = np.array(data.shape[: len(plane.point)])
    first, steps, sides = _pixels(shape, plane, longest_side)
    indices = _indices(plane, first, steps, np.maximum(sides, least_side))
    inside = np.ones(np.maximum(sides, least_side), bool)
    for index, length in zip(indices, shape, strict=True):
        inside &= (index >= 0) & (index < length)
    is_colour = len(data.shape) > len(shape)
    values = _blank(inside.shape, np.dtype(data.dtype), is_colour, background)
    if not inside.any():
        return Cut(values, first, steps)
    places = [index if index.ndim == 0 else np.broadcast_to(index, inside.shape)[inside] for index in indices]
    found = _sample(data, places, smooth=smooth and background is None and not is_colour)
    if is_colour and found.shape[-1] == 3:
        opaque = np.iinfo(found.dtype).max if found.dtype.kind in "iu" else 1
        found = np.concatenate([found, np.full_like(found[..., :1], opaque)], axis=-1)
    values[inside] = found
    return Cut(values, first, steps)


def flattening(plane: Plane) -> tuple[np.ndarray, np.ndarray]:
    """For points and lines: a shear of the indices that makes the plane a slice, and that slice's index."""
    across = plane.across
    inverse = np.linalg.pinv(plane.to_world[np.ix_(across, across)])
    shear = np.eye(len(plane.point))
    shear[np.ix_(across, plane.displayed)] = inverse @ plane.to_world[np.ix_(across, plane.displayed)]
    index = np.zeros(len(plane.point))
    index[across] = inverse @ (plane.point[across] - plane.to_world[across, -1])
    return shear, index


def _pixels(shape: np.ndarray, plane: Plane, longest_side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first centre, the steps and the number of pixels that cover the grid, wherever the plane is."""
    rows = plane.to_world[list(plane.displayed)]
    corners = np.array(list(itertools.product(*((-0.5, length - 0.5) for length in shape), [1]))) @ rows.T
    extent = np.ptp(corners, axis=0)
    voxel = 1 / np.abs(np.linalg.inv(plane.to_world)[:-1, list(plane.displayed)]).max(axis=0)
    is_slanted = (np.abs(rows[:, :-1]) > _PARALLEL).sum(axis=1) > 1
    fine = np.clip(extent / longest_side, voxel / _PIXELS_PER_VOXEL, voxel)
    steps = np.where(is_slanted & (len(rows) == 2), fine, voxel)
    return corners.min(axis=0) + steps / 2, steps, np.ceil(extent / steps - 1e-6).astype(int)


def _indices(plane: Plane, first: np.ndarray, steps: np.ndarray, sides: np.ndarray) -> list[np.ndarray]:
    """For each axis of the layer, the voxels from its first face to each pixel: one number if that does not vary."""
    to_index = np.linalg.inv(plane.to_world)[:-1]
    corner = np.append(plane.point, 1.0)
    corner[list(plane.displayed)] = first
    counts = np.ix_(*(np.arange(side, dtype=np.float32) for side in sides))
    indices = []
    for start, rates in zip(to_index @ corner + 0.5, to_index[:, list(plane.displayed)] * steps, strict=True):
        index = np.asarray(start, np.float32)
        for rate, count in zip(rates, counts, strict=True):
            if abs(rate) > _PARALLEL:
                index = index + np.float32(rate) * count
        indices.append(index)
    return indices


def _blank(sides: tuple[int, ...], dtype: np.dtype, is_colour: bool, background: int | None) -> np.ndarray:
    if is_colour:
        return np.zeros((*sides, 4), dtype)
    if background is not None:
        return np.full(sides, background, dtype)
    return np.full(sides, np.nan, np.result_type(dtype, np.float32))


def _sample(data: Any, places: list[np.ndarray], *, smooth: bool) -> np.ndarray:
    """One frame is read, and of that only the box around the places."""
    box: list[int | slice] = []
    within = []
    for place, length in zip(places, data.shape, strict=False):
        if place.ndim == 0:
            box.append(min(round(float(place) - 0.5), length - 1))  # a tie goes to the even slice, as in napari
        else:
            start = max(int(place.min()) - 1, 0)
            box.append(slice(start, int(place.max()) + 2))
            within.append(place - np.float32(start))
    block = np.asarray(data[tuple(box)])
    if smooth:
        from scipy import ndimage

        block = block.astype(np.float32) if block.dtype == np.float16 else block
        centred = [place - 0.5 for place in within]
        return ndimage.map_coordinates(block, centred, np.result_type(block, np.float32), order=1, mode="nearest")
    return block[tuple(place.astype(np.intp) for place in within)]
