"""The colour bar of a map."""

from typing import Any

import napari

from napari_medgpu.plugin.layers import colours
from napari_medgpu.plugin.layers.pacing import let_window_draw
from napari_medgpu.plugin.napari_private import guard_canvases

_WANTED_KEY = "medgpu colour bar"


def add_colour_bar(layer: Any) -> None:
    guard_canvases()
    # A colour bar takes napari as long to make as its layer, so a hidden layer gets one when it is first seen.
    layer.colorbar.update({"visible": layer.visible, "size": (10, 80), "font_size": 8, "position": "bottom_right"})
    if not layer.visible:
        layer.events.visible.connect(_reveal)
    layer.contrast_limits_range = layer.contrast_limits  # not an earlier run's
    layer.events.contrast_limits.connect(colours.hold_threshold)
    layer.events.gamma.connect(colours.hold_threshold)
    let_window_draw()


def add_on_arrival(metadata: dict[str, Any]) -> None:
    """For a reader, which hands napari a layer's settings and never sees the layer."""
    metadata[_WANTED_KEY] = True
    if (viewer := napari.current_viewer()) is not None:
        viewer.layers.events.inserted.connect(_arrived)


def _arrived(event: Any) -> None:
    if event.value.metadata.pop(_WANTED_KEY, False):
        add_colour_bar(event.value)


def _reveal(event: Any) -> None:
    if (layer := event.source).visible:
        layer.events.visible.disconnect(_reveal)
        layer.colorbar.visible = True
