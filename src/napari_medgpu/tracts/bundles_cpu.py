"""Trilinear interpolation of a map along streamlines."""

import math
from typing import TypeAlias

import numpy as np

from napari_medgpu.compute.jit import compiled_across_files, part
from napari_medgpu.filters.taps_cpu import linear_at

Image: TypeAlias = tuple[np.ndarray, np.ndarray, tuple[int, int, int], np.ndarray]
"""Flat values, with 0 for no data; 1 or 0 for whether each has data; the shape; the affine from mm to i, j and k."""

_SAMPLES_PER_VOXEL = 2


@compiled_across_files
def values_at(image: Image, points: np.ndarray, out: np.ndarray) -> None:
    """Fill (2, points) with the value at each, and with whether it has one."""
    for n in range(len(points)):
        out[0, n], out[1, n] = _value_at(image, points[n, 0], points[n, 1], points[n, 2])


@compiled_across_files
def sums_along(image: Image, voxel_mm: float, points: np.ndarray, edges: np.ndarray, out: np.ndarray) -> None:
    """Fill (3, lines) with the integral of the map along each, the length that has data, and the whole length."""
    most_pieces = _SAMPLES_PER_VOXEL * sum(image[2])
    for line in range(len(edges) - 1):
        integral = covered = whole = 0.0
        for n in range(edges[line], edges[line + 1] - 1):
            x, y, z = np.float64(points[n, 0]), np.float64(points[n, 1]), np.float64(points[n, 2])
            dx, dy, dz = points[n + 1, 0] - x, points[n + 1, 1] - y, points[n + 1, 2] - z
            length = math.sqrt(dx * dx + dy * dy + dz * dz)
            pieces = max(1, math.ceil(min(_SAMPLES_PER_VOXEL * length / voxel_mm - 0.01, most_pieces)))
            width = length / pieces
            for piece in range(pieces):
                share = (piece + 0.5) / pieces
                value, has_data = _value_at(image, x + share * dx, y + share * dy, z + share * dz)
                integral += width * value
                covered += width * has_data
                whole += width
        out[0, line], out[1, line], out[2, line] = integral, covered, whole


@part
def _value_at(image: Image, x: float, y: float, z: float) -> tuple[float, float]:
    """A point has a value if it lies within a voxel, and most of its weight is on voxels with data."""
    values, has_data, shape, to_voxels = image
    i = to_voxels[0, 0] * x + to_voxels[0, 1] * y + to_voxels[0, 2] * z + to_voxels[0, 3]
    j = to_voxels[1, 0] * x + to_voxels[1, 1] * y + to_voxels[1, 2] * z + to_voxels[1, 3]
    k = to_voxels[2, 0] * x + to_voxels[2, 1] * y + to_voxels[2, 2] * z + to_voxels[2, 3]
    depth, height, width = shape
    if not (-0.5 <= i <= width - 0.5 and -0.5 <= j <= height - 0.5 and -0.5 <= k <= depth - 0.5):
        return 0.0, 0.0
    i = min(max(i, 0.0), width - 1.0)
    j = min(max(j, 0.0), height - 1.0)
    k = min(max(k, 0.0), depth - 1.0)
    weight = linear_at(has_data, depth, height, width, k, j, i)
    if weight < 0.5:
        return 0.0, 0.0
    return linear_at(values, depth, height, width, k, j, i) / weight, 1.0
