"""The inputs that only clustering has."""

from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QSizePolicy

from napari_medgpu.cluster.options import MOST_CLUSTERS
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.fields import Field
from napari_medgpu.plugin.forms.maps_field import Maps


class Images(Maps):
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

    def chosen(self) -> None:
        """No other option depends on it."""

    def value(self, scan: Layer | None) -> range:
        first, last, step = (box.value for box in self._boxes)
        if last < first:
            raise MedGPUError(f"The numbers of clusters run from {first} down to {last}. Put the smaller one first.")
        return range(first, last + 1, step)
