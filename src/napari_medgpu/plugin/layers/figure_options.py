"""What the user is looking at, as the arguments of `mg.figure`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.planes import slab_axis
from napari_medgpu.plugin.layers import colours, orientation, space
from napari_medgpu.plugin.layers.anatomy import TEMPLATE_KEY
from napari_medgpu.plugin.layers.edited_result import with_layer_edits
from napari_medgpu.plugin.layers.from_layers import from_layer, locate
from napari_medgpu.plugin.layers.inference_layers import inference_in
from napari_medgpu.plugin.layers.placement import KIND_KEY
from napari_medgpu.plugin.layers.underlays import underlay_of
from napari_medgpu.plugin.layers.views import maps_in_view


@dataclass(frozen=True, eq=False)
class Subject:
    """What a figure is to show, whatever its layout and size."""

    source: Result | Volume
    options: dict[str, Any] = field(default_factory=dict)
    at: tuple[float, ...] | None = None
    axis: str | None = None
    is_slab: bool = False
    chart: str = ""
    """The title of what a result with maps gives when no layout is asked for, if that is a chart."""

    @property
    def is_chart(self) -> bool:
        return isinstance(self.source, Result) and not self.source.maps

    def arguments(self, layout: str | None) -> dict[str, Any]:
        if self.is_chart:
            return dict(self.options)
        if self.chart and layout is None:
            return {}
        cutting = {"planes": {"at": self.at}, "glass": {}}.get(layout or "", {"axis": self.axis})
        return {**self.options, "layout": layout, **cutting}


def result_in_view(result: Result, viewer: ViewerModel) -> Subject:
    """The result's top layer, or its usual maps if none is visible."""
    if not result.maps:
        return Subject(result)
    if not (shown := maps_in_view(result, viewer)):
        return Subject(result, {"radiological": not orientation.convention_is_neurological(viewer)})
    name, layer = next(iter(shown.items()))
    if inference_in(layer) is not None:
        return layer_in_view(layer, viewer)
    return _as_seen(with_layer_edits(result, viewer.layers), {"maps": name} | _look_of(layer, viewer), layer, viewer)


def top_layer_in_view(viewer: ViewerModel) -> Subject:
    layers = [layer for layer in viewer.layers if layer.visible and isinstance(layer, Image | Labels)]
    if not layers:
        raise MedGPUError("No image is in view. Open one, or make one visible.")
    return layer_in_view(layers[-1], viewer)


def layer_in_view(layer: Layer, viewer: ViewerModel) -> Subject:
    if (shown := inference_in(layer)) is None:
        return _as_seen(from_layer(layer), _look_of(layer, viewer), layer, viewer)
    inference, alpha = shown
    options = {"contrast": inference.contrast, "inference": inference.kind, "alpha": alpha}
    return _as_seen(inference.result, options, layer, viewer)


def _look_of(layer: Layer, viewer: ViewerModel) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if layer.ndim == 4:
        options["frame"] = int(np.clip(round(layer.world_to_data(viewer.dims.point)[0]), 0, len(layer.data) - 1))
    if isinstance(layer, Image) and not layer.rgb:
        if (cut := colours.cut_of(layer)) is not None:
            meaning = locate(layer)[0].known.meaning
            if meaning is None or meaning.threshold != cut:
                options["threshold"] = cut
        elif layer.metadata.get(KIND_KEY) not in ("statistic", "p"):
            options["limits"] = tuple(layer.contrast_limits)
    return options


def _as_seen(source: Result | Volume, options: dict[str, Any], layer: Layer, viewer: ViewerModel) -> Subject:
    volume, placement = locate(layer)
    options["radiological"] = not orientation.convention_is_neurological(viewer)
    if (beneath := underlay_of(layer, viewer)) is not None and _shows_through(layer, source):
        options["underlay"] = "mni" if TEMPLATE_KEY in beneath.metadata else _frame_in_view(beneath, layer, viewer)
    if not placement.is_anatomical:
        return Subject(source, options, is_slab=slab_axis(volume) is not None)
    plane = orientation.plane_in_view(viewer)
    is_slab = slab_axis(volume) is not None
    axis = None if is_slab or plane is None else plane.lower()
    return Subject(source, options, tuple(space.crosshair_of(viewer).tolist()), axis, is_slab)


def _shows_through(layer: Layer, source: Result | Volume) -> bool:
    """A result's scan is set beside its input. A lone scan merely covers the one beneath."""
    is_overlay = isinstance(layer, Labels) or layer.metadata.get(KIND_KEY, "image") != "image"
    return isinstance(source, Result) or is_overlay or colours.cut_of(layer) is not None


def _frame_in_view(beneath: Layer, layer: Layer, viewer: ViewerModel) -> Volume:
    volume = from_layer(beneath)
    if volume.ndim < 4 or layer.ndim == 4:
        return volume
    frame = int(np.clip(round(beneath.world_to_data(viewer.dims.point)[0]), 0, volume.n_frames - 1))
    return volume.with_data(volume.data[frame], tr=None, gradients=None, slice_times=None)
