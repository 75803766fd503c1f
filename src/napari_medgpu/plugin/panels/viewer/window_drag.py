"""Window and level by dragging with the right button."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image

_PIXELS = 200  # that double the width, or move the level by one width
_MOST_DOUBLINGS = 10


class WindowDrag:
    """To the right widens the window. Down raises the level, which darkens the image."""

    def __init__(self, viewer: ViewerModel, start: Sequence[float] | np.ndarray) -> None:
        images = [layer for layer in viewer.layers if isinstance(layer, Image) and layer.visible and not layer.rgb]
        active = viewer.layers.selection.active
        self._layer = active if active in images else next(reversed(images), None)
        self._start = np.array(start)
        self._limits = (0, 1) if self._layer is None else tuple(self._layer.contrast_limits)

    def move_to(self, pixel: Sequence[float] | np.ndarray) -> None:
        right, down = (pixel - self._start) / _PIXELS
        if self._layer is None or not (right or down):
            return
        low, high = self._limits
        width = (high - low) * 2 ** np.clip(right, -_MOST_DOUBLINGS, _MOST_DOUBLINGS)
        if low == -high:  # 0 must stay between the two signs' colours
            self._layer.contrast_limits = -width / 2, width / 2
        else:
            level = (low + high) / 2 + down * (high - low)
            self._layer.contrast_limits = level - width / 2, level + width / 2


def drag_on_canvas(viewer: ViewerModel, event: Any) -> Iterator[None]:
    """One of a viewer's `mouse_drag_callbacks`."""
    is_editing = getattr(viewer.layers.selection.active, "mode", "pan_zoom") != "pan_zoom"
    if event.button != 2 or is_editing or viewer.dims.ndisplay != 2:
        return
    drag = WindowDrag(viewer, event.pos)
    camera = viewer.scene.camera
    was_panning = camera.mouse_pan
    camera.mouse_pan = False  # or the same drag would zoom
    try:
        yield
        while event.type == "mouse_move":
            drag.move_to(event.pos)
            yield
    finally:
        camera.mouse_pan = was_panning
