"""`quadratic.sample` on the CPU. Numba's cache follows only one file, so the spline's taps stand here again."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled, part

_ZERO, _ONE, _HALF, _SIXTH, _TWO_THIRDS = (np.float32(value) for value in (0, 1, 1 / 2, 1 / 6, 2 / 3))


@part
def _taps(place: Any, length: int, stride: int) -> Any:
    place = min(max(place, _ZERO), np.float32(length - 1))
    below = int(place)
    t = place - np.float32(below)
    s = _ONE - t
    offsets = (
        np.uint64(max(below - 1, 0) * stride),
        np.uint64(below * stride),
        np.uint64(min(below + 1, length - 1) * stride),
        np.uint64(min(below + 2, length - 1) * stride),
    )
    inner = _TWO_THIRDS - t * t * (_ONE - _HALF * t)
    outer = _TWO_THIRDS - s * s * (_ONE - _HALF * s)
    return offsets, (s * s * s * _SIXTH, inner, outer, t * t * t * _SIXTH)


@compiled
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
                    planes, plane_weights = _taps(z, depth, height * width)
                    rows, row_weights = _taps(y, height, width)
                    (x0, x1, x2, x3), (w0, w1, w2, w3) = _taps(x, width, 1)
                    s0 = s1 = s2 = s3 = _ZERO
                    for plane in range(4):
                        for row in range(4):
                            at = planes[plane] + rows[row]
                            weight = plane_weights[plane] * row_weights[row]
                            s0 += weight * volume[at + x0]
                            s1 += weight * volume[at + x1]
                            s2 += weight * volume[at + x2]
                            s3 += weight * volume[at + x3]
                    out[number, k, j, i] = gain * (w0 * s0 + w1 * s1 + w2 * s2 + w3 * s3)
