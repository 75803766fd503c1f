"""The panel of a permutation test."""

from collections.abc import Callable, Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QWidget

from napari_medgpu.core.result import Result
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers.from_layers import unwrapped
from napari_medgpu.plugin.layers.placement import Placement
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

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        self.findings.present(result, placement, layer)
        return {}
