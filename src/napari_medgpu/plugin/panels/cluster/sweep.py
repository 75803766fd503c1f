"""The page of a sweep: three measures against k, of which a click takes one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QLabel, QVBoxLayout, QWidget

from napari_medgpu.plugin.widgets.controls import button
from napari_medgpu.plugin.widgets.plot import BLUE, ORANGE, Plot
from napari_medgpu.plugin.widgets.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame

_MEASURES = {  # the heading and the tip
    "squared_error": ("Error, % of the largest", "The summed squared distance from the centres. Look for a bend."),
    "silhouette": ("Silhouette", "From -1 to 1: how much nearer voxels are to their own cluster than to the next."),
    "stability": ("Stability", "The adjusted Rand index between fits to two halves. At 1 they agree fully."),
}
_HEIGHT = 104
_AXIS_WIDTH = 38
_MOST_TICKS = 10


class SweepPlots(QWidget):
    picked = Signal(int)

    def __init__(self, export: Callable[[str], None]) -> None:
        super().__init__()
        self.table: DataFrame | None = None
        self.plots: dict[str, Plot] = {}
        self.curves: dict[str, pg.PlotDataItem] = {}
        self._headings: dict[str, QLabel] = {}
        self._cursors: list[pg.InfiniteLine] = []
        self.caption = Report()
        self.export_button = button("Export table…", "Save these measures as TSV.", lambda: export("sweep"))
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(2)
        column.addWidget(self.caption)
        for name, (_, tip) in _MEASURES.items():
            plot = Plot()
            cursor = pg.InfiniteLine(pen=pg.mkPen(ORANGE, width=2))
            curve = pg.PlotDataItem(
                pen=pg.mkPen(BLUE), symbol="o", symbolSize=6, symbolPen=None, symbolBrush=BLUE, antialias=True
            )
            plot.setFixedHeight(_HEIGHT)
            plot.getAxis("left").setWidth(_AXIS_WIDTH)
            plot.addItem(cursor, ignoreBounds=True)
            plot.addItem(curve)
            plot.setToolTip(tip)
            plot.setCursor(Qt.CursorShape.PointingHandCursor)
            plot.scene().sigMouseClicked.connect(self._click)
            self.plots[name] = plot
            self.curves[name] = curve
            self._headings[name] = QLabel()
            self._cursors.append(cursor)
            column.addWidget(self._headings[name])
            column.addWidget(plot)
        column.addWidget(self.export_button)

    def draw(self, table: "DataFrame", k: int) -> None:
        self.table = table
        counts = table["k"].to_numpy()
        ticks = [(count, str(count)) for count in counts[:: -(-len(counts) // _MOST_TICKS)].tolist()]
        for name, plot in self.plots.items():
            values = self._values(name)
            self.curves[name].setData(counts, values, connect="finite")
            plot.getAxis("bottom").setTicks([ticks])
            known = values[np.isfinite(values)]
            low, high = (known.min(), known.max()) if len(known) else (0, 1)
            # A narrow range would make much of a difference that means nothing.
            span = (min(low, 0.5), 1) if name == "stability" else (min(low, high - 0.05), high)
            plot.setRange(xRange=(counts[0] - 0.3, counts[-1] + 0.3), yRange=span, padding=0.08)
            plot.follow_theme()
        self.point_at(k)

    def point_at(self, k: int) -> None:
        assert self.table is not None
        place = self.table["k"].tolist().index(k)
        for cursor in self._cursors:
            cursor.setPos(k)
        for name, (heading, _) in _MEASURES.items():
            value = self._values(name)[place]
            text = "unknown" if np.isnan(value) else f"{value:.{1 if name == 'squared_error' else 3}f}"
            self._headings[name].setText(f"{heading}: <font color='{ORANGE}'>{text}</font>")
        self.caption.tell(f"k = {k} is in view. Click another to take it.")

    def _values(self, name: str) -> np.ndarray:
        assert self.table is not None
        values = np.asarray(self.table[name], float)
        return 100 * values / (values.max() or 1) if name == "squared_error" else values

    def _click(self, event: Any) -> None:
        if self.table is not None and event.button() == Qt.MouseButton.LeftButton:
            place = self.plots["silhouette"].getViewBox().mapSceneToView(event.scenePos()).x()  # all share one layout
            counts = self.table["k"].to_numpy()
            self.picked.emit(int(counts[np.abs(counts - place).argmin()]))
