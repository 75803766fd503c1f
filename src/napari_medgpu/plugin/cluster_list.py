"""The cluster table on the screen."""

from typing import TYPE_CHECKING, Any

from qtpy.QtCore import QAbstractTableModel, QModelIndex, Qt, Signal
from qtpy.QtWidgets import QHeaderView, QSizePolicy, QTableView

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS = (  # the table's name for it, the heading, the format and the tip
    ("voxels", "voxels", "{:,.0f}", "The cluster's size"),
    ("peak", "peak", "{:.3g}", "The statistic at the peak"),
    ("x_mm", "x", "{:z.0f}", "mm to the right"),
    ("y_mm", "y", "{:z.0f}", "mm to the front"),
    ("z_mm", "z", "{:z.0f}", "mm upward"),
    ("p_fwe", "p", "{:.3g}", "The cluster's smallest corrected p"),
)
_ROW_HEIGHT = 20


class _Rows(QAbstractTableModel):
    table: "DataFrame | None" = None

    def rowCount(self, parent: Any = None) -> int:
        return 0 if self.table is None else len(self.table)

    def columnCount(self, parent: Any = None) -> int:
        return len(_COLUMNS)

    def data(self, index: QModelIndex, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if role == Qt.ItemDataRole.DisplayRole and self.table is not None:
            name, _, pattern, _ = _COLUMNS[index.column()]
            return pattern.format(self.table[name].iloc[index.row()])
        return Qt.AlignmentFlag.AlignCenter if role == Qt.ItemDataRole.TextAlignmentRole else None

    def headerData(self, section: int, orientation: Qt.Orientation, role: int = Qt.ItemDataRole.DisplayRole) -> Any:
        if orientation != Qt.Orientation.Horizontal:
            return None
        _, heading, _, tip = _COLUMNS[section]
        return heading if role == Qt.ItemDataRole.DisplayRole else tip if role == Qt.ItemDataRole.ToolTipRole else None


class ClusterList(QTableView):
    picked = Signal(tuple)
    """The peak, in RAS mm, of a row that was clicked or reached with the keys."""

    def __init__(self) -> None:
        super().__init__()
        self._rows = _Rows(self)
        self.setModel(self._rows)
        self.setSelectionBehavior(QTableView.SelectionBehavior.SelectRows)
        self.setSelectionMode(QTableView.SelectionMode.SingleSelection)
        self.setShowGrid(False)
        self.setToolTip("Click a cluster to go to its peak.")
        side, top = self.verticalHeader(), self.horizontalHeader()
        if side is not None and top is not None:
            side.hide()
            side.setMinimumSectionSize(_ROW_HEIGHT)
            side.setDefaultSectionSize(_ROW_HEIGHT)
            top.setMinimumSectionSize(30)
            top.setHighlightSections(False)
            top.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
            top.setSectionResizeMode(len(_COLUMNS) - 1, QHeaderView.ResizeMode.ResizeToContents)
        self.setMinimumHeight(5 * _ROW_HEIGHT)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.clicked.connect(self._pick)

    @property
    def table(self) -> "DataFrame | None":
        return self._rows.table

    def fill(self, table: "DataFrame | None") -> None:
        self._rows.beginResetModel()
        self._rows.table = table
        self._rows.endResetModel()

    def keyPressEvent(self, event: Any) -> None:
        before = self.currentIndex().row()
        super().keyPressEvent(event)
        if self.currentIndex().row() != before:
            self._pick(self.currentIndex())

    def _pick(self, index: QModelIndex) -> None:
        if self.table is not None and index.isValid():
            self.picked.emit(tuple(self.table[["x_mm", "y_mm", "z_mm"]].iloc[index.row()]))
