"""Turning an image so that i, j and k lie nearest to R, A and S. Its storage order then has no effect on a result."""

import numpy as np
from nibabel import orientations

from napari_medgpu.compute import Array


def in_ras_order(values: Array, affine: np.ndarray) -> tuple[Array, np.ndarray]:
    """A view of a (k, j, i) image on either device, and its affine."""
    order = orientations.io_orientation(affine)
    turned = values[_flips(order)].transpose(_axes(order).tolist())
    return turned, affine @ orientations.inv_ornt_aff(order, values.shape[::-1])


def in_own_order(turned: Array, affine: np.ndarray) -> Array:
    """The reverse, given the affine from before."""
    order = orientations.io_orientation(affine)
    return turned.transpose(np.argsort(_axes(order)).tolist())[_flips(order)]


def _flips(order: np.ndarray) -> tuple[slice, ...]:
    return tuple(slice(None, None, int(sign)) for sign in order[::-1, 1])


def _axes(order: np.ndarray) -> np.ndarray:
    return 2 - np.argsort(order[:, 0])[::-1]
