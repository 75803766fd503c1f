"""The CPU's twin of probe.cu."""

import numpy as np

from napari_medgpu.compute.jit import compiled

_HALF = np.float32(0.5)


@compiled
def _cell(matrix: np.ndarray, axis: int, x: float, y: float, z: float, length: int) -> tuple[int, np.float32, bool]:
    """The voxel below a point along an axis, the share of the next one, and whether the image reaches that far."""
    place = matrix[axis, 0] * x + matrix[axis, 1] * y + matrix[axis, 2] * z + matrix[axis, 3]
    last = np.float32(length - 1)
    is_seen = -_HALF <= place <= last + _HALF
    place = min(place, last) if place > 0 else np.float32(0)
    below = min(int(place), length - 2)
    return below, place - np.float32(below), is_seen


@compiled
def probe(image: np.ndarray, matrices: np.ndarray, points: np.ndarray, out: np.ndarray) -> None:
    depth, height, width = image.shape
    for number in range(len(matrices)):
        matrix = matrices[number]
        for point in range(points.shape[1]):
            x = points[0, point]
            y = points[1, point]
            z = points[2, point]
            i, share_i, has_i = _cell(matrix, 0, x, y, z, width)
            j, share_j, has_j = _cell(matrix, 1, x, y, z, height)
            k, share_k, has_k = _cell(matrix, 2, x, y, z, depth)
            step_0 = image[k, j, i + 1] - image[k, j, i]
            step_1 = image[k, j + 1, i + 1] - image[k, j + 1, i]
            step_2 = image[k + 1, j, i + 1] - image[k + 1, j, i]
            step_3 = image[k + 1, j + 1, i + 1] - image[k + 1, j + 1, i]
            row_0 = image[k, j, i] + share_i * step_0
            row_1 = image[k, j + 1, i] + share_i * step_1
            row_2 = image[k + 1, j, i] + share_i * step_2
            row_3 = image[k + 1, j + 1, i] + share_i * step_3
            lower = row_0 + share_j * (row_1 - row_0)
            upper = row_2 + share_j * (row_3 - row_2)
            out[number, 0, point] = has_i and has_j and has_k
            out[number, 1, point] = lower + share_k * (upper - lower)
            if out.shape[1] == 2:
                continue
            lower_step = step_0 + share_j * (step_1 - step_0)
            upper_step = step_2 + share_j * (step_3 - step_2)
            along_i = lower_step + share_k * (upper_step - lower_step)
            along_j = row_1 - row_0 + share_k * (row_3 - row_2 - row_1 + row_0)
            along_k = upper - lower
            for axis in range(3):
                slope = along_i * matrix[0, axis] + along_j * matrix[1, axis] + along_k * matrix[2, axis]
                out[number, 2 + axis, point] = slope
