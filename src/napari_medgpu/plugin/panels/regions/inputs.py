"""The field for the regions: labels, an atlas, spheres or a saved result's clusters."""

from pathlib import Path
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from qtpy.QtWidgets import QFileDialog, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.atlas_field import AtlasField
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.from_layers import from_layer
from napari_medgpu.plugin.layers.placement import METADATA_KEY
from napari_medgpu.plugin.widgets.controls import button, column, row
from napari_medgpu.regions.options import COORDINATES

SPHERES = "spheres"

_FROM_RESULT = object()


class Regions(AtlasField):
    """Until the user chooses, it is the selected Labels layer, or else the topmost."""

    _is_picked = False

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        box = super()._make(default, viewer)
        self._viewer = viewer
        self._words = {None: "choose…", SPHERES: "spheres"}
        self._asking[_FROM_RESULT] = "A saved result's clusters…", self._ask_for_result
        self.centres = widgets.LineEdit(tooltip="Each sphere's x, y and z in mm, with semicolons between the spheres.")
        self.centres.native.setPlaceholderText("-42, 20, 8; 42, 20, 8")
        self.here_button = button("+", "Add a sphere at the crosshair.", self._add_crosshair)
        self.here_button.setFixedWidth(28)
        self._spheres = row(self.centres.native, self.here_button)
        self._spheres.hide()
        return box

    def native(self) -> QWidget:
        return column(self.widget.native, self._spheres)

    def set(self, value: Any) -> None:
        """As for an atlas, or the text of spheres' centres."""
        if isinstance(value, str) and COORDINATES.fullmatch(value):
            self.centres.value = value
            value = SPHERES
        self._is_picked = True
        super().set(value)
        self._spheres.setVisible(value == SPHERES)

    def refresh(self) -> None:
        super().refresh()
        if not self._is_picked or self.chosen() is None:
            layers = (self._layers.selection.active, *reversed(self._layers))
            self._offer(next((layer for layer in layers if isinstance(layer, Labels)), None))

    def value(self, scan: Layer | None) -> Any:
        if (chosen := self.chosen()) is None:
            raise MedGPUError("No regions are chosen. Choose an atlas or spheres, or paint them in a Labels layer.")
        if chosen == SPHERES:
            if not COORDINATES.fullmatch(text := self.centres.value.replace("\N{MINUS SIGN}", "-").strip()):
                raise MedGPUError("Give each sphere's x, y and z in mm, as in -42, 20, 8; 42, 20, 8.")
            return text
        if isinstance(chosen, Layer) and METADATA_KEY in chosen.metadata:
            return from_layer(chosen)
        return super().value(scan)

    def code(self, scan: Layer | None) -> Code:
        return super().code(scan) if isinstance(self.chosen(), Layer) else repr(self.value(scan))

    def exported(self) -> Any:
        return self.chosen() if isinstance(self.chosen(), Layer) else self.value(None)

    def _add_crosshair(self) -> None:
        centre = ", ".join(f"{round(mm, 1):zg}" for mm in space.crosshair_of(self._viewer))
        self.centres.value = "; ".join(filter(None, [self.centres.value.strip(" ;"), centre]))

    def _ask_for_file(self) -> str:
        return QFileDialog.getOpenFileName(self.widget.native, "Labels, FSL's XML file, or a table of spheres")[0]

    def _ask_for_result(self) -> Path | None:
        folder = QFileDialog.getExistingDirectory(self.widget.native, "A result's folder, or that of one contrast")
        return Path(folder) if folder else None
