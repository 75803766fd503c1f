"""A transform as a Vectors layer: a square grid on the moving image, as it comes to lie on the fixed one."""

import weakref
from functools import partial

import numpy as np
from napari.components import ViewerModel
from nibabel.affines import apply_affine

from napari_medgpu.core.transform import Transform
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.edits import note_contents
from napari_medgpu.plugin.layers.from_layers import unwrapped
from napari_medgpu.plugin.layers.layer_data import LayerData
from napari_medgpu.plugin.layers.placement import BESIDE_KEY, Placement

TRANSFORM_KEY = "medgpu transform"
"""In the metadata of the grid: the transform that it shows."""

_NORMAL_KEY = "medgpu normal"
_CELLS = 20  # along the longest side
_SEGMENTS_PER_CELL = 3
_WIDTH = 0.05  # of a cell

_watched: weakref.WeakSet[ViewerModel] = weakref.WeakSet()


def grid_data(transform: Transform, placement: Placement | None = None) -> LayerData:
    """The layer, for slices across the first axis. `follow_view` redraws it for the others."""
    if transform.fixed is None:
        raise MedGPUError(
            "The transform does not record its fixed image's grid. Load it with mg.load(path, fixed=...)."
        )
    space.prepare()
    blank = transform.fixed.blank("transform")
    placement = placement.carrying(blank) if placement and placement.holds(blank) else Placement.of(blank)
    cell = _cell_mm(placement) / placement.scan.spacing_mm.min()
    settings = {
        "name": "transform",
        "edge_color": "yellow",
        "edge_width": _WIDTH * cell,
        "vector_style": "line",
        "opacity": 0.7,
        "projection_mode": "none",
        "metadata": {TRANSFORM_KEY: transform, BESIDE_KEY: placement, _NORMAL_KEY: 0},
        **placement.geometry.settings(),
    }
    return LayerData(_segments(transform, placement, 0), settings, "vectors")


def follow_view(viewer: ViewerModel | None) -> None:
    """Draw each grid in the plane of the view, now and whenever that changes."""
    if (viewer := unwrapped(viewer)) is None:
        return
    if viewer not in _watched:
        _watched.add(viewer)
        redraw = partial(_redraw, weakref.ref(viewer))
        for events in (viewer.dims.events.order, viewer.layers.events.inserted):
            events.connect(redraw, position="last")
    _redraw(weakref.ref(viewer))


def _redraw(owner: "weakref.ref[ViewerModel]", _: object = None) -> None:
    if (viewer := owner()) is None:
        return
    for layer in viewer.layers:
        if TRANSFORM_KEY not in layer.metadata or layer.ndim < 3:
            continue
        normal = next(axis for axis in np.subtract(viewer.dims.order, viewer.dims.ndim - 3) if axis >= 0)
        if layer.metadata[_NORMAL_KEY] != normal:
            layer.metadata[_NORMAL_KEY] = normal
            layer.data = _segments(layer.metadata[TRANSFORM_KEY], layer.metadata[BESIDE_KEY], normal)
            note_contents(layer)


def _cell_mm(placement: Placement) -> float:
    return float((placement.scan.spacing_mm * (1, *placement.shape)[-3:]).max() / _CELLS)


def _segments(transform: Transform, placement: Placement, normal: int) -> np.ndarray:
    """Starts and steps in indices, for each slice across the axis `normal`. Only movement within it shows."""
    shape = np.array((1, *placement.geometry.shape)[-3:])
    dimensions = len(placement.geometry.shape)
    to_ras = placement.index_to_ras
    cell = _cell_mm(placement) / np.linalg.norm(to_ras[:3, :3], axis=0)
    centre = apply_affine(to_ras, (shape - 1) / 2)
    # A warp is drawn without its affine part, and a matrix without its shift, which may take the grid out of sight.
    onto_moving = transform.matrix
    if transform.is_linear:
        onto_moving = np.eye(4)
        onto_moving[:3, 3] = transform.points(centre) - centre
    in_indices = Transform.linear(onto_moving @ to_ras)
    pieces = []
    for along in (axis for axis in range(3) if axis != normal):
        steps = np.where(np.arange(3) == along, cell / _SEGMENTS_PER_CELL, cell)
        steps[normal] = 1
        places = np.stack(np.meshgrid(*map(np.arange, (0, 0, 0), shape - 0.999, steps), indexing="ij"), axis=-1)
        moved = apply_affine(np.linalg.inv(to_ras), transform.inverse.points(in_indices.points(places)))
        moved[..., normal] = places[..., normal]
        lines = np.moveaxis(moved, along, 0)
        pieces.append(np.stack([lines[:-1], np.diff(lines, axis=0)], axis=-2).reshape(-1, 2, 3))
    return np.concatenate(pieces)[..., -dimensions:]
