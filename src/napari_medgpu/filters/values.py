"""The range of values in a tile, on either device."""

import numpy as np

from napari_medgpu.compute import Array, in_threads, spans, to_host

LARGEST_VALUE = 1e30
"""Anything beyond this is treated like NaN: it is a marker for "no data", and would overflow float32 when filtered."""

_SAMPLE = 4096
_VALUES_PER_TASK = 1 << 20


def largest_size(image: Array) -> float:
    """The largest absolute value, or NaN if there is one."""
    if isinstance(image, np.ndarray) and image.size > 2 * _VALUES_PER_TASK and image.flags.c_contiguous:
        flat = image.reshape(-1)
        return float(np.max(in_threads(lambda part: largest_size(flat[part]), spans(len(flat), _VALUES_PER_TASK))))
    return float(np.maximum(-float(image.min()), float(image.max())))


def sample_of(image: Array) -> np.ndarray:
    """Some thousand values of a contiguous array, from the same scattered places every time."""
    values = image.reshape(-1)
    if len(values) > _SAMPLE:
        values = values[np.random.default_rng(0).integers(0, len(values), _SAMPLE)]
    return to_host(values)
