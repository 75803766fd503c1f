"""The fields for plain values. Each makes a magicgui widget, and gives its argument as a value and as code."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QComboBox, QFileDialog, QSizePolicy, QWidget

from napari_medgpu.core import kinds
from napari_medgpu.core.markers import Label
from napari_medgpu.core.options import REQUIRED, Option
from napari_medgpu.errors import MedGPUError, check_amount
from napari_medgpu.io import IMAGE_SUFFIXES
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row

IMAGE_FILES = f"Images ({' '.join(f'*{suffix}' for suffix in IMAGE_SUFFIXES)})"
"""A file dialog's filter."""

_LARGEST_COUNT = 2**31 - 1  # Qt's
_LETTERS_IN_A_ROW = 20  # of tick boxes' titles, beyond which they are stacked


class Field:
    has_row = True
    """Whether the form lays it out."""

    def __init__(self, name: str = "") -> None:
        self.name = name
        self.place: tuple[Any, int] | None = None
        """Its form, and its row in that."""

    def build(self, option: Option, viewer: ViewerModel) -> None:
        """Make `widget`, showing the option's default."""
        self.option = option
        self.name = option.name
        self.label = option.label.text
        self.tip = option.help.replace("`", "")
        self.when_empty = option.label.empty
        self.widget = self._make(None if option.default is REQUIRED else option.default, viewer)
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

    def chosen(self) -> Any:
        """What other options' conditions go by. It reads nothing, and never fails."""
        return self.widget.value

    def value(self, scan: Layer | None) -> Any:
        """The argument, for a run on the layer `scan`, or on files if that is None."""
        return self.chosen()

    def code(self, scan: Layer | None) -> Code:
        return repr(self.value(scan))

    def exported(self) -> Any:
        """The argument for a batch, with layers and files' names where a run has their contents."""
        return self.value(None)


def plain_option(label: str, tip: str, empty: str = "", titles: Mapping[Any, str] | None = None) -> Option:
    """For a field that stands for no option of an operator."""
    return Option("", kinds.Kind(), REQUIRED if titles else None, tip, (Label(label, titles or {}, empty),))


class Switch(Field):
    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        return widgets.CheckBox(value=default)


class Choice(Field):
    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self.titles = self._titles()
        box = widgets.ComboBox(choices=[(title, value) for value, title in self.titles.items()])
        if default in self.titles:
            box.native.setCurrentIndex(list(self.titles).index(default))
        return box

    def _titles(self) -> dict[Any, str]:
        kind = self.option.kind
        titles: dict[Any, str] = {None: self.when_empty or "automatic"} if self.option.default is None else {}
        if isinstance(kind, kinds.Switch):
            titles |= {True: "yes", False: "no"}
        elif isinstance(kind, kinds.Choice):
            titles |= {value: str(value) for value in kind.values}
        return titles | dict(self.option.label.titles)

    def set(self, value: Any) -> None:
        if value not in self.widget.choices:  # such as "cuda:1"; the operator checks it
            self.widget.set_choice(str(value), value)
        self.widget.native.setCurrentIndex(self.widget.choices.index(value))


class Count(Field):
    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        kind = self.option.kind if isinstance(self.option.kind, kinds.Count) else kinds.Count()
        label = self.option.label
        value = next(number for number in (default, label.start, kind.least) if number is not None)
        most = min(kind.most or _LARGEST_COUNT, _LARGEST_COUNT)
        return widgets.SpinBox(value=value, min=kind.least, max=most, step=label.step)


