"""Layers that napari would overlay wrongly, since each is shown without its tilt, and copies that line up."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer

from napari_medgpu.compute import ProgressCallback, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.filters import resample
from napari_medgpu.io.images import as_labels
from napari_medgpu.plugin.layers import colours
from napari_medgpu.plugin.layers.colour_bar import add_colour_bar
from napari_medgpu.plugin.layers.from_layers import VECTORS_KEY, from_layer, locate
from napari_medgpu.plugin.layers.geometry import corners
from napari_medgpu.plugin.layers.layer_data import LayerData, colour_data, placed_layer
from napari_medgpu.plugin.layers.placement import KIND_KEY, Placement

_COPY_KEY = "medgpu copy of"
_UNSEEN = 0.25  # of the smallest voxel
_LOOK = ("contrast_limits", "colormap", "gamma", "interpolation2d", "interpolation3d")


class _Origin(NamedTuple):
    layer_id: Any
    affine: bytes


def apart_mm(one: Placement, other: Placement) -> float:
    """How far apart in the scanner two voxels can be that are shown at one place. It is 0 if that cannot be seen."""
    boxes = np.array([one.geometry.box_mm, other.geometry.box_mm])
    low = boxes[:, 0].max(axis=0)
    high = boxes[:, 1].min(axis=0)
    if (low >= high).any():
        return 0.0
    distance = np.linalg.norm(corners(low, high) @ (one.world_to_ras - other.world_to_ras).T, axis=1).max()
    return float(distance) if distance > _UNSEEN * min(*one.scan.spacing_mm, *other.scan.spacing_mm) else 0.0


def view_for(scan: Placement, other: Placement) -> Placement:
    """A grid as fine and as wide as that of `scan`, which lines up with `other`."""
    if np.allclose(scan.tilt, other.tilt, atol=1e-4):
        return other.beside(scan.scan.with_data(np.broadcast_to(False, scan.shape)))
    points = corners(*scan.geometry.box_mm) @ np.linalg.solve(other.world_to_ras, scan.world_to_ras)[:3].T
    steps = np.linalg.norm(scan.geometry.matrix_mm[:3, :3], axis=0)
    shape = np.ceil(np.ptp(points, axis=0) / steps).astype(int)
    index_to_world = np.diag([*steps, 1])
    index_to_world[:3, 3] = points.min(axis=0) + steps / 2
    affine = other.world_to_ras @ index_to_world[:, [2, 1, 0, 3]]
    return other.beside(Volume(np.broadcast_to(False, shape.tolist()), affine, name=other.scan.name))


def resampler(layer: Layer, place: Placement) -> Callable[[ProgressCallback | None], LayerData]:
    """The work that gives a copy of `layer` on the grid of `place`. It touches no layer, so any thread may do it."""
    volume = from_layer(layer)
    own = locate(layer)[1]
    grid = place.scan.with_data(np.broadcast_to(False, place.shape[-3:]))
    is_labels = isinstance(layer, Labels)
    is_colour = getattr(layer, "rgb", False)
    is_map = layer.metadata.get(KIND_KEY, "image") != "image"
    channels = own.to_volume(np.moveaxis(np.asarray(layer.data), -1, 0)) if is_colour else None
    look = {name: getattr(layer, name) for name in ("opacity", "blending", *(("features",) if is_labels else _LOOK))}
    if is_labels:
        look["colormap"] = layer.colormap
    metadata = {key: layer.metadata[key] for key in (KIND_KEY, "description", "unit") if key in layer.metadata}
    metadata[_COPY_KEY] = _Origin(layer.unique_id, volume.affine.tobytes())
    if not is_labels and (threshold := colours.threshold_of(layer)) is not None:
        look["colormap"], metadata[colours.THRESHOLD_KEY] = colours.own_copy(layer.colormap, threshold)
    name = f"{layer.name} on {place.scan.name}"
    has_vectors = VECTORS_KEY in layer.metadata

    def work(progress: ProgressCallback | None) -> LayerData:
        def onto_grid(source: Volume, **options: Any) -> Volume:
            return replace(resample(source, grid, progress=progress, **options), name=name, filtered=None)

        if channels is not None:
            new = colour_data(onto_grid(channels, interpolation="nearest"), place)
            if has_vectors:
                new.settings["metadata"][VECTORS_KEY] = place.to_layer(onto_grid(volume, interpolation="nearest").data)
        elif is_labels:
            new = placed_layer(onto_grid(as_labels(volume), lazy=volume.ndim == 4), place, "labels")
        else:
            if place.holds(volume):
                moved = replace(volume, name=name)
            elif is_map:  # interpolating would give values that were never tested, and a p of 0 is no blank
                outside = np.nan if volume.data.dtype.kind == "f" else 0
                moved = onto_grid(volume, interpolation="nearest", outside=outside, lazy=volume.ndim == 4)
            else:
                darkest = float(colours.sampled_values(volume).min(initial=0))
                moved = onto_grid(volume, interpolation="linear", outside=darkest, lazy=volume.ndim == 4)
                _ = to_host(moved.data[0])  # so that the window does not wait for the compiler
            new = placed_layer(moved, place, "image", rgb=False)
        new.settings.update(look)
        new.settings["metadata"].update(metadata)
        return new

    return work


def add_copy(new: LayerData, layer: Layer, viewer: ViewerModel) -> Layer:
    """Show the copy in place of `layer`, which stays in the list."""
    copy = Layer.create(*new)
    if not isinstance(layer, Labels) and layer.colorbar.visible:
        add_colour_bar(copy)
    layer.visible = False
    viewer.add_layer(copy)  # napari's list complains of an insertion that changes the sliders
    viewer.layers.move(viewer.layers.index(copy), viewer.layers.index(layer) + 1)
    return copy


def original_of(layer: Layer, viewer: ViewerModel) -> Layer:
    """The layer that this is a copy of, while that is open; otherwise the layer itself."""
    origin = layer.metadata.get(_COPY_KEY)
    return next((other for other in viewer.layers if origin and other.unique_id == origin.layer_id), layer)


def copies_of(layer: Layer, viewer: ViewerModel) -> list[Layer]:
    """Those made since the layer was last moved."""
    origin = _Origin(layer.unique_id, locate(layer)[0].affine.tobytes())
    return [other for other in viewer.layers if other.metadata.get(_COPY_KEY) == origin]
