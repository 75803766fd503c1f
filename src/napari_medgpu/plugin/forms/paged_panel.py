"""A panel with its inputs on one page, and what a run found on others."""

from collections.abc import Callable, Mapping
from typing import Any

from napari.components import ViewerModel
from qtpy.QtWidgets import QTabBar, QWidget

from napari_medgpu.plugin.forms.panel import Panel
from napari_medgpu.plugin.widgets.controls import keep_titles

_SET_UP = 0
_RESULTS = 1


class PagedPanel(Panel):
    """Takes what `Panel` takes, and the later pages by their titles. A run ends on the first of those."""

    def __init__(
        self, viewer: ViewerModel, operator: Callable[..., Any], *, pages: Mapping[str, QWidget], **form: Any
    ) -> None:
        self.tabs = QTabBar()
        self.tabs.setDrawBase(False)
        keep_titles(self.tabs)
        for title in ("Set up", *pages):
            self.tabs.addTab(title)
        super().__init__(viewer, operator, **form)
        self._pages = [self._inputs, *pages.values()]
        self._column.insertWidget(0, self.tabs)
        for page in pages.values():
            page.hide()
            self._page.insertWidget(1, page)
        self.tabs.currentChanged.connect(self._turn_page)

    def turn_to(self, page: QWidget) -> None:
        self.tabs.setCurrentIndex(self._pages.index(page))

    def _turn_page(self, number: int) -> None:
        if not self.busy:
            self._note.hide()
        for page in self._pages:
            page.setVisible(page is self._pages[number])

    def _show_state(self) -> None:
        super()._show_state()
        self._offer_pages()

    def _offer_pages(self) -> None:
        has_result = self.result is not None
        had_result = self.tabs.isTabEnabled(_RESULTS)
        if not has_result:  # an earlier run's findings must not pass for those of the present settings
            self.tabs.setCurrentIndex(_SET_UP)
        for number in range(_RESULTS, self.tabs.count()):
            self.tabs.setTabEnabled(number, has_result)
        if has_result and not had_result:
            self.tabs.setCurrentIndex(_RESULTS)
