"""The rows of the table of parameters. An empty cell shows, and stands for, the model's own setting."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QComboBox, QGridLayout, QLabel, QLineEdit, QSizePolicy, QWidget

from napari_medgpu.dmri.models.layout import Axis, Parameter
from napari_medgpu.dmri.models.priors import PriorLike
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_number, parse_number
from napari_medgpu.io.tables.text import as_path, read_numbers
from napari_medgpu.plugin.forms.fields import (
    file_field,
)

HEADINGS = ("", "", "From", "To", "Prior")
_FIT = 0
_FIX = 1
_PRIORS = ("uniform", "ard", "gaussian MEAN SD", "gamma SHAPE RATE")
_TIGHT = "QComboBox { padding: 3px 0 3px 4px } QComboBox::drop-down { width: 16px } QLineEdit { padding: 0 }"
_LONGEST_NAME = 90  # pixels


class Row:
    """A parameter, an axis, or a constant for each voxel. It can be filled in before the model has been read."""

    def __init__(self, name: str, viewer: ViewerModel) -> None:
        self.name = name
        self._layers = viewer.layers
        self.item: Parameter | Axis | None = None
        self._offered: list[Layer] = []
        self._has_priors = False
        self._place: tuple[QGridLayout, int] | None = None
        self.label = _label(name)
        self.mode = _tight_box()
        self.prior = _tight_box()
        self.fixed = QLineEdit()
        self.lower = QLineEdit()
        self.upper = QLineEdit()
        self.mode.setToolTip("Fit it, or fix it to a value or to a layer.")
        self.prior.setEditable(True)
        self.prior.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
        self.prior.addItems(_PRIORS)
        self.prior.setCurrentIndex(-1)
        self.prior.editTextChanged.connect(self._place_prior)
        self.prior.setToolTip(f"One of: {'; '.join(_PRIORS)}")
        self.widgets: list[QWidget] = [self.label, self.mode, self.fixed, self.lower, self.upper, self.prior]
        for widget in self.widgets[2:]:
            widget.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        self.mode.setFixedWidth(self.mode.fontMetrics().horizontalAdvance("set") + 26)
        self.refresh()
        self.mode.currentIndexChanged.connect(self._show_cells)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.item, Parameter) and self.item.is_constant

    @property
    def is_free(self) -> bool:
        return self.mode.currentIndex() == _FIT

    def describe(self, item: Parameter | Axis) -> None:
        self.item = item
        unit = f" ({item.unit})" if isinstance(item, Parameter) and item.unit else ""
        self.label.setToolTip(f"{item.description or self.name}{unit}")
        self.fixed.setPlaceholderText("x y z, in RAS axes" if isinstance(item, Axis) else f"a value{unit}")
        if isinstance(item, Parameter):
            for edit, bound in ((self.lower, item.lower), (self.upper, item.upper)):
                edit.setPlaceholderText(f"{bound:.3g}" if abs(bound) < 1 else f"{bound:g}")
                edit.setToolTip(f"The model's bound is {bound:g}{unit}. Type a narrower one.")
            self.prior.lineEdit().setPlaceholderText(_as_text(item.prior.described))
        self.refresh()

    def place(self, grid: QGridLayout, line: int, has_priors: bool) -> None:
        """It takes `line` and the next."""
        self._has_priors = has_priors
        self._place = (grid, line)
        for column, widget in enumerate((self.label, self.mode, self.lower, self.upper)):
            grid.addWidget(widget, line, column)
        grid.addWidget(self.fixed, line, 2, 1, 2 + has_priors)
        self._place_prior()
        self._show_cells()

    def refresh(self) -> None:
        """Follow the list of layers. If its layer is closed, it asks for a value rather than be fitted unasked."""
        chosen = self._layer()
        mode = self.mode.currentIndex()
        self._offered = [layer for layer in self._layers if layer is chosen or self._suits(layer)]
        with QSignalBlocker(self.mode):
            self.mode.clear()
            self.mode.addItems(
                ["fit", "set" if self.is_constant else "fix", *(f"fix: {item.name}" for item in self._offered)]
            )
            self.mode.model().item(_FIT).setEnabled(not self.is_constant)
            plain = _FIX if mode >= _FIX or self.is_constant else _FIT
            self.mode.setCurrentIndex(2 + self._offered.index(chosen) if chosen in self._offered else plain)
        self._show_cells()

    def fix(self, value: Any) -> None:
        """At a number, a vector or a layer. None frees it."""
        self.mode.setCurrentIndex(_FIT if value is None and not self.is_constant else _FIX)
        if isinstance(value, Layer):
            self.mode.setCurrentIndex(2 + self._offered.index(value))
        else:
            self.fixed.setText(_as_text(value))

    def bound(self, bounds: Sequence[float | None] | None) -> None:
        for edit, bound in zip((self.lower, self.upper), bounds or (None, None), strict=True):
            edit.setText(_as_text(bound))

    def assume(self, prior: PriorLike | None) -> None:
        self.prior.setEditText(_as_text(prior))

    def value(self) -> Any:
        """What it is fixed at: a number, a vector or a layer."""
        if (layer := self._layer()) is not None:
            return layer
        numbers = _numbers(self.fixed.text(), f"the value of {self.name}")
        wanted = {Axis: (3,), Parameter: (1,)}.get(type(self.item), (1, 3))
        if len(numbers) not in wanted:
            what = "three numbers" if wanted == (3,) else "one number"
            raise MedGPUError(f"{self.name} needs {what} or a layer. Give it on the Parameters page.")
        return numbers[0] if len(numbers) == 1 else tuple(numbers)

    def bounds(self) -> tuple[float | None, ...] | None:
        texts = self.lower.text().strip(), self.upper.text().strip()
        return (
            tuple(_number(text, f"a bound of {self.name}") if text else None for text in texts) if any(texts) else None
        )

    def chosen_prior(self) -> Any:
        kind, _, rest = self.prior.currentText().strip().lower().partition(" ")
        numbers = _numbers(rest, f"the prior of {self.name}")
        return (kind, *numbers) if numbers else kind or None

    def _place_prior(self) -> None:
        """One that has numbers needs a line of its own."""
        if self._place is not None:
            grid, line = self._place
            is_long = " " in (self.prior.currentText().strip() or self.prior.lineEdit().placeholderText())
            grid.addWidget(self.prior, *((line + 1, 2, 1, 3) if is_long else (line, 4)))

    def _layer(self) -> Layer | None:
        return self._offered[self.mode.currentIndex() - 2] if self.mode.currentIndex() > _FIX else None

    def _suits(self, layer: Layer) -> bool:
        if not isinstance(layer, Image) or self.item is None:
            return isinstance(layer, Image)
        if isinstance(self.item, Axis):
            return bool(layer.rgb or (layer.ndim == 4 and layer.data.shape[0] == 3))
        return not layer.rgb and layer.ndim < 4

    def _show_cells(self) -> None:
        if self._place is None:
            return
        is_open = self.is_free and isinstance(self.item, Parameter) and self.name != "s0"
        self.fixed.setVisible(not self.is_free)
        self.fixed.setEnabled(self._layer() is None)
        if (layer := self._layer()) is not None:
            self.fixed.setText(layer.name)
            self.fixed.setCursorPosition(0)
        elif self.fixed.property("names a layer"):
            self.fixed.clear()
        self.fixed.setProperty("names a layer", layer is not None)
        self.lower.setVisible(is_open)
        self.upper.setVisible(is_open)
        self.prior.setVisible(is_open and self._has_priors)


class SeriesRow:
    """A constant for each volume: its numbers, or a file of them."""

    is_constant = True

    def __init__(self, name: str, viewer: ViewerModel) -> None:
        self.name = name
        self.label = _label(name)
        hint = "from the gradients" if name == "b" else "10 20 30 …, or a file"
        tip = "A number for each volume, or a text file of them."
        self.text = file_field(name, tip, hint, "Text (*.txt *.bval)", viewer)
        self.widgets = [self.label, self.text.native()]

    def place(self, grid: QGridLayout, line: int, has_priors: bool) -> None:
        grid.addWidget(self.label, line, 0)
        grid.addWidget(self.widgets[1], line, 1, 1, 3 + has_priors)

    def fix(self, value: Any) -> None:
        self.text.set(_as_text(value))

    def value(self) -> list[float] | None:
        if not (text := self.text.widget.value.strip()):
            if self.name == "b":
                return None
            raise MedGPUError(f"{self.name} needs a number for each volume. Give them on the Parameters page.")
        if text[0].isalpha() or "/" in text or "\\" in text:
            return read_numbers(as_path(text), columns=1).ravel().tolist()
        return _numbers(text, f"the values of {self.name}")


def _tight_box() -> Any:
    box = QComboBox()
    box.setStyleSheet(_TIGHT)
    if (view := box.view()) is not None:
        view.setMinimumWidth(220)
    return box


def _label(name: str) -> QLabel:
    label = QLabel(name)
    label.setMaximumWidth(_LONGEST_NAME)
    return label


def _numbers(text: str, what: str) -> list[float]:
    """0,5 is one number. Commas part numbers if spaces follow them, or if there are several and no spaces."""
    parts = [part for part in re.split(r",?[\s;]+", text) if part]
    if len(parts) == 1 and text.count(",") > 1:
        parts = parts[0].split(",")
    return [_number(part, what) for part in parts]


def _number(text: str, what: str) -> float:
    if not is_number(text):
        raise MedGPUError(f"{text[:30]!r}, in {what}, is no number. Write one such as 0.5 or 1e-3.")
    return parse_number(text, f"The cell for {what}")


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str | Path) or not hasattr(value, "__iter__"):
        return "" if value is None else str(value)
    return " ".join(map(str, value))
