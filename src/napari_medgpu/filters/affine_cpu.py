"""Affine resampling on the CPU. See `affine.sample`."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled_across_files
from napari_medgpu.filters.taps_cpu import cubic_at, linear_at

_HALF = np.float32(0.5)


@compiled_across_files
def sample(volumes: Any, jobs: Any, order: int, fill: Any, where: Any, out: Any, first: int, stop: int) -> None:
    """Fill the slices of `out` from `first` up to `stop`."""
    depth, height, width = volumes.shape[1:]
    last_z = np.float32(depth - 1)
    last_y = np.float32(height - 1)
    last_x = np.float32(width - 1)
    zero = np.float32(0)
    for number in range(len(jobs)):
        job = jobs[number]
        volume = volumes[int(job[15])].reshape(-1)
        step_z = job[2]
        step_y = job[6]
        step_x = job[10]
        reach_z = job[12]
        reach_y = job[13]
        reach_x = job[14]
        for k in range(first, stop):
            for j in range(out.shape[2]):
                first_z = job[0] * np.float32(k) + job[1] * np.float32(j) + job[3]
                first_y = job[4] * np.float32(k) + job[5] * np.float32(j) + job[7]
                first_x = job[8] * np.float32(k) + job[9] * np.float32(j) + job[11]
                for i in range(out.shape[3]):
                    out[number, k, j, i] = fill
                    if not where[k, j, i]:
                        continue
                    along = np.float32(i)
                    z = first_z + step_z * along
                    y = first_y + step_y * along
                    x = first_x + step_x * along
                    if not (-reach_z <= z <= last_z + reach_z and -reach_y <= y <= last_y + reach_y):
                        continue
                    if not -reach_x <= x <= last_x + reach_x:
                        continue
                    z = min(max(z, zero), last_z)
                    y = min(max(y, zero), last_y)
                    x = min(max(x, zero), last_x)
                    if order == 3:
                        value = cubic_at(volume, depth, height, width, z, y, x)
                    elif order == 1:
                        value = linear_at(volume, depth, height, width, z, y, x)
                    else:
                        value = volume[(int(z + _HALF) * height + int(y + _HALF)) * width + int(x + _HALF)]
                    out[number, k, j, i] = value
