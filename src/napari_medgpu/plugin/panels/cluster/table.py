"""The clusters as a list: their colours, sizes and what else there is room for."""

from typing import TYPE_CHECKING

import numpy as np
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QHeaderView, QSizePolicy

from napari_medgpu.plugin.panels.cluster.centres import Centres, shortened
from napari_medgpu.plugin.widgets.row_table import ROW_HEIGHT, Column, RowTable

if TYPE_CHECKING:
    from pandas import DataFrame

_LEAST_ROWS = 4
_MOST_COLUMNS = 5
_OTHERS = {  # the heading, the format and the tip
    "mean_angle_deg": ("spread", "{:.1f}°", "The mean angle from the cluster's axis"),
    "rms_error": ("error", "{:.3g}", "The root mean square difference from the data"),
    "x_mm": ("x", "{:z.0f}", "The centroid's mm to the right"),
    "y_mm": ("y", "{:z.0f}", "The centroid's mm to the front"),
    "z_mm": ("z", "{:z.0f}", "The centroid's mm upward"),
}


class ClusterTable(RowTable):
    picked = Signal(int)
    """With the label of a row that was clicked or reached with the keys."""

    def __init__(self) -> None:
        super().__init__()
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)

    def fill(self, table: "DataFrame", centres: Centres, colours: np.ndarray) -> None:
        columns = [
            Column(table["label"].to_numpy(), "label", "{:.0f}", "Its value in the Labels layer"),
            Column(table["volume_mm3"].to_numpy(), "mm³", "{:,.0f}", "The cluster's volume"),
            *(Column(table[name].to_numpy(), *look) for name, look in _OTHERS.items() if name in table),
        ]
        if columns[1].values.min() < 10:
            columns[1] = columns[1]._replace(pattern="{:,.4g}" if columns[1].values.max() < 1e4 else "{:,.1f}")
        if len(columns) + len(centres.names) <= _MOST_COLUMNS:
            for name, values in zip(centres.names, centres.values.T, strict=False):
                pattern = "{:,.0f}" if 1000 <= np.nanmax(abs(values)) < 1e7 else "{:z.3g}"
                columns.append(Column(values, shortened(name, 7), pattern, name))
        self._show(columns, colours)
        if (top := self.horizontalHeader()) is not None:
            top.setSectionResizeMode(QHeaderView.ResizeMode.Stretch)
            for section in (0, 1) if len(columns) > 3 else ():
                top.setSectionResizeMode(section, QHeaderView.ResizeMode.ResizeToContents)
            self.setMinimumHeight(top.sizeHint().height() + min(len(table), _LEAST_ROWS) * ROW_HEIGHT + 8)

    def point_at(self, label: int) -> None:
        if 1 <= label <= self._rows.rowCount():
            self.selectRow(label - 1)
        else:
            self.clearSelection()

    def _pick(self, row: int) -> None:
        self.picked.emit(row + 1)
