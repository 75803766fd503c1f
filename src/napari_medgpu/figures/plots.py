"""A page with one plot, between its title and its note."""

from collections.abc import Callable

from matplotlib.axes import Axes

from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.page import FONT_POINTS, LINE_MM, Page, wrapped

BORDER_MM = 2.0
AXIS_MM = 3 * LINE_MM  # for an axis's numbers and its label
COLUMN_MM = 85.0

_LEAST_MM = 15.0


def plot_page(
    width: float,
    height: float | None,
    dpi: float,
    title: str,
    note: str,
    height_for: Callable[[float | None], float],
    below_mm: float = AXIS_MM,
) -> tuple[Page, float, float]:
    """A page with its text, and the top and the height of its plot. `height_for` is given the room, if that is set."""
    above = wrapped(title, width - 2 * BORDER_MM, bold=True)
    below = wrapped(note, width - 2 * BORDER_MM)
    fixed = (len(above) + len(below)) * LINE_MM + below_mm + 4 * BORDER_MM
    tall = height_for(height and height - fixed)
    if min(tall, width - 2 * AXIS_MM) < _LEAST_MM:
        raise MedGPUError("The chart and its text do not fit. Raise width or height.")
    page = Page.of_size(width, height or fixed + tall, dpi)
    top = page.paragraph(BORDER_MM, BORDER_MM, above, bold=True) + BORDER_MM
    page.paragraph(BORDER_MM, top + tall + below_mm + BORDER_MM, below)
    return page, top, tall


def plot_axes(page: Page, left: float, top: float, width: float, height: float) -> Axes:
    axes = page.bare_axes(left, top, width, height, "chart")
    axes.set_axis_on()
    axes.set_facecolor("none")
    axes.grid(visible=False)
    axes.spines[:].set(color="black", linewidth=0.5)
    axes.tick_params(colors="black", width=0.5, labelsize=FONT_POINTS)
    return axes
