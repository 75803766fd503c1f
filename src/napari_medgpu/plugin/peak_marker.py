"""Taking the view to a point of a map, and marking it there."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer, Points

from napari_medgpu.plugin.from_layers import locate
from napari_medgpu.plugin.placement import METADATA_KEY, Placement

_NAME = "peak"
_KEY = "medgpu peak"
_RING_MM = 12
_EDGE = 0.45  # of the canvas, from its centre


def go_to(point_mm: Sequence[float], layer: Layer, viewer: ViewerModel) -> None:
    """Move every slider to a point in RAS mm. The view pans only if it has to, so a whole brain stays in sight."""
    placement, dims, camera = layer.metadata[METADATA_KEY], viewer.dims, viewer.scene.camera
    index = placement.index_of(point_mm)
    mark(index, locate(layer)[1], viewer, _RING_MM / placement.scan.spacing_mm.mean())
    point = (*dims.point[: dims.ndim - layer.ndim], *layer.data_to_world(index))
    dims.set_point(range(dims.ndim), point)
    target = np.array([point[axis] for axis in dims.displayed])
    pixels = np.abs(target - camera.center[-len(target) :]) * camera.zoom
    if dims.ndisplay == 2 and (pixels > _EDGE * np.array(viewer.canvas.viewbox_size(viewer.layers))).any():
        camera.center = tuple(target)


def unmark(viewer: ViewerModel, name: str = _NAME) -> None:
    for layer in _rings(viewer, name):
        viewer.layers.remove(layer)


def mark(index: Sequence[int], placement: Placement, viewer: ViewerModel, size: float, name: str = _NAME) -> None:
    """Ring a place along a layer's spatial axes, in a Points layer. `size` is in voxels."""
    is_seen = not viewer.canvas.grid.enabled  # it would get a tile of its own
    place = replace(placement.geometry, frames=None).settings()
    for ring in _rings(viewer, name):
        if ring.metadata[_KEY].coincides_with(placement.geometry):  # moving it is far quicker than a new layer
            ring.data, ring.size, ring.visible = [index], size, is_seen
            if ring is not viewer.layers[-1]:
                viewer.layers.move(viewer.layers.index(ring), len(viewer.layers))
            return
    unmark(viewer, name)
    selected = list(viewer.layers.selection)
    look = {"size": size, "face_color": "transparent", "border_color": "lime", "border_width": 0.1}
    viewer.add_layer(Points([index], name=name, visible=is_seen, metadata={_KEY: placement.geometry}, **look, **place))
    viewer.layers.selection = selected


def _rings(viewer: ViewerModel, name: str) -> list[Layer]:
    return [layer for layer in viewer.layers if _KEY in layer.metadata and layer.name.startswith(name)]
