"""Every use of napari's private API, so that a new napari can break only this module."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, wraps
from typing import Any

import napari
import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer, Points, Vectors
from napari.layers._scalar_field._slice import _ScalarFieldSliceResponse, _ScalarFieldView
from napari.layers.image.image import _ImageSlicingState
from napari.layers.labels.labels import _LabelsSlicingState
from napari.layers.points.points import _PointsSlicingState
from napari.layers.utils._slice_input import _ThickNDSlice, apply_units_to_transform
from napari.layers.vectors.vectors import _VectorsSlicingState
from napari.utils.transforms import Affine
from qtpy.compat import isalive

from napari_medgpu.plugin.layers.coverage import as_drawn
from napari_medgpu.plugin.oblique import Plane, cut, flattening

_guarded: weakref.WeakSet[Any] = weakref.WeakSet()


def forget_undo_history(layer: Labels) -> None:
    layer._reset_history()


@contextmanager
def one_scene_update(viewer: Any) -> Iterator[None]:
    """Rebuild the canvas's scene once at the end, and not after each change of the layers or the grid.

    The public `batched_update` would end with a collection of all garbage, which takes longer than it saves.
    """
    qt_viewer = getattr(getattr(viewer, "_window", None), "_qt_viewer", None)
    if qt_viewer is None or qt_viewer.canvas._pause_scene_graph:
        yield
        return
    qt_viewer.canvas._pause_scene_graph = True
    try:
        yield
    finally:
        qt_viewer.canvas._pause_scene_graph = False
        qt_viewer.canvas._update_scenegraph()


@contextmanager
def canvas_held_by_new_layers(viewer: napari.Viewer) -> Iterator[None]:
    """Once a layer is added, the canvas is not drawn again until the end."""
    canvas = viewer.window._qt_viewer.canvas.native

    def hold() -> None:
        canvas.setUpdatesEnabled(False)

    viewer.layers.events.inserting.connect(hold)
    try:
        yield
    finally:
        viewer.layers.events.inserting.disconnect(hold)
        if isalive(canvas):
            canvas.setUpdatesEnabled(True)


def guard_canvases() -> None:
    """Keep the open windows from crashing after a layer with a colour bar is deleted.

    After a removal napari calls `finish`, which runs the OpenGL commands that wait, in whatever context is current.
    If Qt has just painted a widget, that is Qt's own context: the wrong objects are deleted, and a later draw crashes.
    """
    for viewer in list(napari.Viewer._instances):
        qt_viewer = getattr(getattr(viewer, "_window", None), "_qt_viewer", None)  # none while it opens or closes
        if qt_viewer is not None and (canvas := qt_viewer.canvas._scene_canvas) not in _guarded:
            _guarded.add(canvas)
            _finish_in_own_context(canvas)


def _finish_in_own_context(canvas: Any) -> None:
    finish = canvas.context.finish

    def make_current_and_finish() -> None:
        canvas.set_current()
        finish()

    canvas.context.finish = make_current_and_finish


def add_to_scene(viewer: ViewerModel, node: Any) -> None:
    """Draw a vispy node among the layers, if the viewer has a window."""
    if (qt_viewer := getattr(getattr(viewer, "_window", None), "_qt_viewer", None)) is not None:
        node.parent = qt_viewer.canvas.view.scene


def to_world(layer: Layer) -> np.ndarray:
    """Takes a layer's index, with a 1 appended, to the world."""
    return np.asarray(layer._data_to_world.affine_matrix)


def slice_of(layer: Layer) -> tuple[list[int], np.ndarray, np.ndarray]:
    """A layer's displayed axes, the world's point that it is sliced at, and the margins below and above that."""
    point, *margins = layer._slice_input.world_slice.as_array()
    return list(layer._slice_input.displayed), point, np.array(margins)


