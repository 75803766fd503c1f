"""Taking the view to a point of a map, and marking it there."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer, Points

from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.edits import keep_if_edited, note_contents
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import BESIDE_KEY, METADATA_KEY, Placement

_NAME = "peak"
_KEY = "medgpu peak"
_RING_MM = 12


def go_to(point_mm: Sequence[float], layer: Layer, viewer: ViewerModel) -> None:
    """Go to a point of a map in RAS mm, as they were before any move of its layer."""
    show_index(layer.metadata[METADATA_KEY].index_of(point_mm), layer, viewer, _NAME)


def look_at(point_mm: Any, layer: Layer, viewer: ViewerModel) -> None:
    """As `go_to`, without a ring."""
    _move_to(layer.metadata[METADATA_KEY].index_of(point_mm), layer, viewer)


def show_index(index: Sequence[int], layer: Layer, viewer: ViewerModel, name: str) -> None:
    """Ring a place along a layer's spatial axes, and go there. The view pans only if it has to."""
    placement = locate(layer)[1]
    mark(index, placement, viewer, _RING_MM / placement.scan.spacing_mm.mean(), name)
    _move_to(index, layer, viewer)


def _move_to(index: Sequence[int], layer: Layer, viewer: ViewerModel) -> None:
    space.move_to(viewer, layer.data_to_world([0] * (layer.ndim - len(index)) + list(index))[-len(index) :])


def unmark(viewer: ViewerModel, name: str = _NAME) -> None:
    for layer in _rings(viewer, name):
        viewer.layers.remove(layer)


def mark(index: Sequence[int], placement: Placement, viewer: ViewerModel, size: float, name: str = _NAME) -> None:
    """Ring a place along a layer's spatial axes, in a Points layer. `size` is in voxels."""
    is_seen = not viewer.canvas.grid.enabled  # it would get a tile of its own
    place = replace(placement.geometry, frames=None).settings()
    for ring in _rings(viewer, name):
        if ring.metadata[BESIDE_KEY].geometry.coincides_with(placement.geometry):  # far quicker than a new layer
            ring.metadata[BESIDE_KEY] = placement
            ring.data = [index]
            ring.size = size
            ring.visible = is_seen
            note_contents(ring)
            if ring is not viewer.layers[-1]:
                viewer.layers.move(viewer.layers.index(ring), len(viewer.layers))
            return
    unmark(viewer, name)
    selected = list(viewer.layers.selection)
    look = {"size": size, "face_color": "transparent", "border_color": "lime", "border_width": 0.1}
    metadata = {_KEY: True, BESIDE_KEY: placement}
    note_contents(viewer.add_layer(Points([index], name=name, visible=is_seen, metadata=metadata, **look, **place)))
    viewer.layers.selection = selected


def _rings(viewer: ViewerModel, name: str) -> list[Layer]:
    """The rings that may be moved or closed. One to which the user has added points becomes theirs."""
    rings = [layer for layer in viewer.layers if _KEY in layer.metadata and layer.name.startswith(name)]
    for ring in rings:
        if keep_if_edited(ring):
            del ring.metadata[_KEY]
    return [ring for ring in rings if _KEY in ring.metadata]
