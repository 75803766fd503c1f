"""Backgrounds that were filled with one value: masked anatomy, or the corners of a CT slice."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.denoise.sample import shifted

_LEAST_SHARE = 0.005  # of the voxels
_SPARSE = 0.02  # if this share of the other voxels stands alone, they are rare counts or clipped noise, and no anatomy
_FEW = 8  # if the nearest other value occurs more often, values come in steps and the noise reaches this far
_INNER = np.s_[:, :, 1:-1, 1:-1]


@dataclass(frozen=True)
class Background:
    value: float
    by_chance: bool
    """Whether the noise takes this value too, so that only patches of 3 by 3 count."""

    reach = 2

    def where(self, image: Array) -> Array:
        """`image` has y and x as its third and fourth axes."""
        found = image == np.float32(self.value)
        return _grown(_shrunk(found)) if self.by_chance else found


def find_background(values: np.ndarray) -> Background | None:
    """In a `Sample`'s values. Only 0 and the least value are ever used as a filling."""
    for value in sorted({0.0, float(np.fmin.reduce(values, axis=None))}, key=abs):
        equal = values == np.float32(value)
        count = np.count_nonzero(equal)
        if count < _LEAST_SHARE * values.size:
            continue
        others = values.size - count
        alone = _alone(~equal)
        if np.count_nonzero(alone) <= _SPARSE * others and np.count_nonzero(_shrunk(equal)) > count / 10:
            distances = np.abs(values - np.float32(value))
            nearest = distances == np.fmin.reduce(distances[~equal], initial=np.inf)
            # Rare counts beside a bright object: most of what stands alone is one step from the value.
            if np.count_nonzero(nearest[_INNER] & alone) <= max(_FEW, np.count_nonzero(alone) / 2):
                return Background(value, bool(np.count_nonzero(nearest) > _FEW))
    return None


def _alone(marked: np.ndarray) -> np.ndarray:
    """Which `_INNER` voxels are marked, and have no marked neighbour along y or x."""
    beside = marked[:, :, 2:, 1:-1] | marked[:, :, :-2, 1:-1] | marked[:, :, 1:-1, 2:] | marked[:, :, 1:-1, :-2]
    return np.asarray(marked[_INNER] & ~beside)


def _grown(marked: Array) -> Array:
    for axis in (2, 3):
        before, marked, length = marked, marked.copy(), marked.shape[axis] - 1
        for start in (0, 1):
            into = shifted(marked, axis, start, length)
            array_module(marked).logical_or(into, shifted(before, axis, 1 - start, length), out=into)
    return marked


def _shrunk(marked: Array) -> Array:
    return ~_grown(~marked)
