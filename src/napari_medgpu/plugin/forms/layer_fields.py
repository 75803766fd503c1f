"""The fields in which a layer is chosen."""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QLabel, QSizePolicy, QWidget

from napari_medgpu.core import kinds
from napari_medgpu.core.options import Option
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.fields import Amount, Field, plain_option
from napari_medgpu.plugin.forms.script import Code, layer_code, worked_out
from napari_medgpu.plugin.layers.from_layers import from_layer
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.widgets.controls import row

_FOUND_MASKS = ("brain mask", "mask")  # by the diffusion panel, and by preprocessing


class Scan(Field):
    """The Image layer that an operator works on.

    It starts from the selected layer if `suits` gives that at least `enough`, until a better one is added. Otherwise
    the layer that suits best is chosen unasked, but never one below 0. The user can choose any, and the operator says
    what is wrong with it.
    """

    _is_picked = False

    def __init__(
        self, name: str = "", suits: Callable[[Image], int] = lambda layer: not layer.rgb, enough: int = 1
    ) -> None:
        super().__init__(name)
        self.suits = suits
        self._enough = enough

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._layers = viewer.layers
        self._first = weakref.WeakSet(filter(None, [viewer.layers.selection.active]))
        self._older = weakref.WeakSet(viewer.layers)
        box = widgets.ComboBox()
        box.native.activated.connect(lambda _: self.set(box.value))
        return box

    def set(self, value: Any) -> None:
        super().set(value)
        self._is_picked = True

    def refresh(self) -> None:
        offer(self.widget, [(layer.name, layer) for layer in self._layers if isinstance(layer, Image)], self._best())

    def _best(self) -> Image | None:
        images = [layer for layer in self._layers if isinstance(layer, Image)]
        self._is_picked &= self.widget.value in images
        if self._is_picked:
            return self.widget.value
        if (first := self._selected_at_first(images)) is not None:
            return first
        visible = [layer for layer in images if layer.visible]
        candidates = [self.widget.value, self._layers.selection.active, *reversed(visible), *reversed(images)]
        candidates = [layer for layer in candidates if layer in images and self.suits(layer) >= 0]
        return max(candidates, key=self.suits, default=None)

    def _selected_at_first(self, images: list[Image]) -> Image | None:
        first = next((layer for layer in images if layer in self._first), None)
        if first is None or (fit := self.suits(first)) < self._enough:
            return None
        return None if any(self.suits(layer) > fit for layer in images if layer not in self._older) else first

    def layers(self) -> list[Image]:
        """Those that a run reads. Its results are laid over the first."""
        if self.widget.value is None:
            state = "chosen" if self.widget.choices else "open"
            raise MedGPUError(f"No image is {state}. Open a scan, or try File > Open Sample > MedGPU.")
        return [self.widget.value]

    def value(self, scan: Layer | None) -> Any:
        return from_layer(self.layers()[0])

    def code(self, scan: Layer | None) -> Code:
        return layer_code(self.layers()[0])

    def count(self) -> int:
        return 1


class Mask(Field):
    """A further image: any layer, or one of the words that the option's label has titles for."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._layers = viewer.layers
        self._words = {None: "none", **self.option.label.titles}
        return widgets.ComboBox()

    def set(self, value: Any) -> None:
        super().set(None if isinstance(value, str) and value not in self._words else value)

    def refresh(self) -> None:
        layers = [layer for layer in self._layers if isinstance(layer, Labels)]
        layers += [layer for layer in self._layers if isinstance(layer, Image) and not layer.rgb]
        chosen = self.widget.value if self.widget.value in [*layers, *self._words] else None
        words = [(title, word) for word, title in self._words.items()]
        offer(self.widget, [*words, *((layer.name, layer) for layer in layers)], chosen)

    def value(self, scan: Layer | None) -> Any:
        chosen = self.widget.value
        return from_layer(chosen, like=scan) if isinstance(chosen, Layer) else chosen

    def code(self, scan: Layer | None) -> Code:
        chosen = self.widget.value
        return layer_code(chosen, like=scan) if isinstance(chosen, Layer) else repr(chosen)

    def exported(self) -> Any:
        chosen = self.widget.value
        is_found = isinstance(chosen, Layer) and role_of(chosen) in _FOUND_MASKS
        return kinds.AUTO if is_found and isinstance(self.option.kind, kinds.MaskFile) else chosen


class MaskAbove(Mask):
    """A mask, or a map such as FA with the level that its voxels must exceed."""

    def build(self, option: Option, viewer: ViewerModel) -> None:
        super().build(option, viewer)
        level = plain_option("The mask's level", "Use only the voxels where the mask exceeds this.", "level")
        self.above = Amount()
        self.above.build(replace(level, kind=kinds.AnyNumber()), viewer)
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

    def exported(self) -> Any:
        if self.widget.value is None or (level := self.above.value(None)) is None:
            return super().exported()
        return {"image": self.widget.value, "above": level}


def offer(box: Any, choices: list[tuple[str, Any]], chosen: Any) -> None:
    """magicgui goes by an item's text, so it would lose a layer that is renamed and move to another one unasked."""
    with box.changed.blocked():
        box.native.clear()
        for text, layer in choices:
            box.native.addItem(text, layer)
    box.native.setCurrentIndex(next((place for place, (_, layer) in enumerate(choices) if layer == chosen), -1))
