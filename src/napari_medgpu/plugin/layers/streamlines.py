"""Streamlines as a Vectors layer: a sample of them is drawn as lines, and all are kept in its metadata.

napari would build a mesh of each vector whenever the slice moves. So the layer's one vector only spans the lines' grid,
and `segments_in_view` gives the canvas what to draw.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from napari.layers import Layer

from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.transform import Transform
from napari_medgpu.figures.segments import Segments, grid_for
from napari_medgpu.plugin import napari_private
from napari_medgpu.plugin.layers.geometry import Geometry
from napari_medgpu.plugin.layers.placement import BESIDE_KEY, LINES_KEY, Placement

_WHITE = (1, 1, 1)
_END_ON = 0.95  # the cosine from which a line runs straight through the slab
_DOT = 0.15  # of a voxel: the stroke that is then drawn for it


@dataclass(frozen=True, eq=False)
class Drawn:
    lines: Streamlines
    segments: Segments

    @classmethod
    def of(cls, lines: Streamlines) -> "Drawn":
        return cls(lines, Segments.of(lines))


def lines_data(lines: Streamlines, placement: Placement | None = None) -> tuple[np.ndarray, dict[str, Any]]:
    """A layer's data and settings. `placement` is that of the image that they were tracked in, if it is open."""
    napari_private.draw_vectors_as_lines(has_lines, segments_in_view)
    if placement is None or len(placement.geometry.shape) < 3:
        placement = Placement.of(grid_for(lines).blank(lines.name))
    return np.array([[(0, 0, 0), np.subtract(placement.geometry.shape, 1)]], float), {
        "name": lines.name,
        "edge_color": "white",
        "vector_style": "line",
        "opacity": 1.0,
        "metadata": {LINES_KEY: Drawn.of(lines), BESIDE_KEY: placement},
        **replace(placement.geometry, frames=None).settings(),
    }


def has_lines(layer: Layer) -> bool:
    return LINES_KEY in layer.metadata


def lines_in(state: Mapping[str, Any]) -> Streamlines:
    """All the streamlines of a layer, by the settings that napari hands to a writer. They follow a move by hand."""
    lines: Streamlines = state["metadata"][LINES_KEY].lines
    before: Placement = state["metadata"][BESIDE_KEY]
    now = Geometry.of_layer(before.geometry.shape, state)
    if now.coincides_with(before.geometry):
        return lines
    back = before.index_to_ras @ np.linalg.inv(before.world_to_ras @ now.matrix_mm)
    return replace(lines.transformed(Transform.linear(back)), grid=lines.grid)


def segments_in_view(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    """Their (segments, 2, 2 or 3) ends along the world's displayed axes, and their colours.

    In 2D they are cut to the slab: napari's thick slice, or else one voxel. A white layer has direction colours.
    """
    segments: Segments = layer.metadata[LINES_KEY].segments
    to_world = napari_private.to_world(layer)
    from_ras = to_world @ np.linalg.inv(layer.metadata[BESIDE_KEY].index_to_ras)
    shown, point, margins = napari_private.slice_of(layer)
    rows = from_ras[shown].astype(np.float32)
    if len(shown) == 3:
        ends = (segments.ends.reshape(-1, 3) @ rows[:, :3].T + rows[:, 3]).reshape(-1, 2, 3)
    else:
        (across,) = {0, 1, 2}.difference(shown)
        thickness = np.abs(to_world[across, :3]).max()
        below, above = np.maximum(margins[:, across] * (layer.projection_mode != "none"), thickness / 2)
        middle = point[across] - from_ras[across, 3]
        segments = segments.within(from_ras[across, :3], middle - below, middle + above)
        ends = (segments.ends.reshape(-1, 3) @ rows[:, :3].T + rows[:, 3]).reshape(-1, 2, 2)
        is_end_on = segments.colours @ np.abs(from_ras[across, :3]) > _END_ON
        is_end_on &= np.abs(ends[:, 1] - ends[:, 0]).max(axis=1) < _DOT * thickness
        ends[is_end_on, :, 0] += _DOT * thickness * np.array([-0.5, 0.5], np.float32)
    own = layer.edge_color[0, :3] if len(layer.edge_color) else _WHITE
    is_white = np.allclose(own, _WHITE)
    return ends, segments.colours if is_white else np.broadcast_to(own, segments.colours.shape)