class Amount(Field):
    """A real number, typed as text: a spin box would round one such as 1e-6."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edit = widgets.LineEdit(value="" if default is None else repr(default))
        edit.native.setPlaceholderText(self.when_empty)
        return edit

    def set(self, value: Any) -> None:
        self.widget.value = "" if value is None else str(value)

    def chosen(self) -> Any:
        return self.widget.value.strip() or None

    def value(self, scan: Layer | None) -> float | None:
        text = self.chosen()
        if text is None and self.option.default is None:
            return None
        try:
            number = float(text or "")
        except ValueError:
            raise MedGPUError(f"{self.label} must be a number such as 0.5 or 1e-4, not {text or ''!r}.") from None
        kind = self.option.kind
        is_signed = isinstance(kind, kinds.AnyNumber) or (isinstance(kind, kinds.Amount) and kind.least < 0)
        return number if is_signed and math.isfinite(number) else check_amount(self.label, number)


class Index(Amount):
    """A whole number, or None."""

    def value(self, scan: Layer | None) -> int | None:
        text = self.chosen()
        if text and not (text.isdecimal() and len(text) < len(str(_LARGEST_COUNT))):
            raise MedGPUError(f"{self.label} must be a whole number from 0, not {text!r}.")
        return int(text) if text else None


class Ticks(Field):
    """Any number of a few choices, as a tuple. Where the default is None, that stands for all."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        assert isinstance(self.option.kind, kinds.Several)
        self._always = self.option.kind.always
        self._values = tuple(value for value in self.option.kind.values if value not in self._always)
        titles = [self.option.label.titles.get(value, value) for value in self._values]
        ticked = self._values if default is None else default
        boxes = [
            widgets.CheckBox(text=text, value=own in ticked) for text, own in zip(titles, self._values, strict=True)
        ]
        layout = "horizontal" if len("".join(titles)) <= _LETTERS_IN_A_ROW else "vertical"
        group = widgets.Container(widgets=boxes, layout=layout, labels=False)
        group.margins = (0, 0, 0, 0)
        return group

    def set(self, value: Any) -> None:
        ticked = self._values if value is None else self.option.checked(value)
        for box, own in zip(self.widget, self._values, strict=True):
            box.value = own in ticked

    def chosen(self) -> tuple[Any, ...] | None:
        ticked = tuple(own for box, own in zip(self.widget, self._values, strict=True) if box.value)
        return None if self.option.default is None and ticked == self._values else (*self._always, *ticked)


class Text(Field):
    """Words, or the name of a file. Empty stands for the default."""

    files = ""
    """The filter of a file dialog, if a file will do."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._default = default
        if isinstance(kind := self.option.kind, kinds.TableFile):
            self.files = f"{self.label} ({kind.suffixes} {kinds.WORKBOOKS})"
        elif isinstance(kind, kinds.ImageFile):
            self.files = IMAGE_FILES
        edit = self._editor()
        edit.native.setPlaceholderText(self.when_empty or default or "none")
        return edit

    def _editor(self) -> Any:
        return widgets.LineEdit()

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
        text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
        self.widget.value = "" if value is None or text == self._default else text

    def chosen(self) -> Any:
        return self.widget.value.strip() or self._default

    def value(self, scan: Layer | None) -> Any:
        return self._read(self.widget.value) or self._default

    def path(self) -> str:
        """For a field that takes only a file: its whole name, or nothing."""
        text = self.widget.value.strip()
        return str(as_path(text).absolute()) if text else ""

    def _read(self, text: str) -> str:
        text = text.strip()
        # A script may be run in another folder. A bare word is a column's name, even if some file is called that too.
        return str(as_path(text).absolute()) if self.files and Path(text).suffix and is_file(text) else text


def file_field(label: str, tip: str, empty: str, files: str, viewer: ViewerModel) -> Text:
    """A part of a larger field."""
    field = Text()
    field.files = files
    field.build(plain_option(label, tip, empty), viewer)
    return field


class Lines(Text):
    """One text, or a list of them with one on each line."""

    lines = 2

    def build(self, option: Option, viewer: ViewerModel) -> None:
        super().build(option, viewer)
        self.tip = self.widget.tooltip = f"{self.tip} One on each line."

    def _editor(self) -> Any:
        edit = widgets.TextEdit()
        box = edit.native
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


class Folder(Text):
    files = "folders"

    def _browse(self) -> None:
        if name := QFileDialog.getExistingDirectory(self.widget.native, self.label, self.path()):
            self.set(name)

    def value(self, scan: Layer | None) -> str | None:
        if not self.path() and self.option.default is REQUIRED:
            raise MedGPUError(
                f"No {self.label.lower()} are chosen. Press Save result after a run, and give that folder."
            )
        return self.path() or None


class FileOrNumber(Text):
    def value(self, scan: Layer | None) -> Any:
        text = self.widget.value.strip()
        if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
            return self.option.kind.from_text(self.label, text)
        if text and not is_file(text):
            raise MedGPUError(f"{self.label} must be a number from 0, or an image file, not {text!r}.")
        return self.path() or None


def is_file(text: str) -> bool:
    return os.path.isfile(as_path(text.strip()))  # noqa: PTH113 - unlike Path.is_file, it never raises
