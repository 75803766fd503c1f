"""The range of values in a tile, on either device."""

import numpy as np

from napari_medgpu.compute import Array, to_host

LARGEST_VALUE = 1e30
"""Anything beyond this is treated like NaN: it is a marker for "no data", and would overflow float32 when filtered."""

_SAMPLE = 4096


def largest_size(image: Array) -> float:
    """The largest absolute value, or NaN if there is one."""
    return float(np.maximum(-float(image.min()), float(image.max())))


def sample_of(image: Array) -> np.ndarray:
    """Some thousand values of a contiguous array, from the same scattered places every time."""
    values = image.reshape(-1)
    if len(values) > _SAMPLE:
        values = values[np.random.default_rng(0).integers(0, len(values), _SAMPLE)]
    return to_host(values)
