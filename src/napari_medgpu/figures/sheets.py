"""Setting rows of slices, with their titles, notes and keys, on a page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.cuts import Cut
from napari_medgpu.figures.keys import draw_key, key_height_mm, key_width_mm
from napari_medgpu.figures.layers import Key, Layer, painted
from napari_medgpu.figures.page import LINE_MM, MM_PER_INCH, Page, text_width_mm, wrapped

_BORDER_MM = 1.0
_BETWEEN_MM = 2.0
_INSET_MM = 0.8
_INSET = 0.05  # of a slice's width
_COLUMNS_MM = (85, 180)
_ALL_STRIPS_MM = 190.0
_TALLEST_STRIP_MM = 80.0
_LEAST_SLICE_MM = 5.0
_MOST_PIXELS = 2000  # along the side of one slice
_ON_DARK = {"color": "white", "bbox": {"facecolor": "black", "linewidth": 0, "pad": 0.8}}
_CROSSHAIR_GAP = 0.06  # of a slice's longer side


@dataclass(frozen=True, eq=False)
class Tile:
    """One slice on a page."""

    cut: Cut
    layers: Sequence[Layer]
    decorate: Callable[[Axes], None] | None = None
    """Draws on its axes, whose data are mm."""


@dataclass(frozen=True, eq=False)
class Row:
    """The slices of one picture, in one or more strips."""

    strips: Sequence[Sequence[Tile]]
    title: str = ""
    note: str = ""
    key: Key | None = None
    is_dark: bool = True

    @property
    def size_mm(self) -> tuple[float, float]:
        """The width and height of a strip, in the scanner."""
        sizes = np.array([tile.cut.plane.size_mm for tile in self.strips[0]])
        return float(sizes[:, 0].sum()), float(sizes[:, 1].max())


def sheet(
    rows: Sequence[Row], *, width: float | None = None, height: float | None = None, dpi: float = 300, title: str = ""
) -> Page:
    """A page of the given size in mm. All slices have one scale: the largest that fits."""
    width = width or _natural_width(rows)
    inner = width - 2 * _BORDER_MM
    heading = wrapped(title, inner, bold=True)
    titles = [wrapped(row.title, inner, bold=True) for row in rows]
    notes = [wrapped(row.note, inner) for row in rows]
    lines = len(heading) + sum(map(len, titles)) + sum(map(len, notes)) + sum(len(row.strips) for row in rows)
    text_height = lines * LINE_MM + 2 * _BORDER_MM + _BETWEEN_MM * (len(rows) - 1 + bool(heading))
    key_width = max(key_width_mm(row.key) for row in rows)
    scanner_height = sum(row.size_mm[1] * len(row.strips) for row in rows)
    scale = (inner - key_width) / max(row.size_mm[0] for row in rows)
    if height is not None:
        scale = min(scale, (height - text_height) / scanner_height)

    def body_heights() -> list[float]:
        return [max(len(row.strips) * (row.size_mm[1] * scale + LINE_MM), key_height_mm(row.key)) for row in rows]

    needed = text_height + sum(body_heights()) - LINE_MM * sum(len(row.strips) for row in rows)
    slice_mm = scale * max(max(tile.cut.plane.size_mm) for tile in rows[0].strips[0])
    if slice_mm < _LEAST_SLICE_MM or (height is not None and needed > height + 1e-6):
        raise MedGPUError(
            "The slices and their text do not fit. Raise width or height, or choose fewer slices or maps."
        )

    page = Page.of_size(width, height or needed, dpi)
    top = _BORDER_MM + ((height or needed) - needed) / 2
    top = page.paragraph(_BORDER_MM, top, heading, bold=True) + _BETWEEN_MM * bool(heading)
    for row, own_title, note, body in zip(rows, titles, notes, body_heights(), strict=True):
        top = page.paragraph(_BORDER_MM, top, own_title, bold=True)
        for number, strip in enumerate(row.strips):
            _draw_strip(page, row, strip, top + number * (row.size_mm[1] * scale + LINE_MM), scale)
        if row.key is not None:
            draw_key(page, row.key, _BORDER_MM + row.size_mm[0] * scale, top, max(body - LINE_MM, 2 * LINE_MM))
        top = page.paragraph(_BORDER_MM, top + body, note) + _BETWEEN_MM
    return page


def _natural_width(rows: Sequence[Row]) -> float:
    """Two columns of a journal, or less where the figure would then be taller than its page."""
    scale = _TALLEST_STRIP_MM / max(row.size_mm[1] for row in rows)
    scale = min(scale, _ALL_STRIPS_MM / sum(row.size_mm[1] * len(row.strips) for row in rows))
    width = scale * max(row.size_mm[0] for row in rows) + max(key_width_mm(row.key) for row in rows)
    return float(np.clip(round(width), *_COLUMNS_MM))


def _draw_strip(page: Page, row: Row, strip: Sequence[Tile], top: float, scale: float) -> None:
    height = row.size_mm[1] * scale
    widths = [tile.cut.plane.size_mm[0] * scale for tile in strip]
    if row.is_dark:
        backdrop = page.bare_axes(_BORDER_MM, top, sum(widths), height, "backdrop")
        backdrop.axhspan(0, 1, facecolor="black", linewidth=0)
        backdrop.set_ylim(0, 1)
    left = _BORDER_MM
    letters: dict[str, Any] = _ON_DARK if row.is_dark else {}
    is_one_view = len({tile.cut.plane.normal for tile in strip}) == 1
    for tile, width in zip(strip, widths, strict=True):
        plane = tile.cut.plane
        own_height = plane.size_mm[1] * scale
        axes = page.bare_axes(left, top + (height - own_height) / 2, width, own_height, "slice")
        pixel_mm = max(MM_PER_INCH / page.dpi / scale, max(plane.size_mm) / _MOST_PIXELS)
        pixels = painted(tile.layers, plane, pixel_mm, background=0 if row.is_dark else 1)
        axes.imshow(pixels, origin="upper", extent=plane.extent, aspect="auto", interpolation="none")
        if tile.decorate is not None:
            tile.decorate(axes)
        if tile.cut.mark is not None:
            _draw_crosshair(axes, tile.cut, tile.cut.mark)
        axes.set(xlim=plane.extent[:2], ylim=plane.extent[2:])
        if any(plane.sides) and (tile is strip[0] or not is_one_view):
            page.write(left + _INSET * width, top + _INSET_MM, plane.sides[0], **letters)
            page.write(left + (1 - _INSET) * width, top + _INSET_MM, plane.sides[1], **letters, ha="right")
        if caption := tile.cut.caption:
            caption = caption if text_width_mm(caption) < width - 1 else caption.removesuffix(" mm").replace(" ", "")
            page.write(left + width / 2, top + height + 0.8 * LINE_MM, caption, ha="center", va="baseline")
        left += width


def _draw_crosshair(axes: Axes, cut: Cut, mark: tuple[float, float]) -> None:
    """Four short strokes, which leave the point itself to be seen."""
    gap = _CROSSHAIR_GAP * max(cut.plane.size_mm)
    for way in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        x, y = (np.array(mark) + np.outer((0.7 * gap, 1.5 * gap), way)).T
        axes.plot(x, y, "-", color="white", linewidth=0.5)
