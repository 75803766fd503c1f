"""The Viewer panel: what a medical viewer has and napari lacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy import QtGui, QtWidgets
from qtpy.QtCore import QSignalBlocker

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.docked import Docked
from napari_medgpu.plugin.layers import alignment
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.layer_data import placed_layer
from napari_medgpu.plugin.layers.placement import AXIS_LABELS
from napari_medgpu.plugin.panels.viewer import default_reader, orientation
from napari_medgpu.plugin.panels.viewer.contrast import Contrast
from napari_medgpu.plugin.panels.viewer.header import header_text
from napari_medgpu.plugin.panels.viewer.match import Match
from napari_medgpu.plugin.panels.viewer.position import Position
from napari_medgpu.plugin.panels.viewer.scene import Scene
from napari_medgpu.plugin.panels.viewer.time_course import TimeCourse
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row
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
        self._lay_out()
        self.position.pointed.connect(self.time_course.point_at)
        scene.changed.connect(self.refresh)
        for emitter, method in self._connections():
            emitter.connect(method)
        alignment.watch(viewer)
        self.refresh()

    def refresh(self) -> None:
        if not self._is_open:
            return
        for part in (self.match, self.contrast, self.time_course):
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

    def _leave(self) -> None:
        """Letters that nothing keeps up to date must go with the panel."""
        if getattr(self, "_is_open", False):
            self._is_open = False
            for emitter, method in self._connections():
                emitter.disconnect(method)
            self.match.cancel()
            self._scene.forget()
            orientation.show_letters(self.viewer)

    def _connections(self) -> list[tuple[Any, Callable[..., None]]]:
        viewer = self.viewer
        dims = self.viewer.dims.events
        camera = self.viewer.scene.camera.events
        return [
            (viewer.layers.events, self._scene.note),
            (viewer.layers.selection.events.active, self._scene.note),
            (viewer.cursor.events.position, self.position.follow_cursor),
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
        self.convention.currentIndexChanged.connect(self._set_convention)
        self.letters = QtWidgets.QCheckBox("Letters")
        self.letters.setToolTip("R, L, A, P, S and I at the edges of the canvas.")
        self.letters.setChecked(True)
        self.letters.toggled.connect(self._show_letters)
        self.orientation_warning = Report()
        self.selected = Report()
        self.mask_button = button("New 3D mask", "Add a layer to paint on the selected layer's grid.", self.new_mask)
        self.header_button = button("Header", "Show the selected layer's size, timing and affine.", self.refresh)
        self.header_button.setCheckable(True)
        self.header = QtWidgets.QPlainTextEdit()
        self.header.setReadOnly(True)
        self.header.setFixedHeight(190)
        family = QtGui.QFontDatabase.systemFont(QtGui.QFontDatabase.SystemFont.FixedFont).family()
        self.header.setStyleSheet(f"font-family: '{family}', monospace")
        tip = "Whether napari opens a dropped .nii or other medical file with this plugin, without asking."
        self.reader_button = button("", tip, self._switch_reader)

        content = QtWidgets.QWidget()
        column = QtWidgets.QVBoxLayout(content)
        view = (row(*self.planes.values()), row(self.convention, self.letters), self.orientation_warning, self.position)
        selected = (self.selected, self.contrast, row(self.mask_button, self.header_button), self.header)
        for group in (view, (self.time_course,), (self.match,), selected):
            for widget in group:
                column.addWidget(widget)
            column.addSpacing(6)
        column.addStretch()
        column.addWidget(self.reader_button)
        self.setWidget(content)

    def _selected(self) -> Layer | None:
        layer = self.viewer.layers.selection.active
        return layer if isinstance(layer, Image | Labels) else None

    def _show_plane(self) -> None:
        name = next(name for name, item in self.planes.items() if item is self.sender())
        orientation.show_plane(self.viewer, name, neurological=bool(self.convention.currentIndex()))
        self._follow_view()

    def _set_convention(self) -> None:
        orientation.set_convention(self.viewer, neurological=bool(self.convention.currentIndex()))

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
        self.position.follow_cursor()

    def _show_letters(self) -> None:
        """Wrong letters are worse than none, so some layer in sight must know its right from its left."""
        placed = self._scene.placed
        seen = [layer for layer in self.viewer.layers if layer.visible]
        images = [layer for layer in seen if isinstance(layer, Image | Labels)]
        unknown = [layer for layer in images if layer not in placed or not placed[layer].scan.header.has_orientation]
        is_known = len(unknown) < len(images) or (not images and any(x.axis_labels[-3:] == AXIS_LABELS for x in seen))
        self.orientation_warning.warn(f"Nothing is known of left and right in {unknown[0].name}." if unknown else None)
        if self.letters.isChecked() and is_known:
            orientation.show_letters(self.viewer, orientation.edge_letters(self.viewer))
        else:
            orientation.show_letters(self.viewer)

    def _switch_reader(self) -> None:
        default_reader.set_default(not default_reader.is_default())
        self.refresh()
