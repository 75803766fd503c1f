"""A null distribution, with its critical and observed values."""

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QVBoxLayout, QWidget

from napari_medgpu.plugin.widgets.plot import BLUE, GREY, ORANGE, Plot

_BINS = 40
_HEIGHTS = (100, 125)


class NullHistogram(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.plot = Plot()
        self.plot.hideAxis("left")
        self.bars = pg.BarGraphItem(x0=[0], x1=[1], height=[0], brush=GREY, pen=pg.mkPen(None))
        self.critical, self.observed = (
            pg.InfiniteLine(
                pen=pg.mkPen(colour, width=2, style=style),
                span=(0, height),
                label=" ",
                labelOpts={"color": colour, "position": 0.86},
            )
            for colour, style, height in [
                (ORANGE, Qt.PenStyle.DashLine, 0.68),
                (BLUE, Qt.PenStyle.SolidLine, 1.0),
            ]
        )
        for item in (self.bars, self.critical, self.observed):
            self.plot.addItem(item)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.plot)
        self.plot.limit_height(*_HEIGHTS)
        self.setMaximumHeight(_HEIGHTS[1])

    def draw(self, maxima: np.ndarray, critical: float, title: str) -> None:
        """The first of `maxima` is the observed one. If it is far out, it would squeeze the rest into one bar."""
        finite = np.append(maxima[np.isfinite(maxima)], [] if np.isfinite(maxima).any() else [0])
        observed = maxima[0]
        low = finite.min()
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
        self.plot.follow_theme()


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
