"""Coarse maps of where there is work to do, which let the loops skip the rest of a grid."""

from napari_medgpu.compute import Array

BLOCK = 4
"""Voxels along a block's edge. A grid's sides are multiples of it."""


def any_in_block(mask: Array) -> Array:
    for axis in range(3):
        parts = [mask[(slice(None),) * axis + (slice(first, None, BLOCK),)] for first in range(BLOCK)]
        mask = parts[0] | parts[1]
        for part in parts[2:]:
            mask |= part
    return mask


def grown(mask: Array, steps: int) -> Array:
    """True within `steps` places of a true one along every axis."""
    for axis in range(3):
        before = mask.swapaxes(0, axis)
        mask = mask.copy()
        after = mask.swapaxes(0, axis)
        for step in range(1, steps + 1):
            after[step:] |= before[:-step]
            after[:-step] |= before[step:]
    return mask
