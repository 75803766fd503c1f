"""The real-time panel's inputs."""

import os
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.fields import (
    Folder,
    Lines,
    plain_option,
)
from napari_medgpu.plugin.forms.layer_fields import Mask, Scan, offer
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers.run_history import likeness_to_a_run
from napari_medgpu.plugin.widgets.controls import button, column, row

OF_A_FOLDER = ("series", "pattern", "first", "timeout")


class Source(Scan):
    """An export folder, or an open run to replay."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self.folder = Folder()
        self.folder.build(plain_option("The scanner's export folder", self.tip, "the scanner's export folder"), viewer)
        self._folder_row = self.folder.native()
        self._layers = viewer.layers
        box = widgets.ComboBox()
        box.native.activated.connect(lambda _: self.set(box.value))
        box.native.currentIndexChanged.connect(lambda place: self._folder_row.setHidden(place > 0))
        return box

    def native(self) -> QWidget:
        return column(self.widget.native, self._folder_row)

    def set(self, value: Any) -> None:
        if isinstance(value, str | os.PathLike):
            self.folder.set(value)
            value = None
        self.widget.native.setCurrentIndex([None, *self._runs()].index(value))
        self._is_picked = True

    def refresh(self) -> None:
        runs = self._runs()
        chosen = self.widget.value
        if chosen not in runs:
            chosen = None if self._is_picked or self.folder.path() else max(runs, key=likeness_to_a_run, default=None)
        offer(self.widget, [("watch a folder", None), *((f"replay {run.name}", run) for run in runs)], chosen)

    def _runs(self) -> list[Image]:
        return [layer for layer in self._layers if isinstance(layer, Image) and likeness_to_a_run(layer)]

    def layers(self) -> list[Image]:
        return [] if self.widget.value is None else [self.widget.value]

    def value(self, scan: Layer | None) -> Any:
        if self.layers():
            return super().value(scan)
        if not self.folder.path():
            raise MedGPUError("Choose the folder that the scanner writes to, or open a run to replay.")
        return self.folder.path()

    def code(self, scan: Layer | None) -> Code:
        return super().code(scan) if self.layers() else repr(self.value(scan))


class Region(Mask):
    def native(self) -> QWidget:
        self.paint = button("Paint", "Make a Labels layer on the scan, and take up the brush.", lambda: None)
        self.paint.setFixedWidth(52)
        return row(self.widget.native, self.paint)

    def refresh(self) -> None:
        layers = [layer for layer in self._layers if isinstance(layer, Labels)]
        chosen = self.widget.value if self.widget.value in layers else None
        offer(self.widget, [("none", None), *((layer.name, layer) for layer in layers)], chosen)

    def value(self, scan: Layer | None) -> Any:
        return super().value(None)  # it may have been painted on another scan

    def code(self, scan: Layer | None) -> Code:
        return super().code(None)


class ShortLines(Lines):
    lines = 1