@cache
def draw_vectors_as_lines(
    applies_to: Callable[[Layer], bool], segments_of: Callable[[Layer], tuple[np.ndarray, np.ndarray]]
) -> None:
    """In place of such a Vectors layer's own data, draw segments: their ends in the world, and their colours."""
    from napari._vispy.layers.base import VispyBaseLayer
    from napari._vispy.utils.visual import layer_to_visual

    from napari_medgpu.plugin import line_node

    class VispyLines(VispyBaseLayer):
        def __init__(self, layer: Vectors, font_info: Any) -> None:
            super().__init__(layer, line_node.LineNode(), font_info=font_info)
            layer.events.edge_color.connect(self._on_data_change)
            self.reset()
            self._on_data_change()

        def _on_data_change(self) -> None:
            layer = self.layer
            ends, colours = segments_of(layer)
            to_world = layer._transforms.simplified.set_slice(layer._slice_input.displayed).affine_matrix
            self.node.show(ends, colours, np.linalg.inv(to_world), layer.edge_width)
            layer.thumbnail = line_node.thumbnail(ends, colours, layer._thumbnail_shape)
            self._on_matrix_change()

    usual = layer_to_visual[Vectors]
    layer_to_visual[Vectors] = lambda layer, **rest: (VispyLines if applies_to(layer) else usual)(layer, **rest)
    usual_thumbnail = Vectors._update_thumbnail
    Vectors._update_thumbnail = lambda layer: None if applies_to(layer) else usual_thumbnail(layer)


def forget_first_affine(layer: Layer) -> None:
    """Make the present affine the one that napari's Reset transform goes back to."""
    layer._initial_affine = layer.affine


@contextmanager
def slicing_held(viewer: ViewerModel) -> Iterator[None]:
    """Slice the layers once at the end, however often the point moves."""
    events = viewer.dims.events
    with events.point.blocker(), events.current_step.blocker(viewer._update_layers):
        yield
    events.point(value=viewer.dims.point)


def move_affine(layer: Layer, affine: np.ndarray) -> None:
    """Set the affine, and move with it the one that Reset transform goes back to."""
    first = layer._initial_affine.affine_matrix
    change = affine @ np.linalg.inv(layer.affine.affine_matrix)
    layer._initial_affine = Affine(affine_matrix=change @ first, name="physical2world")
    layer.affine = affine


@cache
def around_new_layers(
    before: Callable[[ViewerModel, Layer], None], after: Callable[[ViewerModel, Layer], None]
) -> None:
    """In every viewer, call these before and after a new layer is first sliced."""
    add = ViewerModel._on_add_layer

    @wraps(add)
    def on_add_layer(viewer: ViewerModel, event: Any) -> None:
        before(viewer, event.value)
        add(viewer, event)
        after(viewer, event.value)

    ViewerModel._on_add_layer = on_add_layer


@cache
def cut_oblique_layers(applies_to: Callable[[Layer], bool]) -> None:
    """Slice the layers that are made from now on where the plane truly passes, if `applies_to` says so.

    napari by itself leaves out the part of an affine that tilts a layer out of the plane in view.
    """
    for kind, bases in (
        (Image, (_CutVoxels, _ImageSlicingState)),
        (Labels, (_CutVoxels, _LabelsSlicingState)),
        (Points, (_CutMarks, _PointsSlicingState)),
        (Vectors, (_CutMarks, _VectorsSlicingState)),
    ):
        state = type(f"Cut{kind.__name__}", bases, {"applies_to": staticmethod(applies_to)})
        kind._get_layer_slicing_state = lambda layer, data, cache, state=state: state(layer, data, cache)
    # These take the slice for a part of the array.
    for kind in (Image, Labels):
        _replace_when_cut(kind, "_get_value", _voxel_value)
    _replace_when_cut(Labels, "_partial_labels_refresh", _cut_again)


def is_cut(layer: Layer) -> bool:
    """Whether the slice in view is none of the layer's own."""
    state = layer._slicing_state
    return isinstance(state, _Cut) and state.plane(layer._slice_input, state._units) is not None


def _replace_when_cut(kind: type, name: str, replacement: Callable[..., Any]) -> None:
    usual = getattr(kind, name)

    @wraps(usual)
    def method(layer: Layer, *arguments: Any, **options: Any) -> Any:
        return (replacement if is_cut(layer) else usual)(layer, *arguments, **options)

    setattr(kind, name, method)


def _voxel_value(layer: Layer, position: Any) -> Any:
    index = np.rint(position[-layer.ndim :]).astype(int)
    is_inside = (index >= 0).all() and (index < layer.data.shape[: layer.ndim]).all()
    return np.asarray(layer.data[tuple(index)])[()] if is_inside else None


def _cut_again(layer: Labels) -> None:
    layer._updated_slice = None
    layer.refresh(extent=False)


@dataclass(frozen=True)
class _ObliqueSlice(_ThickNDSlice):
    plane: Plane


