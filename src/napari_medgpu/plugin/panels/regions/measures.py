"""The page of measures: a table of one image's regions, and a plot of the selected region."""

from collections.abc import Callable
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pyqtgraph as pg
from qtpy import QtWidgets
from qtpy.QtCore import QSignalBlocker, Signal

from napari_medgpu.plugin.widgets.controls import button, button_row, keep_narrow, row
from napari_medgpu.plugin.widgets.plot import BLUE, GREY, Plot
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.row_table import ROW_HEIGHT, Column, RowTable, shared_prefix, without
from napari_medgpu.plugin.widgets.values_plot import ValuesPlot
from napari_medgpu.regions.table import OK

if TYPE_CHECKING:
    from pandas import DataFrame

_HEIGHTS = (130, 170)
_COLUMNS = (  # the table's name for it, the heading, the format and the tip
    ("volume_mm3", "mm³", "{:,.0f}", "The whole region's volume"),
    ("coverage", "data", "{:.0%}", "The share of the region that has data"),
    ("mean", "mean", "{:.4g}", "Empty where the region has no value"),
    ("median", "median", "{:.4g}", ""),
    ("sd", "SD", "{:.3g}", ""),
    ("name", "region", "{}", ""),
)


class _RegionList(RowTable):
    picked = Signal(int)

    def __init__(self) -> None:
        super().__init__()
        self.setToolTip("Click a region to go there, and to plot its mean.")
        self.setMinimumHeight(5 * ROW_HEIGHT)
        self.setSizePolicy(QtWidgets.QSizePolicy.Policy.Ignored, QtWidgets.QSizePolicy.Policy.Ignored)

    def fill(self, rows: "DataFrame") -> None:
        names = [_title(*own) for own in rows[["label", "name", "status"]].to_numpy()]
        rows = rows.assign(name=without(shared_prefix(names), names))
        self._show(_plain(Column(rows[name].to_numpy(), *look)) for name, *look in _COLUMNS)
        self._fit_columns()

    def _pick(self, row: int) -> None:
        self.picked.emit(row)


class Measures(QtWidgets.QWidget):
    picked = Signal(int)
    """The label of a region that was clicked."""

    def __init__(self, export: Callable[[str], None], test: Callable[[], None]) -> None:
        """`export` is given "regions" or "time_courses"."""
        super().__init__()
        self._table: DataFrame | None = None
        self._rows: DataFrame | None = None
        self.label: int | None = None
        self.image = keep_narrow(QtWidgets.QComboBox())
        self.image.setSizePolicy(QtWidgets.QSizePolicy.Policy.Expanding, QtWidgets.QSizePolicy.Policy.Fixed)
        self.frame = QtWidgets.QSpinBox()
        self.frame.setPrefix("frame ")
        self.frame.setToolTip("The frame that the table lists, from 0.")
        self.regions = _RegionList()
        self.caption = Report()
        self.dots = ValuesPlot()
        self.course = Plot()
        self.line = pg.PlotDataItem(pen=pg.mkPen(BLUE), antialias=True, connect="finite")
        self.now = pg.InfiniteLine(pen=pg.mkPen(GREY))
        self.course.addItem(self.line)
        self.course.addItem(self.now, ignoreBounds=True)
        self.export_button = button("Export table…", "Save every image, frame and region.", lambda: export("regions"))
        tip = "Save the means, with a column for each region."
        self.courses_button = button("Time courses…", tip, lambda: export("time_courses"))
        self.test_button = button("Group test", "Test these measures over the subjects, in the Group test panel.", test)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(row(self.image, self.frame))
        column.addWidget(self.regions, stretch=1)
        column.addWidget(self.caption)
        for plot in (self.dots, self.course):
            plot.limit_height(*_HEIGHTS)
            plot.hide()
            column.addWidget(plot)
        column.addWidget(button_row(self.export_button, self.courses_button, self.test_button))
        self.image.currentIndexChanged.connect(self._fill)
        self.frame.valueChanged.connect(self._fill)
        self.regions.picked.connect(self._pick)

    def present(self, table: "DataFrame", label: int | None = None) -> None:
        self._table = table
        self.label = label
        is_series = has_time_courses(table)
        with QSignalBlocker(self.image), QSignalBlocker(self.frame):
            self.image.clear()
            for name in table["image"].unique():
                self.image.addItem(str(name), name)
            self.frame.setValue(0)
        self.courses_button.setVisible(is_series)
        self.test_button.setVisible(not is_series and len(table) > table["label"].nunique())
        self._fill()

    def _fill(self) -> None:
        if (table := self._table) is None:
            return
        own = table[table["image"] == self.image.currentData()]
        with QSignalBlocker(self.frame):
            self.frame.setMaximum(int(own["frame"].max()))
        self.frame.setVisible(self.frame.maximum() > 0)
        self._rows = own[own["frame"] == self.frame.value()]
        self.regions.fill(self._rows)
        labels = self._rows["label"].tolist()
        if labels:
            number = labels.index(self.label) if self.label in labels else 0
            self.regions.selectRow(number)
            self._draw(number)

    def _pick(self, number: int) -> None:
        self._draw(number)
        self.picked.emit(self.label)

    def _draw(self, number: int) -> None:
        assert self._table is not None and self._rows is not None
        region = self._rows.iloc[number]
        self.label = int(region["label"])
        rows = self._table[self._table["label"] == self.label]
        own = rows[rows["image"] == region["image"]]
        is_series = has_time_courses(own)
        self.caption.tell(_title(*region[["label", "name", "status"]]))
        self.course.setVisible(is_series)
        self.dots.setVisible(not is_series and len(rows) > 1)
        if is_series:
            self.line.setData(own["time_s"].to_numpy(float), own["mean"].to_numpy(float))
            self.now.setPos(float(region["time_s"]))
            self.course.setLabel("bottom", escape("the mean against time (s)"))
            self.course.getPlotItem().vb.autoRange(padding=0.04)
            self.course.follow_theme()
        elif len(rows) > 1:
            names = [f"{image}, frame {frame}" for image, frame in rows[["image", "frame"]].to_numpy()]
            self.dots.draw_in_order(rows["mean"].to_numpy(np.float64), names, "the mean in each image and frame")


def has_time_courses(table: "DataFrame") -> bool:
    return bool(table["frame"].nunique() > 1 and table["time_s"].notna().all())


def time_courses(table: "DataFrame") -> "DataFrame":
    """A row for each image and frame, with each region's mean in a column."""
    regions = table.drop_duplicates("label").set_index("label")["name"].astype(str)
    is_unclear = regions.duplicated(keep=False) | regions.isin(["", "nan", "image", "frame", "time_s"])
    names = regions.where(~is_unclear, regions + " " + regions.index.astype(str))
    wide = table.pivot(index=["image", "frame", "time_s"], columns="label", values="mean")
    return wide.loc[table["image"].unique()].rename(columns=names).rename_axis(columns=None).reset_index()


def _plain(column: Column) -> Column:
    """A scanner's large values are written out, without an exponent."""
    if column.pattern.endswith("g}") and 1e3 <= np.nanmax(np.abs(column.values), initial=0) < 1e7:
        return column._replace(pattern="{:.6g}" if np.nanmin(np.abs(column.values)) < 100 else "{:,.0f}")
    return column


def _title(label: int, name: object, status: str) -> str:
    title = name if isinstance(name, str) and name else f"label {label}"
    return title if status == OK else f"{title}: {status}"
