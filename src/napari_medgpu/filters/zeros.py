"""Telling a map's zeros that are data from those outside its mask (docs/methods/group.md)."""

import re

import numpy as np

_NEVER_ZERO = re.compile(r"(?<![a-z])(fa|md|rd|adc|l1|mk)(?![a-z])", re.IGNORECASE)
_FEW_ZEROS = 0.02  # of the other voxels. A map with more zeros scattered through it has 0 as a bound
_FEWEST_TIES = 3  # values of the least size; a map with as many was rounded


def coverage_by_zeros(values: np.ndarray, name: str = "") -> np.ndarray:
    """Where a 3D map has data, given that tools write 0 outside their mask and that 0 may be a value too."""
    from scipy import ndimage

    present = (values != 0) & ~np.isnan(values)
    if present.all() or not present.any():
        return present
    others = values[present]
    if others.min() == others.max() and float(others[0]).is_integer():  # lesions, or other marks of presence
        return np.ones_like(present)
    is_rounded = np.count_nonzero(np.abs(others) == np.abs(others).min()) >= _FEWEST_TIES
    if _NEVER_ZERO.search(name) or (others.min() < 0 and not is_rounded):
        return present
    # Everything beyond the image counts as outside, except along an axis that is too short to have an inside.
    margins = [(1, 1) if length > 2 else (0, 0) for length in values.shape]
    inner = tuple(slice(before, before + length) for (before, _), length in zip(margins, values.shape, strict=True))
    zeros = np.pad(~present, margins, constant_values=True)
    solid = solid_part(zeros)
    if (zeros & ~solid)[inner].sum() > _FEW_ZEROS * len(others):
        zeros[inner] = solid[inner] & (axes_enclosing(present) == 0)
    regions = ndimage.label(zeros)[0]
    return np.asarray(~zeros[inner] | (regions[inner] != regions.flat[0]))


def solid_part(mask: np.ndarray) -> np.ndarray:
    """The voxels of a 3D mask that lie in a part at least three voxels thick, or as thick as the image."""
    from scipy import ndimage

    width = [3 if length > 2 else 1 for length in mask.shape]
    return np.asarray(
        ndimage.maximum_filter(ndimage.minimum_filter(mask, width, mode="nearest"), width, mode="nearest")
    )


def axes_enclosing(masks: np.ndarray) -> np.ndarray:
    """Along how many of the last three axes each voxel is in the mask, or has the mask on both sides."""
    count = np.zeros(masks.shape, np.uint8)
    for axis in (-3, -2, -1):
        before = np.logical_or.accumulate(masks, axis)
        after = np.flip(np.logical_or.accumulate(np.flip(masks, axis), axis), axis)
        count += before & after
    return count
