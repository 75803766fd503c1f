"""Finds the brain in a mean EPI or b=0 image."""

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.head_size import head_scale

_SHARE_OF_TISSUE = 0.4  # of the median brightness of the head; white matter at b=0 is little above this
_NECK_MM = 4.0  # bridges to the scalp and the eyes are cut where they are less than about twice as thick
_SMALLEST_PART = 0.15  # of the largest; in one slice, the hemispheres and the cerebellum may lie apart


def brain_in(image: np.ndarray, scan: Volume) -> np.ndarray:
    """`brain_mask` of an image on the grid of `scan`, whose head may be smaller than a human one."""
    return brain_mask(image, scan.spacing_mm / head_scale(scan))


def brain_mask(image: np.ndarray, spacing_mm: ArrayLike) -> np.ndarray:
    """The large bright parts of a (z, y, x) or (y, x) image, without thin bridges or holes.

    Voxels that are not finite or not above 0 are never inside. The mask is empty if there are no others.
    It suits images in which the scalp is dim, not T1-weighted ones.
    """
    from scipy import ndimage

    values = np.asarray(image, np.float32)
    usable = np.isfinite(values) & (values > 0)
    if not usable.any():
        return usable
    bright = usable & (values >= _threshold(values[usable]))
    radii = np.rint(_NECK_MM / np.asarray(spacing_mm, float)).astype(int)
    size = [1 if n <= 4 * radius + 2 else 2 * radius + 1 for n, radius in zip(values.shape, radii, strict=True)]
    core = ndimage.minimum_filter(bright, size, mode="nearest")
    if not core.any():
        return bright
    parts = ndimage.label(core)[0]
    voxels = np.bincount(parts.ravel())
    voxels[0] = 0
    brain = ndimage.maximum_filter((voxels >= _SMALLEST_PART * voxels.max())[parts], size, mode="nearest")
    # One more voxel gives back the gyri that the opening rounded off.
    brain |= ndimage.binary_dilation(brain) & bright
    return _without_holes(brain) & usable


def _threshold(values: np.ndarray) -> float:
    """The level that is a fixed share of the median of what lies above it, however much air there is."""
    ranked = np.sort(values)
    level = float(ranked[: len(ranked) - len(ranked) // 200].mean(dtype=np.float64))  # a few spikes have no say
    for _ in range(10):
        first = min(int(np.searchsorted(ranked, np.float32(level))), len(ranked) - 1)
        level = _SHARE_OF_TISSUE * float(ranked[(first + len(ranked)) // 2])
    return level


def _without_holes(mask: np.ndarray) -> np.ndarray:
    """Fills what is enclosed within a slice, so that a hole that reaches the first or last slice is filled too."""
    from scipy import ndimage

    thinnest = int(np.argmin(mask.shape)) if mask.ndim == 3 else None
    across = [axis != thinnest for axis in range(mask.ndim)]
    within_slice = ndimage.generate_binary_structure(mask.ndim, 1)
    if thinnest is not None:
        np.moveaxis(within_slice, thinnest, 0)[::2] = False
    gaps, count = ndimage.label(~mask, within_slice)
    enclosed = np.ones(count + 1, bool)
    for axis in np.flatnonzero(across):
        enclosed[gaps.take([0, -1], axis)] = False
    return mask | enclosed[gaps]
