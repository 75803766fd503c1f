"""The panel of a permutation test: its inputs on one page, and its findings on another."""

from collections.abc import Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QTabBar

from napari_medgpu.plugin.findings import Findings
from napari_medgpu.plugin.panel import Panel
from napari_medgpu.plugin.placement import Placement
from napari_medgpu.result import Result

_SET_UP, _RESULTS = 0, 1


class InferencePanel(Panel):
    """Takes what `Panel` takes. The operator's result must hold null distributions."""

    def __init__(self, viewer: ViewerModel, **declaration: Any) -> None:
        self.tabs = QTabBar()
        self.tabs.setDrawBase(False)
        self.tabs.addTab("Set up")
        self.tabs.addTab("Results")
        super().__init__(viewer, **declaration)
        self.findings = Findings(self.viewer)
        self.findings.hide()
        self._column.insertWidget(0, self.tabs)
        self._column.insertWidget(1, self.findings, stretch=1)
        self.tabs.currentChanged.connect(self._turn_page)

    def _turn_page(self, page: int) -> None:
        self._inputs.setVisible(page == _SET_UP)
        self.findings.setVisible(page == _RESULTS)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        self.findings.present(result, placement)
        self.tabs.setTabEnabled(_RESULTS, True)
        self.tabs.setCurrentIndex(_RESULTS)
        return {}

    def _show_state(self) -> None:
        super()._show_state()
        if self.result is None:  # an earlier run's findings must not pass for those of the present settings
            self.tabs.setCurrentIndex(_SET_UP)
            self.tabs.setTabEnabled(_RESULTS, False)