class _Cut:
    """Goes before one of napari's slicing states."""

    layer: Any
    applies_to: Callable[[Layer], bool]
    _slice_input: Any
    _units: Any

    def plane(self, slice_input: Any, units: Any) -> Plane | None:
        """None where napari's own slicing is right."""
        layer = self.layer
        if layer.multiscale or not slice_input.not_displayed or not self.applies_to(layer):
            return None
        transform = layer._data_to_world
        plane = Plane(transform.affine_matrix, np.array(slice_input.world_slice.point), slice_input.displayed)
        if not plane.is_oblique:
            return None
        index = apply_units_to_transform(transform.inverse, units)(plane.point)
        return replace(plane, point=transform(index))

    def _oblique_slice(self, slice_input: Any, units: Any) -> _ObliqueSlice | None:
        if (plane := self.plane(slice_input, units)) is None:
            return None
        point = flattening(plane)[1]
        point[list(plane.displayed)] = np.nan
        return _ObliqueSlice(tuple(point), tuple(0 * point), tuple(0 * point), plane)

    @property
    def data_slice(self) -> Any:
        return self._oblique_slice(self._slice_input, self._units) or super().data_slice  # type: ignore[misc]

    def _slice_indices(self, slice_input: Any, dims: Any) -> Any:
        oblique = self._oblique_slice(slice_input, dims.units)
        return oblique or super()._slice_indices(slice_input, dims)  # type: ignore[misc]


class _CutVoxels(_Cut):
    def _make_slice_request_internal(self, **parts: Any) -> Any:
        request = super()._make_slice_request_internal(**parts)  # type: ignore[misc]
        if request.slice_input.ndisplay == 2:
            drawn = as_drawn(self.layer, request.data_at_data_level)
            request = replace(request, data_at_data_level=drawn)
        if not isinstance(request.data_slice, _ObliqueSlice):
            return request
        if isinstance(self.layer, Labels):
            return _CutRequest(request, request.id, self.layer.colormap.background_value, smooth=False)
        return _CutRequest(request, request.id, None, smooth=self.layer.interpolation2d != "nearest")


@dataclass(frozen=True)
class _CutRequest:
    usual: Any
    id: int
    background: int | None
    smooth: bool

    def __call__(self) -> Any:
        data = self.usual.data_at_data_level
        plane = self.usual.data_slice.plane
        shown = list(plane.displayed)
        # Painting writes into the slice at the array's indices, before it is cut again.
        least_side = 1 if self.background is None else max(data.shape[axis] for axis in shown)
        with self.usual.dask_indexer():
            made = cut(data, plane, background=self.background, smooth=self.smooth, least_side=least_side)
        pixel_to_world = np.eye(len(plane.to_world))
        pixel_to_world[shown, shown] = made.steps
        pixel_to_world[:-1, -1] = plane.point
        pixel_to_world[shown, -1] = made.first
        if len(shown) == 2:  # the canvas shifts a slice by half a voxel, to centre it; ours needs half a pixel
            pixel_to_world[shown, -1] += (plane.to_world[np.ix_(shown, shown)].sum(axis=1) - made.steps) / 2
        view = _ScalarFieldView.from_view(made.values)
        tile_to_data = Affine(affine_matrix=np.linalg.solve(plane.to_world, pixel_to_world), name="tile2data")
        return _ScalarFieldSliceResponse(view, view, tile_to_data, self.usual.slice_input, self.id)


class _CutMarks(_Cut):
    """Points, and lines by their middles, are drawn on the plane if they are within half a voxel of it."""

    def make_slice_request_internal(self, slice_input: Any, data_slice: Any) -> Any:
        return self._flattened(super().make_slice_request_internal(slice_input, data_slice))  # type: ignore[misc]

    def _make_slice_request_internal(self, slice_input: Any, data_slice: Any) -> Any:
        return self._flattened(super()._make_slice_request_internal(slice_input, data_slice))  # type: ignore[misc]

    def _flattened(self, request: Any) -> Any:
        if not isinstance(request.data_slice, _ObliqueSlice):
            return request
        shear = flattening(request.data_slice.plane)[0]
        data = request.data
        return replace(request, data=(data if data.ndim == 2 else data[:, :1] + data[:, 1:] / 2) @ shear.T)

    def _update_slice_response(self, response: Any) -> None:
        onto_plane = np.eye(self.layer.ndim + 1)
        if (plane := self.plane(response.slice_input, self._units)) is not None:
            shear, onto_plane[:-1, -1] = flattening(plane)
            onto_plane[:-1, :-1] = np.linalg.inv(shear)
        if not np.array_equal(onto_plane, self.layer._transforms[0].affine_matrix):
            self.layer._transforms[0] = Affine(affine_matrix=onto_plane, name="tile2data")
        super()._update_slice_response(response)  # type: ignore[misc]
