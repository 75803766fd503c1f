"""B-splines at a place in a flat volume, as in taps.cuh. Unsigned indices spare Numba a test for each."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import part

_ZERO, _ONE, _HALF, _SIXTH, _TWO_THIRDS = (np.float32(value) for value in (0, 1, 1 / 2, 1 / 6, 2 / 3))


@part
def _linear_taps(place: Any, length: int, stride: int) -> Any:
    below = int(place)
    t = place - np.float32(below)
    return (np.uint64(below * stride), np.uint64(min(below + 1, length - 1) * stride)), (_ONE - t, t)


@part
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


@part
def linear_at(volume: Any, depth: int, height: int, width: int, z: Any, y: Any, x: Any) -> Any:
    planes, plane_weights = _linear_taps(z, depth, height * width)
    rows, row_weights = _linear_taps(y, height, width)
    (x0, x1), (w0, w1) = _linear_taps(x, width, 1)
    value = _ZERO
    for plane in range(2):
        for row in range(2):
            at = planes[plane] + rows[row]
            value += plane_weights[plane] * row_weights[row] * (w0 * volume[at + x0] + w1 * volume[at + x1])
    return value


@part
def cubic_at(volume: Any, depth: int, height: int, width: int, z: Any, y: Any, x: Any) -> Any:
    planes, plane_weights = _cubic_taps(z, depth, height * width)
    rows, row_weights = _cubic_taps(y, height, width)
    (x0, x1, x2, x3), (w0, w1, w2, w3) = _cubic_taps(x, width, 1)
    s0 = s1 = s2 = s3 = _ZERO
    for plane in range(4):
        for row in range(4):
            at = planes[plane] + rows[row]
            weight = plane_weights[plane] * row_weights[row]
            s0 += weight * volume[at + x0]
            s1 += weight * volume[at + x1]
            s2 += weight * volume[at + x2]
            s3 += weight * volume[at + x3]
    return w0 * s0 + w1 * s1 + w2 * s2 + w3 * s3
