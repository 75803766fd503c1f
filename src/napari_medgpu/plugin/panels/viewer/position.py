"""The cursor's place in RAS millimetres, and going to one."""

import re

import numpy as np
from qtpy import QtWidgets
from qtpy.QtCore import Qt, Signal

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.peak_marker import show_index
from napari_medgpu.plugin.layers.space import crosshair_of
from napari_medgpu.plugin.panels.viewer.scene import Scene, index_within
from napari_medgpu.plugin.widgets.controls import button, row
from napari_medgpu.plugin.widgets.report import Report

_RING = "position"
_FARTHEST_MM = 1e6
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.ASCII)
_MINUSES = str.maketrans("\N{MINUS SIGN}\N{EN DASH}\N{EM DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-----")


def parse_point(text: str) -> tuple[float, ...]:
    """Three numbers as people type them or copy them from a paper, such as `x = -38, y = -22,5, z = 56 mm`."""
    plain = re.sub(r"[xyz]\s*[=:]?|mm|[()\[\]]", " ", text[:200].lower().translate(_MINUSES))
    plain = re.sub(r"([+-])\s+", r"\1", plain)
    for words in (re.split(r"[\s;,/]+", plain), re.split(r"[\s;/]+", re.sub(r",(?!\d)", " ", plain).replace(",", "."))):
        numbers = [word for word in words if word]
        if len(numbers) == 3 and all(map(_NUMBER.fullmatch, numbers)) and len(text) <= 200:
            return tuple(float(np.clip(float(word), -_FARTHEST_MM, _FARTHEST_MM)) for word in numbers)
    raise MedGPUError("Type x, y and z in mm, such as -38 -22 56.")


class Position(QtWidgets.QWidget):
    pointed = Signal(object)
    """With a point in RAS mm."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self.readout = QtWidgets.QLabel()
        self.entry = QtWidgets.QLineEdit()
        self.report = Report()
        self.readout.setTextFormat(Qt.TextFormat.PlainText)
        self.readout.setSizePolicy(QtWidgets.QSizePolicy.Policy.Ignored, QtWidgets.QSizePolicy.Policy.Fixed)
        self.readout.setToolTip("The cursor. x runs to the right, y to the front and z up. Voxels are as in the file.")
        self.entry.setPlaceholderText("x y z in mm")
        self.entry.returnPressed.connect(self.go)
        self.go_button = button("Go to", "Show and ring the voxel at these RAS coordinates.", self.go)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for widget in (self.readout, row(self.entry, self.go_button), self.report):
            column.addWidget(widget)
        self.report.hide()

    def follow_cursor(self) -> None:
        viewer = self._scene.viewer
        in_sight = self._scene.in_sight
        if not in_sight:
            self.readout.setText("No layer in sight has a\nknown place in the scanner.")
        elif viewer.dims.ndisplay == 3:  # where the cursor is a ray
            self._tell(crosshair_of(viewer).tolist())
        elif len(viewer.cursor.position) >= 3:
            self._tell((next(iter(in_sight.values())).world_to_ras @ [*viewer.cursor.position[-3:], 1])[:3].tolist())

    def go(self) -> None:
        try:
            point = parse_point(self.entry.text())
            holders = [
                (layer, index)
                for layer, place in self._scene.in_sight.items()
                if (index := index_within(place, point)) is not None
            ]
            if not holders:
                raise MedGPUError("No layer in sight reaches to {:g}, {:g}, {:g} mm.".format(*point))
        except MedGPUError as error:
            self.report.fail(str(error))
            self.report.show()
            return
        self.report.hide()
        layer, index = holders[0]
        show_index(index, layer, self._scene.viewer, _RING)

    def _tell(self, point: list[float]) -> None:
        layer, place = next(iter(self._scene.in_sight.items()))
        index = index_within(place, point)
        voxel = "outside" if index is None else "voxel {}, {}, {} of".format(*(0, *place.voxel_at(index))[:-4:-1])
        millimetres = "x {:.1f}    y {:.1f}    z {:.1f}  mm".format(*(np.round(point, 1) + 0.0))
        self.readout.setText(f"{millimetres}\n{voxel} {layer.name}")
        self.pointed.emit(point)
