"""The fields for the regions of tracking. Each is a layer: spheres, painted labels, or any image on any grid."""

import zlib
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer, Points
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QDoubleSpinBox, QSizePolicy, QWidget

from napari_medgpu.core.options import Option
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.images import as_labels
from napari_medgpu.plugin.forms.fields import Field
from napari_medgpu.plugin.forms.layer_fields import offer
from napari_medgpu.plugin.forms.script import Code, layer_code, list_code, worked_out
from napari_medgpu.plugin.layers.from_layers import from_layer, locate
from napari_medgpu.plugin.layers.layer_data import placed_layer
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.panels.tracts import spheres
from napari_medgpu.plugin.widgets.controls import button, column, row
from napari_medgpu.regions.spheres import LARGEST_RADIUS_MM

_MOST_ROWS = 4
_BUTTON_WIDTH = 28


class Region(Field):
    """Of labels that show only the selected one, only that counts.

    `placement` gives the grid for a new layer, which is called `noun`. Without a `colour` it takes no spheres.
    """

    def __init__(
        self, name: str, noun: str, colour: str | None, placement: Callable[[], Placement], fail: Callable[[str], None]
    ) -> None:
        super().__init__(name)
        self._noun = noun
        self._colour = colour
        self._placement = placement
        self._fail = fail

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._viewer = viewer
        self.sphere_button = button("○", "A new sphere at the crosshair. Drag it on the canvas.", self._add_sphere)
        self.paint_button = button("✎", "A new layer, to paint the region in.", self._add_labels)
        for own in (self.sphere_button, self.paint_button):
            own.setFixedWidth(_BUTTON_WIDTH)
        self.radius = QDoubleSpinBox()
        self.radius.setRange(0.1, LARGEST_RADIUS_MM)
        self.radius.setDecimals(1)
        self.radius.setSuffix(" mm")
        self.radius.setToolTip("The sphere's radius.")
        self.radius.setKeyboardTracking(False)
        self.radius.setButtonSymbols(QDoubleSpinBox.ButtonSymbols.NoButtons)
        self.radius.setStyleSheet("min-width: 52px; max-width: 52px; padding: 1px 4px")
        self.radius.valueChanged.connect(lambda mm: spheres.set_radius(self.widget.value, mm))
        box = widgets.ComboBox()
        box.native.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        box.native.currentIndexChanged.connect(self._follow_choice)
        self._row = row(box.native, self.sphere_button, self.paint_button, self.radius)
        return box

    def build(self, option: Option, viewer: ViewerModel) -> None:
        super().build(option, viewer)
        self.widget.native.setMinimumContentsLength(3)
        self.show_controls()

    def native(self) -> QWidget:
        return self._row

    def refresh(self) -> None:
        layers = [layer for layer in self._viewer.layers if self._takes(layer)]
        layers.sort(key=lambda layer: isinstance(layer, Image))
        choices = [(self.when_empty or "none", None), *((layer.name, layer) for layer in layers)]
        before = self.widget.value
        with QSignalBlocker(self.widget.native):
            offer(self.widget, choices, before if before in layers else None)
        self.show_controls()
        if self.widget.value is not before:
            self._follow_choice()

    def show_controls(self) -> None:
        layer = self.widget.value
        self.sphere_button.setVisible(layer is None and self._colour is not None)
        self.paint_button.setVisible(layer is None)
        self.radius.setVisible(isinstance(layer, Points))
        if isinstance(layer, Points) and len(layer.data) and not self.radius.hasFocus():
            with QSignalBlocker(self.radius):
                self.radius.setValue(float(spheres.radii_mm(layer)[0]))

    def layers(self) -> list[Layer]:
        return [] if self.widget.value is None else [self.widget.value]

    def contents(self) -> Hashable:
        """It changes whenever the region does."""
        layer = self.widget.value
        if not isinstance(layer, Image | Labels):
            return self.value(None)
        is_painted = isinstance(layer, Labels) and isinstance(layer.data, np.ndarray)
        values = zlib.crc32(np.ravel(layer.data, "K").data) if is_painted else id(layer.data)
        return layer.unique_id, values, _only_label(layer), locate(layer)[0].affine.round(4).tobytes()

    def value(self, scan: Layer | None) -> Any:
        layer = self.widget.value
        if isinstance(layer, Points):
            return spheres.spheres_text(layer, self._placement().world_to_ras)
        if layer is None:
            return None
        volume = from_layer(layer)
        return volume if (label := _only_label(layer)) is None else volume.with_data(volume.data == label)

    def code(self, scan: Layer | None) -> Code:
        layer = self.widget.value
        if not isinstance(layer, Image | Labels):
            return repr(self.value(scan))
        code = layer_code(layer)
        if (label := _only_label(layer)) is None:
            return code
        return lambda: f"(region := {code()}).with_data(region.data == {label})"

    def exported(self) -> Any:
        layer = self.widget.value
        if isinstance(layer, Labels) and _only_label(layer) is not None:
            raise MedGPUError(f"A batch takes every label of {layer.name}. Save the one label as an image of its own.")
        return layer if isinstance(layer, Image | Labels) else self.value(None)

    def _follow_choice(self) -> None:
        self.show_controls()
        if self.widget.value is None:  # magicgui drops a signal that has no value
            self.widget.changed.emit(None)

    def _takes(self, layer: Layer) -> bool:
        if isinstance(layer, Points):
            return self._colour is not None and layer.ndim >= 3
        return isinstance(layer, Labels) or (isinstance(layer, Image) and not layer.rgb and layer.ndim == 3)

    def _add_sphere(self) -> None:
        self._add(lambda place: spheres.add_sphere(self._viewer, place, self._noun, self._colour or "white"))

    def _add_labels(self) -> None:
        def add(place: Placement) -> Labels:
            grid = place.blank
            empty = as_labels(grid.map_of(np.zeros(grid.grid_shape, np.uint8), self._noun))
            layer = self._viewer.add_layer(Layer.create(*placed_layer(empty, place, "labels")))
            layer.brush_size = 3
            layer.mode = "paint"
            return layer

        self._add(add)

    def _add(self, make: Callable[[Placement], Layer]) -> None:
        try:
            layer = make(self._placement())
        except MedGPUError as error:
            self._fail(str(error))
            return
        self.set(layer)


