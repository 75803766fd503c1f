"""The clusters as a list: their colours, sizes and what else there is room for."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtGui import QColor, QIcon, QPixmap
from qtpy.QtWidgets import QHeaderView, QSizePolicy, QTableView

from napari_medgpu.plugin.cluster.centres import Centres, shortened

if TYPE_CHECKING:
    from pandas import DataFrame

_ROW_HEIGHT, _ROWS, _SWATCH = 20, 6, 12
_MOST_COLUMNS = 5
_OTHERS = {  # the heading, the format and the tip
    "mean_angle_deg": ("spread", "{:.1f}°", "The mean angle from the cluster's axis"),
    "rms_error": ("error", "{:.3g}", "The root mean square difference from the data"),
    "x_mm": ("x", "{:z.0f}", "The centroid's mm to the right"),
    "y_mm": ("y", "{:z.0f}", "The centroid's mm to the front"),
    "z_mm": ("z", "{:z.0f}", "The centroid's mm upward"),
}


class _Column(NamedTuple):
    values: np.ndarray
    heading: str
    pattern: str
    tip: str


class _Rows(QAbstractTableModel):
    columns: tuple[_Column, ...] = ()
    colours = np.zeros((0, 4))

    def rowCount(self, parent: Any = None) -> int:
        return len(self.colours)

    def columnCount(self, parent: Any = None) -> int:
        return len(self.columns)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole:
            column = self.columns[index.column()]
            return "" if np.isnan(value := column.values[index.row()]) else column.pattern.format(value)
        if role == Qt.ItemDataRole.DecorationRole and index.column() == 0:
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


class ClusterTable(QTableView):
    picked = Signal(int)
    """With the label of a row that was clicked or reached with the keys."""

    def __init__(self) -> None:
        super().__init__()
        self._rows = _Rows(self)
        self.setModel(self._rows)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setShowGrid(False)
        self.setWordWrap(False)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        side, top = self.verticalHeader(), self.horizontalHeader()
        if side is not None and top is not None:
            side.hide()
            side.setMinimumSectionSize(_ROW_HEIGHT)
            side.setDefaultSectionSize(_ROW_HEIGHT)
            top.setMinimumSectionSize(30)
            top.setHighlightSections(False)
            top.setResizeContentsPrecision(50)
            top.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
        self.clicked.connect(lambda index: self.picked.emit(index.row() + 1))

    def fill(self, table: "DataFrame", centres: Centres, colours: np.ndarray) -> None:
        columns = [
            _Column(table["label"].to_numpy(), "label", "{:.0f}", "Its value in the Labels layer"),
            _Column(table["volume_mm3"].to_numpy(), "mm³", "{:,.0f}", "The cluster's volume"),
            *(_Column(table[name].to_numpy(), *look) for name, look in _OTHERS.items() if name in table),
        ]
        if columns[1].values.min() < 10:
            columns[1] = columns[1]._replace(pattern="{:,.4g}" if columns[1].values.max() < 1e4 else "{:,.1f}")
        if len(columns) + len(centres.names) <= _MOST_COLUMNS:
            for name, values in zip(centres.names, centres.values.T, strict=False):
                pattern = "{:,.0f}" if 1000 <= np.nanmax(abs(values)) < 1e7 else "{:z.3g}"
                columns.append(_Column(values, shortened(name, 7), pattern, name))
        self._rows.beginResetModel()
        self._rows.columns, self._rows.colours = tuple(columns), colours
        self._rows.endResetModel()
        if (top := self.horizontalHeader()) is not None:
            top.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
            for section in (0, 1) if len(columns) > 3 else ():
                top.setSectionResizeMode(section, QHeaderView.ResizeMode.ResizeToContents)
            self.setFixedHeight(top.sizeHint().height() + min(len(table), _ROWS) * _ROW_HEIGHT + 8)

    def point_at(self, label: int) -> None:
        if 1 <= label <= self._rows.rowCount():
            self.selectRow(label - 1)
        else:
            self.clearSelection()

    def keyPressEvent(self, event: Any) -> None:
        before = self.currentIndex().row()
        super().keyPressEvent(event)
        if (row := self.currentIndex().row()) != before:
            self.picked.emit(row + 1)
