"""CT windows, and a threshold, for the selected image."""

import math
from typing import Any

from napari.layers import Image
from qtpy import QtWidgets
from qtpy.QtCore import QSignalBlocker, Qt

from napari_medgpu.core.result import Map
from napari_medgpu.plugin.layers import colours
from napari_medgpu.plugin.layers.colour_bar import add_colour_bar
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.panels.viewer.scene import Scene
from napari_medgpu.plugin.widgets.controls import keep_narrow, row

WINDOWS = {
    "Brain": (40, 80),
    "Stroke": (35, 40),
    "Subdural": (75, 215),
    "Soft tissue": (40, 400),
    "Liver": (60, 160),
    "Angiography": (300, 600),
    "Lung": (-600, 1500),
    "Bone": (400, 1800),
}
"""The level and the width, in Hounsfield units."""

_STEPS = 1000
_PLAIN = ("colormap", "contrast_limits_range", "contrast_limits", "blending", "interpolation3d")
_PLAIN_KEY = "medgpu look without threshold"


class Contrast(QtWidgets.QWidget):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self.windows = keep_narrow(QtWidgets.QComboBox())
        self.windows.setPlaceholderText("Choose…")
        self.windows.setToolTip("Sets the contrast of the selected image. CT windows give their level and width in HU.")
        self.windows.addItem("Automatic")
        for name, (level, width) in WINDOWS.items():
            self.windows.addItem(f"CT {name.lower()} ({level} / {width})", (level - width / 2, level + width / 2))
        self.windows.activated.connect(self._set_window)
        self.switch = QtWidgets.QCheckBox("Threshold ±")
        self.switch.setToolTip("Colour the selected image's values beyond plus or minus this, and hide the others.")
        self.switch.clicked.connect(self._switch)
        self.slider = QtWidgets.QSlider(Qt.Orientation.Horizontal)
        self.value = QtWidgets.QDoubleSpinBox()
        self.slider.setRange(1, _STEPS)
        self.slider.valueChanged.connect(self._slid)
        self.value.setKeyboardTracking(False)
        self.value.setButtonSymbols(QtWidgets.QAbstractSpinBox.ButtonSymbols.NoButtons)
        self.value.setFixedWidth(70)
        self.value.valueChanged.connect(self._move)
        rows = QtWidgets.QFormLayout(self)
        rows.setContentsMargins(0, 0, 0, 0)
        rows.setFieldGrowthPolicy(QtWidgets.QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        rows.addRow("Window", self.windows)
        rows.addRow(self.switch, row(self.slider, self.value))

    def refresh(self) -> None:
        layer = self._image()
        cut = None if layer is None else colours.cut_of(layer)
        self.setEnabled(layer is not None)
        self.switch.setChecked(cut is not None)
        self.slider.setEnabled(cut is not None)
        self.value.setEnabled(cut is not None)
        limits = None if layer is None else tuple(layer.contrast_limits)
        self.windows.setCurrentIndex(next((n for n in self._presets() if self.windows.itemData(n) == limits), -1))
        if layer is not None and cut is not None:
            top = self._top()
            with QSignalBlocker(self.slider), QSignalBlocker(self.value):
                self.value.setDecimals(max(0, 3 - math.floor(math.log10(top))))
                self.value.setRange(10.0 ** -self.value.decimals(), 100 * top)
                self.value.setSingleStep(10.0 ** (2 - self.value.decimals()))
                self.value.setValue(cut)
                self.slider.setValue(round(_STEPS * cut / top))

    def _presets(self) -> range:
        return range(1, self.windows.count())

    def _image(self) -> Any:
        layer = self._scene.viewer.layers.selection.active
        return layer if isinstance(layer, Image) and not layer.rgb and layer.ndim <= 4 else None

    def _top(self) -> float:
        """A little under the contrast limit, which the threshold would otherwise push before it."""
        return float(max(map(abs, self._image().contrast_limits))) / 1.03

    def _set_window(self, number: int) -> None:
        layer = self._image()
        _remove_threshold(layer)
        layer.contrast_limits = self.windows.itemData(number) or colours.contrast_limits(locate(layer)[0])
        self.refresh()

    def _switch(self, on: bool) -> None:
        (_add_threshold if on else _remove_threshold)(self._image())
        self.refresh()

    def _slid(self, step: int) -> None:
        self.value.setValue(step * self._top() / _STEPS)

    def _move(self, cut: float) -> None:
        if (layer := self._image()) is not None and colours.cut_of(layer) is not None:
            colours.move_threshold(layer, cut)


def _add_threshold(layer: Any) -> None:
    plain = {name: getattr(layer, name) for name in _PLAIN}
    layer.metadata[_PLAIN_KEY] = plain, layer.metadata.get(colours.THRESHOLD_KEY), layer.colorbar.visible
    volume = locate(layer)[0]
    is_signed = volume.data.dtype.kind in "if"  # napari's colour bar wraps negative numbers for an unsigned image
    item = Map(volume, "statistic", "", threshold=colours.first_threshold(volume), two_sided=is_signed)
    look, layer.metadata[colours.THRESHOLD_KEY] = colours.appearance(item)
    for name, value in (look | colours.OVERLAY).items():  # the limits before the colour map, which holds them
        setattr(layer, name, value)
    add_colour_bar(layer)
    colours.move_threshold(layer, colours.first_threshold(volume))


def _remove_threshold(layer: Any) -> None:
    if colours.cut_of(layer) is None:
        return
    whole = colours.appearance(Map(locate(layer)[0], "scalar", ""))[0]
    look, layer.metadata[colours.THRESHOLD_KEY], has_bar = layer.metadata.pop(_PLAIN_KEY, (whole, None, True))
    layer.colormap = "gray"  # which holds no limits
    for name in sorted(look, key=lambda name: (name == "colormap", name != "contrast_limits_range")):
        setattr(layer, name, look[name])
    layer.colorbar.visible = has_bar
