"""Panels that need nothing beyond what their operators declare."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

import napari_medgpu as mg
from napari_medgpu.core.result import Result
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.panel import Panel
from napari_medgpu.plugin.layers.names import layer_name
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.to_layers import show
from napari_medgpu.plugin.panels.register.inputs import ImageOrLabels, Region, is_data


def show_transformed(result: Result, viewer: ViewerModel) -> None:
    """Show a filter's image as what it is: a scan, labels or a map."""
    ((name, volume),) = result.items()
    show(replace(volume, name=layer_name(name, result.source), filtered=None), viewer)


class _MapPanel(Panel):
    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        show_transformed(result, self.viewer)
        return result.summary


class ApplyPanel(_MapPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer, mg.register.apply, own=[ImageOrLabels("image")])


class JacobianPanel(_MapPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer, mg.register.jacobian, own=[Scan("image", is_data)])


class UnwarpPanel(Panel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer, mg.register.unwarp, own=[Scan("epi", is_data)])


class BrainMaskPanel(Panel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer, mg.anatomy.brain_mask, own=[Scan("image", is_data)])


class BiasPanel(Panel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        super().__init__(napari_viewer, mg.anatomy.correct_bias, own=[Scan("image", is_data), Region("mask")])
