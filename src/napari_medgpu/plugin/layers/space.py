"""One space for all the layers of a viewer, and the crosshair in it.

A viewer's slices run along the voxel axes of one scan, or along the scanner's. Every other layer is given the affine
that puts it in its true place in that view, and keeps its own array. If it is tilted there, its slices are cut as they
are needed (`plugin/oblique.py`).
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer, Surface

from napari_medgpu.plugin import napari_private
from napari_medgpu.plugin.layers.anatomy import put_beneath_overlays
from napari_medgpu.plugin.layers.from_layers import place_of, remember, unwrapped
from napari_medgpu.plugin.layers.placement import (
    AXIS_LABELS,
    BESIDE_KEY,
    METADATA_KEY,
    WORLD_TO_RAS,
    Placement,
    exact,
)

_TURNED_KEY = "medgpu turned"
"""In the metadata of the user's own points and shapes, once they have turned with the view."""
_SAME_AXES = 2e-5  # radians; the headers of scans with one tilt differ by their rounding
_SAME_MM = 1e-3
_LOOKING = ("pan_zoom", "pick")  # the modes in which a layer is not edited
_EDGE = 0.45  # of the canvas, from its centre


@dataclass
class _View:
    world_to_ras: np.ndarray = field(default_factory=WORLD_TO_RAS.copy)
    is_chosen: bool = False
    """By the user, so that opening and closing layers leaves it alone."""


_views: weakref.WeakKeyDictionary[ViewerModel, _View] = weakref.WeakKeyDictionary()


def prepare() -> None:
    """Call it before making a layer. A reader never learns which viewer its layers go to, so all are watched."""
    napari_private.cut_oblique_layers(_is_in_scanner)
    napari_private.around_new_layers(place, _arrived)


def world_to_ras(viewer: ViewerModel) -> np.ndarray:
    """Takes a point along the last three axes of napari's world, in mm, to the scanner."""
    return _view_of(viewer).world_to_ras


def crosshair_of(viewer: ViewerModel) -> np.ndarray:
    """Where the three slices meet, in RAS mm."""
    return (world_to_ras(viewer) @ [*(0, 0, 0, *viewer.dims.point)[-3:], 1])[:3]


def move_crosshair(viewer: ViewerModel, point_mm: Sequence[float]) -> None:
    """Take all slices to a point in RAS mm. The canvas pans only if it has to."""
    move_to(viewer, np.linalg.solve(world_to_ras(viewer), [*point_mm, 1])[:3].tolist())


def move_to(viewer: ViewerModel, position: Sequence[float]) -> None:
    """`move_crosshair`, for a place along the last axes of napari's world."""
    dims = viewer.dims
    camera = viewer.scene.camera
    _set_point(viewer, position)
    target = np.array([dims.point[axis] for axis in dims.displayed])
    pixels = np.abs(target - camera.center[-len(target) :]) * camera.zoom
    if dims.ndisplay == 2 and (pixels > _EDGE * np.array(viewer.canvas.viewbox_size(viewer.layers))).any():
        camera.center = tuple(target)


def place(viewer: ViewerModel, layer: Layer) -> None:
    """Put a layer that was laid out for another view, or for none, in its true place in this one."""
    if (origin := _origin_of(layer)) is None:
        return
    view = _view_of(viewer)
    if not view.is_chosen and not any(_is_in_scanner(other) for other in viewer.layers if other is not layer):
        view.world_to_ras = origin.world_to_ras
    _move(layer, np.linalg.solve(view.world_to_ras, origin.world_to_ras))


def turn_to(viewer: ViewerModel, layer: Layer) -> None:
    """Slice along a layer's own voxel axes."""
    if is_tilted(layer) and (placement := place_of(layer)) is not None:
        _turn(viewer, placement.upright().world_to_ras)


def choose_axes(viewer: ViewerModel, layer: Layer | None) -> None:
    """Slice along a layer's voxel axes, or with None along the scanner's, whatever is opened or closed later."""
    _view_of(viewer).is_chosen = True
    if layer is None:
        _turn(viewer, WORLD_TO_RAS)
    else:
        turn_to(viewer, layer)
    if (active := viewer.layers.selection.active) is not None and is_tilted(active):
        active.mode = "pan_zoom"


def is_tilted(layer: Layer) -> bool:
    """Whether it has a place in the scanner, and its voxel axes are not those of the view."""
    linear = napari_private.to_world(layer)[-4:-1, -4:-1]
    return _is_in_scanner(layer) and not np.allclose(linear, np.diag(np.diag(linear)), 0, 1e-8)


def _view_of(viewer: ViewerModel) -> _View:
    if (viewer := unwrapped(viewer)) not in _views:
        _views[viewer] = _View()
        for events in (viewer.layers.events, viewer.layers.selection.events.active):
            events.connect(partial(_changed, weakref.ref(viewer)), position="last")
    return _views[viewer]


def _is_in_scanner(layer: Layer) -> bool:
    return layer.axis_labels[-3:] == AXIS_LABELS or _TURNED_KEY in layer.metadata


def _scans_in(viewer: ViewerModel) -> list[Layer]:
    return [layer for layer in viewer.layers if isinstance(layer, Image | Labels) and _is_in_scanner(layer)]


