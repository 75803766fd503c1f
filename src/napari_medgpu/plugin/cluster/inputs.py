"""The inputs that only clustering has."""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QFileDialog, QLabel, QSizePolicy, QWidget

from napari_medgpu.cluster.operator import MOST_CLUSTERS
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.controls import row
from napari_medgpu.plugin.fields import Amount, Field, Mask, Text
from napari_medgpu.plugin.maps_field import Maps
from napari_medgpu.plugin.script import Code, worked_out


@dataclass
class Images(Maps):
    name: str = "data"
    label: str = "Images"
    tip: str = "One image, or several on one grid. Each frame of each is a feature."
    noun: str = "images"

    def set(self, value: Any) -> None:
        self._is_picked = True
        super().set(value)

    def chosen(self) -> Any:
        """What `set` takes to come back to the present choice."""
        images = self.files() or self.open_layers()
        return images[0] if len(images) == 1 and isinstance(images[0], Layer) else images

    def reconsider(self) -> None:
        """`suits` has changed. The user's choice stands unless it is now of no use."""
        if isinstance(self.widget.value, Layer) and not self.suits(self.widget.value):
            self._is_picked = False
        self.refresh()


@dataclass
class _Level(Amount):
    """Unlike an amount it may be negative, as on a CT."""

    def value(self, scan: Layer | None) -> float | None:
        with suppress(ValueError):
            if math.isfinite(level := float(self.widget.value)):
                return level
        return super().value(scan)


@dataclass
class MaskAbove(Mask):
    """A mask, or a map such as FA with the level that its voxels must exceed."""

    def build(self, default: Any, viewer: ViewerModel) -> None:
        super().build(default, viewer)
        self.above = _Level("above", "The mask's level", "Use only the voxels where the mask exceeds this.", "level")
        self.above.build(None, viewer)
        self.above.native().setFixedWidth(48)
        self.widget.native.setMinimumContentsLength(4)
        self.widget.native.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.widget.native.activated.connect(lambda _: self.above.set(None))  # a level belongs to its map

    def native(self) -> QWidget:
        return row(self.widget.native, QLabel(">"), self.above.native())

    def set(self, value: Any) -> None:
        """A layer, or a layer and its level."""
        layer, level = value if isinstance(value, tuple) else (value, None)
        super().set(layer)
        self.above.set(level)

    def chosen(self) -> tuple[Layer | None, str]:
        return self.widget.value, self.above.widget.value

    def value(self, scan: Layer | None) -> Any:
        if (mask := super().value(scan)) is None or (level := self.above.value(scan)) is None:
            return mask
        return mask.with_data(mask.data > level, name=f"{mask.name} above {level:g}")

    def code(self, scan: Layer | None) -> Code:
        code = super().code(scan)
        if self.widget.value is None or (level := self.above.value(scan)) is None:
            return code
        return lambda: f"(mask := {worked_out(code)}).with_data(mask.data > {level!r})"


@dataclass
class Counts(Field):
    """The numbers of clusters that a sweep tries."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        first, last, step = (widgets.SpinBox(value=value, min=1, max=MOST_CLUSTERS) for value in (2, default, 1))
        self._boxes = first, last, step
        for box in self._boxes:
            box.native.setButtonSymbols(box.native.ButtonSymbols.NoButtons)
            box.native.setStyleSheet("min-width: 28px; padding: 1px 2px")
            box.native.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        parts: list[Any] = [first, widgets.Label(value="to"), last, widgets.Label(value="by"), step]
        group = widgets.Container(widgets=parts, layout="horizontal", labels=False)
        group.margins = (0, 0, 0, 0)
        for place in range(0, len(parts), 2):
            group.native.layout().setStretch(place, 1)
        return group

    def set(self, value: Any) -> None:
        """A range, or the last of the numbers from 2."""
        counts = value if isinstance(value, range) else range(2, value + 1)
        for box, number in zip(self._boxes, (counts.start, counts.stop - 1, counts.step), strict=True):
            box.value = number

    def value(self, scan: Layer | None) -> range:
        first, last, step = (box.value for box in self._boxes)
        if last < first:
            raise MedGPUError(f"The numbers of clusters run from {first} down to {last}. Put the smaller one first.")
        return range(first, last + 1, step)


@dataclass
class Folder(Text):
    """Where a result of k-means was saved."""

    files: str = "a folder"

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        return super()._make(None, viewer)

    def _browse(self) -> None:
        if name := QFileDialog.getExistingDirectory(self.widget.native, self.tip):
            self.set(name)

    def value(self, scan: Layer | None) -> str:
        if not (path := self.path()):
            raise MedGPUError("No centres are chosen. Run k-means, press Save result, and give that folder here.")
        return path
