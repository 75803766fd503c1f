"""The planes that napari's canvas does not show, in a dock beneath it."""

from typing import Any

from napari.components import ViewerModel
from qtpy import QtWidgets
from qtpy.compat import isalive
from qtpy.QtCore import QSize, Qt, QTimer

from napari_medgpu.plugin.layers import orientation
from napari_medgpu.plugin.panels.viewer.pane import Pane
from napari_medgpu.plugin.panels.viewer.readout import Reading
from napari_medgpu.plugin.panels.viewer.scene import Scene

_REDRAWS = {"colormap", "contrast_limits", "gamma", "interpolation2d", "contour", "show_selected_label", "paint"}
_REDRAWS |= {"selected_label", "labels_update"}
_REPAINTS = {"opacity", "blending"}
_SHARE = 0.38  # of the window's height
_CORNERS = {
    Qt.Corner.BottomLeftCorner: Qt.DockWidgetArea.LeftDockWidgetArea,
    Qt.Corner.BottomRightCorner: Qt.DockWidgetArea.RightDockWidgetArea,
}


class Planes(QtWidgets.QWidget):
    """Two planes while the canvas shows the third, and all three while it shows the 3D view."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self._sliced_at: dict[object, tuple[float, ...]] = {}
        self.panes = {name: Pane(scene, name) for name in reversed(orientation.PLANES)}
        self.summary = QtWidgets.QLabel()
        self.summary.setTextFormat(Qt.TextFormat.PlainText)
        self.summary.setSizePolicy(QtWidgets.QSizePolicy.Policy.Ignored, QtWidgets.QSizePolicy.Policy.Fixed)
        panes = QtWidgets.QHBoxLayout()
        panes.setSpacing(3)
        for pane in self.panes.values():
            panes.addWidget(pane, 1)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(2)
        column.addLayout(panes, 1)
        column.addWidget(self.summary)
        self.setSizePolicy(QtWidgets.QSizePolicy.Policy.Expanding, QtWidgets.QSizePolicy.Policy.Expanding)

    def sizeHint(self) -> QSize:
        return QSize(600, 300)

    def refresh(self) -> None:
        self._sliced_at.clear()
        for pane in self.panes.values():
            pane.forget()

    def follow_view(self, *, neurological: bool, letters: bool) -> None:
        for name, pane in self.panes.items():
            pane.is_neurological = neurological
            pane.has_letters = letters
            pane.setVisible(name != orientation.plane_in_view(self._scene.viewer))
            pane.update()

    def follow_crosshair(self, readings: list[Reading]) -> None:
        """The summary is for when another panel's tab covers the Viewer panel's table."""
        self.summary.setText("   |   ".join(f"{reading.layer}: {reading.text}" for reading in readings))
        for pane in self.panes.values():
            pane.update()

    def note(self, event: Any) -> None:
        """Take an event of the layer list."""
        if event.type in _REDRAWS or (event.type == "set_data" and self._is_edit(event.sources[0])):
            for pane in self.panes.values():
                pane.forget(event.sources[0])
        elif event.type in _REPAINTS:
            self.update()

    def _is_edit(self, layer: Any) -> bool:
        """Undo and `refresh` have no event of their own: they slice a layer again though the point has not moved."""
        before = self._sliced_at.get(layer.unique_id)
        self._sliced_at[layer.unique_id] = point = self._scene.viewer.dims.point
        return before in (None, point)


class PlanesDock:
    """Their place in the window: as wide as the canvas, so that the layer list and the panels keep their height."""

    def __init__(self, planes: Planes, viewer: ViewerModel) -> None:
        self._planes = planes
        self._viewer: Any = viewer
        self._dock: Any = None
        self._corners: dict[Qt.Corner, Qt.DockWidgetArea] = {}
        self._fitting = QTimer(planes)
        self._fitting.setSingleShot(True)
        self._fitting.timeout.connect(self._fit_canvas)

    def show(self, *, wanted: bool) -> None:
        if self._dock is None and wanted and hasattr(self._viewer, "window"):
            self._open()
            self._fitting.start(0)
        elif self._dock is not None and self._dock.isHidden() == wanted:
            self._dock.setVisible(wanted)
            self._fitting.start(0)

    def close(self) -> None:
        if self._dock is not None and isalive(self._dock):
            self._fitting.stop()
            for corner, area in self._corners.items():
                self._dock.parentWidget().setCorner(corner, area)
            self._viewer.window.remove_dock_widget(self._dock)
        self._dock = None

    def _open(self) -> None:
        self._dock = dock = self._viewer.window.add_dock_widget(self._planes, name="Planes", area="bottom")
        dock.setFeatures(QtWidgets.QDockWidget.DockWidgetFeature.NoDockWidgetFeatures)
        dock.setTitleBarWidget(QtWidgets.QWidget())
        window = dock.parentWidget()
        for corner, area in _CORNERS.items():
            self._corners[corner] = window.corner(corner)
            window.setCorner(corner, area)
        window.resizeDocks([dock], [round(_SHARE * window.height())], Qt.Orientation.Vertical)

    def _fit_canvas(self) -> None:
        if self._viewer.dims.ndisplay == 2:
            self._viewer.fit_to_view()
