"""frames.cuh for Numba loops."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import inlined
from napari_medgpu.core.vectors_cpu import Vector


@inlined
def in_voxels(frame: np.ndarray, p: Vector) -> Vector:
    return (
        frame[0] * p[0] + frame[1] * p[1] + frame[2] * p[2] + frame[3],
        frame[4] * p[0] + frame[5] * p[1] + frame[6] * p[2] + frame[7],
        frame[8] * p[0] + frame[9] * p[1] + frame[10] * p[2] + frame[11],
    )


@inlined
def is_within(frame: np.ndarray, v: Vector) -> Any:
    return (v[0] >= 0) & (v[0] < frame[12]) & (v[1] >= 0) & (v[1] < frame[13]) & (v[2] >= 0) & (v[2] < frame[14])


@inlined
def flat_index(frame: np.ndarray, i: int, j: int, k: int) -> int:
    return (k * int(frame[13]) + j) * int(frame[12]) + i


@inlined
def is_in_region(frame: np.ndarray, region: np.ndarray, p: Vector) -> Any:
    v = in_voxels(frame, p)
    is_inside = is_within(frame, v)
    return is_inside & (region[flat_index(frame, int(v[0]), int(v[1]), int(v[2])) if is_inside else 0] != 0)
