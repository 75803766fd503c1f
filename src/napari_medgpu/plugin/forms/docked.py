"""A panel's life in napari's window."""

from typing import Any

from qtpy.QtCore import QEvent, Qt, QTimer
from qtpy.QtWidgets import QDockWidget, QMainWindow, QScrollArea, QTabBar, QWidget

from napari_medgpu.plugin.widgets.controls import keep_titles

_WIDTH = 340
_SHARE = 0.3  # of a wide window, which leaves room for regions' names in a table
_WIDEST = 460


class Docked(QScrollArea):
    """Opens as a tab over the plugin's other panels, since a laptop has no room for one above another."""

    stays_behind: QWidget | None = None
    """A panel that keeps its place on top when this one arrives."""

    def __init__(self) -> None:
        super().__init__()
        self.setWidgetResizable(True)
        self.setFrameShape(QScrollArea.Shape.NoFrame)
        self.setMinimumWidth(_WIDTH)
        self._arrival = QTimer(self)
        self._arrival.setSingleShot(True)
        self._arrival.timeout.connect(self._arrive)

    def event(self, event: Any) -> bool:
        # napari closes a panel by taking it out of its dock. One that is only hidden, or behind a tab, runs on.
        has_moved = event.type() == QEvent.Type.ParentChange
        if event.type() == QEvent.Type.Close or (has_moved and not self.parent()):
            self._leave()
        elif has_moved:
            self._arrival.start()  # the dock has yet to be put in the window
        return super().event(event)

    def _leave(self) -> None:
        """The panel is being closed."""

    def _settle(self) -> None:
        """The panel has been docked in a window."""

    def _arrive(self) -> None:
        dock = self.parentWidget()
        if isinstance(dock, QDockWidget) and isinstance(window := dock.parentWidget(), QMainWindow):
            self._join_the_others(dock, window)
            if dock.width() < (width := min(round(_SHARE * window.width()), _WIDEST)) and not dock.isFloating():
                window.resizeDocks([dock], [width], Qt.Orientation.Horizontal)
            self._settle()

    def _join_the_others(self, dock: QDockWidget, window: QMainWindow) -> None:
        dock.setWindowTitle(dock.windowTitle().partition(" (")[0])  # a tab has no room for the plugin's name
        docks = window.findChildren(QDockWidget)
        others = [
            other
            for other in docks[: docks.index(dock)]  # of several that arrive at once, the last ends on top
            if isinstance(other.widget(), Docked) and other.isVisible() and not other.isFloating()
            if window.dockWidgetArea(other) == window.dockWidgetArea(dock)
        ]
        front = None if self.stays_behind is None else self.stays_behind.parentWidget()
        self.stays_behind = None
        if isinstance(front, QDockWidget) and not front.isFloating():
            window.tabifyDockWidget(front, dock)
            dock.show()
            front.raise_()
        elif others and not window.tabifiedDockWidgets(dock):
            window.tabifyDockWidget(others[-1], dock)
            dock.show()
            dock.raise_()
        for tabs in window.findChildren(QTabBar):
            if tabs.parent() is window:
                keep_titles(tabs)
