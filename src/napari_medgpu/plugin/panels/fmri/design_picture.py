"""The design of an fMRI run, with time running to the right."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from qtpy.QtCore import QPointF, QRectF, Qt
from qtpy.QtGui import QColor, QImage, QPainter, QPen, QPolygonF

from napari_medgpu.plugin.widgets.design_picture import DesignPicture
from napari_medgpu.plugin.widgets.plot import BLUE, GREY, ORANGE
from napari_medgpu.stats.analysis import Design

_MOST_TRACES = 8
_LABEL_SHARE, _WEIGHT_SHARE = 0.26, 0.1  # of the width
_GAP = 3


class TimeDesignPicture(DesignPicture):
    """A trace for each condition, with its weight in the first contrast. The other columns are bands of grey."""

    def draw(self, design: Design, names: Sequence[str]) -> None:
        """`names` are those of the first columns, which stand for the conditions."""
        self.design = design
        self._names = names[:_MOST_TRACES]
        self._has_more = len(names) > _MOST_TRACES
        self._band = min(3 * (len(design.columns) - len(self._names)), 2 * self._line)
        self._band = self._band and max(self._band, self._line)
        self._row = self._line if len(self._names) <= _MOST_TRACES // 2 else self._line - 3
        self.setFixedHeight(self._row * len(self._names) + _GAP + self._band)
        self.update()

    def caption(self) -> str:
        assert self.design is not None
        return "{:,} volumes, {} columns.".format(*self.design.matrix.shape)

    def paintEvent(self, event: Any) -> None:
        if self.design is None:
            return
        area = self._matrix_area()
        shades = self.shades()
        painter = QPainter(self)
        weights = self.design.contrasts[0].weights
        ink = self.palette().color(self.foregroundRole())
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)

        def write(text: str, box: QRectF, align: Any) -> None:
            painter.setPen(ink)
            text = painter.fontMetrics().elidedText(text, Qt.TextElideMode.ElideMiddle, int(box.width()) - 2)
            painter.drawText(box.adjusted(0, -2, 0, 2), align | Qt.AlignmentFlag.AlignVCenter, text)

        times = np.linspace(area.left(), area.right(), len(shades))
        for place, name in enumerate(self._names):
            top = place * self._row
            own = weights[:, place]
            weight = "F" if len(own) > 1 else f"{own[0]:+.2g}"
            write(name, QRectF(0, top, area.left(), self._row), Qt.AlignmentFlag.AlignLeft)
            at_right = QRectF(area.right(), top, self.width() - area.right(), self._row)
            write(weight * bool(own.any()), at_right, Qt.AlignmentFlag.AlignRight)
            painter.setPen(QPen(QColor(GREY if not own.any() else BLUE if own.sum() < 0 else ORANGE), 1.2))
            heights = top + 1 + (self._row - 3) * (1 - shades[:, place] / 255)
            painter.drawPolyline(QPolygonF([QPointF(x, y) for x, y in zip(times, heights, strict=True)]))
        if self._band:
            rest = shades[:, len(self._names) :].T
            top = self.height() - self._band
            pixels = rest.tobytes()  # the image does not copy them
            image = QImage(pixels, rest.shape[1], len(rest), rest.shape[1], QImage.Format.Format_Grayscale8)
            painter.drawImage(QRectF(area.left(), top, area.width(), self._band), image)
            label = f"{len(rest)} {'more' if self._has_more else 'nuisance'}"
            write(label, QRectF(0, top, area.left(), self._band), Qt.AlignmentFlag.AlignLeft)
        painter.end()

    def describe(self, x: float, y: float) -> str:
        if self.design is None:
            return ""
        area = self._matrix_area()
        rows, columns = self.design.matrix.shape
        traces = len(self._names)
        in_band = (y - self.height() + self._band) / max(self._band, 1)
        column = traces + in_band * (columns - traces) if in_band >= 0 else min(y / self._row, traces - 1)
        column = int(np.clip(column, 0, columns - 1))
        row = int(np.clip(round((x - area.left()) / area.width() * (rows - 1)), 0, rows - 1))
        return f"{self.design.columns[column]} = {self.design.matrix[row, column]:.3g} in volume {row}"

    def _matrix_area(self) -> QRectF:
        return QRectF(_LABEL_SHARE * self.width(), 0, (1 - _LABEL_SHARE - _WEIGHT_SHARE) * self.width(), self.height())
