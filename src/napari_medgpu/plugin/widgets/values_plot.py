"""A dot for each subject: by group, against a covariate, or in their order."""

from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt

from napari_medgpu.plugin.widgets.plot import BLUE, GREY, ORANGE, Plot

if TYPE_CHECKING:
    from pandas import DataFrame

_SPREAD = 0.2  # of the distance between groups
_LETTERS = 44  # that fit along the axis


class ValuesPlot(Plot):
    """Pointing at a dot names its subject. The orange lines are means, or the least-squares line."""

    def __init__(self) -> None:
        super().__init__()
        self.dots = pg.ScatterPlotItem(size=6, pen=None, brush=BLUE, hoverable=True, tip=_tip)
        self.line = pg.PlotDataItem(pen=pg.mkPen(ORANGE, width=2), connect="pairs", antialias=True)
        self.addItem(pg.InfiniteLine(0, 0, pg.mkPen(GREY, style=Qt.PenStyle.DotLine)), ignoreBounds=True)
        self.addItem(self.dots)
        self.addItem(self.line)
        self.getAxis("left").setStyle(maxTextLevel=1, maxTickLevel=1)

    def draw_column(self, table: "DataFrame", column: str) -> None:
        """`table` is one of `subject_values`."""
        values = table[column].to_numpy(np.float64)
        names = [str(name) for name in table["map"]]
        if (against := table.attrs["against"]) is None:
            self.draw_in_order(values, names, "the maps, in their order")
        elif table.attrs["is_grouping"]:
            groups, titles = table[against].factorize(sort=True)
            self._draw_groups(values, names, groups, [str(title) for title in titles], against)
        else:
            places = table[against].to_numpy(np.float64)
            ends = np.array([places.min(), places.max()])
            known = np.isfinite(values)
            line = np.polyval(np.polyfit(places[known], values[known], 1), ends) if known.sum() > 1 else ends * np.nan
            self._draw(places, values, names, (ends, line), against)

    def draw_in_order(self, values: np.ndarray, names: Sequence[str], title: str) -> None:
        places = np.arange(1.0, len(values) + 1)
        steps = np.unique(np.linspace(1, len(values), min(len(values), 5)).round())
        ticks = [(step, f"{step:.0f}") for step in steps]
        self._draw(places, values, names, ([0.5, len(values) + 0.5], [_mean(values)] * 2), title, ticks)

    def _draw_groups(
        self, values: np.ndarray, names: Sequence[str], groups: np.ndarray, titles: Sequence[str], against: str
    ) -> None:
        places = groups.astype(np.float64)
        for group in range(len(titles)):
            count = np.count_nonzero(groups == group)
            places[groups == group] += np.linspace(-_SPREAD, _SPREAD, count) if count > 1 else 0
        ends = (np.arange(len(titles))[:, None] + [-1.5 * _SPREAD, 1.5 * _SPREAD]).ravel()
        means = np.repeat([_mean(values[groups == group]) for group in range(len(titles))], 2)
        ticks = [(float(group), title[: max(_LETTERS // len(titles), 3)]) for group, title in enumerate(titles)]
        self._draw(places, values, names, (ends, means), against, ticks)

    def _draw(
        self,
        places: np.ndarray,
        values: np.ndarray,
        names: Sequence[str],
        line: tuple[Any, Any],
        title: str,
        ticks: Sequence[tuple[float, str]] | None = None,
    ) -> None:
        known = np.isfinite(values)
        self.dots.setData(x=places[known], y=values[known], data=np.array(names, object)[known])
        self.line.setData(*(map(np.array, line) if np.isfinite(line[1]).all() else ([], [])))
        self.getAxis("bottom").setTicks(None if ticks is None else [list(ticks)])
        self.setLabel("bottom", escape(title[:_LETTERS]))
        self.getPlotItem().vb.autoRange(padding=0.08)
        self.follow_theme()


def _mean(values: np.ndarray) -> float:
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else np.nan


def _tip(x: float, y: float, data: str) -> str:
    return f"<p>{escape(data)}: {y:.4g}</p>"
