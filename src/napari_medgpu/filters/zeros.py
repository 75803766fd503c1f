"""Telling a map's zeros that are data from those outside its mask (docs/group.md)."""

import re

import numpy as np

_NEVER_ZERO = re.compile(r"(?<![a-z])(fa|md|rd|adc|l1|mk)(?![a-z])", re.IGNORECASE)
_FEW_ZEROS = 0.02  # of the other voxels. A map with more zeros scattered through it has 0 as a bound


def judged_by_zeros(values: np.ndarray, name: str = "") -> np.ndarray:
    """Where a 3D map has data, given that tools write 0 outside their mask and that 0 may be a value too."""
    from scipy import ndimage

    present = (values != 0) & ~np.isnan(values)
    if present.all() or not present.any():
        return present
    others = values[present]
    is_whole = np.array_equal(others, np.rint(others))
    if is_whole and others.min() == others.max():  # lesions, or other marks of presence
        return np.ones_like(present)
    if _NEVER_ZERO.search(name) or (others.min() < 0 and not is_whole):
        return present
    # Everything beyond the image counts as outside, except along an axis that is too short to have an inside.
    margins = [(1, 1) if length > 2 else (0, 0) for length in values.shape]
    zeros = np.pad(~present, margins, constant_values=True)
    width = [2 * before + 1 for before, _ in margins]
    solid = ndimage.maximum_filter(ndimage.minimum_filter(zeros, width, mode="nearest"), width, mode="nearest")
    inner = tuple(slice(before, before + length) for (before, _), length in zip(margins, values.shape, strict=True))
    if (zeros & ~solid)[inner].sum() > _FEW_ZEROS * len(others):
        zeros = solid | np.pad(np.zeros_like(present), margins, constant_values=True)
    regions = ndimage.label(zeros)[0]
    return np.asarray(~zeros[inner] | (regions[inner] != regions.flat[0]))
