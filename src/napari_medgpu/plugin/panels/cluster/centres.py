"""The plot of the clusters' centres."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtGui import QColor

from napari_medgpu.cluster.presets.shared import centres_in
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.io import stem
from napari_medgpu.plugin.widgets.plot import GREY, Plot

_HEIGHT = 150
_MOST_DRAWN = 12  # clusters beside the selected one
_MOST_NAMED = 6  # features
_LETTERS = 30  # that fit along the axis
_FAINT = 130  # of 255


@dataclass(frozen=True)
class Centres:
    """A result's centres, and what their features are."""

    values: np.ndarray
    """(clusters, features)"""
    title: str
    """With {} for the selected label."""
    places: np.ndarray
    """Of the features, along the plot."""
    names: Sequence[str] = ()
    """Of the features, unless they are the frames of a series."""
    are_comparable: bool = True
    """Whether the clusters can share a scale. Parcels differ in their baselines far more than each varies."""
    differ_in_units: bool = False

    @classmethod
    def of(cls, result: Result, images: Sequence[Volume | str]) -> "Centres":
        """`images` are the volumes or the files that were clustered. Of a saved result none are known."""
        values = centres_in(result.tables["clusters"])
        places = np.arange(values.shape[1])
        metric = result.settings.get("metric")
        if result.operator == "cluster.directions" or metric == "axial":
            return cls(values, "The axis of label {}", places, ("right", "front", "up"))
        is_parcel = "time_courses" in result.tables
        if len(images) == len(places) <= _MOST_NAMED and not is_parcel and metric != "correlation":
            if len(images) == 1:
                return cls(values, "Means, with label {} marked", places, ["mean"])
            names = [image.name if isinstance(image, Volume) else stem(Path(image)) for image in images]
            return cls(values, "Label {}'s means, as shares of the largest", places, names, differ_in_units=True)
        if not images and len(places) == 1:
            return cls(values, "Means, with label {} marked", places, ["mean"])
        scan = images[0] if images else None
        along = "frame"
        if is_parcel and "time_s" in (courses := result.tables["time_courses"]):
            places = courses["time_s"].to_numpy()
            along = "time (s)"
        elif len(images) == 1 and isinstance(scan, Volume) and scan.tr and scan.gradients is None:
            places = (scan.start_time or 0) + scan.tr * places
            along = "time (s)"
        title = f"Label {{}}'s {'centre (z)' if metric == 'correlation' else 'mean'} against {along}"
        return cls(values, title, places, are_comparable=along == "frame" and not is_parcel)


class CentresPlot(Plot):
    _drawn: tuple[Centres, np.ndarray, int] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.setFixedHeight(_HEIGHT)
        self.selected: Any = None
        """The selected cluster's curve or bar."""

    def draw(self, centres: Centres, colours: np.ndarray, label: int) -> None:
        """`colours` has a row of RGBA from 0 to 1 for each cluster. A `label` that is none of them selects none."""
        self._drawn = centres, colours, label
        self.follow_theme()

    def follow_theme(self) -> None:
        super().follow_theme()
        if self._drawn is None:
            return
        centres, colours, label = self._drawn
        self.getPlotItem().clear()
        self.enableAutoRange()
        self.selected = None
        inks: list[QColor] = [QColor.fromRgbF(*colour[:3]) for colour in colours.tolist()]
        (self._bars if len(centres.places) == 1 else self._curves)(centres, inks, label - 1)

    def _bars(self, centres: Centres, inks: list[QColor], chosen: int) -> None:
        heights = np.nan_to_num(centres.values[:, 0])
        labels = np.arange(1, len(inks) + 1)
        few = len(inks) <= _MOST_DRAWN
        if few:
            self.addItem(
                pg.BarGraphItem(x=labels, height=heights, width=0.7, brushes=list(map(_faint, inks)), pen=None)
            )
        else:
            self.addItem(pg.PlotDataItem(labels, heights, pen=pg.mkPen(GREY), antialias=True))
        if 0 <= chosen < len(inks):
            pen = pg.mkPen(GREY if few else inks[chosen], width=2)
            self.selected = pg.BarGraphItem(
                x=[chosen + 1], height=[heights[chosen]], width=0.7, brush=inks[chosen], pen=pen
            )
            self.addItem(self.selected)
        self.getAxis("bottom").setTicks([[(label, str(label)) for label in labels]] if few else None)

    def _curves(self, centres: Centres, inks: list[QColor], chosen: int) -> None:
        values = centres.values
        places = centres.places
        if centres.differ_in_units:
            largest = np.abs(np.nan_to_num(values)).max(axis=0)
            values = values / np.where(largest, largest, 1)
        if centres.are_comparable and len(inks) <= _MOST_DRAWN:
            for row, ink in zip(values, inks, strict=True):
                self.addItem(pg.PlotDataItem(places, row, pen=pg.mkPen(_faint(self._legible(ink))), antialias=True))
        if 0 <= chosen < len(inks):
            # Qt takes seconds over a long, jagged line that is wider than a pixel.
            pen = pg.mkPen(self._legible(inks[chosen]), width=2.5 if centres.names else 1)
            dots = {"symbol": "o", "symbolBrush": inks[chosen], "symbolPen": GREY} if centres.names else {}
            self.selected = pg.PlotDataItem(places, values[chosen], pen=pen, antialias=True, **dots)
            self.addItem(self.selected)
        room = _LETTERS // len(places)
        ticks = [(place, shortened(name, room)) for place, name in enumerate(centres.names)]
        self.getAxis("bottom").setTicks([ticks] if ticks else None)
        if ticks:  # room for the outer names
            self.setRange(xRange=(-0.5, len(ticks) - 0.5), padding=0)

    def _legible(self, ink: QColor) -> QColor:
        """Some of napari's label colours are nearly those of the panel."""
        is_dark_theme = self.palette().color(self.foregroundRole()).lightnessF() > 0.5
        hue = ink.hslHueF()
        saturation = ink.hslSaturationF()
        lightness = ink.lightnessF()
        return QColor.fromHslF(hue, saturation, max(lightness, 0.6) if is_dark_theme else min(lightness, 0.4))


def shortened(name: str, letters: int) -> str:
    """A result's layer is called `map (scan)`, of which the map tells more."""
    name = name if len(name) <= letters else name.split(" (")[0]
    return name if len(name) <= letters else f"{name[: letters - 1]}…"


def _faint(ink: QColor) -> QColor:
    return QColor(ink.red(), ink.green(), ink.blue(), _FAINT)