def _key_of(layer: Layer) -> str:
    return METADATA_KEY if isinstance(layer, Image | Labels) else BESIDE_KEY


def _origin_of(layer: Layer) -> Placement | None:
    origin = layer.metadata.get(_key_of(layer))
    return origin if isinstance(origin, Placement) and origin.is_anatomical and _is_in_scanner(layer) else None


def _arrived(viewer: ViewerModel, layer: Layer) -> None:
    """A scan with no other in sight is shown along its own axes."""
    is_alone = not any(other.visible for other in _scans_in(viewer) if other is not layer)
    if _origin_of(layer) is not None and layer.visible and is_alone and not _view_of(viewer).is_chosen:
        turn_to(viewer, layer)
    _turn_for_editing(viewer)


def _changed(owner: "weakref.ref[ViewerModel]", event: Any) -> None:
    if (viewer := owner()) is None:
        return
    if event.type in ("mode", "active"):
        _turn_for_editing(viewer)
    elif event.type == "inserted":
        put_beneath_overlays(event.value, viewer)
    elif event.type == "interpolation2d" and napari_private.is_cut(event.sources[0]):
        event.sources[0].refresh()
    elif event.type == "removed":
        scans = _scans_in(viewer)
        if not viewer.layers:
            _views[viewer] = _View()
        elif scans and not _views[viewer].is_chosen and all(map(is_tilted, scans)):
            turn_to(viewer, next((layer for layer in scans if layer.visible), scans[0]))


def _turn_for_editing(viewer: ViewerModel) -> None:
    """A brush on an oblique plane would leave gaps between the slices, so a layer is edited in its own."""
    layer = viewer.layers.selection.active
    if not isinstance(layer, Image | Labels) or layer.mode in _LOOKING:
        return
    if layer.mode != "transform" or napari_private.is_cut(layer):  # turning by hand within a slice tilts it too
        turn_to(viewer, layer)


def _turn(viewer: ViewerModel, new_world_to_ras: np.ndarray) -> None:
    """The crosshair and the middle of the canvas stay on the same anatomy."""
    view = _view_of(viewer)
    dims = viewer.dims
    camera = viewer.scene.camera
    change = np.linalg.solve(new_world_to_ras, view.world_to_ras)
    if dims.ndim < 3 or _is_nothing(change):
        return
    view.world_to_ras = new_world_to_ras
    point = np.array(dims.point)
    centre = point.copy()
    centre[list(dims.displayed)] = camera.center[-dims.ndisplay :]
    layers = [layer for layer in viewer.layers if _turns_with_view(layer)]
    for layer in layers:  # before any moves: a drawn mask finds its scan by lying on it
        if _origin_of(layer) is None and (found := place_of(layer)) is not None:
            layer.metadata[_key_of(layer)] = found
    for layer in layers:
        if not _is_in_scanner(layer):
            layer.metadata[_TURNED_KEY] = True
        origin = _origin_of(layer)
        _move(layer, change if origin is None else np.linalg.solve(new_world_to_ras, origin.world_to_ras))
    for position in (point, centre):
        position[-3:] = (change @ [*position[-3:], 1])[:3]
    _set_point(viewer, point.tolist())
    camera.center = tuple(centre[list(dims.displayed)])


def _turns_with_view(layer: Layer) -> bool:
    """Points and shapes mark the anatomy. A plain array has no place to keep, and the lit brain faces the camera."""
    if isinstance(layer, Image | Labels):
        return _is_in_scanner(layer)
    return layer.ndim >= 3 and not isinstance(layer, Surface)


def _move(layer: Layer, change: np.ndarray) -> None:
    """Move a layer within the world, but not within the scanner."""
    if _is_nothing(change):
        return
    before = np.array(layer.affine.affine_matrix)
    affine = before.copy()
    affine[-4:] = change @ before[-4:]
    if _has_same_axes(affine[-4:, -4:]):
        affine[-4:-1, -4:-1] = np.eye(3)
        shift = affine[-4:-1, -1]
        affine[-4:-1, -1] = np.where(np.abs(shift) < _SAME_MM, 0, exact(shift))
    if (origin := _origin_of(layer)) is not None:
        made = affine[-4:, -4:] @ np.linalg.inv(before[-4:, -4:])
        moved = replace(origin, geometry=replace(origin.geometry, matrix=exact(made @ origin.geometry.matrix)))
        layer.metadata[_key_of(layer)] = moved
        remember(moved)
    napari_private.move_affine(layer, affine)


def _is_nothing(change: np.ndarray) -> bool:
    return _has_same_axes(change) and bool(np.abs(change[:3, 3]).max() < _SAME_MM)


def _has_same_axes(change: np.ndarray) -> bool:
    return np.allclose(change[:3, :3], np.eye(3), 0, _SAME_AXES)


def _set_point(viewer: ViewerModel, position: Sequence[float]) -> None:
    """Twice, since each of napari's sliders that moves rounds the point to its own steps."""
    dims = viewer.dims
    point = (*dims.point[: -len(position)], *position)[-dims.ndim :]
    with napari_private.slicing_held(viewer):
        dims.point = point
        dims.point = point
    viewer.cursor.position = dims.point
