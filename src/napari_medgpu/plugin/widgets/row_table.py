"""A compact table of numbers and names, one of whose rows can be picked."""

import os
import re
from collections.abc import Iterable
from html import escape
from typing import Any, NamedTuple

import numpy as np
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QHeaderView, QTableView

ROW_HEIGHT = 20
_SWATCH = 12
_PADDING = 10
_ROWS_MEASURED = 200
_MANY_NAMES = 20


class Column(NamedTuple):
    values: np.ndarray
    heading: str
    pattern: str
    tip: str

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind in "OU"

    def text(self, row: int) -> str:
        value = self.values[row]
        return "" if not isinstance(value, str) and np.isnan(value) else self.pattern.format(value)


class _Rows(QAbstractTableModel):
    columns: tuple[Column, ...] = ()
    colours: np.ndarray | None = None

    def rowCount(self, parent: Any = None) -> int:
        return len(self.columns[0].values) if self.columns else 0

    def columnCount(self, parent: Any = None) -> int:
        return len(self.columns)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        column = self.columns[index.column()]
        if role == Qt.ItemDataRole.DisplayRole:
            return column.text(index.row())
        if role == Qt.ItemDataRole.ToolTipRole and column.is_text:
            return f"<p>{escape(column.text(index.row()))}</p>"
        if role == Qt.ItemDataRole.TextAlignmentRole and column.is_text:
            return Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter
        if role == Qt.ItemDataRole.DecorationRole and index.column() == 0 and self.colours is not None:
            swatch = QPixmap(_SWATCH, _SWATCH)
            swatch.fill(QColor.fromRgbF(*self.colours[index.row(), :3].tolist()))
            icon = QIcon(swatch)
            icon.addPixmap(swatch, QIcon.Mode.Selected)  # or Qt would tint it
            return icon
        return Qt.AlignmentFlag.AlignCenter if role == Qt.ItemDataRole.TextAlignmentRole else None

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if orientation != Qt.Orientation.Horizontal or section >= len(self.columns):
            return None
        _, heading, _, tip = self.columns[section]
        return heading if role == Qt.ItemDataRole.DisplayRole else tip if role == Qt.ItemDataRole.ToolTipRole else None


class RowTable(QTableView):
    def __init__(self) -> None:
        super().__init__()
        self._rows = _Rows(self)
        self.setModel(self._rows)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setShowGrid(False)
        self.setWordWrap(False)
        side = self.verticalHeader()
        top = self.horizontalHeader()
        if side is not None and top is not None:
            side.hide()
            side.setMinimumSectionSize(ROW_HEIGHT)
            side.setDefaultSectionSize(ROW_HEIGHT)
            top.setMinimumSectionSize(30)
            top.setHighlightSections(False)
            top.setResizeContentsPrecision(50)
            top.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.clicked.connect(self._click)

    def _show(self, columns: Iterable[Column], colours: np.ndarray | None = None) -> None:
        self._rows.beginResetModel()
        self._rows.columns = tuple(columns)
        self._rows.colours = colours
        self._rows.endResetModel()

    def _fit_columns(self) -> None:
        """Numbers get the width that they need, and names the rest. Without names, the rest is shared out."""
        if (top := self.horizontalHeader()) is None:
            return
        self.ensurePolished()
        self.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        top.setMinimumSectionSize(_PADDING)
        has_text = any(column.is_text for column in self._rows.columns)
        for number, column in enumerate(self._rows.columns):
            texts = [f"{column.heading} ", *map(column.text, range(min(len(column.values), _ROWS_MEASURED)))]
            is_fixed = not column.is_text if has_text else column.heading in ("#", "p")
            top.setSectionResizeMode(
                number, QHeaderView.ResizeMode.Fixed if is_fixed else QHeaderView.ResizeMode.Stretch
            )
            if is_fixed:
                top.resizeSection(number, max(map(self.fontMetrics().horizontalAdvance, texts)) + _PADDING)

    def _pick(self, row: int) -> None:
        """A row was clicked, or reached with the keys."""

    def _click(self, index: QModelIndex) -> None:
        if index.isValid():
            self._pick(index.row())

    def keyPressEvent(self, event: Any) -> None:
        before = self.currentIndex().row()
        super().keyPressEvent(event)
        if self.currentIndex().row() != before:
            self._click(self.currentIndex())


def shared_prefix(names: Iterable[object]) -> str:
    """The words that begin all of an atlas's many names, such as "7Networks_". A narrow column is better without."""
    texts = [str(name) for name in names]
    common = os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)
    words = re.match(r".*[_ -]", common) if len(texts) >= _MANY_NAMES else None
    return "" if words is None or words[0] == "label " else words[0]


def without(prefix: str, names: Iterable[object]) -> np.ndarray:
    return np.array([str(name).removeprefix(prefix) for name in names], object)
