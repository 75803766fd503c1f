"""Sampling volumes at given points on the CPU. See `sampling.sample_at`."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled


@compiled
def _linear_taps(place: float, length: int, stride: int) -> Any:
    below = int(place)
    t = place - below
    return (np.uint64(below * stride), np.uint64(min(below + 1, length - 1) * stride)), (1 - t, t)


@compiled
def _cubic_taps(place: float, length: int, stride: int) -> Any:
    below = int(place)
    t = place - below
    s = 1 - t
    offsets = (
        np.uint64(max(below - 1, 0) * stride),
        np.uint64(below * stride),
        np.uint64(min(below + 1, length - 1) * stride),
        np.uint64(min(below + 2, length - 1) * stride),
    )
    return offsets, (
        s * s * s * (1 / 6),
        2 / 3 - t * t * (1 - 0.5 * t),
        2 / 3 - s * s * (1 - 0.5 * s),
        t * t * t * (1 / 6),
    )


@compiled
def _weighted_sum(volume: Any, along_z: Any, along_y: Any, along_x: Any) -> Any:
    value = 0.0
    for k in range(len(along_z[0])):
        for j in range(len(along_y[0])):
            start = along_z[0][k] + along_y[0][j]
            line = 0.0
            for i in range(len(along_x[0])):
                line += along_x[1][i] * volume[start + along_x[0][i]]
            value += along_z[1][k] * along_y[1][j] * line
    return value


@compiled
def sample_at(volumes: Any, places: Any, first: int, last: int, order: int, fill: float, out: Any) -> None:
    frames, depth, height, width = volumes.shape
    plane = height * width
    for frame in range(frames):
        volume = volumes[frame].reshape(-1)
        for n in range(first, last):
            x = places[0, n]
            y = places[1, n]
            z = places[2, n]
            if not (-0.5 <= x <= width - 0.5 and -0.5 <= y <= height - 0.5 and -0.5 <= z <= depth - 0.5):
                out[frame, n] = fill
                continue
            x = min(max(x, 0.0), width - 1.0)
            y = min(max(y, 0.0), height - 1.0)
            z = min(max(z, 0.0), depth - 1.0)
            if order == 0:
                out[frame, n] = volume[int(z + 0.5) * plane + int(y + 0.5) * width + int(x + 0.5)]
            elif order == 1:
                out[frame, n] = _weighted_sum(
                    volume, _linear_taps(z, depth, plane), _linear_taps(y, height, width), _linear_taps(x, width, 1)
                )
            else:
                out[frame, n] = _weighted_sum(
                    volume, _cubic_taps(z, depth, plane), _cubic_taps(y, height, width), _cubic_taps(x, width, 1)
                )
