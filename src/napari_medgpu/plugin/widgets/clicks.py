"""Clicks on the canvas that are neither a drag nor an edit."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from qtpy.QtWidgets import QWidget

from napari_medgpu.plugin.widgets.controls import when_destroyed

_DRAG = 4  # pixels by which a click may slip


def on_click(viewer: ViewerModel, widget: QWidget, method: Callable[[Sequence[float]], None]) -> None:
    """Call a method of `widget` with the place in napari's world of each click in a 2D view, while the widget lasts."""
    owner = weakref.WeakMethod(method)  # napari's viewer outlives a panel, so its callback must not keep one alive

    def clicked(viewer: ViewerModel, event: Any) -> Iterator[None]:
        position = event.position
        start = np.array(event.pos)
        moved = 0.0
        is_editing = getattr(viewer.layers.selection.active, "mode", "pan_zoom") != "pan_zoom"
        if event.button != 1 or is_editing or viewer.dims.ndisplay != 2:
            return
        yield
        while event.type == "mouse_move":
            moved = max(moved, np.abs(np.array(event.pos) - start).max())
            yield
        if moved <= _DRAG and (act := owner()) is not None:
            act(position)

    viewer.mouse_drag_callbacks.append(clicked)
    when_destroyed(widget, viewer.mouse_drag_callbacks.remove, clicked)
