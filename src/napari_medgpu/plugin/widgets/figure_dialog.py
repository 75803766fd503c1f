"""A figure of what is in view, with a preview."""

from pathlib import Path
from typing import Any

from qtpy import QtGui, QtWidgets
from qtpy.QtCore import Qt

import napari_medgpu as mg
from napari_medgpu.plugin.layers.figure_options import Subject
from napari_medgpu.plugin.widgets.controls import button
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.report import Report

_LAYOUTS = {"planes": "three planes", "row": "a row of slices", "mosaic": "a mosaic", "glass": "a glass brain"}
_FORMATS = ("png", "pdf", "svg")
_PREVIEW = (860, 480)  # pixels
_PREVIEW_DPI = 150
_MM_PER_INCH = 25.4


class FigureDialog(QtWidgets.QDialog):
    def __init__(self, subject: Subject, parent: QtWidgets.QWidget) -> None:
        super().__init__(parent)
        self.setWindowTitle("Figure")
        self.subject = subject
        self.layout_choice = QtWidgets.QComboBox()
        for name, title in _LAYOUTS.items():
            self.layout_choice.addItem(title, name)
        self.layout_choice.setCurrentIndex(int(subject.is_slab))
        if subject.chart:
            self.layout_choice.insertItem(0, subject.chart, None)
            self.layout_choice.setCurrentIndex(0)
        self.layout_choice.setEnabled(not subject.is_chart)
        self.layout_choice.setToolTip("Three planes meet at the crosshair. Slices follow the plane on the canvas.")
        self.width_mm = _amount(1000, " mm", "85 for one column of a journal, and 180 for two.", "automatic")
        self.height_mm = _amount(1000, " mm", "By default as high as it needs.", "automatic")
        self.dpi = _amount(2400, " dpi", "Of the whole of a PNG, and of the slices in a PDF or SVG.")
        self.dpi.setMinimum(30)
        self.dpi.setValue(300)
        self.file_format = QtWidgets.QComboBox()
        self.file_format.addItems([name.upper() for name in _FORMATS])
        self.preview = QtWidgets.QLabel()
        self.preview.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self.preview.setFixedSize(*_PREVIEW)
        self.report = Report()
        self.save_button = button("Save…", "Write the figure.", self._ask_and_save)
        self.save_button.setAutoDefault(False)  # Enter ends a number
        self._size_mm = (0.0, 0.0)
        self._drawing = Latest(self)
        self._saving = Latest(self)
        self._lay_out()

        self._drawing.answered.connect(self._show)
        self._drawing.failed.connect(self._refuse)
        self._saving.answered.connect(lambda path: self.report.tell(f"Saved {path}."))
        self._saving.failed.connect(self.report.fail)
        self.layout_choice.currentIndexChanged.connect(self._draw)
        self.width_mm.valueChanged.connect(self._draw)
        self.height_mm.valueChanged.connect(self._draw)
        self.dpi.valueChanged.connect(self._tell_size)
        self._draw()

    @property
    def busy(self) -> bool:
        return self._drawing.busy or self._saving.busy

    def save(self, path: Path) -> None:
        """In the chosen format, unless the name ends in another."""
        if path.suffix[1:].lower() not in _FORMATS:
            path = path.with_name(f"{path.name}.{self.file_format.currentText().lower()}")
        source = self.subject.source
        arguments: dict[str, Any] = self._arguments() | {"dpi": self.dpi.value()}

        def write() -> Path:
            mg.figure(source, path, **arguments)
            return path

        self.report.tell("Saving…")
        self._saving.ask(write)

    def _lay_out(self) -> None:
        choices = QtWidgets.QHBoxLayout()
        for title, widget in (
            ("Layout", self.layout_choice),
            ("Width", self.width_mm),
            ("Height", self.height_mm),
            ("Resolution", self.dpi),
            ("Format", self.file_format),
        ):
            choices.addWidget(QtWidgets.QLabel(title))
            choices.addWidget(widget, 1)
        outcome = QtWidgets.QHBoxLayout()
        outcome.addWidget(self.report, 1)
        outcome.addWidget(self.save_button, 0, Qt.AlignmentFlag.AlignBottom)
        column = QtWidgets.QVBoxLayout(self)
        column.addLayout(choices)
        column.addWidget(self.preview, 0, Qt.AlignmentFlag.AlignCenter)
        column.addLayout(outcome)

    def _arguments(self) -> dict[str, Any]:
        size = {"width": self.width_mm.value() or None, "height": self.height_mm.value() or None}
        return self.subject.arguments(self.layout_choice.currentData()) | size

    def _draw(self) -> None:
        source = self.subject.source
        arguments = self._arguments()

        def draw() -> tuple[bytes, tuple[float, float]]:
            page: Any = mg.figure(source, **arguments, dpi=_PREVIEW_DPI)
            return page.to_bytes(), tuple(page.get_size_inches() * _MM_PER_INCH)

        self.report.tell("Drawing…")
        self._drawing.ask(draw)

    def _show(self, drawn: tuple[bytes, tuple[float, float]]) -> None:
        content, self._size_mm = drawn
        picture = QtGui.QPixmap()
        picture.loadFromData(content)
        ratio = self.devicePixelRatioF()
        size = picture.size().boundedTo(self.preview.size() * ratio)
        picture = picture.scaled(size, Qt.AspectRatioMode.KeepAspectRatio, Qt.TransformationMode.SmoothTransformation)
        picture.setDevicePixelRatio(ratio)
        self.preview.setPixmap(picture)
        self.save_button.setEnabled(True)
        self._tell_size()

    def _tell_size(self) -> None:
        if self.save_button.isEnabled() and not self.busy:
            width, height = self._size_mm
            across, down = (int(side / _MM_PER_INCH * self.dpi.value()) for side in self._size_mm)
            self.report.tell(f"{width:.0f} by {height:.0f} mm; as a PNG, about {across:,} by {down:,} pixels.")

    def _refuse(self, message: str) -> None:
        self.preview.clear()
        self.save_button.setEnabled(False)
        self.report.fail(message)

    def _ask_and_save(self) -> None:
        suffix = self.file_format.currentText().lower()
        if name := QtWidgets.QFileDialog.getSaveFileName(self, "Save the figure", f"figure.{suffix}", f"*.{suffix}")[0]:
            self.save(Path(name))


def open_figure(subject: Subject, parent: QtWidgets.QWidget) -> FigureDialog:
    """It leaves the window free, and takes the place of an earlier one of the same panel."""
    for earlier in parent.findChildren(FigureDialog):
        earlier.close()
    dialog = FigureDialog(subject, parent)
    dialog.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    dialog.show()
    return dialog


def _amount(most: int, unit: str, tip: str, when_zero: str = "") -> QtWidgets.QSpinBox:
    made = QtWidgets.QSpinBox()
    made.setRange(0, most)
    made.setSuffix(unit)
    made.setSpecialValueText(when_zero)
    made.setToolTip(tip)
    made.setKeyboardTracking(False)
    made.setButtonSymbols(QtWidgets.QAbstractSpinBox.ButtonSymbols.NoButtons)
    return made
