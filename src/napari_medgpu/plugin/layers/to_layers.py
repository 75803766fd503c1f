"""Any `Volume` or `Result` as layers."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import singledispatch

import napari
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.figures.segments import MOST_LINES, grid_for
from napari_medgpu.io import as_volume
from napari_medgpu.io.images import holds_labels
from napari_medgpu.io.metadata.layer_names import without_number
from napari_medgpu.plugin.layers import colour_bar, colours, fibres, space, streamlines, warp_grid
from napari_medgpu.plugin.layers.colour_bar import add_colour_bar, add_on_arrival
from napari_medgpu.plugin.layers.edits import note_contents
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.inference_layers import show_inference
from napari_medgpu.plugin.layers.layer_data import (
    LayerData,
    layer_data,
    map_in,
    map_layer,
)
from napari_medgpu.plugin.layers.names import layer_name
from napari_medgpu.plugin.layers.pacing import let_window_draw
from napari_medgpu.plugin.layers.peak_marker import look_at
from napari_medgpu.plugin.layers.placement import METADATA_KEY, Placement, origin_of
from napari_medgpu.plugin.layers.roles import (
    ROLE_KEY,
    Role,
    earlier_layers,
    input_of,
    operator_of,
    put,
    with_roles,
)
from napari_medgpu.plugin.layers.run_history import after_preprocessing
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.inferences import first_shown, inferences_in

VECTORS = " vectors"


@singledispatch
def output_layer(output: object, placement: Placement | None = None) -> LayerData | None:
    """The layer of an output that is neither a map nor a table. Each type that can be shown registers one maker.

    `placement` is that of the result's maps.
    """
    return None


@output_layer.register
def _transform_layer(output: Transform, placement: Placement | None = None) -> LayerData | None:
    """Hidden, since it would cover the result's image."""
    if output.fixed is None:
        return None
    layer = warp_grid.grid_data(output)
    layer.settings["visible"] = False
    warp_grid.follow_view(napari.current_viewer())
    return layer


@output_layer.register
def _lines_layer(output: Streamlines, placement: Placement | None = None) -> LayerData:
    space.prepare()
    return LayerData(*streamlines.lines_data(output, placement), "vectors")


def streamlines_data(lines: Streamlines) -> dict[str, LayerData]:
    """The layer of lone streamlines and, if only a sample of them is drawn, beneath it the density of them all."""
    layers = {"lines": _lines_layer(lines)}
    if len(lines) > MOST_LINES and len(lines.points):
        from napari_medgpu.tracts import density  # which imports the analyses

        counted = density(lines, like=grid_for(lines).blank(lines.name), check_space=False, device="cpu")
        layers = {"density": lone_map_data(counted.maps["density"]), **layers}
        layers["density"].settings["name"] = layer_name("density", lines.name)
    return layers


def show(result: Result | Volume | Transform | Streamlines, viewer: ViewerModel) -> list[Layer]:
    """Show a result, a volume, a transform or streamlines as the panels do, and return its layers.

    Showing the same analysis of the same input again updates its layers. One that was renamed or painted on is kept.
    """
    if not isinstance(viewer, ViewerModel):
        raise MedGPUError(f"show needs a napari viewer, not {type(viewer).__name__}. Pass napari.Viewer().")
    viewer = unwrapped(viewer)
    if isinstance(result, Streamlines):
        return put(viewer, ("streamlines", result.name, str(result.origin)), streamlines_data(result))
    if isinstance(result, Transform):
        place = layer_beneath(result.fixed.blank("transform"), "", viewer)[0] if result.fixed else None
        shown = put(viewer, ("transform",), {"transform": warp_grid.grid_data(result, place)})
        warp_grid.follow_view(viewer)
        return shown
    if not isinstance(result, Result):
        volume = as_volume(result)
        item = map_in(volume) if volume.known.meaning else None
        if volume.filtered is None or holds_labels(volume) or item is not None:
            placement, _ = layer_beneath(volume, volume.name, viewer)
            identity = (volume.name, str(volume.origin), str(volume.shape), str(volume.affine))
            return put(
                viewer, identity, {"": lone_map_data(item, placement) if item else layer_data(volume, placement)}
            )
        operator, source = volume.filtered  # a filter gives a script its image, but gives the panel this result
        image = Map(volume, "image", f"The {volume.name} scan", primary=True)
        result = Record(operator).result(replace(volume, name=source), [image], device="", settings={}, summary={})
    if not result.maps:
        return put(viewer, _analysis_of(result), _output_layers(result))
    placement, layer = layer_beneath(next(iter(result.values())), result.source, viewer)
    return show_over(result if layer is None else replace(result, source=layer.name), viewer, placement, layer)


def show_over(
    result: Result,
    viewer: ViewerModel,
    placement: Placement,
    source: Layer | None,
    *,
    only: Collection[str] | None = None,
) -> list[Layer]:
    """Show a result where its input is. A filtered image gets the contrast of `source`, for a fair comparison.

    With `only`, other maps get no new layer until `add_over` is asked for it, but one from an earlier run is updated.
    """
    if inferences := inferences_in(result):
        first = first_shown(inferences)
        tested = show_inference(first, ALPHA, viewer, placement, source)
        look_at(first.peak_mm(ALPHA), tested[-1], viewer)
        return tested
    roles, visible = _roles_in(result)
    if only is not None:
        earlier = dict(earlier_layers(viewer, _analysis_of(result)))
        roles = [role for role in roles if role in only or role in earlier]
    layers = {role: _result_layer(result, role, placement, source, role in visible) for role in roles}
    layers |= _output_layers(result, placement)
    shown = dict(zip(layers, put(viewer, _analysis_of(result), layers), strict=True))
    if result.outputs:
        warp_grid.follow_view(viewer)
        viewer.layers.selection.active = shown.get(visible[0], viewer.layers.selection.active)
    for role, layer in shown.items():
        if _has_scale(result, role):
            add_colour_bar(layer)
    lines = [layer for role, layer in shown.items() if role.endswith(VECTORS) and role not in result]
    if viewer.layers.selection.active in lines and visible[0] in shown:
        viewer.layers.selection.active = shown[visible[0]]
    return list(shown.values())


