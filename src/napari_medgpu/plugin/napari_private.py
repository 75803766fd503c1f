"""Every use of napari's private API, so that a new napari can break only this module."""

import weakref
from typing import Any

import napari
from napari.layers import Labels

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


def forget_undo_history(layer: Labels) -> None:
    layer._reset_history()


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
