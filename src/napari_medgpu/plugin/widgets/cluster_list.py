"""The table of a test's clusters, or of its regions, on the screen."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QSizePolicy

from napari_medgpu.plugin.widgets.row_table import ROW_HEIGHT, Column, RowTable, shared_prefix, without
from napari_medgpu.stats.reporting.cluster_table import blank_at_subpeaks

if TYPE_CHECKING:
    from pandas import DataFrame

_OF_CLUSTERS = (  # the table's name for it, the heading, the format and the tip
    ("cluster", "#", "{:.0f}", "The cluster's label. A row without one is a sub-peak of the cluster above"),
    ("voxels", "voxels", "{:,.0f}", "The cluster's size"),
    ("peak", "peak", "{:.3g}", "The statistic at the peak"),
    ("x_mm", "x", "{:z.0f}", "mm to the right"),
    ("y_mm", "y", "{:z.0f}", "mm to the front"),
    ("z_mm", "z", "{:z.0f}", "mm upward"),
    ("p_fwe", "p", "{:.3g}", "The cluster's smallest corrected p, or that at a sub-peak"),
    ("region", "region", "{}", "The atlas's region at the peak, or the nearest within 10 mm"),
)
_OF_REGIONS = (
    ("effect", "effect", "{:.3g}", "The contrast's estimate"),
    ("t", "t", "{:.3g}", "The statistic"),
    ("F", "F", "{:.3g}", "The statistic"),
    ("p_fwe", "p", "{:.3g}", "Corrected family-wise over the regions. One without a p could not be tested"),
    ("name", "region", "{}", "The most significant first"),
)


class ClusterList(RowTable):
    picked = Signal(int)
    """The row that was clicked, or reached with the keys."""

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip("Click a row to go to its peak, and to plot the subjects' values there.")
        self.setMinimumHeight(4 * ROW_HEIGHT)
        self.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Ignored)
        self.fill(None)

    def fill(self, table: "DataFrame | None", names: Iterable[str] = ()) -> None:
        """`names` are all those of the atlas."""
        self.table = table
        if table is None:
            self._show(column._replace(values=column.values[:0]) for column in self._rows.columns)
            return
        columns = _OF_CLUSTERS if "cluster" in table else _OF_REGIONS
        if "cluster" in table:
            table = blank_at_subpeaks(table, "cluster", "voxels")
        prefix = shared_prefix(names)
        table = table.assign(**{name: without(prefix, table[name]) for name in ("region", "name") if name in table})
        self._show(Column(table[name].to_numpy(), *look) for name, *look in columns if name in table)
        self._fit_columns()

    def _pick(self, row: int) -> None:
        if self.table is not None:
            self.picked.emit(row)
