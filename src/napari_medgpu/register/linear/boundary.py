"""Refines the rigid fit of an EPI image to a T1 on the white matter's boundary.

Greve and Fischl 2009, doi 10.1016/j.neuroimage.2009.06.060. The boundary is a set of points with normals, not a mesh.
"""

from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters.brain_mask import brain_in
from napari_medgpu.filters.head_size import head_scale
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.register.linear import loops
from napari_medgpu.register.linear.frames import grid_of
from napari_medgpu.register.linear.patches import Movements
from napari_medgpu.register.linear.pyramid import Grid, level_of, local_mean

MOST_MOVE_MM = 4.0
"""A fit that moves the boundary further, on average, is not trusted."""

_STEP_MM = 1.6
_SHADING_MM = 30.0
_TISSUE_MM = 15.0  # over which the values of grey and white matter are averaged
_RIM_MM = 8.0
_SEEDS = 60_000
_FEWEST_POINTS = 1000
_REACH_MM = 2.0  # from a seed to the boundary, and from there to each of the two samples
_LEAST_GREY = 0.5  # of white matter's value in a T1; what is darker is fluid
_SLOPES = (0.15, 0.5)  # of the cost, for each percent of contrast; the gentler has fewer local minima
_TETHER = 0.01  # the cost of moving 1 mm; where the boundary is faint, the first fit keeps a say
_LEAST_AGREEMENT = 0.5  # the share of the boundary at which the EPI must be brighter outside


class BoundaryFit(NamedTuple):
    matrix: np.ndarray
    cost: float
    """From 0, where grey matter is clearly the brighter all along the boundary, to 1, where neither is."""
    moved_mm: float


class Epi(NamedTuple):
    """An image as the fit needs it. That is work for the host alone, which may go on while a GPU does the first fit."""

    volume: Volume
    values: np.ndarray
    """NaN where they do not count."""
    brain: np.ndarray

    @classmethod
    def of(cls, volume: Volume, mask: np.ndarray | None = None) -> "Epi":
        values = to_host(volume.data).reshape(volume.grid_shape).astype(np.float32)
        counts = (np.abs(values) <= LARGEST_VALUE) & (True if mask is None else mask)
        values[~counts] = np.nan
        return cls(volume, values, brain_in(values, volume))


def fit_boundary(
    backend: Backend, prepared: Epi, t1: Volume, matrix: np.ndarray, t1_mask: np.ndarray | None = None
) -> BoundaryFit | None:
    """Refine `matrix`, which takes the T1's points to the EPI's. Returns None if the images lack those contrasts."""
    from scipy.optimize import minimize

    xp = backend.xp
    epi, values, brain = prepared
    scale = head_scale(epi)
    if not brain.any():
        return None
    uneven = backend.upload(values)
    even = uneven / _shading(backend, uneven, backend.upload(brain), scale / epi.spacing_mm)
    image = Grid(even, grid_of(epi, np.eye(4)).to_mm)
    step_mm = max(_STEP_MM * scale, t1.voxel_mm3 ** (1 / 3))
    anatomy = level_of(backend, grid_of(t1, np.eye(4)), t1_mask, step_mm, t1.name)
    anatomy = Grid(anatomy.values, matrix @ anatomy.to_mm)
    found = _boundary(backend, anatomy, image, brain, scale)
    if found is None:
        return None
    points, normals = found
    samples = xp.concatenate([points + _REACH_MM * scale * normals, points - _REACH_MM * scale * normals])
    on_host = backend.download(points).astype(np.float64)
    movements = Movements("rigid", 3, on_host.mean(axis=0), float(np.linalg.norm(on_host.std(axis=0))))
    unit = np.column_stack([backend.download(samples), np.ones(len(samples))]) @ movements.to_unit.T
    unit = backend.upload(unit, np.float32)

    def contrasts(step: np.ndarray, slope: float) -> tuple[Array, Array]:
        """At each point, tanh of the scaled contrast, and its gradient with a shift of each of its two samples."""
        moved = np.eye(4)
        moved[:3] += (step @ movements.basis).reshape(3, 4) @ movements.to_unit
        outer, inner = loops.probe(backend, image.values, image.to_index @ moved, samples).reshape(2, -1, 4)
        total = outer[:, :1] + inner[:, :1]
        is_seen = total > 0
        total = xp.where(is_seen, total, np.float32(1))
        squashed = xp.where(is_seen, xp.tanh(200 * slope * (outer[:, :1] - inner[:, :1]) / total), np.float32(0))
        factor = (1 - squashed**2) * (400 * slope) / total**2
        forces = xp.stack([factor * inner[:, :1] * outer[:, 1:], -factor * outer[:, :1] * inner[:, 1:]])
        return squashed, xp.where(is_seen, forces, np.float32(0)).reshape(-1, 3)

    def cost(step: np.ndarray, slope: float) -> tuple[float, np.ndarray]:
        squashed, forces = contrasts(step, slope)
        gradient = movements.basis @ backend.download(forces.T @ unit).ravel()
        value = 1 - float(squashed.mean(dtype=np.float64))
        return value + _TETHER * float(step @ step), 2 * _TETHER * step - gradient / len(points)

    step = np.zeros(len(movements.basis))
    squashed = contrasts(step, _SLOPES[0])[0]
    if int((squashed > 0).sum()) <= _LEAST_AGREEMENT * int((squashed != 0).sum()):
        return None
    for slope in _SLOPES:
        best = minimize(cost, step, (slope,), jac=True, method="L-BFGS-B", options={"maxfun": 30, "ftol": 1e-6})
        step = best.x
    change = movements.matrices(step[None])[0]
    moved_mm = np.linalg.norm(on_host @ (change[:3, :3] - np.eye(3)).T + change[:3, 3], axis=1).mean()
    return BoundaryFit(change @ matrix, float(best.fun - _TETHER * step @ step), float(moved_mm))


