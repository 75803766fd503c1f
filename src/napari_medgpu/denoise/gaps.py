"""Filling the voxels that a filter must skip, so that they make no edge."""

from types import ModuleType

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.denoise.multiscale import Steps, blur
from napari_medgpu.denoise.pointwise import pointwise
from napari_medgpu.denoise.scales import gaussian_taps

FILL_SCALE = 0.5
"""Of a Gaussian. A wider one would carry values from inside an organ to beyond its dimmer rim."""


def filled(
    xp: ModuleType, steps: Steps, rates: list[float], image: Array, skipped: Array, typical: float, fields: Array
) -> Array:
    """A copy with each skipped voxel set to the mean of the others beside it. `fields` are four arrays like it."""
    total, weight, spare, values = fields[:4]
    taps = gaussian_taps(FILL_SCALE, rates)
    whole = tuple(slice(0, length) for length in image.shape)
    copy = xp.empty(image.shape, image.dtype)

    def level(copy: Array, image: Array, skipped: Array, values: Array) -> None:
        copy[...] = image
        xp.copyto(copy, np.float32(typical), where=skipped)
        xp.subtract(copy, np.float32(typical), out=values)

    def add_means(copy: Array, skipped: Array, total: Array, weight: Array) -> None:
        xp.maximum(weight, 1e-5, out=weight)  # far from any usable voxel, the mean fades to the typical value
        total /= weight
        total *= skipped
        copy += total

    pointwise(lambda values, skipped: xp.subtract(np.float32(1), skipped, out=values), values, skipped)
    blur(steps, values, weight, spare, taps, whole)
    pointwise(level, copy, image, skipped, values)
    blur(steps, values, total, spare, taps, whole)
    pointwise(add_means, copy, skipped, total, weight)
    return copy
