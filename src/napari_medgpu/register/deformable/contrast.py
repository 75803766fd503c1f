"""Tells whether two images differ in contrast, and redraws a bare brain in the other image's."""

from dataclasses import replace

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.register.deformable.pyramid import Scan, sampling_stride
from napari_medgpu.register.deformable.solver import Level

FOREGROUND = 0.1
"""Of the intensity window."""

_MOST_HISTOGRAM_GAP = 0.2  # a T1 brain and the template give about 0.05; an FA map and the template, 0.3
_LEAST_BACKGROUND = 0.2  # of a bare brain's grid
_KNOTS = 7
_ROUGHNESS = 0.01  # the penalty on steps between knots, which decides those that few voxels reach
_RIM_VOXELS = 4.0  # of the level
_CLEAR = 0.03  # the share of the other side that may reach a voxel across the rim
_LOCAL_VOXELS = 10.0  # what is broader is shading


def differ_in_histogram(backend: Backend, fixed: Array, warped: Array, weight: Array) -> bool:
    """Whether two images on one grid spread their values unlike each other, as a T1 and an FA map do."""
    ours, theirs, counts = (_sample(backend, values) for values in (fixed, warped, weight))
    inside = (ours > FOREGROUND) & (counts > 0.5)
    if not theirs[inside].any():
        return False
    first, second = (np.sort(values[inside]) / values[inside].mean() for values in (ours, theirs))
    return bool(np.abs(first - second).mean() > _MOST_HISTOGRAM_GAP)


def is_bare(backend: Backend, scan: Scan) -> bool:
    """Whether all but the object has been cleared."""
    return bool((_sample(backend, scan.values) == 0).mean() > _LEAST_BACKGROUND)


def redrawn(backend: Backend, fixed: Scan, level: Level, warped: Array, weight: Array) -> Scan:
    """A bare `fixed` in the contrast of `warped`, which lies on the level's grid and counts by `weight`.

    Its values go through a piecewise linear function, which is fitted deep inside the object: the outline would
    outweigh all else, and make fluid dark in any contrast. The function acts before any blur, so a voxel that mixes
    two tissues gets the mixture of their new values.
    """
    xp = backend.xp

    def on_level(values: Array, blur_voxels: float = 1) -> Array:
        return replace(fixed, values=values).reduced(backend, level.grid, blur_voxels * level.detail_mm).values

    inside = (fixed.values > 0).astype(np.float32)
    depth = on_level(inside, _RIM_VOXELS)
    deep = weight * (depth > 1 - _CLEAR)

    def whole_and_detail(values: Array) -> tuple[np.ndarray, np.ndarray]:
        broad = Scan(level.grid, values, deep).reduced(backend, level.grid, _LOCAL_VOXELS * level.detail_mm)
        return _sample(backend, values), _sample(backend, values - broad.values)

    place = fixed.values * np.float32(_KNOTS - 1)
    columns = [whole_and_detail(on_level(xp.maximum(1 - abs(place - knot), 0))) for knot in range(_KNOTS)]
    shares, design = np.stack(columns, axis=-1)
    values, detail = whole_and_detail(warped)
    counts = _sample(backend, deep)
    products = (design.T * counts) @ design
    steps = np.diff(np.eye(_KNOTS), axis=0)
    penalty = (_ROUGHNESS * products.trace() + 1e-12) / _KNOTS * (steps.T @ steps + 1e-3 * np.eye(_KNOTS))
    levels = np.linalg.solve(products + penalty, (design.T * counts) @ detail)
    levels += _mean(values - shares @ levels, counts)
    background = _mean(values, _sample(backend, weight * (depth < _CLEAR)))

    below = place.astype(np.int32).clip(0, _KNOTS - 2)
    start, rise = (backend.upload(table, np.float32).take(below) for table in (levels - background, np.diff(levels)))
    return replace(fixed, values=background + inside * (start + rise * (place - below.astype(np.float32))))


def _mean(values: np.ndarray, weights: np.ndarray) -> float:
    return float(values @ weights / max(weights.sum(), 1))


def _sample(backend: Backend, values: Array) -> np.ndarray:
    return backend.download(values.ravel()[:: sampling_stride(values.size)]).astype(np.float64)
