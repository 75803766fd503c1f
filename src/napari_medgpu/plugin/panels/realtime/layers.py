"""The layers that follow a live session: its latest volume, and the growing map."""

from dataclasses import replace
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer

from napari_medgpu.core.result import Map
from napari_medgpu.core.volume import Volume
from napari_medgpu.fmri.realtime.apart import Picture
from napari_medgpu.plugin.layers import anatomy, colours
from napari_medgpu.plugin.layers.colour_bar import add_colour_bar
from napari_medgpu.plugin.layers.edits import refill
from napari_medgpu.plugin.layers.layer_data import LayerData, layer_data, placed_layer
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.roles import put, role_of
from napari_medgpu.plugin.layers.to_layers import layer_beneath

_LEAST_TOP = 10.0  # of the colour scale, which then need not change with each volume


class LiveLayers:
    """One that the user closes, renames or edits during a session is left alone."""

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self.shown: dict[str, Any] = {}
        self._placement: Placement
        self._top = _LEAST_TOP

    def forget(self) -> None:
        self.shown = {}

    def show(self, picture: Picture) -> None:
        scan = replace(picture.scan, tr=None, slice_times=None)
        whole = picture.statistic or scan.map_of(np.zeros(scan.shape, np.float32), "t")
        whole = scan.map_of(whole.data_on_grid_of(scan), whole.name)  # a reference may have another voxel order
        above = np.where(np.abs(whole.data) >= (picture.threshold or np.inf), whole.data, np.float32(np.nan))
        volumes = {"volume": scan, "statistic": whole, "activation": whole.with_data(above)}
        if not self.shown or not self._placement.holds(scan):
            self._make(picture.name, volumes)
        for role, layer in self.shown.items():
            if layer in self._viewer.layers and role_of(layer):
                refill(layer, self._placement.to_layer(volumes[role].data))
        self.shown["activation"].metadata["description"] = picture.description
        peak = float(np.nanmax(np.abs(above), initial=0))
        if peak > self._top:
            decade = 10 ** np.floor(np.log10(peak))
            self._top = min(step * decade for step in (2, 5, 10) if step * decade >= peak)  # the colour bar names these
            for layer in (self.shown["activation"], self.shown["statistic"]):
                layer.contrast_limits_range = layer.contrast_limits = (-self._top, self._top)

    def _make(self, name: str, volumes: dict[str, Volume]) -> None:
        viewer = self._viewer
        scan = volumes["volume"]
        self._top = _LEAST_TOP
        place = self._placement = layer_beneath(scan, name, viewer)[0]
        beneath = anatomy.open_anatomy(viewer, scan, place)
        look = colours.growing_appearance(self._top) | {"rgb": False}
        signed = colours.appearance(Map(volumes["statistic"], "statistic", ""))[0]
        new: dict[str, LayerData] = {
            "volume": layer_data(scan, place),
            "statistic": placed_layer(volumes["statistic"], place, "image", **look | {"colormap": signed["colormap"]}),
            "activation": placed_layer(volumes["activation"], place, "image", **look, **colours.OVERLAY),
        }
        for role, layer in new.items():
            visible = role == "activation" or (role == "volume" and beneath is None)
            layer.settings.update(name=f"live {role} ({name})", visible=visible)
            layer.settings["metadata"]["description"] = f"The latest {role} of {name}"
        before = list(viewer.layers)
        active = viewer.layers.selection.active
        self.shown = dict(zip(new, put(viewer, ("fmri.follow_scan", name), new), strict=True))
        if (activation := self.shown["activation"]) in before:
            return
        add_colour_bar(activation)
        if beneath is not None:
            beneath.visible = True
            for run in (layer for layer in before if layer.ndim == 4 and layer.name == name):
                run.visible = False
        for labels in (layer for layer in before if isinstance(layer, Labels)):
            viewer.layers.move(viewer.layers.index(labels), len(viewer.layers))
        viewer.layers.selection.active = active if isinstance(active, Labels) else activation


def new_region(viewer: ViewerModel, scan: Volume, placement: Placement) -> Layer:
    """An empty 3D Labels layer on the grid of `scan`, with the brush in hand."""
    empty = scan.map_of(np.zeros(scan.grid_shape, np.uint8), "region")
    layer = viewer.add_layer(Layer.create(*placed_layer(empty, placement, "labels")))
    layer.brush_size = 3
    layer.mode = "paint"
    return layer
