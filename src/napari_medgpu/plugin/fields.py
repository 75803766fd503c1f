"""The inputs that a panel can declare. Each makes a magicgui widget, and gives its argument as a value and as code."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QComboBox, QFileDialog, QSizePolicy, QWidget

from napari_medgpu.errors import MedGPUError, check_amount
from napari_medgpu.io.text import as_path
from napari_medgpu.plugin.controls import button, keep_narrow, row
from napari_medgpu.plugin.from_layers import from_layer
from napari_medgpu.plugin.script import Code, layer_code

_LARGEST_COUNT = 2**31 - 1  # Qt's


@dataclass
class Field:
    name: str
    """Of the operator's parameter."""
    label: str
    tip: str

    def __post_init__(self) -> None:
        self.place: tuple[Any, int] | None = None
        """Its form, and its row in that."""

    def build(self, default: Any, viewer: ViewerModel) -> None:
        """Make `widget`, showing the operator's default."""
        self.widget = self._make(default, viewer)
        self.widget.tooltip = self.tip
        if isinstance(self.widget.native, QComboBox):
            keep_narrow(self.widget.native)

    def native(self) -> QWidget:
        """What stands beside the label."""
        return self.widget.native

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        raise NotImplementedError

    def set(self, value: Any) -> None:
        self.widget.value = value

    def refresh(self) -> None:
        """Follow a change in the list of layers."""

    def value(self, scan: Layer | None) -> Any:
        """The argument, for a run on the layer `scan`, or on files if that is None."""
        return self.widget.value

    def code(self, scan: Layer | None) -> Code:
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
class Seed(Count):
    name: str = "seed"
    label: str = "Seed"
    tip: str = "The same seed gives the same result."
    least: int = 0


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

    def value(self, scan: Layer | None) -> float | None:
        text = self.widget.value.strip()
        if not text and self.when_empty:
            return None
        try:
            return check_amount(self.label, float(text))
        except ValueError:
            raise MedGPUError(f"{self.label} must be a number such as 0.5 or 1e-4, not {text!r}.") from None


@dataclass
class Index(Amount):
    """A whole number, or None."""

    def value(self, scan: Layer | None) -> int | None:
        text = self.widget.value.strip()
        if text and not (text.isdecimal() and len(text) < len(str(_LARGEST_COUNT))):
            raise MedGPUError(f"{self.label} must be a whole number from 0, not {text!r}.")
        return int(text) if text else None


@dataclass
class Ticks(Field):
    """Any number of a few options, as a tuple."""

    choices: Mapping[str, Any]
    always: tuple[Any, ...] = ()
    """Those that the operator does in any case, and so have no box."""
    layout: str = "horizontal"

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        boxes = [widgets.CheckBox(text=text, value=value in default) for text, value in self.choices.items()]
        group = widgets.Container(widgets=boxes, layout=self.layout, labels=False)
        group.margins = (0, 0, 0, 0)
        return group

    def set(self, value: Any) -> None:
        for box, choice in zip(self.widget, self.choices.values(), strict=True):
            box.value = choice in value

    def value(self, scan: Layer | None) -> tuple[Any, ...]:
        ticked = (choice for box, choice in zip(self.widget, self.choices.values(), strict=True) if box.value)
        return (*self.always, *ticked)


@dataclass
class Text(Field):
    """Words, or the name of a file."""

    when_empty: str = ""
    files: str = ""
    """The filter of a file dialog, if a file will do."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edit = widgets.LineEdit(value=default or "")
        edit.native.setPlaceholderText(self.when_empty)
        return edit

    def native(self) -> QWidget:
        if not self.files:
            return self.widget.native
        browse = button("…", "Choose a file.", self._browse)
        browse.setFixedWidth(28)
        return row(self.widget.native, browse)

    def _browse(self) -> None:
        if name := QFileDialog.getOpenFileName(self.widget.native, self.label, "", f"{self.files};;All files (*)")[0]:
            self.set(name)

    def set(self, value: Any) -> None:
        self.widget.value = str(value or "")

    def value(self, scan: Layer | None) -> Any:
        return self._read(self.widget.value) or None

    def path(self) -> str:
        """For a field that takes only a file: its whole name, or nothing."""
        text = self.widget.value.strip()
        return str(as_path(text).absolute()) if text else ""

    def _read(self, text: str) -> str:
        text = text.strip()
        # A script may be run in another folder. A bare word is a column's name, even if some file is called that too.
        if self.files and Path(text).suffix and os.path.isfile(path := os.path.expanduser(text)):  # noqa: PTH111, PTH113
            return str(Path(path).absolute())
        return text


@dataclass
class Lines(Text):
    """One text, or a list of them with one on each line."""

    lines: int = 2

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edit = widgets.TextEdit()
        box = edit.native
        box.setPlaceholderText(self.when_empty)
        box.setAcceptRichText(False)
        box.setTabChangesFocus(True)
        box.textChanged.connect(lambda: edit.changed.emit(edit.value))  # magicgui drops a signal that has no value
        box.document().setDocumentMargin(1)
        box.setStyleSheet("QTextEdit { background: rgba(130, 140, 150, 0.3) }")  # near a line's, in both themes
        box.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        box.setFixedHeight(self.lines * box.fontMetrics().lineSpacing() + 14)
        return edit

    def set(self, value: Any) -> None:
        self.widget.native.setPlainText("\n".join(map(str, value)) if isinstance(value, list) else str(value or ""))

    def value(self, scan: Layer | None) -> Any:
        lines = [self._read(line) for line in self.widget.value.splitlines() if line.strip()]
        return lines if len(lines) > 1 else next(iter(lines), None)


@dataclass
class Scan(Field):
    """The Image layer that an operator works on."""

    suits: Callable[[Image], int] = lambda layer: True
    """The layer that suits best is chosen unasked. Any can be chosen, and the operator says what is wrong with it."""
    _is_picked = False

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._layers = viewer.layers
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
        candidates = [self.widget.value, self._layers.selection.active, *reversed(images)]
        candidates = [layer for layer in candidates if layer in images]
        return max(candidates, key=self.suits, default=None)

    def layers(self) -> list[Image]:
        """Those that a run reads. Its results are laid over the first."""
        if self.widget.value is None:
            raise MedGPUError("No image is open. Open a scan, or try File > Open Sample > MedGPU.")
        return [self.widget.value]

    def value(self, scan: Layer | None) -> Any:
        return from_layer(self.layers()[0])

    def code(self, scan: Layer | None) -> Code:
        return layer_code(self.layers()[0])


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
        chosen = self.widget.value if self.widget.value in [*layers, *self._words().values()] else None
        offer(self.widget, [*self._words().items(), *((layer.name, layer) for layer in layers)], chosen)

    def _words(self) -> dict[str, Any]:
        """The choices that are no layer."""
        return {"none": None}

    def value(self, scan: Layer | None) -> Any:
        chosen = self.widget.value
        return from_layer(chosen, like=scan) if isinstance(chosen, Layer) else chosen

    def code(self, scan: Layer | None) -> Code:
        chosen = self.widget.value
        return layer_code(chosen, like=scan) if isinstance(chosen, Layer) else repr(chosen)


def offer(box: Any, choices: list[tuple[str, Any]], chosen: Any) -> None:
    """magicgui goes by an item's text, so it would lose a layer that is renamed and move to another one unasked."""
    with box.changed.blocked():
        box.native.clear()
        for text, layer in choices:
            box.native.addItem(text, layer)
    box.native.setCurrentIndex(next((place for place, (_, layer) in enumerate(choices) if layer == chosen), -1))
