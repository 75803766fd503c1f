"""The denoising panel's inputs."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from napari.components import ViewerModel
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QSlider, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.fields import Amount
from napari_medgpu.plugin.forms.layer_fields import Mask
from napari_medgpu.plugin.widgets.controls import button, row

_STEPS, _STRONGEST = 20, 3  # steps to a strength of 1


class Strength(Amount):
    """A slider over the useful range, beside a box that takes any value."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edit = super()._make(default, viewer)
        edit.native.setFixedWidth(46)
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setRange(0, _STEPS * _STRONGEST)
        self.slider.setPageStep(_STEPS // 4)
        self.slider.setValue(round(default * _STEPS))
        self.slider.setToolTip(self.tip)
        self.slider.valueChanged.connect(self._slide)
        edit.changed.connect(self._follow_text)
        return edit

    def native(self) -> QWidget:
        return row(self.slider, self.widget.native)

    def _slide(self, step: int) -> None:
        self.set(step / _STEPS)

    def _follow_text(self) -> None:
        with suppress(MedGPUError), QSignalBlocker(self.slider):
            self.slider.setValue(round(min(self.value(None) or 0, _STRONGEST) * _STEPS))


class NoiseRegion(Mask):
    def __init__(self, draw: Callable[[], None]) -> None:
        super().__init__("noise_region")
        self.draw_button = button("Draw", "Add a layer in which to paint the region.", draw)

    def native(self) -> QWidget:
        self.draw_button.setFixedWidth(self.draw_button.fontMetrics().horizontalAdvance("Draw") + 16)
        return row(self.widget.native, self.draw_button)
