"""Colour bars and legends."""

import numpy as np
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from napari_medgpu.figures.layers import Key, Scale
from napari_medgpu.figures.page import LINE_MM, Page, shortened, text_width_mm, wrapped

_GAP_MM = 2.0
_BAR_MM = 2.5
_TICK_MM = 0.7
_LONGEST_BAR_MM = 45.0
_WIDEST_NAME_MM = 30.0


def key_width_mm(key: Key | None) -> float:
    """The room that it needs to the right of the slices."""
    if key is None:
        return 0.0
    if key.scales:
        return _GAP_MM + _BAR_MM + 2 * _TICK_MM + _numbers_width_mm(key) + 2 * LINE_MM
    names = [key.label, *(name for name, _ in key.swatches)]
    return 2 * _GAP_MM + _BAR_MM + min(max(map(text_width_mm, names)), _WIDEST_NAME_MM)


def key_height_mm(key: Key | None) -> float:
    """The least height that it needs."""
    return 0.0 if key is None else LINE_MM * max(len(key.swatches), 3 * len(key.scales), 1)


def draw_key(page: Page, key: Key, left: float, top: float, height: float) -> None:
    """Centred on the slices, which begin at `top` and end at `left`."""
    left += _GAP_MM
    middle = top + height / 2
    if key.scales:
        length = min(height - LINE_MM, _LONGEST_BAR_MM)
        each = (length - LINE_MM * (len(key.scales) - 1)) / len(key.scales)
        for number, scale in enumerate(reversed(key.scales)):
            _draw_bar(page, scale, left, middle - length / 2 + number * (each + LINE_MM), each)
        label = "\n".join(wrapped(key.label, height, most=2))
        label_left = left + _BAR_MM + 3 * _TICK_MM + _numbers_width_mm(key)
        page.write(
            label_left,
            middle,
            label,
            rotation=90 * (len(label) > 1),
            va="center",
            multialignment="center",
            linespacing=1.0,
        )
        return
    if not key.swatches:
        page.write(left, middle, key.label, va="center")
    for number, (name, colour) in enumerate(key.swatches):
        level = middle + (number - (len(key.swatches) - 1) / 2) * LINE_MM
        swatch = page.bare_axes(left, level - _BAR_MM / 2, _BAR_MM, _BAR_MM, "swatch")
        swatch.add_patch(Rectangle((0, 0), 1, 1, facecolor=colour, linewidth=0))
        page.write(left + _BAR_MM + _GAP_MM / 2, level, shortened(name, _WIDEST_NAME_MM), va="center")


def _draw_bar(page: Page, scale: Scale, left: float, top: float, length: float) -> None:
    low, high = scale.span or scale.limits
    axes = page.bare_axes(left, top, _BAR_MM, length, "colour bar")
    ends = (low, high) if high > low else (low - 1, low + 1)
    shades = scale.colours(np.linspace(low, high, 256))[:, None]
    axes.imshow(shades, origin="lower", extent=(0, 1, *ends), aspect="auto", interpolation="none")
    axes.add_patch(Rectangle((0, ends[0]), 1, ends[1] - ends[0], fill=False, ec="black", lw=0.4, clip_on=False))
    for value, text in _ticks(low, high, length):
        axes.plot([1, 1 + _TICK_MM / _BAR_MM], [value] * 2, "-", color="black", lw=0.4, clip_on=False, scalex=False)
        level = top + length * (ends[1] - value) / (ends[1] - ends[0])
        page.write(left + _BAR_MM + 2 * _TICK_MM, level, text, va="center_baseline")
    axes.set(xlim=(0, 1), ylim=ends)


def _ticks(low: float, high: float, length_mm: float) -> list[tuple[float, str]]:
    """Both ends, and round values between them that leave room for their numbers."""
    if high <= low:
        return [(low, _number(low, 3))]
    room = 1.2 * LINE_MM * (high - low) / length_mm
    steps = MaxNLocator(max(min(int(length_mm / (2 * LINE_MM)), 5), 1), steps=[1, 2, 5, 10]).tick_values(low, high)
    values = [low, *(float(value) for value in steps if low + room <= value <= high - room), high]
    size = max(abs(low), abs(high))
    digits = max(2, int(np.ceil(np.log10(size / (high - low)))) + 1)
    return [(value, _number(value if abs(value) > 1e-9 * size else 0.0, digits)) for value in values]


def _number(value: float, digits: int) -> str:
    if value and not 1e-4 <= abs(value) < 1e6:
        text = f"{value:.{digits - 1}e}".replace("e-0", "e-").replace("e+0", "e")
    else:
        digits = max(digits + (abs(value) >= 10), len(f"{abs(value):.0f}"))
        text = np.format_float_positional(value, digits, fractional=False, trim="-")
    return text.replace("-", "\N{MINUS SIGN}")


def _numbers_width_mm(key: Key) -> float:
    ticks = [tick for scale in key.scales for tick in _ticks(*(scale.span or scale.limits), _LONGEST_BAR_MM)]
    return max(text_width_mm(text) for _, text in ticks)
