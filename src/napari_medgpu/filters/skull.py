"""Finds the brain in a T1-weighted image and the brightness of its tissues, well enough for a picture."""

import numpy as np

_SCALP_MM = 8.0  # what is nearer than this to the air is no part of the brain's core
_BRIDGE_MM = 4.0  # bridges to the scalp and the neck are cut where they are less than twice as thick
_REGROWTH_MM = 7.0
_TISSUE_SHARES = (0.58, 0.66)  # of white matter's value; the second is for when the core leaks into muscle
_LEAK = 0.002  # the share of a core that may touch the scalp
_BEYOND = 0.04  # with a smaller share of its tissue clear of the brain, an image has been stripped already
_LEAST = 0.15  # of the head; anything smaller is no brain


def foreground(values: np.ndarray) -> np.ndarray:
    """What is clearly brighter than the air."""
    bright = values[values > values.mean(dtype=np.float64)].astype(np.float64)
    return values > 0.25 * np.median(bright) if bright.size else values > 0


def without_skull(values: np.ndarray, voxel_mm: float) -> np.ndarray | None:
    """The brain in an image with cubic voxels, or None if nothing needs to be removed or no brain is found."""
    from scipy import ndimage

    head = foreground(values)
    solid = ndimage.maximum_filter(head, 5)
    for axis in range(3):  # the sinuses and the skull's dark bone are open to the air in 3D, but seldom in every slice
        within_slice = ndimage.generate_binary_structure(3, 1)
        np.moveaxis(within_slice, axis, 0)[::2] = False
        gaps, count = ndimage.label(~solid, within_slice)
        enclosed = np.ones(count + 1, bool)
        for across in {0, 1, 2} - {axis}:
            enclosed[gaps.take([0, -1], across)] = False
        solid |= enclosed[gaps]
    depth = (ndimage.distance_transform_cdt(np.pad(solid, 1), "taxicab")[1:-1, 1:-1, 1:-1] - 2) * voxel_mm
    if depth.max() <= _SCALP_MM:
        return None
    white = np.percentile(values[depth >= 0.5 * depth.max()], 80)
    scalp = (depth <= _SCALP_MM + voxel_mm) & ndimage.maximum_filter(~solid, 2 * int(_SCALP_MM / voxel_mm) + 7)
    brain = None
    for share in _TISSUE_SHARES:
        tissue = (values > share * white) & (values < 1.35 * white)
        parts, count = ndimage.label(_eroded(tissue, _BRIDGE_MM / voxel_mm) & (depth > _SCALP_MM))
        if not count:
            break
        core = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
        brain = ndimage.binary_fill_holes(~_eroded(~core, _REGROWTH_MM / voxel_mm))
        if (tissue & ~ndimage.maximum_filter(brain, 3)).sum() < _BEYOND * tissue.sum():
            return None
        if scalp[core].mean() < _LEAK:
            break
    return None if brain is None or brain.sum() < _LEAST * head.sum() else brain


def _eroded(mask: np.ndarray, radius: float) -> np.ndarray:
    from scipy import ndimage

    reach = int(radius)
    ball = (np.mgrid[(slice(-reach, reach + 1),) * 3] ** 2).sum(axis=0) <= radius**2
    return np.asarray(ndimage.binary_erosion(mask, ball, border_value=1))


def grey_and_white(values: np.ndarray) -> tuple[float, float]:
    """The upper two of three k-means centres of a brain's values."""
    ranked = np.sort(values).astype(float)
    ranked = np.minimum(ranked, ranked[int(0.99 * (len(ranked) - 1))])  # vessels and fat have no say
    centres = ranked[-1] * np.array([0.4, 0.7, 0.95])
    for _ in range(20):
        classes = np.split(ranked, np.searchsorted(ranked, (centres[1:] + centres[:-1]) / 2))
        centres = np.array([part.mean() if len(part) else old for part, old in zip(classes, centres, strict=True)])
    return float(centres[1]), float(centres[2])


def surface_share(grey: float) -> float:
    """The value at the surface to show, given that of grey matter; both are shares of white matter's.

    A sharp scan has dark, even grey matter, so a surface at its value would follow the noise: it goes to the cortex's
    outside. A template or a coarse scan has brighter grey matter, and sulci that open only half way into it.
    """
    return min(grey * float(np.interp(grey, (0.68, 0.76), (0.8, 1))), 0.8)
