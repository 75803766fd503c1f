"""Charts of what is measured of streamlines: a profile along a bundle, and a connectome."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.keys import draw_key, key_width_mm
from napari_medgpu.figures.layers import Key, Scale
from napari_medgpu.figures.page import FONT_POINTS, LINE_MM, Page, shortened, text_width_mm, wrapped

if TYPE_CHECKING:
    from pandas import DataFrame

OPERATORS = ("tracts.profile", "tracts.connectome")

_BORDER_MM = 2.0
_AXIS_MM = 3 * LINE_MM  # for an axis's numbers and its label
_COLUMN_MM = 85.0
_MATRIX_MM = 140.0
_LEAST_MM = 15.0
_LONGEST_NAME_MM = 30.0


def tract_sheet(result: Result, *, width: float | None, height: float | None, dpi: float, title: str | None) -> Page:
    if result.operator == "tracts.profile":
        return _profile(result, width or _COLUMN_MM, height, dpi, title)
    return _matrix(result.tables["matrix"], width or _MATRIX_MM, height, dpi, "Connectome" if title is None else title)


def _profile(result: Result, width: float, height: float | None, dpi: float, title: str | None) -> Page:
    distance, mean, sd = result.tables["profile"][["distance_mm", "mean", "sd"]].to_numpy(float).T
    image = str(result.settings["image"])
    note = f"The mean and SD of {result.summary['streamlines']:,} streamlines, weighted by their nearness to the core."
    left = _BORDER_MM + 1.5 * _AXIS_MM
    across = width - left - _BORDER_MM
    heading = f"{image} along {result.source}" if title is None else title
    page, top, tall = _page(width, height, dpi, heading, note, lambda room: room or 0.6 * across)
    axes = _axes(page, left, top, across, tall)
    axes.fill_between(distance, mean - sd, mean + sd, color="0.85", linewidth=0)
    axes.plot(distance, mean, "-", color="black", linewidth=1)
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
    page.write(left + across / 2, top + tall + 1.8 * LINE_MM, f"mm, {result.summary['course']}", ha="center")
    page.write(_BORDER_MM, top + tall / 2, shortened(image, tall), rotation=90, va="center")
    return page


def _matrix(table: "DataFrame", width: float, height: float | None, dpi: float, title: str) -> Page:
    logarithms = np.log10(1 + table.drop(columns=["label", "name"]).to_numpy(float))
    scale = Scale("inferno", (0, max(float(logarithms.max()), 1)))
    key = Key("log10(1 + streamlines)", (scale,))
    names = [shortened(str(name), _LONGEST_NAME_MM) for name in table["name"]]
    left = 2 * _BORDER_MM + max(map(text_width_mm, names))
    widest = width - left - key_width_mm(key) - _BORDER_MM
    note = f"Rows and columns are the {len(names):,} regions, in the order of their labels."
    page, top, side = _page(width, height, dpi, title, note, lambda room: min(room or widest, widest), below_mm=0)
    axes = page.bare_axes(left, top, side, side, "matrix")
    axes.imshow(scale.colours(logarithms), origin="upper", aspect="auto", interpolation="none")
    row_mm = side / len(names)
    for row in range(0, len(names), int(np.ceil(0.9 * LINE_MM / row_mm))):
        page.write(left - 1, top + (row + 0.5) * row_mm, names[row], ha="right", va="center_baseline")
    draw_key(page, key, left + side, top, side)
    return page


def _page(
    width: float,
    height: float | None,
    dpi: float,
    title: str,
    note: str,
    height_for: Callable[[float | None], float],
    below_mm: float = _AXIS_MM,
) -> tuple[Page, float, float]:
    """A page with its text, and the top and the height of its plot. `height_for` is given the room, if that is set."""
    above = wrapped(title, width - 2 * _BORDER_MM, bold=True)
    below = wrapped(note, width - 2 * _BORDER_MM)
    fixed = (len(above) + len(below)) * LINE_MM + below_mm + 4 * _BORDER_MM
    tall = height_for(height and height - fixed)
    if min(tall, width - 2 * _AXIS_MM) < _LEAST_MM:
        raise MedGPUError("The chart and its text do not fit. Raise width or height.")
    page = Page.of_size(width, height or fixed + tall, dpi)
    top = page.paragraph(_BORDER_MM, _BORDER_MM, above, bold=True) + _BORDER_MM
    page.paragraph(_BORDER_MM, top + tall + below_mm + _BORDER_MM, below)
    return page, top, tall


def _axes(page: Page, left: float, top: float, width: float, height: float) -> Axes:
    axes = page.bare_axes(left, top, width, height, "chart")
    axes.set_axis_on()
    axes.set_facecolor("none")
    axes.grid(visible=False)
    axes.spines[:].set(color="black", linewidth=0.5)
    axes.tick_params(colors="black", width=0.5, labelsize=FONT_POINTS)
    return axes
