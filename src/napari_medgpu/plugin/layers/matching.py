"""Resample to match: a copy of a layer on another layer's grid."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_medgpu.compute import ProgressCallback, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters import resample
from napari_medgpu.io.images import as_labels
from napari_medgpu.plugin.layers import colours
from napari_medgpu.plugin.layers.colour_bar import add_colour_bar
from napari_medgpu.plugin.layers.from_layers import VECTORS_KEY, from_layer, locate
from napari_medgpu.plugin.layers.layer_data import LayerData, colour_data, placed_layer
from napari_medgpu.plugin.layers.placement import KIND_KEY, Placement

_COPY_KEY = "medgpu copy of"
_LOOK = ("contrast_limits", "colormap", "gamma", "interpolation2d", "interpolation3d")


def resampler(layer: Layer, place: Placement) -> Callable[[ProgressCallback | None], LayerData]:
    """The work that gives a copy of `layer` on the grid of `place`. It touches no layer, so any thread may do it."""
    volume = from_layer(layer)
    own = locate(layer)[1]
    grid = place.scan.with_data(np.broadcast_to(False, place.shape[-3:]))
    is_labels = isinstance(layer, Labels)
    is_colour = getattr(layer, "rgb", False)
    is_map = layer.metadata.get(KIND_KEY, "image") != "image"
    channels = own.to_volume(np.moveaxis(np.asarray(layer.data), -1, 0)) if is_colour else None
    look = {name: getattr(layer, name) for name in ("opacity", "blending", *(("features",) if is_labels else _LOOK))}
    if is_labels:
        look["colormap"] = layer.colormap
    metadata = {key: layer.metadata[key] for key in (KIND_KEY, "description", "unit") if key in layer.metadata}
    metadata[_COPY_KEY] = layer.unique_id
    if not is_labels and (threshold := colours.threshold_of(layer)) is not None:
        look["colormap"], metadata[colours.THRESHOLD_KEY] = colours.own_copy(layer.colormap, threshold)
    name = f"{layer.name} on {place.scan.name}"
    has_vectors = VECTORS_KEY in layer.metadata

    def work(progress: ProgressCallback | None) -> LayerData:
        def onto_grid(source: Volume, **options: Any) -> Volume:
            return replace(resample(source, grid, progress=progress, **options), name=name, filtered=None)

        if channels is not None:
            new = colour_data(onto_grid(channels, interpolation="nearest"), place)
            if has_vectors:
                new.settings["metadata"][VECTORS_KEY] = place.to_layer(onto_grid(volume, interpolation="nearest").data)
        elif is_labels:
            new = placed_layer(onto_grid(as_labels(volume), lazy=volume.ndim == 4), place, "labels")
        else:
            if place.holds(volume):
                moved = replace(volume, name=name)
            elif is_map:  # interpolating would give values that were never tested, and a p of 0 is no blank
                outside = np.nan if volume.data.dtype.kind == "f" else 0
                moved = onto_grid(volume, interpolation="nearest", outside=outside, lazy=volume.ndim == 4)
            else:
                darkest = float(colours.sampled_values(volume).min(initial=0))
                moved = onto_grid(volume, interpolation="linear", outside=darkest, lazy=volume.ndim == 4)
                _ = to_host(moved.data[0])  # so that the window does not wait for the compiler
            new = placed_layer(moved, place, "image", rgb=False)
        new.settings.update(look)
        new.settings["metadata"].update(metadata)
        return new

    return work


def add_copy(new: LayerData, layer: Layer, target: Layer, viewer: ViewerModel) -> Layer:
    """Show the copy in place of `layer`, which stays in the list."""
    copy = Layer.create(*new)
    if not isinstance(layer, Labels) and layer.colorbar.visible:
        add_colour_bar(copy)
    layer.visible = False
    viewer.add_layer(copy)  # napari's list complains of an insertion that changes the sliders
    is_opaque = isinstance(target, Image) and KIND_KEY not in target.metadata
    beneath = max(viewer.layers.index(other) for other in ([layer, target] if is_opaque else [layer]))
    viewer.layers.move(viewer.layers.index(copy), beneath + 1)
    viewer.layers.selection.active = copy
    return copy


def original_of(layer: Layer, viewer: ViewerModel) -> Layer:
    """The layer that this is a copy of, while that is open; otherwise the layer itself."""
    origin = layer.metadata.get(_COPY_KEY)
    return next((other for other in viewer.layers if other.unique_id == origin), layer)
