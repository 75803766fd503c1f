"""Affine resampling on the CPU. See `affine.sample`. Indices are unsigned, which spares Numba a test for each."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled

_ONE, _HALF, _SIXTH, _TWO_THIRDS = (np.float32(value) for value in (1, 1 / 2, 1 / 6, 2 / 3))


@compiled
def _cubic_taps(place: Any, length: int, stride: int) -> Any:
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
def _linear_taps(place: Any, length: int, stride: int) -> Any:
    below = int(place)
    t = place - np.float32(below)
    return (np.uint64(below * stride), np.uint64(min(below + 1, length - 1) * stride)), (_ONE - t, t)


@compiled
def sample(volumes: Any, jobs: Any, order: int, fill: Any, where: Any, out: Any) -> None:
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
        for k in range(out.shape[1]):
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
                    value = zero
                    if order == 3:
                        planes, plane_weights = _cubic_taps(z, depth, height * width)
                        rows, row_weights = _cubic_taps(y, height, width)
                        (x0, x1, x2, x3), (w0, w1, w2, w3) = _cubic_taps(x, width, 1)
                        s0 = s1 = s2 = s3 = zero
                        for plane in range(4):
                            for row in range(4):
                                at = planes[plane] + rows[row]
                                weight = plane_weights[plane] * row_weights[row]
                                s0 += weight * volume[at + x0]
                                s1 += weight * volume[at + x1]
                                s2 += weight * volume[at + x2]
                                s3 += weight * volume[at + x3]
                        value = w0 * s0 + w1 * s1 + w2 * s2 + w3 * s3
                    elif order == 1:
                        two_planes, by_plane = _linear_taps(z, depth, height * width)
                        two_rows, by_row = _linear_taps(y, height, width)
                        (x0, x1), (w0, w1) = _linear_taps(x, width, 1)
                        for plane in range(2):
                            for row in range(2):
                                at = two_planes[plane] + two_rows[row]
                                value += by_plane[plane] * by_row[row] * (w0 * volume[at + x0] + w1 * volume[at + x1])
                    else:
                        value = volume[(int(z + _HALF) * height + int(y + _HALF)) * width + int(x + _HALF)]
                    out[number, k, j, i] = value
