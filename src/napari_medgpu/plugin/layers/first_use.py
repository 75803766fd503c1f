"""What napari and this plugin load or compile for a result's first layers."""

from napari.layers import Layer

from napari_medgpu.core.result import Result
from napari_medgpu.plugin.layers.layer_data import map_layer
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.inferences import inferences_in


def prepare_layers(result: Result) -> None:
    """Do for a tiny result the part of showing it that needs no window. Any thread may call it."""
    for inference in inferences_in(result)[:1]:
        if inference.has_maps:
            inference.clusters(ALPHA)
    for item in result.maps.values():
        if item.kind == "labels":  # napari compiles the loops that colour them
            Layer.create(*map_layer(item, result, Placement.of(item.volume)))
