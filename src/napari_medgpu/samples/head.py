"""The one invented brain that the group, diffusion and clustering samples share."""

from functools import cache

import numpy as np
from scipy import ndimage

from napari_medgpu.samples.grid import Grid, depth_in, fraction

GRID = Grid((81, 123, 103), 1.5)
_RADII_MM = (70.0, 86.0, 58.0)
_CORTEX_MM = 4.2


def tissues(grid: Grid = GRID) -> np.ndarray:
    """The fractions of fluid, grey matter and white matter in each voxel, as (3, k, j, i)."""
    if grid == GRID:
        return _tissues().copy()
    index = _index(np.broadcast_arrays(*grid.position))
    return np.stack([ndimage.map_coordinates(tissue, index, order=1) for tissue in _tissues()])


def _index(position: tuple[np.ndarray, ...]) -> list[np.ndarray]:
    return [axis / GRID.spacing_mm + (n - 1) / 2 for axis, n in zip(position[::-1], GRID.shape, strict=True)]


@cache
def _tissues() -> np.ndarray:
    x, y, z = GRID.position
    depth = depth_in((x * (1 + y / 800), y, z), (0, 0, 0), _RADII_MM)  # narrower at the forehead
    side = np.abs(x)
    fissure = np.maximum(side, 38 - np.hypot(y, 1.6 * z))
    from_surface = np.minimum(np.minimum(depth - 1.5, fissure), _distance_to_sulci(depth)) - 1
    ventricles = depth_in((side - y**2 / 75, y, z), (5.5, 0, 2), (5, 29, 13))
    nuclei = np.maximum(
        depth_in((side + 0.25 * y, y, z), (28, 4, -2), (5.5, 15, 12)),
        depth_in((side, y, z), (15, -8, -4), (5, 9, 10)),
    )
    inside = fraction(depth, GRID.spacing_mm)
    tissue = fraction(np.minimum(from_surface, -ventricles), GRID.spacing_mm)
    white = tissue * fraction(np.minimum(from_surface - _CORTEX_MM, -nuclei), GRID.spacing_mm)
    return np.stack([inside - tissue, tissue - white, white]).astype(np.float32)


def _distance_to_sulci(depth: np.ndarray) -> np.ndarray:
    """Sulci are the zero lines of a random pattern on the surface, carried inward to a varying depth."""
    noise = np.random.default_rng(4).standard_normal(GRID.shape, np.float32)
    broad = ndimage.gaussian_filter(noise, 6)
    pattern = ndimage.gaussian_filter(noise, 3.4) - broad
    shrink = 0.85 / np.maximum(1 - depth / min(_RADII_MM), 0.3)
    surface = _index(tuple(axis * shrink for axis in GRID.position))
    folds = ndimage.map_coordinates(pattern, surface, order=1, mode="nearest")
    folds = ndimage.gaussian_filter(folds, 1)
    slope = np.sqrt(sum(part**2 for part in np.gradient(folds, GRID.spacing_mm)))
    below_floor = np.maximum(depth - 17 - 2.5 * broad / broad.std(), 0)
    return np.hypot(folds / (slope + 1e-9), 1.3 * below_floor)
