"""The Viewer panel: what a medical viewer has and napari lacks."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy import QtGui, QtWidgets
from qtpy.QtCore import QSignalBlocker, QTimer

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.docked import Docked
from napari_medgpu.plugin.layers import orientation, space
from napari_medgpu.plugin.layers.figure_options import top_layer_in_view
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.layer_data import placed_layer
from napari_medgpu.plugin.layers.placement import AXIS_LABELS
from napari_medgpu.plugin.panels.viewer import default_reader
from napari_medgpu.plugin.panels.viewer.atlas import Atlas
from napari_medgpu.plugin.panels.viewer.axes import Axes
from napari_medgpu.plugin.panels.viewer.contrast import Contrast
from napari_medgpu.plugin.panels.viewer.crosshair import Crosshair
from napari_medgpu.plugin.panels.viewer.header import header_text
from napari_medgpu.plugin.panels.viewer.match import Match
from napari_medgpu.plugin.panels.viewer.planes import Planes, PlanesDock
from napari_medgpu.plugin.panels.viewer.position import Position
from napari_medgpu.plugin.panels.viewer.readout import Readout
from napari_medgpu.plugin.panels.viewer.scene import Scene
from napari_medgpu.plugin.panels.viewer.time_course import TimeCourse
from napari_medgpu.plugin.panels.viewer.window_drag import drag_on_canvas
from napari_medgpu.plugin.widgets.clicks import on_click
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row
from napari_medgpu.plugin.widgets.figure_dialog import FigureDialog, open_figure
from napari_medgpu.plugin.widgets.report import Report

_CONVENTIONS = ("Radiological (R on left)", "Neurological (R on right)")
_READER = {False: "Make MedGPU the default reader", True: "Stop being the default reader"}


class ViewerPanel(Docked):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__()
        self.viewer = viewer = unwrapped(napari_viewer)
        self._is_open = True
        self._scene = scene = Scene(viewer, self)
        self.position = Position(scene)
        self.time_course = TimeCourse(scene)
        self.contrast = Contrast(scene)
        self.match = Match(scene)
        self.axes = Axes(scene)
        self.readout = Readout()
        self.atlas = Atlas(scene)
        self.other_planes = Planes(scene)
        self._planes_dock = PlanesDock(self.other_planes, viewer)
        self._crosshair = Crosshair(scene)
        self._reading = QTimer(self)
        self._reading.setSingleShot(True)
        self._reading.timeout.connect(self.read_crosshair)
        self._lay_out()
        self.position.pointed.connect(self.time_course.point_at)
        scene.changed.connect(self.refresh)
        for emitter, method in self._connections():
            emitter.connect(method)
        on_click(viewer, self, self._clicked)
        viewer.mouse_drag_callbacks.append(drag_on_canvas)
        self.refresh()

    def refresh(self) -> None:
        if not self._is_open:
            return
        for part in (self.match, self.contrast, self.time_course, self.axes, self.atlas, self.other_planes):
            part.refresh()
        self._follow_view()
        layer = self._selected()
        self.selected.tell("Select one image or labels layer." if layer is None else f"Selected: {layer.name}")
        for item in (self.mask_button, self.header_button):
            item.setEnabled(layer is not None)
        self.header.setVisible(self.header_button.isChecked() and layer is not None)
        if self.header_button.isChecked() and layer is not None:
            self.header.setPlainText(header_text(layer))
        self.reader_button.setText(_READER[default_reader.is_default()])

    def new_mask(self) -> None:
        """An empty Labels layer on the selected layer's grid, ready to paint."""
        if (layer := self._selected()) is None:
            return
        try:
            volume, place = locate(layer)
        except MedGPUError as error:
            self.selected.fail(str(error))
            return
        empty = volume.map_of(np.zeros(volume.grid_shape, np.uint8), f"{layer.name} mask")
        self.viewer.add_layer(Layer.create(*placed_layer(empty, place, "labels"))).mode = "paint"

    def make_figure(self) -> FigureDialog | None:
        try:
            return open_figure(top_layer_in_view(self.viewer), self)
        except MedGPUError as error:
            self.selected.fail(str(error))
            return None

    def _leave(self) -> None:
        """Letters that nothing keeps up to date must go with the panel."""
        if getattr(self, "_is_open", False):
            self._is_open = False
            for emitter, method in self._connections():
                emitter.disconnect(method)
            self.match.cancel()
            self._scene.forget()
            self._crosshair.close()
            self.viewer.mouse_drag_callbacks.remove(drag_on_canvas)
            self.other_planes.refresh()
            self._planes_dock.close()
            self.atlas.cancel()
            orientation.show_letters(self.viewer)

    def _settle(self) -> None:
        self._dock_planes()

    def _dock_planes(self) -> None:
        wanted = self.three_planes.isChecked() and bool(self._scene.placed) and not self.viewer.canvas.grid.enabled
        self._planes_dock.show(wanted=wanted and self.parent() is not None)

    def _connections(self) -> list[tuple[Any, Callable[..., None]]]:
        viewer = self.viewer
        dims = self.viewer.dims.events
        camera = self.viewer.scene.camera.events
        return [
            (viewer.layers.events, self._scene.note),
            (viewer.layers.selection.events.active, self._scene.note),
            (viewer.cursor.events.position, self.position.follow_cursor),
            (viewer.layers.events, self.other_planes.note),
            (viewer.layers.events, self._note_edit),
            (viewer.canvas.grid.events.enabled, self._follow_view),
            (viewer.events.theme, self.other_planes.refresh),
            (viewer.events.theme, self._follow_view),
            (dims.point, self._follow_crosshair),
            (dims.point, self.time_course.follow_frame),
            (dims.order, self._follow_roll),
            (dims.ndisplay, self._follow_roll),
            (camera.orientation, self._follow_view),
            (camera.angles, self._show_letters),
        ]

    def _lay_out(self) -> None:
        self.planes = {
            name: button(name, f"Show {name.lower()} slices.", self._show_plane) for name in orientation.PLANES
        }
        for item in self.planes.values():
            item.setCheckable(True)
        self.convention = keep_narrow(QtWidgets.QComboBox())
        self.convention.addItems(_CONVENTIONS)
        self.convention.setSizePolicy(QtWidgets.QSizePolicy.Policy.Expanding, QtWidgets.QSizePolicy.Policy.Fixed)
        self.convention.setToolTip("The side of the screen on which the patient's right is shown.")
        self.convention.setCurrentIndex(orientation.convention_is_neurological(self.viewer))
        self.convention.currentIndexChanged.connect(self._set_convention)
        self.letters = _switch("Letters", "R, L, A, P, S and I at the edges of the canvas.", self._show_letters)
        self.three_planes = _switch("Three planes", "Show the other planes beneath the canvas.", self._follow_view)
        self.has_crosshair = _switch("Crosshair", "Draw it on the canvas. A click moves it.", self._follow_crosshair)
        self.in_3d = button("3D", "Show the 3D view on the canvas, above all three planes.", self._switch_3d)
        self.in_3d.setCheckable(True)
        self.orientation_warning = Report()
        self.selected = Report()
        self.mask_button = button("New 3D mask", "Add a layer to paint on the selected layer's grid.", self.new_mask)
        self.header_button = button("Header", "Show the selected layer's size, timing and affine.", self.refresh)
        self.header_button.setCheckable(True)
        self.figure_button = button("Figure…", "Draw the top layer over what lies beneath it.", self.make_figure)
        self.header = QtWidgets.QPlainTextEdit()
        self.header.setReadOnly(True)
        self.header.setFixedHeight(190)
        family = QtGui.QFontDatabase.systemFont(QtGui.QFontDatabase.SystemFont.FixedFont).family()
        self.header.setStyleSheet(f"font-family: '{family}', monospace")
        tip = "Whether napari opens a dropped .nii or other medical file with this plugin, without asking."
        self.reader_button = button("", tip, self._switch_reader)

        groups = (
            (
                row(*self.planes.values(), self.in_3d),
                row(self.three_planes, self.has_crosshair, self.letters),
                self.convention,
                self.axes,
                self.orientation_warning,
            ),
            (self.position, self.time_course),
            (self.readout, self.atlas),
            (self.selected, self.contrast, row(self.mask_button, self.header_button, self.figure_button), self.header),
            (self.match,),
        )
        content = QtWidgets.QWidget()
        layout = QtWidgets.QVBoxLayout(content)
        for group in groups:
            for widget in group:
                layout.addWidget(widget)
            layout.addSpacing(6)
        layout.addStretch()
        layout.addWidget(self.reader_button)
        self.setWidget(content)

    def _selected(self) -> Layer | None:
        layer = self.viewer.layers.selection.active
        return layer if isinstance(layer, Image | Labels) else None

    def _show_plane(self) -> None:
        name = next(name for name, item in self.planes.items() if item is self.sender())
        orientation.show_plane(self.viewer, name, neurological=bool(self.convention.currentIndex()))
        self._follow_view()

    def _switch_3d(self) -> None:
        self.viewer.dims.ndisplay = 3 if self.in_3d.isChecked() else 2

    def _clicked(self, position: Sequence[float]) -> None:
        if self._is_open and self._scene.in_sight:
            space.move_to(self.viewer, position)

    def _follow_crosshair(self) -> None:
        self._crosshair.draw(wanted=self.has_crosshair.isChecked())
        self._reading.start(0)  # once, and not while napari is changing its layers

    def _note_edit(self, event: Any) -> None:
        if event.type in ("set_data", "labels_update"):
            self._reading.start(0)

    def read_crosshair(self) -> None:
        if self._is_open:
            self.readout.refresh(self._scene)
            self.other_planes.follow_crosshair(self.readout.readings)

    def _set_convention(self) -> None:
        orientation.set_convention(self.viewer, neurological=bool(self.convention.currentIndex()))
        self._show_letters()  # a sagittal canvas does not change, but the other planes do

    def _follow_roll(self) -> None:
        if self._scene.placed or self.convention.currentIndex():
            self._set_convention()
        self._follow_view()

    def _follow_view(self) -> None:
        for name, item in self.planes.items():
            item.setEnabled(self.viewer.dims.ndim >= 3)
            item.setChecked(name == orientation.plane_in_view(self.viewer))
        if (neurological := orientation.is_neurological(self.viewer)) is not None:
            with QSignalBlocker(self.convention):
                self.convention.setCurrentIndex(neurological)
        self._show_letters()
        self.in_3d.setChecked(self.viewer.dims.ndisplay == 3)
        self.position.follow_cursor()
        self._follow_crosshair()
        self._dock_planes()

    def _show_letters(self) -> None:
        """Wrong letters are worse than none, so some layer in sight must know its right from its left."""
        placed = self._scene.placed
        seen = [layer for layer in self.viewer.layers if layer.visible]
        images = [layer for layer in seen if isinstance(layer, Image | Labels)]
        unknown = [layer for layer in images if layer not in placed or not placed[layer].scan.header.has_orientation]
        is_known = len(unknown) < len(images) or (not images and any(x.axis_labels[-3:] == AXIS_LABELS for x in seen))
        self.orientation_warning.warn(f"Nothing is known of left and right in {unknown[0].name}." if unknown else None)
        has_letters = self.letters.isChecked() and is_known
        self.other_planes.follow_view(neurological=bool(self.convention.currentIndex()), letters=has_letters)
        if has_letters:
            orientation.show_letters(self.viewer, orientation.edge_letters(self.viewer))
        else:
            orientation.show_letters(self.viewer)

    def _switch_reader(self) -> None:
        default_reader.set_default(not default_reader.is_default())
        self.refresh()


def _switch(text: str, tip: str, action: Callable[[], None]) -> QtWidgets.QCheckBox:
    made = QtWidgets.QCheckBox(text)
    made.setToolTip(tip)
    made.setChecked(True)
    made.toggled.connect(action)
    return made
