"""Draws the brain's edge near the fitted atlas's, by the image's own voxels."""

import numpy as np

from napari_medgpu.anatomy.extraction.atlas import FLUID, GREY, WHITE
from napari_medgpu.anatomy.extraction.head import Head
from napari_medgpu.anatomy.extraction.warp import Fit
from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.affine import sample

_DARKEST = 0.55  # of the darker tissue: what is below is bone or air, or fluid in a T1
_BRIGHTEST = 1.3  # of the brighter tissue: what is above is fat or a vessel, unless fluid is bright too
_SMOOTHING_MM = 2.0
_INWARD_MM = 4.0  # how far the image may move the edge
_OUTWARD_MM = 4.0
FAR_MM = -20.0
_REVERSED = np.eye(4)[[2, 1, 0, 3]]


def outline(backend: Backend, head: Head, fit: Fit, atlas_to_mm: np.ndarray) -> Head:
    """An image that is above 0 in the brain: the votes of the voxels around, plus that of the atlas."""
    xp = backend.xp
    depth = on_grid(backend, Head(fit.depth_mm, atlas_to_mm), head, FAR_MM)
    values = head.values / on_grid(backend, Head(fit.shading, atlas_to_mm), head, 1)
    darker, brighter = sorted(fit.levels[[GREY, WHITE]].tolist())
    is_tissue = values > _DARKEST * darker
    if fit.levels[FLUID] < darker:
        is_tissue &= values < _BRIGHTEST * brighter
    votes = Head(2 * is_tissue.astype(np.float32) - 1, head.affine).smoothed(backend, _SMOOTHING_MM).values
    return Head(votes + xp.where(depth > 0, depth / _INWARD_MM, depth / _OUTWARD_MM), head.affine)


def on_grid(backend: Backend, image: Head, grid: Head, fill: float) -> Array:
    """Interpolate an image at the voxels of another."""
    matrix = _REVERSED @ np.linalg.solve(image.affine, grid.affine) @ _REVERSED
    return sample(backend, image.values[None], matrix[None], grid.values.shape, order=1, fill=fill)[0]
