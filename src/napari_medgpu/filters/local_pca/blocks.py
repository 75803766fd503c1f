"""Cutting (channels, z, y, x) images into blocks that lie side by side, and putting them together again."""

import math
from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import Array, array_module

LARGE = 216
"""The voxels of a block whose principal components are found from noisy values."""
SMALL = 27
"""Those of a block whose components are taken from a first estimate."""
GROUP = 32
"""The most components that are decomposed together. Up to this size a GPU solves many eigenproblems at once."""


def sides_for(voxels: int, shape: Sequence[int], spacing_mm: Sequence[float]) -> tuple[int, ...]:
    """The sides of a block of about so many voxels, as near to a cube as the image allows."""
    sides = [1, 1, 1]
    while math.prod(sides) < 0.9 * voxels:
        free = [axis for axis in (2, 1, 0) if sides[axis] < shape[axis]]
        if not free:
            break
        sides[min(free, key=lambda axis: round((sides[axis] + 0.5) * spacing_mm[axis], 2))] += 1
    return tuple(sides)


def groups_of(count: int) -> list[slice]:
    """The strongest `GROUP` components, and the others in groups of one size."""
    others = math.ceil(max(count - GROUP, 0) / GROUP)
    edges = [0, *np.linspace(min(GROUP, count), count, others + 1).round().astype(int).tolist()]
    return [slice(edges[number], edges[number + 1]) for number in range(others + 1)]


def cut(values: Array, sides: Sequence[int]) -> Array:
    """An image whose lengths are multiples of `sides`, as (blocks, channels, voxels)."""
    depth, height, width = (length // side for length, side in zip(values.shape[1:], sides, strict=True))
    split = values.reshape(len(values), depth, sides[0], height, sides[1], width, sides[2])
    return split.transpose(1, 3, 5, 0, 2, 4, 6).reshape(-1, len(values), math.prod(sides))


def joined(blocks: Array, shape: Sequence[int], sides: Sequence[int]) -> Array:
    """The reverse of `cut`, for an image of this (z, y, x) shape."""
    counts = [length // side for length, side in zip(shape, sides, strict=True)]
    return blocks.reshape(*counts, -1, *sides).transpose(3, 0, 4, 1, 5, 2, 6).reshape(-1, *shape)


def padded(values: Array, before: Sequence[int], after: Sequence[int]) -> Array:
    """With zeros around the last three axes."""
    lengths = values.shape[1:]
    shape = [first + length + last for first, length, last in zip(before, lengths, after, strict=True)]
    wider = array_module(values).zeros((len(values), *shape), np.float32)
    wider[(slice(None), *(slice(first, first + length) for first, length in zip(before, lengths, strict=True)))] = (
        values
    )
    return wider


def centred(blocks: Array, usable: Array) -> tuple[Array, Array]:
    """Blocks less their means over the `usable` voxels, and those means. Other voxels are 0, before and after."""
    counts = array_module(blocks).maximum(usable.sum(axis=2, keepdims=True), 1)
    means = blocks.sum(axis=2, keepdims=True) / counts
    return blocks - means * usable, means


def covariances(blocks: Array, freedoms: Array) -> Array:
    """Between the channels of centred blocks."""
    return blocks @ blocks.transpose(0, 2, 1) / freedoms
