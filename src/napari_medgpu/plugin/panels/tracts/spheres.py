"""Spheres as the points of a Points layer, and dragging them on the canvas."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Points
from qtpy.QtWidgets import QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.placement import BESIDE_KEY, Placement
from napari_medgpu.plugin.widgets.controls import when_destroyed

_RADIUS_VOXELS = 2
_LEAST_GRIP_PIXELS = 8


def add_sphere(viewer: ViewerModel, placement: Placement, name: str, colour: str) -> Points:
    """A new layer on a grid, with one sphere at the crosshair."""
    layer = Points(
        np.zeros((1, 3)),
        name=name,
        face_color="transparent",
        border_color=colour,
        border_width=0.15,
        blending="translucent_no_depth",
        metadata={BESIDE_KEY: placement},
        **replace(placement.geometry, frames=None).settings(),
    )
    set_radius(layer, float(f"{_RADIUS_VOXELS * placement.scan.spacing_mm.min():.2g}"))
    viewer.add_layer(layer)
    move_sphere(layer, 0, viewer.dims.point)
    return layer


def radii_mm(layer: Points) -> np.ndarray:
    """napari draws a point's size in the units of the last axis."""
    return np.asarray(layer.size * abs(layer.scale[-1]) / 2)


def set_radius(layer: Points, radius_mm: float) -> None:
    layer.size = layer.current_size = 2 * radius_mm / abs(layer.scale[-1])


def move_sphere(layer: Points, number: int, position: Sequence[float]) -> None:
    """To a place in napari's world."""
    centres = np.array(layer.data, float)
    centres[number, -3:] = layer.world_to_data(position)[-3:]
    layer.data = centres


def spheres_text(layer: Points, world_to_ras: np.ndarray) -> str:
    """The spheres as `track` takes them: x,y,z,radius in mm."""
    if not len(layer.data):
        raise MedGPUError(f"{layer.name} has no points. Add one, or choose another region.")
    centres = _centres(layer) @ world_to_ras[:3, :3].T + world_to_ras[:3, 3]
    rows = np.column_stack([centres, radii_mm(layer)]).round(3)
    return "; ".join(",".join(f"{number:zg}" for number in row) for row in rows)


def drag_spheres(viewer: ViewerModel, widget: QWidget, method: Callable[[], Sequence[Points]]) -> None:
    """While the widget lasts, let the mouse drag the spheres of the layers that its `method` gives, in 2D and in 3D."""
    owner = weakref.WeakMethod(method)  # napari's viewer outlives a panel

    def dragged(viewer: ViewerModel, event: Any) -> Iterator[None]:
        is_editing = getattr(viewer.layers.selection.active, "mode", "pan_zoom") != "pan_zoom"
        if event.button != 1 or is_editing or (layers := owner()) is None:
            return
        if (gripped := _gripped(viewer, layers(), event)) is None:
            return
        layer, number = gripped
        offset = _centres(layer)[number] - event.position[-3:]
        camera = viewer.scene.camera
        camera.mouse_pan = False
        try:
            yield
            while event.type == "mouse_move" and number < len(layer.data):
                move_sphere(layer, number, (*event.position[:-3], *(offset + event.position[-3:])))
                yield
        finally:
            camera.mouse_pan = True

    viewer.mouse_drag_callbacks.append(dragged)
    when_destroyed(widget, viewer.mouse_drag_callbacks.remove, dragged)


def _centres(layer: Points) -> np.ndarray:
    return np.array([layer.data_to_world(point)[-3:] for point in layer.data]).reshape(-1, 3)


def _gripped(viewer: ViewerModel, layers: Sequence[Points], event: Any) -> tuple[Points, int] | None:
    """The layer and the number of a sphere under the mouse."""
    for layer in (layer for layer in layers if layer.visible):
        gaps = _centres(layer) - event.position[-3:]
        if viewer.dims.ndisplay == 3:
            sight = np.array(event.view_direction[-3:])
            gaps -= np.outer(gaps @ sight, sight)
        reach = np.maximum(radii_mm(layer), _LEAST_GRIP_PIXELS / viewer.scene.camera.zoom)
        if len(hit := np.flatnonzero(np.linalg.norm(gaps, axis=1) <= reach)):
            return layer, int(hit[0])
    return None
