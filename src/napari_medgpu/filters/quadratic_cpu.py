"""`quadratic.sample` on the CPU."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled_across_files
from napari_medgpu.filters.taps_cpu import cubic_at

_ZERO = np.float32(0)
_HALF = np.float32(0.5)


@compiled_across_files
def sample(splines: Any, jobs: Any, field: Any, where: Any, reach: Any, out: Any) -> None:
    depth, height, width = splines.shape[1:]
    last_z = np.float32(depth - 1)
    last_y = np.float32(height - 1)
    last_x = np.float32(width - 1)
    for number in range(len(jobs)):
        job = jobs[number]
        s = job[15:25]
        g = job[25:]
        volume = splines[number].reshape(-1)
        for k in range(depth):
            for j in range(height):
                a = np.float32(k) - _HALF * last_z
                b = np.float32(j) - _HALF * last_y
                first_shift = s[0] + a * (s[1] + s[4] * a + s[7] * b) + b * (s[2] + s[5] * b)
                slope = s[3] + s[8] * a + s[9] * b
                first_gain = g[0] + g[1] * a + g[2] * b
                first_z = job[0] * np.float32(k) + job[1] * np.float32(j) + job[3]
                first_y = job[4] * np.float32(k) + job[5] * np.float32(j) + job[7]
                first_x = job[8] * np.float32(k) + job[9] * np.float32(j) + job[11]
                for i in range(width):
                    if where.size and not where[k, j, i]:
                        out[number, k, j, i] = _ZERO
                        continue
                    along = np.float32(i)
                    c = along - _HALF * last_x
                    shift = first_shift + c * (slope + s[6] * c)
                    gain = first_gain + g[3] * c
                    if field.size:
                        shift += field[0, k, j, i]
                        gain *= field[1, k, j, i]
                    z = first_z + job[2] * along + job[12] * shift
                    y = first_y + job[6] * along + job[13] * shift
                    x = first_x + job[10] * along + job[14] * shift
                    is_inside = -reach <= z <= last_z + reach and -reach <= y <= last_y + reach
                    if not (is_inside and -reach <= x <= last_x + reach):
                        out[number, k, j, i] = np.nan
                        continue
                    z = min(max(z, _ZERO), last_z)
                    y = min(max(y, _ZERO), last_y)
                    x = min(max(x, _ZERO), last_x)
                    out[number, k, j, i] = gain * cubic_at(volume, depth, height, width, z, y, x)
