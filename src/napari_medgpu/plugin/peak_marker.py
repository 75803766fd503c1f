"""Taking the view to a point of a map, and marking it there."""

from collections.abc import Sequence

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer, Points

from napari_medgpu.plugin.placement import METADATA_KEY

_NAME = "peak"
_KEY = "medgpu peak"
_RING_MM = 12
_EDGE = 0.45  # of the canvas, from its centre


def go_to(point_mm: Sequence[float], layer: Layer, viewer: ViewerModel) -> None:
    """Move every slider to a point in RAS mm. The view pans only if it has to, so a whole brain stays in sight."""
    placement, dims, camera = layer.metadata[METADATA_KEY], viewer.dims, viewer.scene.camera
    index = placement.index_of(point_mm)
    _mark(index, layer, viewer, _RING_MM / placement.scan.spacing_mm.mean())
    point = (*dims.point[: dims.ndim - layer.ndim], *layer.data_to_world(index))
    dims.set_point(range(dims.ndim), point)
    target = np.array([point[axis] for axis in dims.displayed])
    pixels = np.abs(target - camera.center[-len(target) :]) * camera.zoom
    if dims.ndisplay == 2 and (pixels > _EDGE * np.array(viewer.canvas.viewbox_size(viewer.layers))).any():
        camera.center = tuple(target)


def unmark(viewer: ViewerModel) -> None:
    for layer in [layer for layer in viewer.layers if _KEY in layer.metadata and layer.name.startswith(_NAME)]:
        viewer.layers.remove(layer)


def _mark(index: Sequence[int], layer: Layer, viewer: ViewerModel, size: float) -> None:
    unmark(viewer)
    selected = list(viewer.layers.selection)
    place = {key: getattr(layer, key) for key in ("scale", "translate", "rotate", "shear", "affine", "units")}
    look = {"size": size, "face_color": "transparent", "border_color": "lime", "border_width": 0.1}
    viewer.add_layer(Points([index], name=_NAME, metadata={_KEY: True}, axis_labels=layer.axis_labels, **look, **place))
    viewer.layers.selection = selected
