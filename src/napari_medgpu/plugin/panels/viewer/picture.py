"""A layer's slice in the colours that the canvas gives it, for the planes beside the canvas."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.layers import Labels, Layer
from qtpy.QtGui import QImage

from napari_medgpu.plugin.oblique import Plane, cut

_SHADES = 4096
_LONGEST_SIDE = 256


@dataclass(frozen=True, eq=False)
class Picture:
    image: QImage
    corner_mm: np.ndarray
    """Its top and its left, in the world."""
    size_mm: np.ndarray


class Palette:
    """Turns a layer's values into bytes of red, green, blue and opacity, as its settings stood when this was made."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        if not isinstance(layer, Labels) and not layer.rgb:
            shades = layer.colormap.map(np.linspace(0, 1, _SHADES) ** layer.gamma)
            self._table = _packed(np.vstack([shades, np.zeros(4)]))  # the last is for NaN

    def __call__(self, values: np.ndarray) -> np.ndarray:
        layer = self._layer
        if isinstance(layer, Labels):
            labels = np.unique(values)
            colours = _packed(layer.colormap.map(labels))[np.searchsorted(labels, values)]
            return np.where(_is_edge(values), colours, 0) if layer.contour else colours
        low, high = layer.contrast_limits
        shares = np.clip((values - np.float64(low)) / (high - low), 0, 1)
        if layer.rgb:
            shares **= layer.gamma
            shares[..., 3] = values[..., 3] / (255 if values.dtype.kind in "iu" else 1)
            return _packed(np.nan_to_num(shares))
        return self._table[np.where(np.isnan(shares), _SHADES, shares * (_SHADES - 1) + 0.5).astype(np.intp)]


def picture_of(layer: Layer, data: Any, plane: Plane, palette: Palette) -> Picture:
    """`data` is the layer's frame in view."""
    background = layer.colormap.background_value if isinstance(layer, Labels) else None
    smooth = background is None and layer.interpolation2d != "nearest"
    made = cut(data, plane, background=background, smooth=smooth, longest_side=_LONGEST_SIDE)
    pixels = np.ascontiguousarray(palette(made.values))
    rows, columns = pixels.shape
    image = QImage(pixels.tobytes(), columns, rows, 4 * columns, QImage.Format.Format_RGBA8888)
    image = image.convertToFormat(QImage.Format.Format_ARGB32_Premultiplied)  # Qt's quickest, and a copy that it owns
    return Picture(image, made.first - made.steps / 2, made.steps * pixels.shape)


def _packed(colours: np.ndarray) -> np.ndarray:
    return np.rint(255 * np.clip(colours, 0, 1)).astype(np.uint8, order="C").view(np.uint32)[..., 0]


def _is_edge(labels: np.ndarray) -> np.ndarray:
    around = np.pad(labels, 1)
    neighbours = (around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:])
    return np.any([neighbour != labels for neighbour in neighbours], axis=0)
