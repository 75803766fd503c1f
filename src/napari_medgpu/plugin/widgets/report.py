"""The text under a panel's buttons."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QLabel, QSizePolicy

# Tints that let the theme's own text be read, in the dark theme and the light one.
_ERROR = "rgba(230, 60, 60, 0.3)"
_WARNING = "rgba(235, 170, 0, 0.25)"


class Report(QLabel):
    """A status line, with a run's figures and warnings, or an error."""

    def __init__(self) -> None:
        super().__init__()
        self.plain_text = ""
        self.setTextFormat(Qt.TextFormat.RichText)
        self.setWordWrap(True)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.setAlignment(Qt.AlignmentFlag.AlignTop)
        policy = self.sizePolicy()
        policy.setHorizontalPolicy(QSizePolicy.Policy.Ignored)  # a long path must not widen the panel
        self.setSizePolicy(policy)

    def setText(self, text: str | None) -> None:
        super().setText(text)
        self._keep_room()

    def resizeEvent(self, event: Any) -> None:
        super().resizeEvent(event)
        self._keep_room()

    def _keep_room(self) -> None:
        """Within a form, Qt gives wrapped text too little height, and what follows is drawn over it."""
        self.setMinimumHeight(0)
        if self.isVisible():
            self.setMinimumHeight(max(self.heightForWidth(self.width()), 0))

    def tell(self, status: str, figures: Mapping[str, Any] | None = None, warnings: Iterable[str] = ()) -> None:
        rows = [(name.replace("_", " "), _figure(value)) for name, value in (figures or {}).items()]
        warnings = list(dict.fromkeys(warnings))
        cells = "".join(f"<tr><td>{escape(name)}&nbsp;&nbsp;</td><td>{escape(text)}</td></tr>" for name, text in rows)
        self.plain_text = "\n".join([status, *warnings, *(f"{name}: {text}" for name, text in rows)])
        boxes = "".join(_box(text, _WARNING) for text in warnings)
        self.setText(
            f"<p>{escape(status)}</p>{boxes}" + (f"<table style='margin-top: 6px'>{cells}</table>" if cells else "")
        )

    def warn(self, *warnings: str | None) -> None:
        """Show these alone, or hide if there are none."""
        texts = [text for text in warnings if text]
        self.plain_text = "\n".join(texts)
        self.setText("".join(_box(text, _WARNING) for text in texts))
        self.setVisible(bool(texts))

    def fail(self, message: str) -> None:
        self.plain_text = message
        self.setText(_box(message, _ERROR))


def _box(text: str, tint: str) -> str:
    breakable = escape(text).replace("/", "/&#8203;").replace("\\", "\\&#8203;")  # lets a path wrap
    cell = f"<td style='background-color: {tint}'><span style='background-color: transparent'>{breakable}</span></td>"
    return f"<table width='100%' cellpadding='6' style='margin-top: 4px'><tr>{cell}</tr></table>"


def _figure(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.5g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(_figure, value))
    return "none" if value is None else str(value)
