"""A design matrix and its contrasts, drawn as FEAT and SPM draw them: a row for each map, a column for each term."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np
from qtpy.QtCore import QEvent, QRectF, Qt
from qtpy.QtGui import QImage, QPainter
from qtpy.QtWidgets import QToolTip, QWidget

from napari_medgpu.stats.analysis import Design

_MATRIX_HEIGHT = 72
_GAP = 5
_MOST_WEIGHT_ROWS = 3
_LABEL_SHARE = 0.26  # of the width, for the names of maps and contrasts


class DesignPicture(QWidget):
    """Each column runs from black at its least value to white at its greatest. Pointing at a cell gives its value."""

    def __init__(self) -> None:
        super().__init__()
        self.design: Design | None = None
        self._names: Sequence[str] = ()
        self._weights: list[tuple[str, np.ndarray]] = []

    def draw(self, design: Design, names: Sequence[str]) -> None:
        self.design = design
        self._names = [name or f"map {number}" for number, name in enumerate(names, 1)]
        self._weights = [
            (f"{'F: ' * contrast.is_f}{contrast.name}" if place == 0 else "", weights)
            for contrast in design.contrasts
            for place, weights in enumerate(contrast.weights)
        ]
        self.setFixedHeight(_MATRIX_HEIGHT + _GAP + self._line * (1 + min(len(self._weights), _MOST_WEIGHT_ROWS + 1)))
        self.update()

    def caption(self) -> str:
        assert self.design is not None
        rows, columns = self.design.matrix.shape
        blocks = self.design.blocks
        in_blocks = "" if blocks is None else f" in {len(set(blocks.tolist()))} blocks"
        return f"{rows} maps{in_blocks}, {columns} column{'s' * (columns > 1)}."

    def shades(self) -> np.ndarray:
        matrix = np.zeros((1, 1)) if self.design is None else self.design.matrix
        low = matrix.min(axis=0)
        span = np.ptp(matrix, axis=0)
        share = np.where(span > 0, (matrix - low) / np.where(span > 0, span, 1), matrix != 0)
        return np.ascontiguousarray(np.rint(255 * share), np.uint8)

    def paintEvent(self, event: Any) -> None:
        if self.design is None:
            return
        area = self._matrix_area()
        line = self._line
        shades = self.shades()
        rows, columns = shades.shape
        painter = QPainter(self)
        painter.setPen(self.palette().color(self.foregroundRole()))
        pixels = shades.tobytes()  # the image does not copy them
        painter.drawImage(area, QImage(pixels, columns, rows, columns, QImage.Format.Format_Grayscale8))

        def write(text: str, left: float, top: float, width: float, align: Any = Qt.AlignmentFlag.AlignCenter) -> None:
            text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideMiddle, int(width) - 2)
            painter.drawText(QRectF(left, top, width, line), align, text)

        def write_row(label: str, cells: Sequence[str], top: float) -> None:
            write(label, 0, top, area.left(), Qt.AlignmentFlag.AlignLeft)
            for place, text in enumerate(cells):
                write(text, area.left() + place * area.width() / columns, top, area.width() / columns)

        write_row("", self.design.columns, 0)
        write_row(self._names[0], [], area.top())
        write_row("⋮", [], area.center().y() - line / 2)
        write_row(self._names[-1], [], area.bottom() - line)
        listed = self._weights if len(self._weights) <= _MOST_WEIGHT_ROWS + 1 else self._weights[:_MOST_WEIGHT_ROWS]
        font = painter.font()
        font.setItalic(True)  # sets the contrasts apart from the maps
        painter.setFont(font)
        for place, (name, weights) in enumerate(listed):
            write_row(name, [f"{weight:z.3g}" for weight in weights], area.bottom() + _GAP + place * line)
        if more := len(self._weights) - len(listed):
            write(f"and {more} more rows", 0, area.bottom() + _GAP + len(listed) * line, self.width())
        painter.setPen(Qt.GlobalColor.gray)
        for place in range(columns if columns <= 30 else 0):
            painter.drawRect(QRectF(area.left(), area.top(), (place + 1) * area.width() / columns, area.height()))
        painter.end()

    def describe(self, x: float, y: float) -> str:
        """What lies at a point of the picture."""
        if self.design is None:
            return ""
        area = self._matrix_area()
        rows, columns = self.design.matrix.shape
        if y >= area.bottom():
            return "\n".join(f"{name}: {' '.join(f'{w:z.3g}' for w in weights)}" for name, weights in self._weights)
        column = int(np.clip((x - area.left()) / area.width() * columns, 0, columns - 1))
        if y < area.top():
            return self.design.columns[column]
        row = int((y - area.top()) / area.height() * rows)
        return f"Row {row + 1}, {self._names[row]}\n{self.design.columns[column]} = {self.design.matrix[row, column]:g}"

    def event(self, event: Any) -> bool:
        if event.type() != QEvent.Type.ToolTip:
            return super().event(event)
        text = escape(self.describe(event.pos().x(), event.pos().y()))
        QToolTip.showText(event.globalPos(), f"<p style='white-space: pre'>{text}</p>", self)
        return True

    @property
    def _line(self) -> int:
        return self.fontMetrics().height() + 1

    def _matrix_area(self) -> QRectF:
        left = round(_LABEL_SHARE * self.width())
        return QRectF(left, self._line, self.width() - left - 1, _MATRIX_HEIGHT)
