"""A map of directions as the lines of a Vectors layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.plugin.layers.placement import BESIDE_KEY, KIND_KEY, Placement

DIRECTION_KEY = "medgpu direction"
"""In the metadata of the lines: the map that they show."""

_LEAST_WEIGHT = 0.05  # below this share an axis is noise
_FULL_WEIGHT = 0.3
_LONGEST = 0.98  # of the shortest voxel edge. napari slices by a line's start, which must stay within its own voxel.


def lines(direction: Volume, weight: Volume | None, placement: Placement) -> tuple[np.ndarray, dict[str, Any]]:
    """A layer's data and settings: a line through each voxel, coloured by its RAS axis, and longer if weightier."""
    vectors = placement.to_layer(to_host(direction.data))
    shown = np.isfinite(vectors).all(axis=0) & vectors.any(axis=0)
    share = np.ones(shown.shape, np.float32)
    if weight is not None:
        share = np.nan_to_num(placement.to_layer(to_host(weight.data)))
        share = share / max(float(share.max()), 1)  # a weight that is no fraction is measured by its largest value
    shown &= share >= _LEAST_WEIGHT
    axes = vectors[:, shown].T
    length_mm = _LONGEST * direction.spacing_mm.min() * np.sqrt(np.minimum(share[shown] / _FULL_WEIGHT, 1))
    steps = placement.steps_along(axes) * length_mm[:, None]
    colours = np.ones((len(axes), 4), np.float32)
    colours[:, :3] = np.abs(axes) / np.abs(axes).max(axis=1, keepdims=True)
    return np.stack([np.argwhere(shown) - steps / 2, steps], axis=1), {
        "edge_color": colours if len(axes) else "white",
        "edge_width": 0.16,
        "vector_style": "line",
        "opacity": 1.0,
        "metadata": {DIRECTION_KEY: direction, BESIDE_KEY: placement, KIND_KEY: "direction"},
        **replace(placement.geometry, frames=None).settings(),
    }