def _boundary(backend: Backend, t1: Grid, epi: Grid, brain: np.ndarray, scale: float) -> tuple[Array, Array] | None:
    """Points between white and grey matter within the EPI's `brain`, and the normals towards the grey."""
    xp = backend.xp
    voxels = np.argwhere(brain)
    places = backend.upload(np.flatnonzero(brain))
    coarse = xp.full(brain.size, np.nan, np.float32)
    coarse[places] = t1.probe(backend, epi.points(voxels))[:, 0]
    levels = _tissue_levels(backend, coarse.reshape(brain.shape), scale / epi.spacing_mm)
    if levels is None:
        return None
    chosen = np.arange(_SEEDS) * len(voxels) // _SEEDS
    seeds = epi.points(voxels[chosen] + np.random.default_rng(0).uniform(-0.5, 0.5, (_SEEDS, 3)))
    points = seeds = backend.upload(seeds, np.float32)
    border, white = (level.ravel()[places[backend.upload(chosen)]] for level in levels)
    reach = np.float32(_REACH_MM * scale)
    for _ in range(4):  # Newton's steps along the gradient
        probed = t1.probe(backend, points)
        slope = xp.sqrt((probed[:, 1:] ** 2).sum(axis=1)) + np.float32(1e-9)
        normals = -probed[:, 1:] / slope[:, None]
        distance = (probed[:, 0] - border) / slope
        points = points + normals * xp.clip(distance, -reach / 2, reach / 2)[:, None]
    outer = t1.probe(backend, points + reach * normals)[:, 0]
    inner = t1.probe(backend, points - reach * normals)[:, 0]
    is_kept = (xp.abs(distance) < reach / 8) & (((points - seeds) ** 2).sum(axis=1) < reach**2)
    is_kept &= (inner > border) & (outer < border) & (outer > _LEAST_GREY * white)
    return (points[is_kept], normals[is_kept]) if int(is_kept.sum()) >= _FEWEST_POINTS else None


def _tissue_levels(backend: Backend, t1: Array, voxels_per_mm: np.ndarray) -> tuple[Array, Array] | None:
    """The value between grey and white matter, and white matter's, about each voxel of a brain that is NaN outside.

    Returns None unless the fluid deep in the brain is dark, as it is in a T1.
    """
    xp = backend.xp
    brain = ~xp.isnan(t1)
    sigma = _TISSUE_MM * voxels_per_mm
    is_deep = local_mean(backend, brain.astype(np.float32), xp.ones_like(brain), _RIM_MM * voxels_per_mm) > 0.9
    shading = _shading(backend, t1, brain, voxels_per_mm)
    t1 = t1 / shading
    deep = backend.download(t1[brain & is_deep])
    if len(deep) < _FEWEST_POINTS:
        return None
    darkest, usual, brightest = np.percentile(deep, [1, 50, 99])
    if usual - darkest < brightest - usual:
        return None
    border = local_mean(backend, t1, brain, sigma)
    for _ in range(4):
        white = local_mean(backend, t1, t1 > border, sigma)
        grey = local_mean(backend, t1, (t1 <= border) & (t1 > _LEAST_GREY * white), sigma)
        border = (white + grey) / 2
    return border * shading, white * shading


def _shading(backend: Backend, values: Array, brain: Array, voxels_per_mm: np.ndarray) -> Array:
    """The slow changes of brightness in a brain. One mean would lag behind those that grow towards its edge."""
    shading = backend.xp.ones_like(values)
    for _ in range(3):
        shading *= local_mean(backend, values / shading, brain, _SHADING_MM * voxels_per_mm)
        shading = backend.xp.maximum(shading, np.float32(1e-12))
    return shading
