"""One of the planes beside the canvas."""

from typing import Any

import numpy as np
from napari.layers import Image, Layer
from qtpy import QtWidgets
from qtpy.QtCore import QLineF, QRectF, Qt
from qtpy.QtGui import QColor, QPainter, QPen

from napari_medgpu.plugin.layers import orientation, space
from napari_medgpu.plugin.layers.coverage import as_drawn
from napari_medgpu.plugin.oblique import Plane
from napari_medgpu.plugin.panels.viewer.crosshair import COLOUR, slice_caption
from napari_medgpu.plugin.panels.viewer.picture import Palette, Picture, picture_of
from napari_medgpu.plugin.panels.viewer.scene import Scene
from napari_medgpu.plugin.panels.viewer.window_drag import WindowDrag

_MARGIN = 18  # pixels, for the letters
_GAP = 5  # pixels about the crosshair's centre
_NOTCH = 120  # of a mouse wheel
_ZOOM_STEP = 1.25
_MOST_ZOOM = 16
_BLENDS = {
    "additive": QPainter.CompositionMode.CompositionMode_Plus,
    "minimum": QPainter.CompositionMode.CompositionMode_Darken,
}
_TIP = "Click or drag to move the crosshair. Scroll for slices, with Ctrl to zoom. Right-drag for window and level."


