"""Brings any head to one convention: values from 0 to about 1, in which air and bone are dark."""

import numpy as np

from napari_medgpu.anatomy.extraction.head import Head
from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.values import LARGEST_VALUE, sample_of

_AIR_HU = (-1100, -900)
_SOFT_TISSUE_HU = (-30, 110)
_LEAST_SHARE = 0.03
_BRIGHT_AIR = 0.25  # of the brightest tissue
_ROUGH_AIR = 0.1
_ROUGHNESS_MM = 1.5


def is_hounsfield(sample: np.ndarray) -> bool:
    """Whether a sample of an image's values holds both the air and the soft tissue of a CT."""
    air, _, tissue = np.histogram(sample, [*_AIR_HU, *_SOFT_TISSUE_HU])[0]
    return bool(min(air, tissue) > _LEAST_SHARE * len(sample))


def normalised(backend: Backend, image: Array, affine: np.ndarray) -> Head | None:
    """None if hardly a voxel is above 0. NaN and infinite values become 0."""
    xp = backend.xp
    zero = np.float32(0)
    values = backend.upload(image, np.float32)
    values = xp.where(abs(values) < LARGEST_VALUE, values, zero)
    if is_hounsfield(sample_of(values)):
        low, high = _SOFT_TISSUE_HU
        values = xp.where(values < high, values - low, zero)
    top = float(np.quantile(sample_of(values), 0.995))
    if top <= 0:
        return None
    xp.clip(values, 0, 2 * top, out=values)
    values /= top
    return _without_bright_noise(backend, Head(values, affine))


def _without_bright_noise(backend: Backend, head: Head) -> Head:
    """Clear the air and bone of a ratio image, such as MP2RAGE's, where they are noise as bright as tissue."""
    xp = backend.xp
    height, width = head.values.shape[1:]
    edges = backend.download(xp.ascontiguousarray(head.values[:, :: height - 1, :: width - 1]))
    roughness_of_air = float(np.abs(np.diff(edges, axis=0)).mean())
    if np.median(edges) < _BRIGHT_AIR or roughness_of_air < _ROUGH_AIR:
        return head
    steps = sum(abs(head.values - xp.roll(head.values, 1, axis)) for axis in range(3)) / 3
    roughness = Head(steps, head.affine).smoothed(backend, _ROUGHNESS_MM).values
    return Head(head.values * (roughness < 0.6 * roughness_of_air), head.affine)
