"""Trilinear interpolation of a map along streamlines.

The map is (z, y, x, 2): each voxel's value, which is 0 where it has no data, and 1 or 0 for whether it has.
`to_voxels` is the affine from RAS mm to i, j and k.
"""

import math

import numpy as np

from napari_medgpu.compute.jit import compiled, part

_SAMPLES_PER_VOXEL = 2


@compiled
def values_at(image: np.ndarray, to_voxels: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    """Fill (2, points) with the value at each, and with whether it has one."""
    for n in range(len(points)):
        out[0, n], out[1, n] = _value_at(image, to_voxels, points[n, 0], points[n, 1], points[n, 2])


@compiled
def sums_along(
    image: np.ndarray, to_voxels: np.ndarray, voxel_mm: float, points: np.ndarray, edges: np.ndarray, out: np.ndarray
) -> None:
    """Fill (3, lines) with the integral of the map along each, the length that has data, and the whole length."""
    most_pieces = _SAMPLES_PER_VOXEL * (image.shape[0] + image.shape[1] + image.shape[2])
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
                value, has_data = _value_at(image, to_voxels, x + share * dx, y + share * dy, z + share * dz)
                integral += width * value
                covered += width * has_data
                whole += width
        out[0, line], out[1, line], out[2, line] = integral, covered, whole


@part
def _value_at(image: np.ndarray, to_voxels: np.ndarray, x: float, y: float, z: float) -> tuple[float, float]:
    """A point has a value if it lies within a voxel, and most of its weight is on voxels with data."""
    i = to_voxels[0, 0] * x + to_voxels[0, 1] * y + to_voxels[0, 2] * z + to_voxels[0, 3]
    j = to_voxels[1, 0] * x + to_voxels[1, 1] * y + to_voxels[1, 2] * z + to_voxels[1, 3]
    k = to_voxels[2, 0] * x + to_voxels[2, 1] * y + to_voxels[2, 2] * z + to_voxels[2, 3]
    depth, height, width, _ = image.shape
    if not (-0.5 <= i <= width - 0.5 and -0.5 <= j <= height - 0.5 and -0.5 <= k <= depth - 0.5):
        return 0.0, 0.0
    value = weight = 0.0
    for layer, of_layer in _neighbours(k, depth):
        for row, of_row in _neighbours(j, height):
            for column, of_column in _neighbours(i, width):
                share = of_layer * of_row * of_column
                value += share * image[layer, row, column, 0]
                weight += share * image[layer, row, column, 1]
    return (value / weight, 1.0) if weight >= 0.5 else (0.0, 0.0)


@part
def _neighbours(place: float, length: int) -> tuple[tuple[int, float], tuple[int, float]]:
    """The voxels on either side, and their weights."""
    place = min(max(place, 0.0), length - 1.0)
    low = int(place)
    return (low, 1 - (place - low)), (min(low + 1, length - 1), place - low)
