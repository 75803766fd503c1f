"""The Jacobian of a displacement field, the removal of its folds, and its inverse. Fields are in voxels."""

import numpy as np

from napari_medgpu.compute import Array, Backend, any_true
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.deformable.loops import Loops, gaussian_taps
from napari_medgpu.register.deformable.pyramid import Raster

LEAST_JACOBIAN = 0.02
_UNFOLDING_ROUNDS = 200
_GENTLE_ROUNDS = 50


def jacobians(backend: Backend, field: Array) -> Array:
    """Two volumes: the Jacobian determinant by central differences, and the least in the cells around each voxel."""
    out = backend.empty((2, *field.shape[1:]))
    Loops(backend, field.shape[1:])("jacobian", field, out)
    return out


def unfold(backend: Backend, field: Array, grid: Raster) -> None:
    """Smooth a field in place, around the cells that it folds or nearly flattens, until there are none."""
    xp = backend.xp
    loops = Loops(backend, field.shape[1:])
    for number in range(_UNFOLDING_ROUNDS):
        is_folded = ~(jacobians(backend, field)[1] >= np.float32(LEAST_JACOBIAN))
        if not any_true(is_folded):
            return
        # Thick slices move on their own, so they are mixed only if smoothing within each does not help.
        taps = backend.upload(gaussian_taps(np.maximum(grid.voxels_per_unit, min(number / _GENTLE_ROUNDS, 1))))
        change = backend.empty(field.shape)
        share = backend.empty(field.shape)
        change[...] = is_folded
        loops("smooth", change, taps, share)
        share *= np.float32(30)  # 1 at a lone folded voxel and its nearest neighbours
        xp.minimum(share, np.float32(1), out=share)
        loops("smooth", field, taps, change)
        change -= field
        change *= share
        field += change
        del change, share
    raise MedGPUError(
        "The registration failed: its warp folds. Check that the images show the same thing, or raise the smoothness."
    )


def invert(backend: Backend, field: Array) -> Array:
    """The field w with w(y) + field(y + w(y)) = 0 at every voxel."""
    inverse = backend.empty(field.shape)
    Loops(backend, field.shape[1:])("invert", field, inverse)
    return inverse


def carry(backend: Backend, field: Array, labels: Array) -> Array:
    """The int32 labels at x + field(x), by a vote of the eight voxels around that point."""
    carried = backend.empty(labels.shape, np.int32)
    Loops(backend, labels.shape)("carry", field, labels, carried)
    return carried


def compose(backend: Backend, first: Array, second: Array) -> Array:
    """The field that moves a point by `first`, and from there by `second`."""
    both = backend.empty(first.shape)
    Loops(backend, first.shape[1:])("compose", first, second, both)
    return both
