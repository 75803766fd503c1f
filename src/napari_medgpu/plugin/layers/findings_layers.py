"""The layers that follow a test's Results page."""

from collections.abc import Sequence

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer

from napari_medgpu.core.result import Map, Result
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.inference_layers import inference_in, note_inference, show_inference, show_level
from napari_medgpu.plugin.layers.layer_data import map_layer
from napari_medgpu.plugin.layers.names import layer_name
from napari_medgpu.plugin.layers.peak_marker import go_to, look_at, unmark
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.roles import close_layers, input_of, put
from napari_medgpu.stats.reporting.inferences import Inference


class FindingsLayers:
    """The corrected map with the layers beneath it, and the clusters' labels."""

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self._place: tuple[Placement, Layer | None] | None = None
        self._layer: Layer | None = None
        self._labels: list[Layer] = []

    @property
    def corrected(self) -> Layer | None:
        return self._layer if self._layer is not None and self._layer in self._viewer.layers else None

    @property
    def crosshair_mm(self) -> np.ndarray:
        return space.crosshair_of(self._viewer)

    def begin(self, result: Result, placement: Placement, source: Layer | None) -> None:
        """A saved result has its layers already."""
        if not result.maps and self.corrected is not None:  # an earlier test's map must not pass for this one's
            self.corrected.visible = False
            unmark(self._viewer)
        self._place = placement, source
        shown = {layer: inference_in(layer) for layer in self._viewer.layers}
        self._layer = next((layer for layer, own in shown.items() if own and own[0].result is result), None)
        self.show_labels(None)

    def show(self, inference: Inference, alpha: float, *, goes_to_peak: bool = False) -> Layer:
        assert self._place is not None
        unmark(self._viewer)
        layer = self.corrected
        if layer is None or not (_shows(layer, inference, alpha) or show_level(layer, inference, alpha, self._viewer)):
            self._layer = layer = show_inference(inference, alpha, self._viewer, *self._place)[-1]
        if goes_to_peak:
            look_at(inference.peak_mm(alpha), layer, self._viewer)
        return layer

    def follow(self, inference: Inference, alpha: float) -> None:
        """The same maps now belong to a result with other names."""
        if self._layer is not None:
            note_inference(self._layer, inference, alpha)

    def go_to(self, point_mm: Sequence[float], inference: Inference, alpha: float) -> None:
        go_to(point_mm, self.corrected or self.show(inference, alpha), self._viewer)

    def show_labels(self, labels: Map | None) -> None:
        if labels is None or (layer := self.corrected) is None or (shown := inference_in(layer)) is None:
            close_layers(self._viewer, self._labels)
            self._labels = []
            return
        result = shown[0].result
        new = map_layer(labels, None, locate(layer)[1])
        new.settings["name"] = layer_name("clusters", result.source)
        self._labels = put(self._viewer, (*input_of(result), "clusters"), {"clusters": new})


def _shows(layer: Layer, inference: Inference, alpha: float) -> bool:
    if (shown := inference_in(layer)) is None:
        return False
    return (shown[0].result, shown[0].prefix, shown[0].kind, shown[1]) == (
        inference.result,
        inference.prefix,
        inference.kind,
        alpha,
    )
