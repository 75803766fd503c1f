"""Every use of napari's private API, so that a new napari can break only this module."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import napari
from napari.layers import Labels
from qtpy.compat import isalive

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


def forget_undo_history(layer: Labels) -> None:
    layer._reset_history()


@contextmanager
def one_scene_update(viewer: Any) -> Iterator[None]:
    """Rebuild the canvas's scene once at the end, and not after each change of the layers or the grid.

    The public `batched_update` would end with a collection of all garbage, which takes longer than it saves.
    """
    qt_viewer = getattr(getattr(viewer, "_window", None), "_qt_viewer", None)
    if qt_viewer is None or qt_viewer.canvas._pause_scene_graph:
        yield
        return
    qt_viewer.canvas._pause_scene_graph = True
    try:
        yield
    finally:
        qt_viewer.canvas._pause_scene_graph = False
        qt_viewer.canvas._update_scenegraph()


@contextmanager
def canvas_held_by_new_layers(viewer: napari.Viewer) -> Iterator[None]:
    """Once a layer is added, the canvas is not drawn again until the end."""
    canvas = viewer.window._qt_viewer.canvas.native

    def hold() -> None:
        canvas.setUpdatesEnabled(False)

    viewer.layers.events.inserting.connect(hold)
    try:
        yield
    finally:
        viewer.layers.events.inserting.disconnect(hold)
        if isalive(canvas):
            canvas.setUpdatesEnabled(True)


def guard_canvases() -> None:
    """Keep the open windows from crashing after a layer with a colour bar is deleted.

    After a removal napari calls `finish`, which runs the OpenGL commands that wait, in whatever context is current.
    If Qt has just painted a widget, that is Qt's own context: the wrong objects are deleted, and a later draw crashes.
    """
    for viewer in list(napari.Viewer._instances):
        qt_viewer = getattr(getattr(viewer, "_window", None), "_qt_viewer", None)  # none while it opens or closes
        if qt_viewer is not None and (canvas := qt_viewer.canvas._scene_canvas) not in _guarded:
            _guarded.add(canvas)
            _finish_in_own_context(canvas)


def _finish_in_own_context(canvas: Any) -> None:
    finish = canvas.context.finish

    def make_current_and_finish() -> None:
        canvas.set_current()
        finish()

    canvas.context.finish = make_current_and_finish
