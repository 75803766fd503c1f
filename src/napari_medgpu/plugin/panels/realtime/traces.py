"""The live page: the latest volume's values, and their traces over the task's blocks."""

import bisect
import statistics
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import Qt
from qtpy.QtGui import QColor
from qtpy.QtWidgets import QLabel, QSizePolicy, QVBoxLayout, QWidget

from napari_medgpu.plugin.widgets.plot import BLUE, GREY, ORANGE, Plot
from napari_medgpu.plugin.widgets.report import Report

_COLOURS = (ORANGE, BLUE, "#2fa84f", "#b05cd6", "#e5484d", "#c9a400", "#17a8a8", "#d66ba0")
_HEIGHT = 96
_AXIS_WIDTH = 34
_SHOWN = 300  # volumes
_ALERT_VOLUMES = 5  # for which an alert stays
_ALERT_STYLE = "background-color: #c62828; color: white"
_NOTES = 2

Line = Mapping[str, Any]


class Trace(QWidget):
    def __init__(self, title: str) -> None:
        super().__init__()
        self.title = title
        self.heading = QLabel()
        self.plot = Plot()
        self.curves: dict[str, pg.PlotDataItem] = {}
        self._blocks: dict[str, pg.PlotDataItem] = {}
        self.heading.setWordWrap(True)
        self.heading.setTextFormat(Qt.TextFormat.RichText)
        self.plot.setFixedHeight(_HEIGHT)
        self.plot.getAxis("left").setWidth(_AXIS_WIDTH)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(0)
        column.addWidget(self.heading)
        column.addWidget(self.plot)

    def draw(
        self,
        times: np.ndarray,
        values: Mapping[str, np.ndarray],
        colours: Mapping[str, str],
        span: tuple[float, float],
        blocks: Mapping[str, np.ndarray],
    ) -> None:
        """The axis covers at least `span`. `blocks` says, for each colour, which volumes to shade in it."""
        self.setVisible(bool(values))
        known = np.concatenate([span, *values.values()])
        low = np.nanmin(known)
        high = np.nanmax(known)
        for items, wanted in (self.curves, values), (self._blocks, blocks):
            for name in items.keys() - wanted.keys():
                self.plot.removeItem(items.pop(name))
            for name in wanted.keys() - items.keys():
                items[name] = pg.PlotDataItem(connect="finite")
                self.plot.addItem(items[name])
        for name, curve in self.curves.items():
            curve.setData(times, values[name], pen=pg.mkPen(colours[name], width=1.4), antialias=True)
        for colour, shade in self._blocks.items():
            (tint := QColor(colour)).setAlpha(45)
            shade.setData(times, np.where(blocks[colour], high, low), pen=None, stepMode="right")
            shade.setFillLevel(low)
            shade.setFillBrush(tint)
            shade.setZValue(-1)
        self.plot.setXRange(times[0], max(times[-1], times[0] + 60), padding=0.03)
        self.plot.setYRange(low, high, padding=0.1)  # room for the highest tick's number
        self.plot.follow_theme()
        key = " ".join(f"<font color='{colours[name]}'>━&nbsp;{escape(name)}</font>" for name in values if name)
        self.heading.setText(f"{self.title} {key}")


class LivePage(QWidget):
    def __init__(self, controls: QWidget) -> None:
        super().__init__()
        self.status = QLabel()
        self.latency = QLabel()
        self.mapped = QLabel()
        self.notes = Report()
        self.motion = Trace("Head motion (mm)")
        self.region = Trace("Signal change (%)")
        self.classifier = Trace("Probability")
        self._limit = pg.InfiniteLine(angle=0, pen=pg.mkPen(GREY, style=Qt.PenStyle.DashLine))
        self.motion.plot.addItem(self._limit, ignoreBounds=True)
        self.motion.setToolTip("The framewise displacement, against seconds. The task's blocks are shaded.")
        self.latency.setToolTip(
            "From the moment at which a volume is there to the moment at which its values are sent."
        )
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for label in (self.status, self.latency, self.mapped):
            label.setTextFormat(Qt.TextFormat.PlainText)
            label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Fixed)
        for widget in (self.status, self.latency, self.motion, self.region, self.classifier, self.mapped, controls):
            column.addWidget(widget)
        column.addWidget(self.notes)
        column.addStretch()
        self.begin({})

    def begin(self, region_colours: Mapping[str, str]) -> None:
        self._region_colours = region_colours
        self._notes = list[str]()
        self.notes.warn()
        self.status.setText("No volume yet.")
        self.restart(())

    def restart(self, lines: Iterable[Line]) -> None:
        self.lines: list[Line] = sorted(lines, key=lambda line: line["index"])
        self.latency.clear()
        self.mapped.clear()
        for trace in (self.motion, self.region, self.classifier):
            trace.hide()

    def add(self, line: Line) -> None:
        bisect.insort(self.lines, line, key=lambda line: line["index"])

    def note(self, text: str) -> None:
        self._notes = [*self._notes, text][-_NOTES:]
        self.notes.warn(*self._notes)

    def draw(self) -> None:
        if not (lines := self.lines[-_SHOWN:]):
            return
        last = lines[-1]
        times = np.array([line["time"] for line in lines])
        parts = [f"Volume {last['index']} at {last['time']:g} s", last["condition"]]
        parts.append(last["state"] and f"classified as {last['state']}")
        self.status.setText(", ".join(filter(None, parts)))
        if fresh := [line["latency_ms"] for line in self.lines if not line["stale"]]:
            usual = f"median {statistics.median(fresh):.0f}, worst {max(fresh):.0f}"
            self.latency.setText(f"Latency {fresh[-1]:.0f} ms ({usual})")

        chances = _columns([line["probabilities"] for line in lines])
        names = [*(line["condition"] for line in self.lines), *chances]
        tasks = dict.fromkeys(name for name in names if name not in (None, "rest"))
        colours = {name: _COLOURS[place % len(_COLOURS)] for place, name in enumerate(tasks)} | {"rest": GREY}
        shades = np.array([colours.get(line["condition"], GREY) for line in lines])
        blocks = {str(colour): shades == colour for colour in set(shades) - {GREY}}
        steps = _columns([line["motion"] and {"": line["framewise_displacement"]} for line in lines])
        self._limit.setValue(last.get("motion_limit", self._limit.value()))
        self.motion.draw(times, steps, {"": "#e5484d"}, (0, 1.2 * self._limit.value()), blocks)
        self._raise_alert(lines[-_ALERT_VOLUMES:])
        changes = _columns([line["percent_change"] for line in lines])
        inks = {name: self._region_colours.get(name, GREY) for name in changes}
        self.region.draw(times, changes, inks, (-0.5, 0.5), blocks)
        self.classifier.draw(times, chances, colours, (0, 1), blocks)

    def _raise_alert(self, recent: Sequence[Line]) -> None:
        """In place of the trace's heading, where it is in sight and moves nothing."""
        moved = next((line for line in reversed(recent) if line["motion_alert"]), None)
        self.motion.heading.setStyleSheet("" if moved is None else _ALERT_STYLE)
        if moved is not None:
            step = moved["framewise_displacement"]
            size = "too far to be aligned" if step is None else f"{step:.2f} mm"
            self.motion.heading.setText(f"The head moved {size} at volume {moved['index']}.")


def _columns(rows: Sequence[Mapping[str, float | None] | None]) -> dict[str, np.ndarray]:
    """NaN stands for what is not known."""
    names = dict.fromkeys(name for row in rows for name in row or ())
    return {name: np.array([(row or {}).get(name) for row in rows], float) for name in names}
