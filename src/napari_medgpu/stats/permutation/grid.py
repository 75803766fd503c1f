"""What the loops of a permutation test are given, on either device."""

import itertools
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.stats.glm import Model

CONNECTIVITIES = {6: 1, 18: 2, 26: 3}
"""By the number of neighbours, along how many axes a neighbour may differ."""
LEVELS = 1024
NO_RANK = np.iinfo(np.int32).max


@dataclass(frozen=True)
class Grid:
    """A 3D mask's voxels as cells of a flat, padded box, in which every neighbour is at a fixed offset."""

    places: Array
    offsets: Array
    cells: int

    @classmethod
    def of(cls, backend: Backend, mask: np.ndarray, connectivity: int) -> "Grid":
        box = np.pad(mask[bounding_box(mask)], 1)
        steps = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
        steps = steps[steps.any(axis=1) & (np.abs(steps).sum(axis=1) <= CONNECTIVITIES[connectivity])]
        offsets = steps @ (box.shape[1] * box.shape[2], box.shape[2], 1)
        return cls(backend.upload(np.flatnonzero(box), np.int32), backend.upload(offsets, np.int32), box.size)


@dataclass(frozen=True)
class Levels:
    """A value's level is `value * per_step + rounding`, rounded down; level 0 counts for nothing."""

    per_step: Array
    """For each map, float32."""
    rounding: float
    below: Array
    """For each level, the summed height weights of the levels up to it, float64."""
    extent_power: float


@dataclass(frozen=True)
class Residual:
    """How products give a voxel's residual sum of squares: its total, less their squares times `signs`."""

    model: Model
    totals: Array
    """(shuffles, components, width) float32, or one such row that holds for all shuffles."""
    signs: Array
    """For each vector, float32."""
    groups: tuple[Array, ...] = ()
    """For Welch's F: where each group's vectors stop, and the `shares`, `sizes` and `group_df` of `Welch`."""
