"""The inputs that a panel can declare. Each makes a magicgui widget, and gives its argument as a value and as code."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QComboBox

from napari_medgpu.dmri import read_gradients
from napari_medgpu.errors import MedGPUError, check_amount
from napari_medgpu.plugin.from_layers import from_layer
from napari_medgpu.plugin.script import layer_code

_LARGEST_COUNT = 2**31 - 1  # Qt's


@dataclass
class Field:
    name: str
    """Of the operator's parameter."""
    label: str
    tip: str

    def build(self, default: Any, viewer: ViewerModel) -> None:
        """Make `widget`, showing the operator's default."""
        self.widget = self._make(default, viewer)
        self.widget.tooltip = self.tip
        if isinstance(box := self.widget.native, QComboBox):  # a long name must not widen the panel
            box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
            box.setMinimumContentsLength(8)

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        self.widget.value = value

    def refresh(self) -> None:
        """Follow a change in the list of layers."""

    def value(self, scan: Layer) -> Any:
        """The argument, for a run on the layer `scan`."""
        return self.widget.value

    def code(self, scan: Layer) -> str:
        return repr(self.value(scan))


@dataclass
class Switch(Field):
    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        return widgets.CheckBox(value=default)


@dataclass
class Choice(Field):
    choices: Mapping[str, Any]
    """The text for each value. Where the operator has no default, the first is chosen."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        box = widgets.ComboBox(choices=list(self.choices.items()))
        if default in self.choices.values():
            box.native.setCurrentIndex(list(self.choices.values()).index(default))
        return box

    def set(self, value: Any) -> None:
        if value not in self.widget.choices:  # such as "cuda:1"; the operator is the judge of it
            self.widget.set_choice(str(value), value)
        self.widget.native.setCurrentIndex(self.widget.choices.index(value))


@dataclass
class Count(Field):
    least: int = 1
    step: int = 1
    start: int | None = None
    """For a parameter that has no default."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        value = default if self.start is None else self.start
        return widgets.SpinBox(value=value, min=self.least, max=_LARGEST_COUNT, step=self.step)


@dataclass
class Amount(Field):
    """A real number, typed as text: a spin box would round one such as 1e-6."""

    when_empty: str = ""
    """What None means, if the operator takes it."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edit = widgets.LineEdit(value="" if default is None else repr(default))
        edit.native.setPlaceholderText(self.when_empty)
        return edit

    def set(self, value: Any) -> None:
        self.widget.value = "" if value is None else str(value)

    def value(self, scan: Layer) -> float | None:
        text = self.widget.value.strip()
        if not text and self.when_empty:
            return None
        try:
            return check_amount(self.label, float(text))
        except ValueError:
            raise MedGPUError(f"{self.label} must be a number such as 0.5 or 1e-4, not {text!r}.") from None


@dataclass
class Scan(Field):
    """The Image layer that an operator works on."""

    suits: Callable[[Image], bool] = lambda layer: True
    """Which layers are chosen unasked. Others can be chosen too, and the operator says what is wrong with them."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._layers = viewer.layers
        return widgets.ComboBox()

    def refresh(self) -> None:
        images = [layer for layer in self._layers if isinstance(layer, Image)]
        candidates = [self.widget.value, self._layers.selection.active, *reversed(images)]
        candidates = [layer for layer in candidates if layer in images]
        best = max(candidates, key=self.suits, default=None)
        _offer(self.widget, [(layer.name, layer) for layer in images], best)

    def layer(self) -> Image:
        if self.widget.value is None:
            raise MedGPUError("No image is open. Open a scan, or try File > Open Sample > MedGPU.")
        return self.widget.value

    def value(self, scan: Layer) -> Any:
        return from_layer(scan)

    def code(self, scan: Layer) -> str:
        return layer_code(scan)


@dataclass
class Mask(Field):
    name: str = "mask"
    label: str = "Mask"
    tip: str = "Only voxels where this layer is not 0 are used. Draw one in a new Labels layer, or open a file."

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._layers = viewer.layers
        return widgets.ComboBox()

    def refresh(self) -> None:
        layers = [layer for layer in self._layers if isinstance(layer, Labels)]
        layers += [layer for layer in self._layers if isinstance(layer, Image) and not layer.rgb]
        chosen = self.widget.value if self.widget.value in layers else None
        _offer(self.widget, [("none", None), *((layer.name, layer) for layer in layers)], chosen)

    def value(self, scan: Layer) -> Any:
        return None if self.widget.value is None else from_layer(self.widget.value, like=scan)

    def code(self, scan: Layer) -> str:
        return "None" if self.widget.value is None else layer_code(self.widget.value, like=scan)


@dataclass
class GradientFiles(Field):
    name: str = "gradients"
    label: str = "Gradients"
    tip: str = "FSL's two files. Leave them empty to use those that were found beside the scan."

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edits = []
        for suffix in ("bval", "bvec"):
            edit = widgets.FileEdit(filter=f"Gradients (*{suffix}* *.txt);;All files (*)")
            edit.line_edit.native.setPlaceholderText(f"the scan's .{suffix}")
            edit.choose_btn.text = "…"
            edits.append(edit)
        pair = widgets.Container(widgets=edits, labels=False)
        pair.margins = (0, 0, 0, 0)
        return pair

    def set(self, value: Any) -> None:
        for edit, path in zip(self.widget, value, strict=True):
            edit.line_edit.value = str(path)

    def _paths(self) -> list[str]:
        paths = [str(edit.value.expanduser().absolute()) for edit in self.widget if edit.line_edit.value.strip()]
        if len(paths) == 1:
            raise MedGPUError("Only one gradient file is chosen. Choose both the .bval and the .bvec, or neither.")
        return paths

    def value(self, scan: Layer) -> Any:
        return read_gradients(*paths) if (paths := self._paths()) else None

    def code(self, scan: Layer) -> str:
        return f"mg.dmri.read_gradients({paths[0]!r}, {paths[1]!r})" if (paths := self._paths()) else "None"


def _offer(box: Any, choices: list[tuple[str, Layer | None]], chosen: Layer | None) -> None:
    """magicgui goes by an item's text, so it would lose a layer that is renamed and move to another one unasked."""
    with box.changed.blocked():
        box.native.clear()
        for text, layer in choices:
            box.native.addItem(text, layer)
    box.native.setCurrentIndex(next((place for place, (_, layer) in enumerate(choices) if layer is chosen), -1))
