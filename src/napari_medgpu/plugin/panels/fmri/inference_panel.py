"""The panel of a permutation test."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QWidget

from napari_medgpu.core.result import Result
from napari_medgpu.io.results.view import View
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers.figure_options import Subject
from napari_medgpu.plugin.layers.from_layers import unwrapped
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.saved import Saved
from napari_medgpu.plugin.layers.views import maps_in_view
from napari_medgpu.plugin.widgets.findings import Findings


class InferencePanel(PagedPanel):
    """The operator's result must hold null distributions. Any `pages` come after that of its findings."""

    def __init__(
        self,
        viewer: ViewerModel,
        operator: Callable[..., Any],
        *,
        pages: Mapping[str, QWidget] | None = None,
        **form: Any,
    ) -> None:
        self.findings = Findings(unwrapped(viewer))
        super().__init__(viewer, operator, pages={"Results": self.findings, **(pages or {})}, **form)
        self._page.setStretchFactor(self.findings, 1)
        self.findings.renamed.connect(self._take_names)

    def _take_names(self, result: Result) -> None:
        if self.result is not None:
            self.result = result

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        self.findings.present(saved.result, self._place_of(saved.result), None, saved.view)
        return {}

    def _view(self, result: Result) -> View:
        view = super()._view(result)
        is_on_top = next(iter(maps_in_view(result, self.viewer).values()), None) is self.findings.layer
        return self.findings.in_view(view if is_on_top else replace(view, limits=None))

    def _figure(self, result: Result) -> Subject:
        if result.maps and maps_in_view(result, self.viewer):
            return super()._figure(result)
        inference = self.findings.inference
        options = {"contrast": inference.contrast, "alpha": self.findings.alpha}
        subject = super()._figure(result)
        return replace(
            subject, options=subject.options | options | ({"inference": inference.kind} if result.maps else {})
        )

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        self.findings.present(result, placement, layer)
        return {}
