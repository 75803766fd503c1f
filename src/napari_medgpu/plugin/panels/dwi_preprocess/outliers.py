"""The signal that each slice of each volume lost, as a picture."""

from typing import Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Signal
from qtpy.QtWidgets import QLabel, QVBoxLayout, QWidget

from napari_medgpu.plugin.widgets.plot import BLUE, Plot
from napari_medgpu.plugin.widgets.report import Report

_HEIGHT = 230
_RED = (229, 72, 77)
_WHITE_AT = 8.0  # standard deviations
_DARKEST, _LIGHTEST = 60, 235
_OPAQUE = 255


class OutlierPicture(QWidget):
    picked = Signal(int, int)
    """With the volume and the slice that were clicked."""

    def __init__(self) -> None:
        super().__init__()
        self._table: Any = None
        self._verb = ""
        self._count = ""
        self.image = pg.ImageItem(axisOrder="row-major")
        self.plot = Plot()
        self.report = Report()
        self._cursor = pg.InfiniteLine(pen=pg.mkPen(BLUE))
        self._title = QLabel(f"Lost signal: lighter is more, <font color='{pg.mkColor(_RED).name()}'>■</font> outlier")
        self.plot.setFixedHeight(_HEIGHT)
        self.plot.addItem(self.image)
        self.plot.addItem(self._cursor, ignoreBounds=True)
        self.plot.setLabel("bottom", "volume")
        self.plot.setLabel("left", "slice")
        self.plot.setToolTip("Slices with little brain are not tested, and are blank. Click to see a slice.")
        self.plot.scene().sigMouseClicked.connect(self._click)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for widget in (self._title, self.plot, self.report):
            column.addWidget(widget)

    def draw(self, table: Any, n_volumes: int, n_slices: int, *, were_replaced: bool) -> None:
        """`table` is a result's `slices`, or None."""
        self._table = table
        for widget in (self._title, self.plot):
            widget.setVisible(table is not None)
        if table is None:
            self.report.tell("Neither motion nor dropped slices were among the steps, so no slice was tested.")
            return
        colours = np.zeros((n_slices, n_volumes, 4), np.uint8)
        shades = np.interp(table["score"].fillna(0), [0, _WHITE_AT], [_DARKEST, _LIGHTEST])
        colours[table["slice"], table["volume"]] = np.column_stack([shades, shades, shades, shades * 0 + _OPAQUE])
        outliers = table[table["outlier"] > 0]
        colours[outliers["slice"], outliers["volume"], :3] = _RED
        self.image.setImage(colours, levels=(0, _OPAQUE))
        self.image.setRect(-0.5, -0.5, n_volumes, n_slices)
        self.plot.setRange(xRange=(-0.5, n_volumes - 0.5), yRange=(-0.5, n_slices - 0.5), padding=0)
        self.plot.follow_theme()
        self._verb = "replaced" if were_replaced else "kept"
        self._count = f"Outliers, {self._verb}: {len(outliers):,} of {len(table):,} tested slices."
        self.report.tell(self._count)

    def point_at(self, volume: int) -> None:
        self._cursor.setPos(volume)

    def pick(self, volume: int, number: int) -> None:
        rows = self._table[(self._table["volume"] == volume) & (self._table["slice"] == number)].dropna()
        text = "was not tested"
        for row in rows.itertuples():
            way = "less" if row.loss > 0 else "more"
            text = f"has {abs(row.loss):.0%} {way} signal than predicted ({abs(row.score):.1f}\xa0SD)"
            text += f", and was {self._verb}" if row.outlier else ""
        self.report.tell(f"{self._count} Slice {number} of volume {volume} {text}.")
        self.picked.emit(volume, number)

    def _click(self, event: Any) -> None:
        if self._table is None:
            return
        place = self.plot.getViewBox().mapSceneToView(event.scenePos())
        number, volume = np.clip(np.rint([place.y(), place.x()]), 0, np.array(self.image.image.shape[:2]) - 1)
        self.pick(int(volume), int(number))
