"""Images by which an alignment is judged."""

from typing import Any

import numpy as np
from scipy import ndimage

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.plugin.layers.layer_data import LayerData, placed_layer
from napari_medgpu.plugin.layers.placement import KIND_KEY, Placement
from napari_medgpu.plugin.panels.register.inputs import PICTURE_KEY

_RED_OVER_NOTHING = {"colors": [(1, 0, 0, 0), (1, 0, 0, 0.8)], "name": "edges"}
_SQUARES = 8  # along the longest side
_EDGE_SHARE = 0.5  # of the ridges of the gradient within the head, the strongest are drawn
_AIR = 0.05
_DIMMED = 0.8  # or the squares would vanish where the two images agree


def picture_layer(picture: Volume, placement: Placement, *, is_edges: bool) -> LayerData:
    """A layer that is only for looking at, so that no panel offers it as an input."""
    look: dict[str, Any] = {"colormap": _RED_OVER_NOTHING} if is_edges else {}
    layer = placed_layer(picture, placement, "image", rgb=False, contrast_limits=(0, 1), **look)
    layer.settings["metadata"].update({KIND_KEY: "image", PICTURE_KEY: True})
    return layer


def edges(image: Volume) -> Volume:
    """1 where the intensity changes fastest across a strong edge."""
    values = ndimage.gaussian_filter(_windowed(image), 0.7 * image.spacing_mm.min() / image.spacing_mm)
    axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    slopes = np.array([np.abs(np.gradient(values, axis=axis)) / np.float32(image.spacing_mm[axis]) for axis in axes])
    strength = np.sqrt((slopes**2).sum(axis=0))
    steepest = slopes.argmax(axis=0)
    ridge = np.zeros(values.shape, bool)
    for number, axis in enumerate(axes):
        ridge |= (steepest == number) & (strength >= ndimage.maximum_filter1d(strength, 3, axis))
    ridge &= (values > _AIR) & (strength > 0)
    if ridge.any():
        ridge &= strength >= np.quantile(strength[ridge], 1 - _EDGE_SHARE)
    return image.map_of(ridge.astype(np.uint8), "edges")


def chequerboard(fixed: Volume, aligned: Volume) -> Volume:
    """Cubes of the two images in turn, each scaled to its own range."""
    side_mm = (fixed.spacing_mm * fixed.grid_shape).max() / _SQUARES
    squares = [
        (np.arange(length) * mm // side_mm).astype(np.uint8)
        for length, mm in zip(fixed.grid_shape, fixed.spacing_mm, strict=True)
    ]
    is_odd = sum(np.ix_(*squares)) % 2 == 1
    return fixed.map_of(
        np.where(is_odd, _DIMMED * _windowed(aligned).reshape(fixed.grid_shape), _windowed(fixed)), "chequerboard"
    )


def _windowed(image: Volume) -> np.ndarray:
    """The first frame, from 0 to 1."""
    values = to_host(image.data[0] if image.ndim == 4 else image.data).astype(np.float32)
    finite = np.isfinite(values)
    low, high = np.percentile(values[finite], [0.5, 99.5]) if finite.any() else (0, 1)
    return np.where(finite, np.clip((values - low) / ((high - low) or 1), 0, 1), 0).astype(np.float32)
