"""A small, still plot that follows napari's theme."""

from typing import Any

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import QEvent
from qtpy.QtGui import QColor

GREY, ORANGE, BLUE = "#8a93a0", "#e0691a", "#2590e0"
"""Each can be read on the dark theme and on the light one."""
_LEGIBLE = 0.5, 0.6  # the lightness at which a thin line shows on either theme


def legible(colour: np.ndarray) -> QColor:
    """A label's RGB colour for a thin line: the same hue, at a middle lightness."""
    paint: QColor = QColor.fromRgbF(*colour[:3].tolist())
    lightness = float(np.clip(paint.lightnessF(), *_LEGIBLE))
    return QColor.fromHslF(paint.hslHueF(), paint.hslSaturationF(), lightness)


class Plot(pg.PlotWidget):
    _is_built = False

    def __init__(self) -> None:
        super().__init__(background=None)
        self.setStyleSheet("background: transparent; border: none; padding: 0")
        self.setMouseEnabled(False, False)
        self.setMenuEnabled(False)
        self.hideButtons()
        self.getPlotItem().layout.setContentsMargins(1, 7, 1, 1)  # or a label at the top of the axis is cut in half
        for side in ("left", "bottom"):
            self.getAxis(side).enableAutoSIPrefix(False)
            self.getAxis(side).setStyle(maxTextLevel=0, maxTickLevel=0)
        self._is_built = True

    def limit_height(self, least: int, most: int) -> None:
        """It takes `most` where there is room."""
        self.setMinimumHeight(least)
        self.setMaximumHeight(most)

    def changeEvent(self, event: Any) -> None:
        if event.type() in (QEvent.Type.PaletteChange, QEvent.Type.StyleChange) and self._is_built:
            self.follow_theme()
        super().changeEvent(event)

    def follow_theme(self) -> None:
        ink = QColor(self.palette().color(self.foregroundRole()))
        for side in ("left", "bottom"):
            self.getAxis(side).setPen(ink)
            self.getAxis(side).setTextPen(ink)
