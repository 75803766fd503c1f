"""The template as shares of tissue classes, in whose terms any contrast can be written."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from napari_medgpu.anatomy.templates import Part, bundled, bundled_path
from napari_medgpu.compute import in_threads
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.io.cache import kept_arrays

VOXEL_MM = 3
GREY, WHITE, FLUID, RIM, SKULL = range(5)
"""The classes. The rim is the brain's surface with the fluid on it; the skull is whatever lies just outside."""
CLASSES = 5
SKULL_MM = 6.0
"""How far outside the brain the classes reach. The scalp's distance varies too much to be of use."""

_PARTS: tuple[Part, ...] = ("t1", "gm", "wm")
_MARGIN = 6  # voxels around the brain
_RIM_MM = 6.0


@dataclass(frozen=True)
class Atlas:
    shares: np.ndarray
    """(classes, z, y, x), which sum to 1."""
    depth_mm: np.ndarray
    """The distance to the brain's surface, which is negative outside."""

    @property
    def affine(self) -> np.ndarray:
        """From (i, j, k) to mm from the grid's middle, along the template's axes."""
        affine = np.diag([VOXEL_MM, VOXEL_MM, VOXEL_MM, 1.0])
        affine[:3, 3] = -VOXEL_MM * (np.array(self.depth_mm.shape[::-1]) - 1) / 2
        return affine

    def points(self, places: np.ndarray) -> np.ndarray:
        """(3, n): x, y and z in mm of the voxels with these flat indices."""
        return self.all_points.take(places, axis=1)

    @cached_property
    def all_points(self) -> np.ndarray:
        indices = np.indices(self.depth_mm.shape, np.float32).reshape(3, -1)[::-1]
        return VOXEL_MM * indices + self.affine[:3, 3:].astype(np.float32)


@cache
def atlas() -> Atlas:
    """Made from the template that nilearn ships, and then kept in the user's cache."""
    return Atlas(**kept_arrays("atlas", [Path(__file__), *map(bundled_path, _PARTS)], lambda: vars(_made())))


def _made() -> Atlas:
    from scipy import ndimage

    t1, *tissues = in_threads(lambda name: bundled(name).data, _PARTS)
    inside = t1 > 0
    box = bounding_box(inside)
    brain, grey, white = in_threads(_reduced, [inside[box], *(tissue[box] * inside[box] for tissue in tissues)])
    grey /= 255
    white /= 255
    is_brain = brain > 0.5
    inwards, outwards = in_threads(ndimage.distance_transform_edt, (is_brain, ~is_brain))
    steps = np.where(is_brain, inwards - 0.5, 0.5 - outwards)
    steps = np.where((brain > 0) & (brain < 1), brain - 0.5, steps)
    depth_mm = VOXEL_MM * ndimage.gaussian_filter(steps, 0.6)
    fluid = np.maximum(brain - grey - white, 0)
    deep = np.clip(depth_mm / _RIM_MM - 0.5, 0, 1)
    shares = np.stack([grey, white, fluid * deep, fluid * (1 - deep), 1 - brain])
    return Atlas((shares / shares.sum(axis=0)).astype(np.float32), depth_mm.astype(np.float32))


def _reduced(values: np.ndarray) -> np.ndarray:
    """The means of blocks of a 1 mm image, with a margin."""
    values = np.pad(values, [(0, -length % VOXEL_MM) for length in values.shape]).astype(np.float32)
    for _ in range(3):
        values = np.moveaxis(values.reshape(-1, VOXEL_MM, *values.shape[1:]).mean(axis=1), 0, -1)
    return np.pad(values, _MARGIN)
