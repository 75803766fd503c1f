"""Charts of results that have no maps: measures in regions, their time courses, and tests over regions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures import colours
from napari_medgpu.figures.content import Choices, chosen_contrasts
from napari_medgpu.figures.page import FONT_POINTS, LINE_MM, Page, shortened, text_width_mm, wrapped
from napari_medgpu.io.tables.saved import read_saved_table
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.inferences import Inference, inferences_in

if TYPE_CHECKING:
    from pandas import DataFrame

_TABLE = "regions"
_NUMBERS = ("frame", "label", "mean")
_WIDTH_MM = 180.0
_BORDER_MM = 2.0
_AXIS_MM = 3 * LINE_MM  # for an axis's numbers and its label
_ROW_MM = 1.2 * LINE_MM
_TRACE_MM = 8.0
_MOST_NAMED = 60
_MOST_TRACES = 24
_GREY = "0.6"


@dataclass(frozen=True, eq=False)
class Chart:
    """A plot with a row for each region, the first on top."""

    title: str
    note: str
    names: Sequence[str]
    axis_label: str
    row_mm: float
    draw: Callable[[Axes], None]


def charts_of(result: Result, choices: Choices) -> list[Chart]:
    """One for each contrast of a test over regions, or one of the measures."""
    if inferences_in(result):
        prefixes = chosen_contrasts(result, choices.contrast)
        return [_of_test(result, prefix, choices.alpha or ALPHA) for prefix in prefixes]
    if _TABLE not in result.tables:
        raise MedGPUError(f"This result of {result.operator} has no map or table of regions to draw. Give an image.")
    return charts_of_measures(result.tables[_TABLE], result.source)


def charts_of_measures(table: "DataFrame", title: str) -> list[Chart]:
    """One for each run, or else for each quantity, since a mean over FA and MD would mean nothing."""
    if table["frame"].nunique() > 1 and table["time_s"].notna().all():
        runs = table.groupby("scan" if "scan" in table else "image", sort=False)
        return [_of_time_courses(rows, str(name)) for name, rows in runs]
    if "quantity" not in table or table["quantity"].nunique(dropna=False) == 1:
        return [_of_measures(table, title)]
    return [_of_measures(rows, str(name)) for name, rows in table.groupby("quantity", sort=False, dropna=False)]


def read_measures(path: Path) -> "DataFrame":
    """The file of a table that `regions.measure` or a batch of it made."""
    table = read_saved_table(path, None)
    numbers = table.select_dtypes("number")
    if (
        not (set(_NUMBERS) <= set(numbers) and {"image", "name", "time_s", "sd"} <= set(table))
        or table["label"].isna().any()
    ):
        raise MedGPUError(
            f"{path} is no table of measures. Give one that `medgpu regions` wrote, or a result's folder."
        )
    return table.astype({"label": int})


def chart_sheet(charts: Sequence[Chart], *, width: float | None, height: float | None, dpi: float, title: str) -> Page:
    """The charts, one below another."""
    width = width or _WIDTH_MM
    inner = width - 2 * _BORDER_MM
    heading = wrapped(title, inner, bold=True)
    texts = [(wrapped(chart.title, inner, bold=True), wrapped(chart.note, inner)) for chart in charts]
    lines = len(heading) + sum(len(above) + len(below) for above, below in texts)
    fixed = lines * LINE_MM + len(charts) * (_AXIS_MM + 2 * _BORDER_MM)
    natural = [chart.row_mm * max(len(chart.names), 3) for chart in charts]
    stretch = 1.0 if height is None else (height - fixed) / sum(natural)
    if stretch * min(chart.row_mm for chart in charts) < 0.75 * LINE_MM or inner < 6 * _AXIS_MM:
        raise MedGPUError("The regions and their names do not fit. Raise width or height.")
    page = Page.of_size(width, fixed + stretch * sum(natural), dpi)
    top = page.paragraph(_BORDER_MM, _BORDER_MM / 2, heading, bold=True)
    for chart, (above, below), tall in zip(charts, texts, natural, strict=True):
        top = page.paragraph(_BORDER_MM, top, above, bold=True) + _BORDER_MM / 2
        _draw_chart(page, chart, top, inner, stretch * tall)
        top = page.paragraph(_BORDER_MM, top + stretch * tall + _AXIS_MM, below) + _BORDER_MM
    return page


def _draw_chart(page: Page, chart: Chart, top: float, width: float, height: float) -> None:
    names = [shortened(name, width / 3) for name in chart.names]
    left = _BORDER_MM + max(map(text_width_mm, names), default=0) * 1.05
    axes = page.bare_axes(left + 1, top, width - left - _BORDER_MM, height, "chart")
    axes.set_axis_on()
    axes.set_facecolor("none")
    axes.grid(visible=False)
    chart.draw(axes)
    axes.set(ylim=(len(names) - 0.5, -0.5), yticks=[])
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.spines["bottom"].set(color="black", linewidth=0.5)
    axes.tick_params(colors="black", width=0.5, labelsize=FONT_POINTS)
    axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    for row, name in enumerate(names):
        page.write(left, top + (row + 0.5) * height / len(names), name, ha="right", va="center_baseline")
    page.write((left + width) / 2, top + height + 1.8 * LINE_MM, chart.axis_label, ha="center")


def _names(table: "DataFrame") -> list[str]:
    names = zip(table["label"], table["name"], strict=True)
    return [name if isinstance(name, str) and name else str(label) for label, name in names]


def _part(shown: int, count: int, which: str) -> str:
    return f" Of {count:,} regions, the {which.format(shown)} are shown." if shown < count else ""


def _of_test(result: Result, prefix: str, alpha: float) -> Chart:
    test = Inference(result, prefix, "voxel")
    letter = test.figure("statistic")
    table = test.ranked_regions
    strongest = table.head(_MOST_NAMED)
    values = strongest[letter].to_numpy(float)
    passes = strongest["p_fwe"].to_numpy(np.float32) <= np.float32(alpha)

    def draw(axes: Axes) -> None:
        signed = [colours.HOT[0] if value > 0 else colours.COLD[1] for value in values]
        shades = [colour if passed else _GREY for colour, passed in zip(signed, passes, strict=True)]
        axes.barh(np.arange(len(values)), values, 0.7, color=shades, linewidth=0)
        axes.axvline(0, color="black", linewidth=0.5)
        _mark_gaps(axes, np.isnan(values))

    level = f"p ≤ {alpha:g}, family-wise corrected over regions ({test.shuffles})."
    note = f"In colour: {level}" if passes.any() else f"No region is significant at {level}"
    note += _part(len(strongest), len(table), "{} most significant")
    return Chart(f"Contrast: {test.contrast}", note, _names(strongest), letter, _ROW_MM, draw)


def _of_measures(table: "DataFrame", title: str) -> Chart:
    regions = table.drop_duplicates("label")
    shown = regions.head(_MOST_NAMED)
    groups = [table[table["label"] == label] for label in shown["label"]]
    is_single = len(table) == len(regions)

    def draw(axes: Axes) -> None:
        for row, rows in enumerate(groups):
            mean = rows["mean"].mean()
            if is_single:
                axes.plot(mean + rows["sd"].iloc[0] * np.array([-1, 1]), [row, row], "-", color=_GREY, linewidth=0.8)
            else:
                axes.plot(rows["mean"], np.linspace(row - 0.2, row + 0.2, len(rows)), ".", color=_GREY, markersize=2)
            axes.plot([mean], [row], "o", color="black", markersize=3)
        _mark_gaps(axes, np.array([rows["mean"].isna().all() for rows in groups]))

    note = "The mean and SD of each region's voxels." if is_single else "Grey: each image's mean. Black: their mean."
    return Chart(title, note + _part(len(shown), len(regions), "first {}"), _names(shown), "mean", _ROW_MM, draw)


def _of_time_courses(table: "DataFrame", title: str) -> Chart:
    regions = table.drop_duplicates("label")
    shown = regions.head(_MOST_TRACES)
    groups = [table[table["label"] == label] for label in shown["label"]]
    note = "Each region's mean over time, scaled to its own range." + _part(len(shown), len(regions), "first {}")
    return Chart(title, note, _names(shown), "time (s)", _TRACE_MM, partial(_draw_traces, groups))


def _draw_traces(groups: Sequence["DataFrame"], axes: Axes) -> None:
    for row, rows in enumerate(groups):
        mean = rows["mean"]
        scaled = (mean - (mean.min() + mean.max()) / 2) / ((mean.max() - mean.min()) or 1)
        axes.plot(rows["time_s"], row - 0.85 * scaled, "-", color="black", linewidth=0.6)
    axes.margins(x=0)
    _mark_gaps(axes, np.array([rows["mean"].isna().all() for rows in groups]))


def _mark_gaps(axes: Axes, is_missing: np.ndarray) -> None:
    """A region without a value must not look like one of 0."""
    for row in np.flatnonzero(is_missing):
        place = axes.get_yaxis_transform()
        axes.text(0.01, float(row), "no value", transform=place, va="center", color="0.4", fontsize=FONT_POINTS)
