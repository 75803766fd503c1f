"""Small pieces of a panel's layout."""

from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QCoreApplication, QEventLoop, Qt
from qtpy.QtWidgets import (
    QComboBox,
    QHBoxLayout,
    QPushButton,
    QScrollArea,
    QSizePolicy,
    QTabBar,
    QVBoxLayout,
    QWidget,
)

_LEAST_PAGE_HEIGHT = 160
_BESIDE_SCROLL_BAR = 5
_BESIDE_TEXT = 10

_pending_actions: set[Callable[[], None]] = set()


def draw_window() -> None:
    """Handle the events that wait, except the user's. Those stay in the queue until the caller has returned."""
    QCoreApplication.processEvents(QEventLoop.ProcessEventsFlag.ExcludeUserInputEvents)


def when_destroyed(widget: QWidget, action: Callable[..., Any], *arguments: Any) -> None:
    """Qt may destroy a widget without a word to Python. The arguments must not refer to the widget."""

    def act() -> None:
        _pending_actions.discard(act)
        action(*arguments)

    _pending_actions.add(
        act
    )  # or the garbage collector may empty it along with the widget, and calling it then crashes
    widget.destroyed.connect(act)


def button(text: str, tip: str, action: Callable[[], object]) -> QPushButton:
    made = QPushButton(text)
    made.setToolTip(tip)
    made.clicked.connect(action)
    return made


def keep_narrow(box: QComboBox) -> QComboBox:
    """A long name must not widen the panel."""
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.setMinimumContentsLength(8)
    return box


def keep_titles(tabs: QTabBar) -> None:
    """Tabs that do not fit are scrolled to, and not cut down to a letter."""
    tabs.setElideMode(Qt.TextElideMode.ElideNone)
    tabs.setUsesScrollButtons(True)


def row(*widgets: QWidget) -> QWidget:
    made = QWidget()
    layout = QHBoxLayout(made)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)
    return made


def button_row(*buttons: QPushButton) -> QWidget:
    """Each may shrink to its text, so that several fit a narrow panel."""
    for item in buttons:
        item.setMinimumWidth(item.fontMetrics().horizontalAdvance(item.text()) + _BESIDE_TEXT)
    return row(*buttons)


def column(*widgets: QWidget) -> QWidget:
    made = QWidget()
    layout = QVBoxLayout(made)
    layout.setContentsMargins(0, 0, 0, 0)
    for widget in widgets:
        layout.addWidget(widget)
    return made


def scrolling(page: QWidget) -> QScrollArea:
    """It takes whatever height is left over."""
    made = QScrollArea()
    made.setWidget(page)
    made.setWidgetResizable(True)
    made.setFrameShape(QScrollArea.Shape.NoFrame)
    made.setStyleSheet("QScrollArea { padding: 0; margin: 0; border: none }")
    made.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Ignored)
    made.setMinimumHeight(_LEAST_PAGE_HEIGHT)
    if (bar := made.verticalScrollBar()) is not None:
        bar.rangeChanged.connect(lambda _, most: page.setContentsMargins(0, 0, _BESIDE_SCROLL_BAR * (most > 0), 0))
    return made


def unfolder(folded: QWidget) -> QPushButton:
    """Hide `folded`, and return the button that shows it. Its arrow is text, so that it follows the theme."""
    made = QPushButton("▸ More options")
    made.setCheckable(True)
    made.setStyleSheet("text-align: left; background: transparent; padding-left: 0")
    made.toggled.connect(folded.setVisible)
    made.toggled.connect(lambda shown: made.setText("▾ More options" if shown else "▸ More options"))
    folded.hide()
    return made
