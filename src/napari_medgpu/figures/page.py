"""A matplotlib figure that is laid out in millimetres, keeps text as text, and needs neither pyplot nor a display."""

import io
import textwrap
import threading
from functools import cache
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

from napari_medgpu.errors import MedGPUError

MM_PER_INCH = 25.4
FONT_POINTS = 7.0
LINE_MM = 1.3 * FONT_POINTS * MM_PER_INCH / 72

_FONTS = ("Arial", "Liberation Sans", "DejaVu Sans", "Noto Sans CJK SC", "Microsoft YaHei", "Arial Unicode MS")
_MOST_PIXELS = 1 << 28
_SAFE_SHARE = 0.96  # of a line; letters that are fitted to coarse pixels run wider
_WHILE_SAVING: Any = {
    "pdf.fonttype": 42,
    "pdf.use14corefonts": False,
    "svg.fonttype": "none",
    "svg.image_inline": True,
    "savefig.bbox": None,
    "savefig.dpi": "figure",
    "savefig.facecolor": "auto",
    "savefig.transparent": False,
}
_saving = threading.RLock()  # matplotlib reads those from its global settings alone


class Page(Figure):
    """Places are in mm from the top left corner."""

    @classmethod
    def of_size(cls, width_mm: float, height_mm: float, dpi: float) -> "Page":
        if width_mm * height_mm * (dpi / MM_PER_INCH) ** 2 > _MOST_PIXELS:
            raise MedGPUError(f"A figure {width_mm:g} mm wide at {dpi:g} dpi has too many pixels. Lower width or dpi.")
        size = (width_mm / MM_PER_INCH, height_mm / MM_PER_INCH)
        page = cls(figsize=size, dpi=dpi, facecolor="white")
        page.set_layout_engine("none")
        FigureCanvasAgg(page)
        return page

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Save it with text that can be edited."""
        with _saving, matplotlib.rc_context(_WHILE_SAVING):
            super().savefig(*arguments, **options)

    def to_bytes(self, file_format: str = "png") -> bytes:
        """The content of a PNG, PDF or SVG file."""
        content = io.BytesIO()
        self.savefig(content, format=file_format)
        return content.getvalue()

    def _repr_png_(self) -> bytes:
        return self.to_bytes()

    def bare_axes(self, left: float, top: float, width: float, height: float, name: str) -> Axes:
        """Axes without a frame or ticks."""
        x, y = self._share(left, top + height)
        right, upper = self._share(left + width, top)
        axes = self.add_axes((x, y, right - x, upper - y), label=name)
        axes.set_axis_off()
        return axes

    def write(self, left: float, top: float, words: str, *, bold: bool = False, **style: Any) -> Text:
        """Write `words` as they are: a $ starts no formula."""
        usual: dict[str, Any] = {"color": "black", "ha": "left", "va": "top", "linespacing": 1.3, "font": _font(bold)}
        lines = "\n".join(map(_printable, words.split("\n")))
        return self.text(*self._share(left, top), lines, parse_math=False, usetex=False, **usual | style)

    def paragraph(self, left: float, top: float, lines: list[str], *, bold: bool = False) -> float:
        """Write lines, and return where they end."""
        for number, line in enumerate(lines):
            self.write(left, top + (number + 0.7) * LINE_MM, line, bold=bold, va="baseline")
        return top + len(lines) * LINE_MM

    def _share(self, left: float, top: float) -> tuple[float, float]:
        width, height = self.get_size_inches() * MM_PER_INCH
        return left / width, 1 - top / height


def text_width_mm(words: str, *, bold: bool = False) -> float:
    with _saving:  # fonts are shared between threads
        points = text_to_path.get_text_width_height_descent(_printable(words), _font(bold), ismath=False)[0]
    return float(points * MM_PER_INCH / 72)


def wrapped(words: str, width_mm: float, *, bold: bool = False, most: int = 6) -> list[str]:
    """At most `most` lines that fit the width."""
    words = _printable(words).strip()
    width_mm *= _SAFE_SHARE
    lines = [words] if words else []
    length = len(words)
    while length > 3 and (widest := max(text_width_mm(line, bold=bold) for line in lines)) > width_mm:
        length = max(min(length - 1, int(max(map(len, lines)) * width_mm / widest)), 3)
        lines = textwrap.wrap(words, length, max_lines=most, placeholder="…")
    return lines


def shortened(words: str, width_mm: float) -> str:
    """One line that fits the width. It loses its middle, since names often differ only at one end."""
    kept = len(words)
    short = words
    while kept > 2 and (width := text_width_mm(short)) > width_mm:
        kept = max(min(kept - 1, int(kept * width_mm / width)), 2)
        short = f"{words[: kept // 2]}…{words[-(kept // 2) :]}"
    return short


def _printable(words: str) -> str:
    """A control character would make an SVG file unreadable."""
    return "".join(letter if letter.isprintable() else " " for letter in words)


@cache
def _font(bold: bool) -> font_manager.FontProperties:
    """Those of `_FONTS` that are installed. A letter that the first lacks is taken from the next."""
    installed = set(font_manager.get_font_names())
    family = [name for name in _FONTS if name in installed]
    weight = "bold" if bold else "normal"
    return font_manager.FontProperties(family=family, style="normal", weight=weight, size=FONT_POINTS)
