"""The cluster table on the screen."""

from typing import TYPE_CHECKING

import numpy as np
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QHeaderView, QSizePolicy

from napari_medgpu.plugin.widgets.row_table import ROW_HEIGHT, Column, RowTable

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMNS = (  # the table's name for it, the heading, the format and the tip
    ("voxels", "voxels", "{:,.0f}", "The cluster's size. A row without one is a sub-peak of the cluster above"),
    ("peak", "peak", "{:.3g}", "The statistic at the peak"),
    ("x_mm", "x", "{:z.0f}", "mm to the right"),
    ("y_mm", "y", "{:z.0f}", "mm to the front"),
    ("z_mm", "z", "{:z.0f}", "mm upward"),
    ("p_fwe", "p", "{:.3g}", "The cluster's smallest corrected p, or that at a sub-peak"),
)


class ClusterList(RowTable):
    picked = Signal(tuple)
    """The peak, in RAS mm, of a row that was clicked or reached with the keys."""

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip("Click a cluster to go to its peak.")
        self.setMinimumHeight(5 * ROW_HEIGHT)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.fill(None)

    def fill(self, table: "DataFrame | None") -> None:
        self.table = table
        shown = None if table is None else table.assign(voxels=table["voxels"].where(table["subpeak"] == 0))
        self._show(Column(np.empty(0) if shown is None else shown[name].to_numpy(), *look) for name, *look in _COLUMNS)
        if (top := self.horizontalHeader()) is not None:
            top.setSectionResizeMode(len(_COLUMNS) - 1, QHeaderView.ResizeMode.ResizeToContents)

    def _pick(self, row: int) -> None:
        if self.table is not None:
            self.picked.emit(tuple(self.table[["x_mm", "y_mm", "z_mm"]].iloc[row]))