class Pane(QtWidgets.QWidget):
    def __init__(self, scene: Scene, name: str) -> None:
        super().__init__()
        self._scene = scene
        self.name = name
        self._across, *self._displayed = orientation.PLANES[name]
        self.is_neurological = False
        self.has_letters = False
        self._zoom = 1.0
        self._middle: np.ndarray | None = None
        self._palettes: dict[Layer, Palette] = {}
        self._pictures: dict[Layer, tuple[object, Picture]] = {}
        self._drag: WindowDrag | None = None
        self._scrolled = 0
        self.setMinimumSize(80, 80)
        self.setToolTip(_TIP)
        self.setContextMenuPolicy(Qt.ContextMenuPolicy.PreventContextMenu)

    def forget(self, layer: Layer | None = None) -> None:
        """Drop what was drawn of a layer, or of all."""
        for kept in (self._palettes, self._pictures):
            for stale in list(kept) if layer is None else [layer]:
                kept.pop(stale, None)
        self.update()

    def pixel_of(self, position_mm: np.ndarray) -> np.ndarray:
        """From the world's coordinates down and along the plane, to x and y."""
        middle, scales = self._framing()
        return (position_mm - middle[self._displayed])[::-1] * scales + (self.width() / 2, self.height() / 2)

    def paintEvent(self, event: Any) -> None:
        painter = QPainter(self)
        try:
            painter.fillRect(self.rect(), QColor.fromRgbF(*map(float, self._scene.viewer.canvas.background_color)))
            if self._scene.viewer.dims.ndim >= 3 and self._scene.in_sight:
                self._draw_layers(painter)
                self._draw_crosshair(painter)
                self._draw_words(painter)
        finally:
            painter.end()

    def mousePressEvent(self, event: Any) -> None:
        if event.button() == Qt.MouseButton.RightButton:
            self._drag = WindowDrag(self._scene.viewer, _pixel_at(event))
        self.mouseMoveEvent(event)

    def mouseMoveEvent(self, event: Any) -> None:
        if event.buttons() & Qt.MouseButton.RightButton and self._drag is not None:
            self._drag.move_to(_pixel_at(event))
        elif event.buttons() & Qt.MouseButton.LeftButton and self._scene.in_sight:
            middle, scales = self._framing()
            offset = (_pixel_at(event) - (self.width() / 2, self.height() / 2)) / scales
            point = self._point()
            point[self._displayed] = middle[self._displayed] + offset[::-1]
            space.move_to(self._scene.viewer, point.tolist())

    def mouseReleaseEvent(self, event: Any) -> None:
        self._drag = None

    def wheelEvent(self, event: Any) -> None:
        self._scrolled += event.angleDelta().y()  # a touchpad sends parts of a notch
        notches = int(self._scrolled / _NOTCH)
        self._scrolled -= notches * _NOTCH
        if not notches or not self._scene.in_sight:
            return
        point = self._point()
        if event.modifiers() & Qt.KeyboardModifier.ControlModifier:
            self._zoom = float(np.clip(self._zoom * _ZOOM_STEP**notches, 1, _MOST_ZOOM))
            self._middle = point if self._zoom > 1 else None
            self.update()
        else:
            point[self._across] -= notches * self._scene.viewer.dims.range[self._across - 3].step
            space.move_to(self._scene.viewer, point.tolist())

    def _point(self) -> np.ndarray:
        return np.array(self._scene.viewer.dims.point[-3:], float)

    def _framing(self) -> tuple[np.ndarray, np.ndarray]:
        """The place in the middle, and pixels per mm along x and y. The sagittal and coronal panes share a scale."""
        box = self._scene.box_mm
        depth, length, width = box[1] - box[0]
        room = np.maximum(np.subtract((self.width(), self.height()), 2 * _MARGIN), 1)
        is_axial = self._across == 0
        scale = self._zoom * min(room[0] / max(length, width), room[1] / (max(depth, length) if is_axial else depth))
        is_mirrored = self.is_neurological and self._displayed[1] == 2
        middle = box.mean(axis=0) if self._middle is None else self._middle
        return middle, np.array([-scale if is_mirrored else scale, scale])

    def _draw_layers(self, painter: QPainter) -> None:
        painter.save()
        painter.translate(*self.pixel_of(np.zeros(2)))
        painter.scale(*self._framing()[1])
        layers = [layer for layer in reversed(self._scene.placed) if layer.visible]
        for layer in layers:
            if (picture := self._picture(layer)) is None:
                continue
            blend = None if layer is layers[0] else _BLENDS.get(layer.blending)
            painter.setCompositionMode(blend or QPainter.CompositionMode.CompositionMode_SourceOver)
            painter.setOpacity(1.0 if layer.blending == "opaque" else layer.opacity)
            is_smooth = isinstance(layer, Image) and layer.interpolation2d != "nearest"
            painter.setRenderHint(QPainter.RenderHint.SmoothPixmapTransform, is_smooth)
            painter.drawImage(QRectF(*picture.corner_mm[::-1], *picture.size_mm[::-1]), picture.image)
        painter.restore()

    def _picture(self, layer: Layer) -> Picture | None:
        """It is cut again only when this plane or the frame has moved."""
        point = self._point()
        if (frame := self._scene.frame_in_view(layer)) is None or self._scene.is_too_large(layer):
            return None
        state = (point[self._across], frame)
        if layer not in self._pictures or self._pictures[layer][0] != state:
            if layer not in self._palettes:
                self._palettes[layer] = Palette(layer)
            plane = Plane(self._scene.placed[layer].geometry.matrix_mm, point, self._displayed)
            data = as_drawn(layer, self._scene.voxels(layer, frame))
            self._pictures[layer] = state, picture_of(layer, data, plane, self._palettes[layer])
        return self._pictures[layer][1]

    def _draw_crosshair(self, painter: QPainter) -> None:
        x, y = self.pixel_of(self._point()[self._displayed])
        painter.setPen(QPen(QColor.fromRgbF(*COLOUR), 0))
        painter.drawLine(QLineF(_MARGIN, y, x - _GAP, y))
        painter.drawLine(QLineF(x + _GAP, y, self.width() - _MARGIN, y))
        painter.drawLine(QLineF(x, _MARGIN, x, y - _GAP))
        painter.drawLine(QLineF(x, y + _GAP, x, self.height() - _MARGIN))

    def _draw_words(self, painter: QPainter) -> None:
        flags = Qt.AlignmentFlag
        inner = self.rect().adjusted(5, 2, -5, -2)
        painter.setPen(QColor(orientation.ink(self._scene.viewer)))
        painter.drawText(inner, flags.AlignLeft | flags.AlignTop, slice_caption(self._scene.viewer, self._across))
        if large := [layer.name for layer in self._scene.in_sight if self._scene.is_too_large(layer)]:
            painter.drawText(inner, flags.AlignLeft | flags.AlignBottom, f"Too large to show: {large[0]}")
        if self.has_letters:
            places = (
                flags.AlignRight | flags.AlignVCenter,
                flags.AlignLeft | flags.AlignVCenter,
                flags.AlignTop | flags.AlignHCenter,
                flags.AlignBottom | flags.AlignHCenter,
            )
            letters = orientation.plane_letters(self.name, neurological=self.is_neurological)
            for place, letter in zip(places, letters, strict=True):
                painter.drawText(inner, place, letter)


def _pixel_at(event: Any) -> np.ndarray:
    return np.array([event.position().x(), event.position().y()])
