"""Bends the placed atlas to the brain's own shape, and finds the shading as it goes."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.anatomy.extraction.atlas import CLASSES, SKULL, SKULL_MM, VOXEL_MM, Atlas
from napari_medgpu.anatomy.extraction.contrast import Contrast, contrast_from
from napari_medgpu.anatomy.extraction.head import Head
from napari_medgpu.anatomy.extraction.probe import probe
from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.filters.affine import without_tiny_weights
from napari_medgpu.filters.separable import along_axes

STEPS = 6

_ITERATIONS_PER_STEP = 4
_WARP_MM = 7.0  # the standard deviation of the Gaussians that make up the warp
_SHADING_MM = 14.0
_STIFFNESS = 0.04  # the share of the warp that each iteration takes back
_OUTLIER = 2.0  # standard deviations of the brain's residuals, at which a point has half its weight
_DEEP_MM = 4.0


@dataclass(frozen=True)
class Fit:
    """Images on the atlas's grid, unbent so that the placement alone takes them to the head."""

    depth_mm: Array
    shading: Array
    levels: np.ndarray
    """Of each class, without the shading."""
    correlation: float
    """Between the head and the atlas in its contrast, over the brain and skull."""
    inner_correlation: float
    """The same within the brain, where an outline counts for nothing."""
    seen: float
    """The share of the brain that the image holds."""


class _Smoother:
    """Takes values at the atlas's points to a coarse lattice and back, each way by a Gaussian."""

    def __init__(self, backend: Backend, shape: tuple[int, ...], places: Array, sigma_mm: float) -> None:
        sigma = sigma_mm / VOXEL_MM
        knots = [np.linspace(0, length - 1, int(length / (1.5 * sigma)) + 2) for length in shape]
        distances = [np.arange(length)[:, None] - own for length, own in zip(shape, knots, strict=True)]
        bands = [np.exp(-0.5 * (distance / sigma) ** 2) for distance in distances]
        bands = [without_tiny_weights(band / band.sum(axis=1, keepdims=True)) for band in bands]
        self._up = [backend.upload(band) for band in bands]
        self._down = [backend.upload(without_tiny_weights(band / band.sum(axis=0)).T) for band in bands]
        self._places = places
        self._grid = backend.xp.zeros((4, *shape), np.float32)

    def gathered(self, values: Array) -> Array:
        """(n, points) to (n, z, y, x) on the lattice."""
        grid = self._grid[: len(values)]
        for volume, row in zip(grid.reshape(len(values), -1), values, strict=True):
            volume[self._places] = row
        return along_axes(grid, self._down)

    def on_grid(self, knots: Array) -> Array:
        return along_axes(knots, self._up)

    def at_points(self, knots: Array) -> Array:
        return self.on_grid(knots).reshape(len(knots), -1).take(self._places, axis=1)


def fit_warp(backend: Backend, atlas: Atlas, head: Head, pose: np.ndarray, counter: Progress) -> Fit:
    """Fit a smooth warp by robust least squares, between the head and the atlas drawn in the head's contrast."""
    xp = backend.xp
    chosen = np.flatnonzero(atlas.depth_mm > -SKULL_MM)
    places = backend.upload(chosen)
    points = backend.upload(atlas.points(chosen))
    shares = backend.upload(atlas.shares.reshape(CLASSES, -1).take(chosen, axis=1))
    brain = 1 - shares[SKULL]
    deep = backend.upload(atlas.depth_mm.ravel()[chosen] > _DEEP_MM, np.float32)
    bending = _Smoother(backend, atlas.depth_mm.shape, places, _WARP_MM)
    lighting = _Smoother(backend, atlas.depth_mm.shape, places, _SHADING_MM)
    to_index = np.linalg.solve(head.affine, pose)[None]
    image = head.smoothed(backend, 1.2).values

    warp = bending.gathered(xp.zeros_like(points))
    shading = xp.ones_like(brain)
    for _ in range(STEPS):
        for iteration in range(_ITERATIONS_PER_STEP):
            read = probe(backend, image, to_index, points + bending.at_points(warp), slopes=True)[0]
            seen = read[0]
            if iteration == 0:
                levels = _contrast(backend, shares, read[1] / shading, seen).levels
                model = backend.upload(levels, np.float32) @ shares
                weighted = seen * deep * model
                total, weight = lighting.gathered(xp.stack([weighted * read[1], weighted * model]))
                slack = 1e-4 * weight.max() + 1e-12
                shading_knots = xp.maximum((total + slack) / (weight + slack), np.float32(0.05))[None]
                shading = lighting.at_points(shading_knots)[0]
                variance = (seen * brain * (model - read[1] / shading) ** 2).sum() / (1 + (seen * brain).sum()) + 1e-6
            residual = model - read[1] / shading
            slopes = read[2:] / shading
            weight = seen / (1 + residual * residual / (_OUTLIER**2 * variance))
            curvature = (slopes * slopes).sum(axis=0, keepdims=True)
            sums = bending.gathered(xp.concatenate([slopes * residual, curvature]) * weight)
            warp = (1 - _STIFFNESS) * warp + 2 * sums[:3] / (sums[3] + variance / VOXEL_MM**2 / 4)
        counter.advance()

    values = read[1] / shading
    return Fit(
        depth_mm=_unbent(backend, atlas, bending.on_grid(warp)),
        shading=lighting.on_grid(shading_knots)[0],
        levels=levels,
        correlation=_correlation(_contrast(backend, shares, values, seen)),
        inner_correlation=_correlation(_contrast(backend, shares, values, seen * deep)),
        seen=float((seen * brain).sum() / brain.sum()),
    )


def _contrast(backend: Backend, shares: Array, values: Array, weights: Array) -> Contrast:
    rows = backend.xp.concatenate([shares, values[None]])
    sums = backend.download((rows * weights) @ rows.T).astype(np.float64)
    return contrast_from(sums[:-1, :-1], sums[-1, :-1], sums[-1, -1], dark_skull=True)


def _correlation(contrast: Contrast) -> float:
    return float(np.sqrt(np.clip(contrast.explained / (np.maximum(contrast.total, 0) + 1), 0, 1)))


def _unbent(backend: Backend, atlas: Atlas, warp: Array) -> Array:
    """The atlas's depth at the point that the warp takes to each voxel."""
    to_index = np.linalg.inv(atlas.affine)[None]
    points = backend.upload(atlas.all_points)
    back = warp.reshape(3, -1)
    for _ in range(2):
        origins = points - back
        back = backend.xp.stack([probe(backend, part, to_index, origins)[0, 1] for part in warp])
    depth = probe(backend, backend.upload(atlas.depth_mm), to_index, points - back)[0, 1]
    return depth.reshape(atlas.depth_mm.shape)
