"""The Follow labels panel: each label's volume over time, and its ejection fraction."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyqtgraph as pg
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from qtpy.QtCore import Signal
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QVBoxLayout, QWidget

import napari_medgpu as mg
from napari_medgpu.core.result import Result
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers.figure_options import Subject
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.saved import Saved
from napari_medgpu.plugin.layers.views import maps_in_view
from napari_medgpu.plugin.panels.register.inputs import DrawnLabels
from napari_medgpu.plugin.widgets.plot import GREY, ORANGE, Plot, legible
from napari_medgpu.plugin.widgets.row_table import ROW_HEIGHT, Column, RowTable

_PLOT_HEIGHTS = (150, 240)
_MOST_CURVES = 30
_MOST_ROWS = 6
_EJECTION = {
    "label": ("#", "{:.0f}", "The label"),
    "end_diastolic_ml": ("EDV ml", "{:.3g}", "End-diastolic volume: the largest"),
    "end_systolic_ml": ("ESV ml", "{:.3g}", "End-systolic volume: the smallest"),
    "stroke_volume_ml": ("SV ml", "{:.3g}", "Stroke volume"),
    "ejection_fraction_percent": ("EF %", "{:.1f}", "Ejection fraction"),
}


class _EjectionTable(RowTable):
    def draw(self, table: Any, colours: np.ndarray) -> None:
        self._show((Column(table[name].to_numpy(float), *look) for name, look in _EJECTION.items()), colours)
        self.setFixedHeight(ROW_HEIGHT * (min(len(table), _MOST_ROWS) + 2))


class VolumesPage(QWidget):
    picked = Signal(int)
    """With the number of the frame that was clicked."""

    def __init__(self) -> None:
        super().__init__()
        self.plot = Plot()
        self.plot.limit_height(*_PLOT_HEIGHTS)
        self.plot.setLabels(bottom="frame", left="volume (ml)")
        self.plot.setToolTip("Click to see that frame.")
        self.plot.scene().sigMouseClicked.connect(self._click)
        self.frame_line = pg.InfiniteLine(pen=pg.mkPen(GREY))
        self.ejection = _EjectionTable()
        self._frames = 1
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.plot)
        column.addWidget(self.ejection)

    def draw(self, result: Result, layer: Labels | None) -> None:
        """Each label has its colour in the layer."""
        volumes = result.tables["volumes"].pivot(index="frame", columns="label", values="volume_ml")
        colours = np.array([_colour_of(label, layer) for label in volumes])
        shown = volumes.to_numpy(float).T[:_MOST_CURVES]
        self._frames = len(volumes)
        self.plot.clear()
        self.plot.addItem(self.frame_line, ignoreBounds=True)
        for curve, colour in zip(shown, colours, strict=False):
            self.plot.plot(curve, pen=pg.mkPen(legible(colour), width=2), antialias=True)
        self.plot.setTitle(f"The first {len(shown)} labels" if len(shown) < len(colours) else None)
        self.plot.setRange(xRange=(0, self._frames - 1), yRange=(0, shown.max()), padding=0.04)
        self.plot.follow_theme()
        self.ejection.setVisible("ejection" in result.tables)
        if "ejection" in result.tables:
            self.ejection.draw(result.tables["ejection"], colours)

    def _click(self, event: Any) -> None:
        place = self.plot.getViewBox().mapSceneToView(event.scenePos()).x()
        self.picked.emit(int(np.clip(round(place), 0, self._frames - 1)))


class FollowPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.volumes = VolumesPage()
        own = [Scan("series", lambda layer: layer.ndim == 4), DrawnLabels("labels")]
        super().__init__(napari_viewer, mg.register.follow, pages={"Volumes": self.volumes}, own=own)
        self.volumes.picked.connect(self._go_to)
        self.viewer.dims.events.point.connect(self._follow_slider)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        super()._present(result, placement, layer)
        drawn = self.fields["labels"].widget.value
        if isinstance(drawn, Labels) and drawn is not self._layer_of(result):
            drawn.visible = False  # it stands still, and would pass for the followed labels
        return self._draw(result)

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        return self._draw(saved.result)

    def _figure(self, result: Result) -> Subject:
        return replace(super()._figure(result), chart="the volume curves")

    def _draw(self, result: Result) -> Mapping[str, Any]:
        self.volumes.draw(result, self._layer_of(result))
        self._point_at_frame(result)
        return {"least_correlation": result.summary["least_correlation"]}

    def _layer_of(self, result: Result | None) -> Labels | None:
        layer = None if result is None else maps_in_view(result, self.viewer).get("labels")
        return layer if isinstance(layer, Labels) else None

    def _go_to(self, frame: int) -> None:
        if (layer := self._layer_of(self.result)) is not None:
            self.viewer.dims.set_point(self.viewer.dims.ndim - 4, layer.data_to_world((frame, 0, 0, 0))[0])

    def _follow_slider(self) -> None:
        self._point_at_frame(self.result)

    def _point_at_frame(self, result: Result | None) -> None:
        if (layer := self._layer_of(result)) is not None and self.viewer.dims.ndim >= 4:
            self.volumes.frame_line.setPos(round(layer.world_to_data(self.viewer.dims.point)[0]))


def _colour_of(label: int, layer: Labels | None) -> np.ndarray:
    colour = None if layer is None else layer.get_color(label)
    return np.asarray(QColor(ORANGE).getRgbF() if colour is None else colour)
