"""The volumes of followed labels over time."""

from matplotlib import colormaps

from napari_medgpu.core.result import Result
from napari_medgpu.figures.page import FONT_POINTS, LINE_MM, Page
from napari_medgpu.figures.plots import AXIS_MM, BORDER_MM, COLUMN_MM, plot_axes, plot_page

OPERATOR = "register.follow"

_COLOURS = colormaps["tab10"]


def volume_sheet(result: Result, *, width: float | None, height: float | None, dpi: float, title: str | None) -> Page:
    table = result.tables["volumes"]
    labels = table["label"].unique()
    shown = labels[: _COLOURS.N]
    along, along_label = ("time_s", "time (s)") if "time_s" in table else ("frame", "frame")
    notes = [f"The first {len(shown)} of {len(labels):,} labels are shown."] if len(shown) < len(labels) else []
    if "ejection" in result.tables:
        fractions = result.tables["ejection"].set_index("label")["ejection_fraction_percent"]
        listed = ", ".join(f"{fractions[label]:.1f}% (label {label})" for label in shown)
        notes.append(f"Ejection fraction: {listed}.")

    width = width or COLUMN_MM
    left = BORDER_MM + 1.5 * AXIS_MM
    across = width - left - BORDER_MM
    heading = f"Volumes in {result.source}" if title is None else title
    page, top, tall = plot_page(width, height, dpi, heading, " ".join(notes), lambda room: room or 0.6 * across)
    axes = plot_axes(page, left, top, across, tall)
    for number, label in enumerate(shown):
        rows = table[table["label"] == label]
        axes.plot(rows[along], rows["volume_ml"], ".-", color=_COLOURS(number), linewidth=1, label=f"label {label}")
    axes.set_ylim(bottom=0)
    axes.spines[["top", "right"]].set_visible(False)
    if len(shown) > 1:
        axes.legend(fontsize=FONT_POINTS, frameon=False, labelcolor="black")
    page.write(left + across / 2, top + tall + 1.8 * LINE_MM, along_label, ha="center")
    page.write(BORDER_MM, top + tall / 2, "volume (ml)", rotation=90, va="center")
    return page
