"""The inputs of the Activity as light panel."""

from contextlib import suppress
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QComboBox, QSlider, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.fields import Amount, Count
from napari_medgpu.plugin.forms.layer_fields import Scan, offer
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers.anatomy import mni_template
from napari_medgpu.plugin.layers.colours import THRESHOLD_KEY, cut_of
from napari_medgpu.plugin.layers.inference_layers import is_corrected
from napari_medgpu.plugin.layers.placement import KIND_KEY
from napari_medgpu.plugin.widgets.controls import row
from napari_medgpu.render.operator import LARGEST

TEMPLATE = "MNI template"

_SLIDER_STEPS = 200
_BOX_WIDTH = 56


def as_activity(layer: Image) -> int:
    """How much a layer looks like a statistic map. What survived a correction comes first."""
    if layer.ndim != 3 or layer.rgb or layer.metadata.get(KIND_KEY) == "p":
        return 0
    is_statistic = layer.metadata.get(KIND_KEY) == "statistic" or cut_of(layer) is not None
    return 1 + 4 * is_corrected(layer) + 2 * is_statistic + int(layer.contrast_limits[0] < 0)


def _may_be_anatomy(layer: Image) -> bool:
    is_derived = not {THRESHOLD_KEY, "description"}.isdisjoint(layer.metadata)
    return layer.ndim == 3 and not is_derived and "mask" not in layer.name.lower()


def threshold_of(layer: Layer) -> float | None:
    """The threshold at which just those voxels shine that the layer shows."""
    if (cut := cut_of(layer)) is not None:
        return float(f"{cut:.6g}")
    return 0 if is_corrected(layer) else None


class Anatomy(Scan):
    """An open scan, or the template. Unasked, it is the 3D scan with the most voxels."""

    activity: Layer | None = None

    def refresh(self) -> None:
        images = [layer for layer in self._layers if isinstance(layer, Image) and not layer.rgb]
        self._is_picked &= self.widget.value in [*images, TEMPLATE]
        scans = [layer for layer in images if layer is not self.activity and _may_be_anatomy(layer)]
        best = max(scans, key=lambda layer: np.prod(layer.level_shapes[0]), default=TEMPLATE)
        chosen = self.widget.value if self._is_picked else best
        offer(self.widget, [*((layer.name, layer) for layer in images), (TEMPLATE, TEMPLATE)], chosen)

    def value(self, scan: Layer | None) -> Any:
        if self.widget.value != TEMPLATE:
            return super().value(scan)
        if (template := mni_template()) is None:
            raise MedGPUError("nilearn's copy of the MNI template is missing. Open a T1-weighted scan.")
        return template

    def code(self, scan: Layer | None) -> Code:
        return "load_mni152_template()" if self.widget.value == TEMPLATE else super().code(scan)


class Slide(Amount):
    """A number that can be typed, or dragged between `least` and `most`."""

    def __init__(self, name: str, least: float = 0.0, most: float = 1.0) -> None:
        super().__init__(name)
        self.least = least
        self.most = most

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edit = super()._make(default, viewer)
        edit.native.setFixedWidth(_BOX_WIDTH)
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setRange(0, _SLIDER_STEPS)
        self.slider.setToolTip(self.tip)
        self.slider.valueChanged.connect(self._follow_slider)
        edit.changed.connect(self._follow_text)
        return edit

    def native(self) -> QWidget:
        self._follow_text()
        return row(self.slider, self.widget.native)

    def span(self, least: float, most: float) -> None:
        self.least = least
        self.most = most if most > least else least + 1
        self._follow_text()

    def _follow_slider(self, step: int) -> None:
        self.set(f"{self.least + (self.most - self.least) * step / _SLIDER_STEPS:.3g}")

    def _follow_text(self) -> None:
        with suppress(ValueError):
            share = (float(self.widget.value) - self.least) / (self.most - self.least)
            self.slider.blockSignals(True)
            self.slider.setValue(round(_SLIDER_STEPS * float(np.clip(np.nan_to_num(share), 0, 1))))
            self.slider.blockSignals(False)


class Cut(Slide):
    """An axis, and a place on it."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self.axis = QComboBox()
        self.axis.addItems(["none", "x", "y", "z"])
        self.axis.setToolTip(self.tip)
        return super()._make(0, viewer)

    def native(self) -> QWidget:
        self._follow_text()
        self.axis.currentIndexChanged.connect(self._follow_axis)
        self._follow_axis()
        return row(self.axis, self.slider, self.widget.native)

    def set(self, value: Any) -> None:
        if isinstance(value, str):
            super().set(value)
        else:
            super().set(0 if value is None else value[1])
            self.axis.setCurrentText("none" if value is None else value[0])

    def value(self, scan: Layer | None) -> Any:
        if not self.axis.currentIndex():
            return None
        try:
            return self.axis.currentText(), float(self.widget.value)
        except ValueError:
            raise MedGPUError(f"{self.label} must be a place in mm such as -20, not {self.widget.value!r}.") from None

    def _follow_axis(self) -> None:
        for part in (self.slider, self.widget.native):
            part.setEnabled(bool(self.axis.currentIndex()))


class Pixels(Count):
    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        box = super()._make(default, viewer)
        box.min = 16
        box.max = LARGEST
        return box
