"""Reading a `View` off a viewer, and putting the viewer back as it was."""

from dataclasses import replace

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_medgpu.compute import to_host
from napari_medgpu.core.result import Result
from napari_medgpu.io.results.view import NO_UNDERLAY, TEMPLATE, View
from napari_medgpu.plugin.layers import orientation, space, underlays
from napari_medgpu.plugin.layers.anatomy import TEMPLATE_KEY
from napari_medgpu.plugin.layers.edits import MAP_KEY
from napari_medgpu.plugin.layers.from_layers import place_of
from napari_medgpu.plugin.layers.inference_layers import inference_in
from napari_medgpu.plugin.layers.placement import Placement

_MOST_POINTS = 200_000


def maps_in_view(result: Result, viewer: ViewerModel) -> dict[str, Layer]:
    """The visible layers of a result's maps, by the maps' names, from the top down."""
    names = {id(item.volume): name for name, item in result.maps.items()}
    found: dict[str, Layer] = {}
    for layer in reversed(viewer.layers):
        shown = inference_in(layer)
        volume = shown[0].statistic.volume if shown else layer.metadata.get(MAP_KEY, lambda: None)()
        if layer.visible and id(volume) in names:
            found.setdefault(names[id(volume)], layer)
    return found


def view_of(result: Result, viewer: ViewerModel) -> View:
    """How a result's top layer is seen now."""
    if not (shown := maps_in_view(result, viewer)):
        return View()
    name, layer = next(iter(shown.items()))
    view = View(map=name, limits=_limits_of(layer), label=int(layer.selected_label) if type(layer) is Labels else None)
    if place_of(layer) is not None:
        view = replace(
            view,
            crosshair_mm=tuple(space.crosshair_of(viewer).tolist()),
            plane=orientation.plane_in_view(viewer),
            neurological=orientation.convention_is_neurological(viewer),
        )
    if result.maps[name].kind == "image":  # it covers whatever lies beneath
        return view
    if (beneath := underlays.underlay_of(layer, viewer)) is None:
        return replace(view, underlay=NO_UNDERLAY)
    underlay = TEMPLATE if TEMPLATE_KEY in beneath.metadata else underlays.remember(beneath)
    return replace(view, underlay=underlay, underlay_limits=_limits_of(beneath))


def restore(view: View, layer: Layer, viewer: ViewerModel) -> None:
    """Restore what `view_of` read. `layer` is the result's top layer."""
    if view.limits is not None and _limits_of(layer) is not None:
        layer.contrast_limits = view.limits
    if view.label is not None and isinstance(layer, Labels) and view.label <= np.iinfo(layer.dtype).max:
        layer.selected_label = view.label
    if view.crosshair_mm is None or place_of(layer) is None:
        return
    plane = view.plane if view.plane in orientation.PLANES else None
    if plane is not None and plane != orientation.plane_in_view(viewer):
        orientation.show_plane(viewer, plane, neurological=view.neurological)
    orientation.set_convention(viewer, neurological=view.neurological)
    space.move_crosshair(viewer, view.crosshair_mm)


def reveal(result: Result, placement: Placement, viewer: ViewerModel) -> None:
    """Go to the middle of the voxels that were analysed, if the slice in view misses them all."""
    dims = viewer.dims
    mask = result.mask
    if mask is None or mask.ndim != 3 or not placement.is_anatomical or dims.ndisplay != 2 or dims.ndim < 3:
        return
    places = np.flatnonzero(to_host(mask.data))
    if not len(places) or (across := dims.order[-3] - dims.ndim + 3) < 0:
        return
    voxels = np.column_stack(np.unravel_index(places[:: 1 + len(places) // _MOST_POINTS], mask.shape))
    to_world = np.linalg.solve(space.world_to_ras(viewer), mask.affine)
    points = voxels[:, ::-1] @ to_world[:3, :3].T + to_world[:3, 3]
    if np.abs(points[:, across] - dims.point[across - 3]).min() > np.abs(to_world[across, :3]).max() / 2:
        space.move_to(viewer, points[np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()].tolist())


def _limits_of(layer: Layer) -> tuple[float, ...] | None:
    return tuple(map(float, layer.contrast_limits)) if isinstance(layer, Image) and not layer.rgb else None
