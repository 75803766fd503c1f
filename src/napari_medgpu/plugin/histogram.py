"""A null distribution, with its critical and observed values."""

from typing import Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import QEvent, Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QVBoxLayout, QWidget

_BINS = 40
_HEIGHT = 130
# Each can be read on the dark theme and on the light one.
_BARS, _CRITICAL, _OBSERVED = "#8a93a0", "#e0691a", "#2590e0"


class NullHistogram(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.plot = pg.PlotWidget(background=None)
        self.plot.setStyleSheet("background: transparent; border: none; padding: 0")
        self.plot.setMouseEnabled(False, False)
        self.plot.setMenuEnabled(False)
        self.plot.hideButtons()
        self.plot.hideAxis("left")
        self.plot.getAxis("bottom").enableAutoSIPrefix(False)
        self.plot.getAxis("bottom").setStyle(maxTextLevel=0, maxTickLevel=0)
        self.bars = pg.BarGraphItem(x0=[0], x1=[1], height=[0], brush=_BARS, pen=pg.mkPen(None))
        self.critical, self.observed = (
            pg.InfiniteLine(
                pen=pg.mkPen(colour, width=2, style=style),
                span=(0, height),
                label=" ",
                labelOpts={"color": colour, "position": 0.92},
            )
            for colour, style, height in [
                (_CRITICAL, Qt.PenStyle.DashLine, 0.8),
                (_OBSERVED, Qt.PenStyle.SolidLine, 1.0),
            ]
        )
        for item in (self.bars, self.critical, self.observed):
            self.plot.addItem(item)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.plot)
        self.setFixedHeight(_HEIGHT)

    def draw(self, maxima: np.ndarray, critical: float, title: str) -> None:
        """The first of `maxima` is the observed one. If it is far out, it would squeeze the rest into one bar."""
        finite = np.append(maxima[np.isfinite(maxima)], [] if np.isfinite(maxima).any() else [0])
        observed, low = maxima[0], finite.min()
        high = np.clip(critical, np.quantile(finite, 0.99, method="lower"), finite.max())
        high = max(high, observed) if observed - low <= 3 * (high - low) else high
        span = 1.15 * (high - low) or 1.0
        edges = np.linspace(low, low + span, _BINS + 1)
        if np.array_equal(finite, np.rint(finite)):  # or some bars would hold more whole numbers than others
            span = max(span, 10)
            edges = low - 0.5 + np.ceil(span / _BINS) * np.arange(_BINS + 1)
            edges = edges[: np.searchsorted(edges, low + span) + 1]
        counts = np.histogram(finite, edges)[0]
        self.bars.setOpts(x0=edges[:-1], x1=edges[1:], height=counts)
        self.plot.setRange(xRange=(edges[0] - 0.02 * span, edges[-1] + 0.02 * span), padding=0)
        self.plot.setRange(yRange=(0, 1.5 * counts.max()), padding=0)
        for line, name, value in [(self.critical, "critical", critical), (self.observed, "observed", observed)]:
            place = min(value, edges[-1])
            line.setPos(place)
            line.label.setFormat(f"{name} {figure(value)}{' →' if value > place else ''}")
            share = (place - edges[0]) / (edges[-1] - edges[0])
            leftward = share > 0.65 or (share > 0.35 and value < max(critical, observed))  # away from the other line
            line.label.anchors = [(float(leftward), 0.5)] * 2
            line.label.updatePosition()
        self.plot.setLabel("bottom", title)
        self._follow_theme()

    def changeEvent(self, event: Any) -> None:
        if event.type() in (QEvent.Type.PaletteChange, QEvent.Type.StyleChange) and hasattr(self, "plot"):
            self._follow_theme()
        super().changeEvent(event)

    def _follow_theme(self) -> None:
        ink = QColor(self.palette().color(self.foregroundRole()))
        axis = self.plot.getAxis("bottom")
        axis.setPen(ink)
        axis.setTextPen(ink)


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
