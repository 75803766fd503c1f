"""Charts of what is measured of streamlines: a profile along a bundle, and a connectome."""

from typing import TYPE_CHECKING

import numpy as np

from napari_medgpu.core.result import Result
from napari_medgpu.figures.keys import draw_key, key_width_mm
from napari_medgpu.figures.layers import Key, Scale
from napari_medgpu.figures.page import LINE_MM, Page, shortened, text_width_mm
from napari_medgpu.figures.plots import AXIS_MM, BORDER_MM, COLUMN_MM, plot_axes, plot_page

if TYPE_CHECKING:
    from pandas import DataFrame

OPERATORS = ("tracts.profile", "tracts.connectome")

_MATRIX_MM = 140.0
_LONGEST_NAME_MM = 30.0


def tract_sheet(result: Result, *, width: float | None, height: float | None, dpi: float, title: str | None) -> Page:
    if result.operator == "tracts.profile":
        return _profile(result, width or COLUMN_MM, height, dpi, title)
    return _matrix(result.tables["matrix"], width or _MATRIX_MM, height, dpi, "Connectome" if title is None else title)


def _profile(result: Result, width: float, height: float | None, dpi: float, title: str | None) -> Page:
    distance, mean, sd = result.tables["profile"][["distance_mm", "mean", "sd"]].to_numpy(float).T
    image = str(result.settings["image"])
    note = f"The mean and SD of {result.summary['streamlines']:,} streamlines, weighted by their nearness to the core."
    left = BORDER_MM + 1.5 * AXIS_MM
    across = width - left - BORDER_MM
    heading = f"{image} along {result.source}" if title is None else title
    page, top, tall = plot_page(width, height, dpi, heading, note, lambda room: room or 0.6 * across)
    axes = plot_axes(page, left, top, across, tall)
    axes.fill_between(distance, mean - sd, mean + sd, color="0.85", linewidth=0)
    axes.plot(distance, mean, "-", color="black", linewidth=1)
    axes.margins(x=0)
    axes.spines[["top", "right"]].set_visible(False)
    page.write(left + across / 2, top + tall + 1.8 * LINE_MM, f"mm, {result.summary['course']}", ha="center")
    page.write(BORDER_MM, top + tall / 2, shortened(image, tall), rotation=90, va="center")
    return page


def _matrix(table: "DataFrame", width: float, height: float | None, dpi: float, title: str) -> Page:
    logarithms = np.log10(1 + table.drop(columns=["label", "name"]).to_numpy(float))
    scale = Scale("inferno", (0, max(float(logarithms.max()), 1)))
    key = Key("log10(1 + streamlines)", (scale,))
    names = [shortened(str(name), _LONGEST_NAME_MM) for name in table["name"]]
    left = 2 * BORDER_MM + max(map(text_width_mm, names))
    widest = width - left - key_width_mm(key) - BORDER_MM
    note = f"Rows and columns are the {len(names):,} regions, in the order of their labels."
    page, top, side = plot_page(width, height, dpi, title, note, lambda room: min(room or widest, widest), below_mm=0)
    axes = page.bare_axes(left, top, side, side, "matrix")
    axes.imshow(scale.colours(logarithms), origin="upper", aspect="auto", interpolation="none")
    row_mm = side / len(names)
    for row in range(0, len(names), int(np.ceil(0.9 * LINE_MM / row_mm))):
        page.write(left - 1, top + (row + 0.5) * row_mm, names[row], ha="right", va="center_baseline")
    draw_key(page, key, left + side, top, side)
    return page
