"""Showing the Viewer panel's three planes from any other panel."""

from typing import Any

from qtpy.QtWidgets import QWidget

from napari_medgpu.plugin.layers.saved import PLUGIN


def are_planes_shown(viewer: Any) -> bool:
    return (panel := _viewer_panel(viewer)) is not None and panel.three_planes.isChecked()


def show_planes(viewer: Any, asking: QWidget, *, wanted: bool = True) -> None:
    """The Viewer panel draws them. If it has to be opened, it stays behind the panel that is `asking`."""
    if (panel := _viewer_panel(viewer)) is None:
        if not wanted or not hasattr(viewer, "window"):
            return
        panel = viewer.window.add_plugin_dock_widget(PLUGIN, "Viewer")[1]
        panel.stays_behind = asking
    panel.three_planes.setChecked(wanted)


def _viewer_panel(viewer: Any) -> Any:
    docked = viewer.window.dock_widgets.values() if hasattr(viewer, "window") else ()
    return next((widget for widget in docked if hasattr(widget, "three_planes")), None)
