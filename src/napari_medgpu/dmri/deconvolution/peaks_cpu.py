"""peaks.cu for the CPU."""

import numpy as np

from napari_medgpu.compute.jit import compiled_across_files
from napari_medgpu.compute.numba_internals.stack import scratch
from napari_medgpu.core.harmonics_cpu import MOST_TERMS, climb
from napari_medgpu.core.vectors_cpu import ZERO, dot

_SAME_AXIS = 0.99


@compiled_across_files
def find_peaks(
    all_terms: np.ndarray,
    heights: np.ndarray,
    least: np.ndarray,
    axes: np.ndarray,
    neighbours: np.ndarray,
    found: np.ndarray,
    degree: tuple[int, ...],
) -> None:
    terms = scratch(MOST_TERMS)
    for start in range(len(axes)):
        for voxel in range(len(least)):
            own = heights[start, voxel]
            is_top = own > least[voxel]
            if is_top:
                for neighbour in range(neighbours.shape[1]):
                    is_top &= own >= heights[neighbours[start, neighbour], voxel]
            if not is_top:
                continue
            for term in range(len(all_terms)):
                terms[term] = all_terms[term, voxel]
            height, axis = climb(terms, degree, (axes[start, 0], axes[start, 1], axes[start, 2]), ZERO)
            place = 0
            is_new = height > 0
            for peak in range(len(found)):
                other = found[peak, 0, voxel], found[peak, 1, voxel], found[peak, 2, voxel]
                is_new &= abs(dot(axis, other)) < _SAME_AXIS
                place += found[peak, 3, voxel] >= height
            if not is_new or place == len(found):
                continue
            for peak in range(len(found) - 1, place, -1):
                for row in range(4):
                    found[peak, row, voxel] = found[peak - 1, row, voxel]
            for row in range(3):
                found[place, row, voxel] = axis[row]
            found[place, 3, voxel] = height
