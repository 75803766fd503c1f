"""The noise level of an image, from the image alone."""

import math
from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import Array, is_dask, to_host
from napari_medgpu.errors import MedGPUError

LARGEST_VALUE = 1e30
"""Anything beyond this is treated like NaN: it is a marker for "no data", and would overflow float32 when filtered."""

_MAD_OF_A_NORMAL = 0.6744897501960817
_WHOLE_UP_TO = 1 << 22  # voxels; a larger image is sampled, so that the estimate costs little and reads little
_BLOCK_VOXELS = 12_000
_FIRST_BLOCKS = 128
_ENOUGH = 20_000  # differences, for an error of about 1%
_NEARBY = 7  # voxels along each axis
_FEW_ZEROS, _MANY_ZEROS = 0.02, 0.25  # shares; rounding to integers makes at most 13% where sigma is 0.5 or more
_EDGES_ALONE = 0.1  # if no more than this share of the differences that are not zero is left, all are edges


def estimate_sigma(data: Array, axes: Sequence[int], name: str) -> float:
    """The standard deviation of white noise in `data`, or 0 if there is none.

    Second differences along each axis in turn remove nearly all anatomy and leave scaled noise. Their median size is
    robust against what remains.
    """
    long_axes = [axis for axis in axes if data.shape[axis] >= 3]
    if not long_axes:
        raise MedGPUError(f"{name} is too small for its noise level to be estimated. Give sigma.")
    n_blocks = _FIRST_BLOCKS
    while True:
        blocks = sample_blocks(data, long_axes, n_blocks)
        for axis in long_axes:
            blocks = [np.diff(block, 2, axis) for block in blocks]
        found = np.concatenate([_noise_in(block, long_axes) for block in blocks])
        if len(found) >= _ENOUGH or n_blocks * _BLOCK_VOXELS >= math.prod(data.shape) or len(blocks) == 1:
            break
        n_blocks *= 8  # the image is mostly empty
    if all(np.isnan(block).all() for block in blocks):
        raise MedGPUError(f"Too much of {name} is NaN for its noise level to be estimated. Check it, or give sigma.")
    if len(found) <= _EDGES_ALONE * sum(np.count_nonzero(np.abs(block) > 0) for block in blocks):
        return 0.0
    return float(np.median(found)) / (_MAD_OF_A_NORMAL * math.sqrt(6) ** len(long_axes))


def _noise_in(differences: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    """The sizes of the differences that noise can explain.

    Exact zeros come from masked, padded or noise-free regions, and what lies among many of them is an edge.
    """
    zero = differences == 0
    usable = ~zero & ~np.isnan(differences)
    if zero.mean() > _FEW_ZEROS and usable.any():
        from scipy import ndimage

        usable &= ndimage.uniform_filter(zero.astype(np.float32), _NEARBY, axes=axes) < _MANY_ZEROS
    return np.abs(differences[usable])


def sample_blocks(data: Array, axes: Sequence[int], count: int = _FIRST_BLOCKS) -> list[np.ndarray]:
    """Blocks that extend along `axes`, from the same scattered places every time; a small image is one block.

    They are float64, with NaN for every unusable value.
    """
    if math.prod(data.shape) <= _WHOLE_UP_TO:
        blocks = [data]
    else:
        size, room = np.ones(data.ndim, int), float(_BLOCK_VOXELS)
        for remaining, axis in enumerate(sorted(axes, key=lambda axis: data.shape[axis]), -len(axes)):
            size[axis] = min(data.shape[axis], round(room ** (-1 / remaining)))
            room /= size[axis]
        corners = np.random.default_rng(0).integers(0, np.subtract(data.shape, size) + 1, (count, data.ndim))
        blocks = [data[tuple(map(slice, corner.tolist(), (corner + size).tolist()))] for corner in corners]
    if is_dask(data):
        import dask

        blocks = dask.compute(*blocks)  # together, so that a chunk is read once
    return [np.where(np.abs(values) < LARGEST_VALUE, values, np.nan) for values in map(_float64, blocks)]


def _float64(block: Array) -> np.ndarray:
    return to_host(block).astype(np.float64)
