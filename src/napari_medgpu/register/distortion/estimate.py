"""What either way of measuring the field gives, and how well two images agree."""

import math
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.register.distortion.grid import ColumnGrid, blurred

_HEAD_BLUR = 1 / 60  # of the field of view


class Estimate(NamedTuple):
    shifts: Array
    """In voxels, on the scan's grid with the phase-encoding axis first."""
    head: Array
    """1 in the head, and 0 outside."""
    summary: dict[str, float]


def head_in(backend: Backend, image: Array, grid: ColumnGrid) -> Array:
    """1 where the smoothed image is bright, and 0 elsewhere."""
    sigma_mm = _HEAD_BLUR * float((grid.spacing_mm * grid.shape).max())
    smooth = blurred(backend, abs(image)[None], grid, grid, sigma_mm)[0]
    level = weighted_mean(smooth, (smooth >= smooth.mean()).astype(np.float32)) / 2
    return (smooth >= level).astype(np.float32)


def weighted_mean(values: Array, weights: Array) -> float:
    return float((values * weights).sum()) / max(float(weights.sum()), 1e-30)


def correlation(first: Array, second: Array, weights: Array) -> float:
    """Pearson's, over the voxels whose weight is 1. It is 0 if either image is constant there."""
    first = first - weighted_mean(first, weights)
    second = second - weighted_mean(second, weights)
    spread = math.sqrt(weighted_mean(first * first, weights) * weighted_mean(second * second, weights))
    return weighted_mean(first * second, weights) / spread if spread else 0.0


def mean_movement_mm(backend: Backend, movement: np.ndarray, head: Array, grid: ColumnGrid) -> float:
    """How far a rigid movement takes the voxels of the head, on average."""
    stride = 4
    indices = np.argwhere(backend.download(head[::stride, ::stride, ::stride].copy())) * stride
    moves = ((movement - np.eye(4)) @ grid.to_mm)[:3]
    return float(np.linalg.norm(indices @ moves[:, :3].T + moves[:, 3], axis=1).sum() / max(len(indices), 1))
