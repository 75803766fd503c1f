"""A run's motion parameters and framewise displacement."""

from typing import Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt, Signal
from qtpy.QtWidgets import QLabel, QVBoxLayout, QWidget

from napari_medgpu.filters.head_size import HUMAN_RADIUS_MM, motion_limit_for
from napari_medgpu.plugin.widgets.plot import BLUE, GREY, ORANGE, Plot
from napari_medgpu.plugin.widgets.report import Report

_AXES = {"x": "#e5484d", "y": "#2fa84f", "z": BLUE}  # as in maps of directions
_HEIGHT = 104
_AXIS_WIDTH = 38


class MotionPlots(QWidget):
    picked = Signal(int)
    """With the number of the volume that was clicked."""

    def __init__(self) -> None:
        super().__init__()
        self.curves: dict[str, pg.PlotDataItem] = {}
        self.plots: list[Plot] = []
        self._cursors: list[pg.InfiniteLine] = []
        self._volumes = 0
        self.report = Report()
        self._all = QWidget()
        self._column = QVBoxLayout(self._all)
        self._column.setContentsMargins(0, 0, 0, 0)
        self._column.setSpacing(0)
        key = " ".join(f"<font color='{colour}'>━ {axis}</font>" for axis, colour in _AXES.items())
        self._add(f"Shift (mm) {key}", {f"trans_{axis}": colour for axis, colour in _AXES.items()})
        self._add(f"Rotation (°) {key}", {f"rot_{axis}": colour for axis, colour in _AXES.items()})
        self._add("Framewise displacement (mm)", {"framewise_displacement": ORANGE})
        self._limit = pg.InfiniteLine(angle=0, pen=pg.mkPen(GREY, style=Qt.PenStyle.DashLine))
        self.plots[-1].addItem(self._limit, ignoreBounds=True)
        self._all.setToolTip("x points to the right, y to the front and z to the top. Click to see that volume.")
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self._all)
        column.addWidget(self.report)

    def draw(self, table: Any, head_radius: float = HUMAN_RADIUS_MM) -> None:
        self._all.setVisible(table is not None)
        if table is None:
            self.report.tell("Motion was not corrected, so there is none to plot.")
            return
        self._volumes = len(table)
        for name, curve in self.curves.items():
            values = table[name].to_numpy(float)
            curve.setData(np.arange(len(values)), np.degrees(values) if name.startswith("rot") else values)
        for plot in self.plots:
            plot.setRange(xRange=(0, len(table) - 1), padding=0.02)
            plot.follow_theme()
        steps = table["framewise_displacement"]
        limit = motion_limit_for(head_radius)
        self._limit.setPos(limit)
        self.plots[-1].setRange(yRange=(0, max(steps.max(), limit)), padding=0.08)
        self.report.tell(
            f"The displacement averages {steps.mean():.2f}\xa0mm, and peaks at {steps.max():.2f}\xa0mm in volume "
            f"{steps.idxmax()}. It is over {limit}\xa0mm in {(steps > limit).sum()} of {len(steps)}."
        )

    def point_at(self, volume: int) -> None:
        for cursor in self._cursors:
            cursor.setPos(volume)

    def _add(self, title: str, colours: dict[str, str]) -> None:
        plot = Plot()
        cursor = pg.InfiniteLine(pen=pg.mkPen(GREY))
        plot.setFixedHeight(_HEIGHT)
        plot.getAxis("left").setWidth(_AXIS_WIDTH)
        plot.addItem(cursor, ignoreBounds=True)
        for name, colour in colours.items():
            self.curves[name] = pg.PlotDataItem(pen=pg.mkPen(colour, width=1.3), antialias=True, connect="finite")
            plot.addItem(self.curves[name])
        plot.scene().sigMouseClicked.connect(self._click)
        self._column.addWidget(QLabel(title))
        self._column.addWidget(plot)
        self.plots.append(plot)
        self._cursors.append(cursor)

    def _click(self, event: Any) -> None:
        place = self.plots[0].getViewBox().mapSceneToView(event.scenePos()).x()  # the plots share their layout
        self.picked.emit(int(np.clip(round(place), 0, self._volumes - 1)))
