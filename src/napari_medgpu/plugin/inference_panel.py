"""The panel of a permutation test, and the inputs that all such tests have."""

from collections.abc import Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QWidget

from napari_medgpu.plugin.fields import Amount, Choice, Field, Switch, Ticks
from napari_medgpu.plugin.findings import Findings
from napari_medgpu.plugin.from_layers import unwrapped
from napari_medgpu.plugin.paged_panel import PagedPanel
from napari_medgpu.plugin.placement import Placement
from napari_medgpu.result import Result


class InferencePanel(PagedPanel):
    """The operator's result must hold null distributions. Any `pages` come after that of its findings."""

    def __init__(self, viewer: ViewerModel, *, pages: Mapping[str, QWidget] | None = None, **declaration: Any) -> None:
        self.findings = Findings(unwrapped(viewer))
        super().__init__(viewer, pages={"Results": self.findings, **(pages or {})}, **declaration)
        self._page.setStretchFactor(self.findings, 1)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        self.findings.present(result, placement, layer)
        return {}


def inference_kinds() -> Field:
    return Ticks(
        "inference",
        "Inference",
        "Voxelwise inference is always done. Add cluster extent, cluster mass or threshold-free cluster enhancement.",
        {"extent": "extent", "mass": "mass", "TFCE": "tfce"},
        always=("voxel",),
    )


def two_sided() -> Field:
    return Switch("two_sided", "Two-sided", "Also test where the contrast is below zero.")


def cluster_options() -> list[Field]:
    return [
        Amount("cluster_threshold", "Cluster from", "The value of the statistic that forms clusters.", "p = 0.001"),
        Choice(
            "connectivity",
            "Neighbours",
            "Which voxels touch, for clusters and TFCE.",
            {"26; 6 for TFCE": None, "6: faces": 6, "18: edges too": 18, "26: corners too": 26},
        ),
    ]
