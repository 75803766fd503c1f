"""Clicking a voxel to plot its values over the frames, beside a fitted or filtered curve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np
import pyqtgraph as pg
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import QSignalBlocker, QTimer, Signal

from napari_medgpu.compute import to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.peak_marker import mark, unmark
from napari_medgpu.plugin.widgets.clicks import on_click
from napari_medgpu.plugin.widgets.controls import keep_narrow, row
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.plot import BLUE, ORANGE, Plot
from napari_medgpu.plugin.widgets.report import Report

_MARKER = "voxel"
_RING = 2.5  # voxels
_HEIGHT = 125
_CROWDED = 300  # frames
_INVITATION = "Click a voxel to plot its signal."

Voxel = tuple[int, ...]
"""An index into the grid of a `Volume`."""


@dataclass(frozen=True)
class Abscissa:
    """What the frames can be plotted against."""

    title: str
    values: np.ndarray
    ticks: Sequence[tuple[float, str]] | None = None


@dataclass(frozen=True)
class Curve:
    """What a panel has to say about one voxel."""

    values: np.ndarray | None = None
    """One for each frame."""
    against: Sequence[Abscissa] = ()
    """These are offered before the frame's number or time."""
    text: str = ""
    warnings: Sequence[str] = ()
    details: Any = None
    """For the panel's own use, when `drawn` is emitted."""
    measured: np.ndarray | None = None
    """In place of the scan's own values and frames."""


class VoxelPlot(QtWidgets.QWidget):
    """While it is in sight, a click on the canvas rings a voxel of the watched scan and plots it."""

    drawn = Signal(object)
    """With the `Curve`, or with None when the plot no longer shows one."""
    clicked = Signal()

    def __init__(self, viewer: ViewerModel, curve_name: str) -> None:
        super().__init__()
        self._viewer = viewer
        self._curve_name = curve_name
        self._watched: tuple[Layer, Callable[[Voxel], Curve]] | None = None
        self.also_listens_in: QtWidgets.QWidget | None = None
        """Another page, during which clicks count too."""
        self._index: Sequence[int] | None = None
        self._measured = np.zeros(0)
        self._where = ""
        self._curve = Curve()
        self._frames = Abscissa("", np.zeros(0))

        self.plot = Plot()
        self.report = Report()
        self.against = keep_narrow(QtWidgets.QComboBox())
        self.plot.setFixedHeight(_HEIGHT)
        self.dots = pg.ScatterPlotItem(size=4, pen=None, brush=BLUE)
        self.line = pg.PlotDataItem(antialias=True, connect="finite")
        self.plot.addItem(self.dots)
        self.plot.addItem(self.line)
        self.against.setMinimumContentsLength(4)
        self.against.setSizePolicy(QtWidgets.QSizePolicy.Policy.Expanding, QtWidgets.QSizePolicy.Policy.Fixed)
        self.against.setToolTip("What to plot the signal against.")
        self.against.currentIndexChanged.connect(self._draw)
        key = f"<font color='{BLUE}'>● measured</font> <font color='{ORANGE}'>━ {escape(curve_name)}</font>"
        self._key = row(QtWidgets.QLabel(key), self.against)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for widget in (self.report, self.plot, self._key):
            column.addWidget(widget)
        self._explaining = Latest(self)
        self._explaining.answered.connect(self._show)
        self._explaining.failed.connect(self.report.fail)

        on_click(viewer, self, self._clicked)
        self.clear()

    @property
    def busy(self) -> bool:
        return self._explaining.busy

    @property
    def is_listening(self) -> bool:
        return self.isVisible() or (self.also_listens_in is not None and self.also_listens_in.isVisible())

    def watch(self, scan: Layer, explain: Callable[[Voxel], Curve]) -> None:
        """`explain` runs in the background. A voxel of the same scan that is plotted already is plotted anew."""
        index = self._index if self._watched is not None and self._watched[0] is scan else None
        if index is None:
            self.clear()
        self._watched = scan, explain
        if index is not None:
            self._pick(index)

    def clear(self) -> None:
        """Watch nothing."""
        if self._index is not None:
            QTimer.singleShot(0, self._unmark)  # napari may be in the midst of removing layers, this one among them
        self._watched = self._index = None
        self._explaining.forget()
        self.report.tell(_INVITATION)
        self.plot.hide()
        self._key.hide()
        self.drawn.emit(None)

    def pick(self, position: Sequence[float]) -> None:
        """Plot the voxel at a point in napari's world, if the scan has one there."""
        if self._watched is not None:
            self._pick(np.rint(self._watched[0].world_to_data(position)[-3:]).astype(int).tolist())

    def _clicked(self, position: Sequence[float]) -> None:
        if self.is_listening:
            self.pick(position)
            if self.busy:
                self.clicked.emit()

    def _unmark(self) -> None:
        if self._index is None:
            unmark(self._viewer, _MARKER)

    def _pick(self, index: Sequence[int]) -> None:
        assert self._watched is not None
        scan, explain = self._watched
        try:
            volume, placement = locate(scan)
        except MedGPUError as error:
            self.report.fail(str(error))
            return
        shape = placement.geometry.shape
        if len(index) != len(shape) or not all(0 <= place < length for place, length in zip(index, shape, strict=True)):
            return
        self._index = index
        voxel = placement.voxel_at(index)
        mark(index, placement, self._viewer, _RING, _MARKER)
        self._where = "Voxel {}, {}, {}".format(*voxel[::-1])
        frames = np.arange(volume.n_frames)
        tr = volume.tr if volume.gradients is None else None
        self._frames = Abscissa("time (s)", frames * tr) if tr else Abscissa("volume", frames)
        self.dots.clear()
        self.line.clear()
        self.drawn.emit(None)
        self.report.tell(f"{self._where}: working out the {self._curve_name} signal…")

        def work() -> tuple[np.ndarray, Curve]:
            if (curve := explain(voxel)).measured is not None:
                return curve.measured, curve
            return to_host(volume.data[(slice(None), *voxel)]).astype(float), curve

        self._explaining.ask(work)

    def _show(self, answer: tuple[np.ndarray, Curve]) -> None:
        self._measured, self._curve = answer
        self.report.tell(": ".join(filter(None, [self._where, self._curve.text])), warnings=self._curve.warnings)
        titles = [item.title for item in self._abscissas()]
        if titles != [self.against.itemText(place) for place in range(self.against.count())]:
            with QSignalBlocker(self.against):
                self.against.clear()
                self.against.addItems(titles)
        self.plot.show()
        self._key.show()
        self._draw()
        self.drawn.emit(self._curve)

    def _abscissas(self) -> list[Abscissa]:
        return [*self._curve.against, *([self._frames] if self._curve.measured is None else [])]

    def _draw(self) -> None:
        against = self._abscissas()[self.against.currentIndex()]
        x = against.values
        known = np.isfinite(self._measured)
        self.dots.setData(x[known], self._measured[known], size=4 if len(x) <= _CROWDED else 2)
        order = np.argsort(x, kind="stable")
        if (curve := self._curve.values) is None:
            self.line.clear()
        elif len(np.unique(x)) == len(np.unique(np.column_stack([x, curve]), axis=0)):
            self.line.setData(x[order], curve[order], pen=pg.mkPen(ORANGE, width=1.5), symbol=None)
        else:  # it has several values at one place, so it is no line
            self.line.setData(x, curve, pen=None, symbol="_", symbolPen=ORANGE, symbolSize=12)
        self.plot.getAxis("bottom").setTicks(None if against.ticks is None else [list(against.ticks)])
        self.plot.enableAutoRange()
        self.plot.follow_theme()