class Regions(Field):
    """Several regions. One more row appears when the last is filled."""

    def __init__(self, name: str, *parts: Any) -> None:
        super().__init__(name)
        self.rows = [Region(name, *parts) for _ in range(_MOST_ROWS)]

    def build(self, option: Option, viewer: ViewerModel) -> None:
        super().build(option, viewer)
        for own in self.rows:
            own.build(option, viewer)
            own.widget.changed.connect(self._show_rows)
        self._column = column(*(own.native() for own in self.rows))
        self._show_rows()

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        return widgets.EmptyWidget()

    def native(self) -> QWidget:
        return self._column

    def set(self, value: Any) -> None:
        layers = list(value) if isinstance(value, list | tuple) else [value]
        for own, layer in zip(self.rows, layers + [None] * (_MOST_ROWS - len(layers)), strict=True):
            own.set(layer)

    def refresh(self) -> None:
        for own in self.rows:
            own.refresh()
        self._show_rows()

    def show_controls(self) -> None:
        for own in self._filled():
            own.show_controls()

    def layers(self) -> list[Layer]:
        return [own.widget.value for own in self._filled()]

    def chosen(self) -> Any:
        return self.layers() or None

    def contents(self) -> Hashable:
        return tuple(own.contents() for own in self._filled())

    def value(self, scan: Layer | None) -> Any:
        return [own.value(scan) for own in self._filled()] or None

    def code(self, scan: Layer | None) -> Code:
        codes = [own.code(scan) for own in self._filled()]
        return (lambda: list_code(map(worked_out, codes))) if codes else "None"

    def exported(self) -> Any:
        return [own.exported() for own in self._filled()] or None

    def _filled(self) -> list[Region]:
        return [own for own in self.rows if own.widget.value is not None]

    def _show_rows(self) -> None:
        filled = self._filled()
        spare = next((own for own in self.rows if own not in filled), None)
        for own in self.rows:
            own.native().setVisible(own in filled or own is spare)
        self.widget.changed.emit(None)


def _only_label(layer: Layer) -> int | None:
    return int(layer.selected_label) if isinstance(layer, Labels) and layer.show_selected_label else None
