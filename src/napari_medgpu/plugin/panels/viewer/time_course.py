"""The values of the voxel under the cursor, over the frames of a 4D layer."""

from collections.abc import Sequence

import numpy as np
import pyqtgraph as pg
from napari.layers import Layer
from qtpy import QtWidgets

from napari_medgpu.compute import to_host
from napari_medgpu.plugin.layers.matching import original_of
from napari_medgpu.plugin.panels.viewer.scene import Scene, index_within
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.plot import BLUE, ORANGE, Plot
from napari_medgpu.plugin.widgets.report import Report

_HEIGHT = 120
_PATIENCE = 0.01  # seconds


class TimeCourse(QtWidgets.QWidget):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self._asked: tuple[int, list[int] | None] | None = None
        self._point: Sequence[float] | None = None
        self.caption = Report()
        self.plot = Plot()
        self.plot.setFixedHeight(_HEIGHT)
        self.plot.setSizePolicy(QtWidgets.QSizePolicy.Policy.Ignored, QtWidgets.QSizePolicy.Policy.Fixed)
        self.line = pg.PlotDataItem(pen=pg.mkPen(BLUE), antialias=True, connect="finite")
        self.now = pg.InfiniteLine(pen=pg.mkPen(ORANGE))
        self.plot.addItem(self.line)
        self.plot.addItem(self.now, ignoreBounds=True)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.caption)
        column.addWidget(self.plot)
        self._reading = Latest(self)
        self._reading.answered.connect(self._draw)
        self._reading.failed.connect(self.caption.fail)

    def refresh(self) -> None:
        self._asked = None
        self.setVisible(self._scan() is not None)
        self.point_at(self._point)
        self.follow_frame()

    def follow_frame(self) -> None:
        if (dims := self._scene.viewer.dims).ndim >= 4:
            self.now.setValue(dims.point[-4])

    def point_at(self, point_mm: Sequence[float] | None) -> None:
        """The voxel is found by its place in the scanner, so it is the right one under a layer of any tilt."""
        self._point = point_mm
        if (layer := self._scan()) is None:
            return
        place = self._scene.placed[layer]
        index = None if point_mm is None else index_within(place, point_mm)
        if self._asked == (id(layer), index) or (frames := place.geometry.frames) is None:
            return
        self._asked = id(layer), index
        if index is None:
            self._reading.forget()
            self.line.clear()
            self.caption.tell(f"Point at {layer.name} to plot a voxel.")
            return
        data = layer.data[0] if layer.multiscale else layer.data
        times = np.arange(place.shape[0]) * frames.step
        where = "{}, voxel {}, {}, {}".format(layer.name, *place.voxel_at(index)[::-1])
        caption = f"{where}, by {'second' if frames.seconds else 'volume'}"
        column = (slice(None), *index)
        self._reading.ask(lambda: (frames.start + times, to_host(data[column]), caption), patience=_PATIENCE)

    def _scan(self) -> Layer | None:
        """A resampled run is read from its original, where a voxel does not cost the resampling of every frame."""
        viewer = self._scene.viewer
        placed = self._scene.placed
        runs = [layer for layer, place in placed.items() if place.geometry.frames is not None]
        best = max(runs, key=lambda layer: (layer is viewer.layers.selection.active, layer.visible), default=None)
        original = None if best is None else original_of(best, viewer)
        return original if original in runs else best

    def _draw(self, answer: tuple[np.ndarray, np.ndarray, str]) -> None:
        times, values, caption = answer
        self.line.setData(times, values.astype(float))
        self.caption.tell(caption)
        self.plot.follow_theme()