def result_data(result: Result, chosen: str | None = None, *, only_visible: bool = False) -> list[LayerData]:
    """For a reader, the layers that `show` would make of a result that is no test. `chosen` is the map to see."""
    if not result.maps:
        return list(_output_layers(result).values())
    placement = Placement.of(next(iter(result.values())))
    roles, visible = _roles_in(result)
    visible = [chosen] if chosen in roles and chosen not in visible else visible
    roles = visible if only_visible else roles
    layers = {role: _result_layer(result, role, placement, None, role in visible) for role in roles}
    for role, layer in layers.items():
        if _has_scale(result, role):
            add_on_arrival(layer.settings["metadata"])
    return with_roles(_analysis_of(result), layers | _output_layers(result, placement))


def layers_of(result: Result, viewer: ViewerModel) -> list[Layer]:
    """Those that `show_over` would update."""
    return list(dict(earlier_layers(viewer, _analysis_of(result))).values())


def add_over(result: Result, role: str, viewer: ViewerModel, placement: Placement, source: Layer | None) -> Layer:
    """One more layer for a result that is shown: a map's, or with `VECTORS` after its name, a direction's lines."""
    new = _result_layer(result, role, placement, source, True)
    let_window_draw()
    layer = viewer.add_layer(Layer.create(*new))
    layer.metadata[ROLE_KEY] = Role(_analysis_of(result), role, layer.name, new.settings["name"])
    note_contents(layer)
    if _has_scale(result, role):
        add_colour_bar(layer)
    return layer


def layer_beneath(volume: Volume, name: str, viewer: ViewerModel) -> tuple[Placement, Layer | None]:
    """Where an open layer shows the grid of `volume`, and that layer if it is the input called `name`."""

    def is_input(layer: Layer) -> bool:
        origin = origin_of(layer)
        if origin is None or volume.origin is None:
            return bool(layer.name == name)
        return origin == volume.origin and name in (layer.name, without_number(layer.name))

    for layer in sorted(viewer.layers, key=lambda layer: (not is_input(layer), layer.name != name)):
        if isinstance(layer, Image | Labels) and (is_input(layer) or METADATA_KEY in layer.metadata):
            with suppress(MedGPUError):
                if (placement := locate(layer)[1]).holds(volume):
                    return placement, layer if is_input(layer) else None
    return Placement.of(volume), None


def _output_layers(result: Result, placement: Placement | None = None) -> dict[str, LayerData]:
    made = {name: output_layer(output, placement) for name, output in result.outputs.items()}
    layers = {name: layer for name, layer in made.items() if layer is not None}
    for name, layer in layers.items():
        layer.settings.setdefault("metadata", {})
        layer.settings["name"] = layer_name(name, *_title_of(result))
    return layers


def _roles_in(result: Result) -> tuple[list[str], list[str]]:
    """What to make layers for, from the bottom up, and which of them are visible at first."""
    visible = [name for name, item in result.maps.items() if item.primary] or list(result)[:1]
    lines = [f"{name}{VECTORS}" for name, item in result.maps.items() if item.kind == "direction"]
    return [*sorted(reversed(list(result)), key=visible.__contains__), *lines], visible


def _analysis_of(result: Result) -> tuple[str, ...]:
    return (*input_of(result), *_title_of(result))


def _title_of(result: Result) -> tuple[str, ...]:
    field, _, function = operator_of(result).partition(".")
    kind = function if field == "cluster" and function != "kmeans" else result.settings.get("model")
    return (result.source, *([] if kind is None else [str(kind)]))


def _result_layer(result: Result, role: str, placement: Placement, source: Layer | None, visible: bool) -> LayerData:
    item = result.maps[role if role in result else role.removesuffix(VECTORS)]
    placement = placement if placement.holds(item.volume) else Placement.of(item.volume)
    if role in result:
        layer = map_layer(item, result, placement)
    else:
        layer = LayerData(
            *fibres.lines(item.volume, result[item.weight] if item.weight else None, placement), "vectors"
        )
        layer.settings["metadata"].update(description=item.description, unit=item.unit)
    layer.settings.update(name=layer_name(role, *_title_of(result)), visible=visible)
    if item.kind == "image" and result.operator == "fmri.preprocess":
        layer.settings["metadata"].update(after_preprocessing(result, source))
    if item.kind == "fraction":
        layer.settings["gamma"] = 1.0
    if item.kind == "image" and isinstance(source, Image) and not source.rgb:
        layer.settings.update(contrast_limits=source.contrast_limits, colormap=source.colormap, gamma=source.gamma)
    return layer


def _has_scale(result: Result, role: str) -> bool:
    return role in result and result.maps[role].kind not in ("image", "labels", "direction")


def lone_map_data(item: Map, placement: Placement | None = None) -> LayerData:
    """A map without its result. One with a threshold is an overlay."""
    layer = map_layer(item, None, placement or Placement.of(item.volume))
    if not item.description:
        del layer.settings["metadata"]["description"]
    if item.threshold is not None:
        layer.settings.update(colours.OVERLAY)
    if item.kind != "direction":
        colour_bar.add_on_arrival(layer.settings["metadata"])
    return layer
