"""Any `Volume` or `Result` as layers."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_medgpu.compute import is_dask, to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.inference import ALPHA
from napari_medgpu.io import as_volume
from napari_medgpu.io.files import holds_labels
from napari_medgpu.plugin import anatomy, colours, fibres
from napari_medgpu.plugin.fmri.history import after_preprocessing
from napari_medgpu.plugin.from_layers import VECTORS_KEY, locate, remember, unwrapped
from napari_medgpu.plugin.inferences import KINDS, Inference, first_shown, inferences_in
from napari_medgpu.plugin.placement import METADATA_KEY, Placement, origin_of
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume

VECTORS = " vectors"

_ROLE_KEY = "medgpu role"
_RUN_KEY = "medgpu run"


class LayerData(NamedTuple):
    """A layer in the form that napari takes from readers."""

    data: Any
    settings: dict[str, Any]
    type: str


@dataclass(frozen=True)
class _Role:
    """What a layer was made to show, so that showing that again finds it."""

    analysis: tuple[str, ...]
    map: str
    layer_name: str = ""
    """A layer that the user has renamed or duplicated is theirs to keep."""
    wanted_name: str = ""
    """napari adds a number to a name that is taken."""


def show(result: Result | Volume, viewer: ViewerModel) -> list[Layer]:
    """Show a result or a volume as the panels do, and return its layers.

    Showing the same analysis of the same input again updates its layers. Rename a layer to keep it as it is.
    """
    if not isinstance(viewer, ViewerModel):
        raise MedGPUError(f"show needs a napari viewer, not {type(viewer).__name__}. Pass napari.Viewer().")
    viewer = unwrapped(viewer)
    if not isinstance(result, Result):
        volume = as_volume(result)
        if volume.filtered is None:
            placement, _ = layer_beneath(volume, volume.name, viewer)
            identity = (volume.name, str(volume.origin), str(volume.shape), str(volume.affine))
            return _put(viewer, identity, {"": layer_data(volume, placement)})
        operator, source = volume.filtered  # a filter gives a script its image, but gives the panel this result
        image = Map(volume, "image", f"The {volume.name} scan", primary=True)
        result = Record(operator).result(replace(volume, name=source), [image], device="", settings={}, summary={})
    if not result.maps:
        return []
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
        return show_inference(first_shown(inferences), ALPHA, viewer, placement, source)
    visible = [name for name, item in result.maps.items() if item.primary] or list(result)[:1]
    lines = [f"{name}{VECTORS}" for name, item in result.maps.items() if item.kind == "direction"]
    roles = [*sorted(reversed(list(result)), key=visible.__contains__), *lines]  # the last is on top
    if only is not None:
        earlier = dict(_earlier_layers(viewer, _analysis_of(result)))
        roles = [role for role in roles if role in only or role in earlier]
    layers = {role: _result_layer(result, role, placement, source, role in visible) for role in roles}
    shown = dict(zip(layers, _put(viewer, _analysis_of(result), layers), strict=True))
    for role, layer in shown.items():
        _scale_map(layer, result, role)
    if viewer.layers.selection.active in [shown.get(role) for role in lines] and visible[0] in shown:
        viewer.layers.selection.active = shown[visible[0]]
    return list(shown.values())


def add_over(result: Result, role: str, viewer: ViewerModel, placement: Placement, source: Layer | None) -> Layer:
    """One more layer for a result that is shown: a map's, or with `VECTORS` after its name, a direction's lines."""
    new = _result_layer(result, role, placement, source, True)
    layer = viewer.add_layer(Layer.create(*new))
    layer.metadata[_ROLE_KEY] = _Role(_analysis_of(result), role, layer.name, new.settings["name"])
    _scale_map(layer, result, role)
    return layer


def _analysis_of(result: Result) -> tuple[str, ...]:
    return (*_input_of(result), *_title_of(result))


def _title_of(result: Result) -> tuple[str, ...]:
    field, _, function = _operator_of(result).partition(".")
    kind = function if field == "cluster" and function != "kmeans" else result.settings.get("model")
    return (result.source, *([] if kind is None else [str(kind)]))


def _operator_of(result: Result) -> str:
    """A sweep's labels are those of one k-means, and share their layer with those of another k."""
    return "cluster.kmeans" if result.operator == "cluster.sweep" else result.operator


def _result_layer(result: Result, role: str, placement: Placement, source: Layer | None, visible: bool) -> LayerData:
    item = result.maps[role if role in result else role.removesuffix(VECTORS)]
    placement = placement if placement.holds(item.volume) else Placement.of(item.volume)
    if role in result:
        layer = _map_layer(item, result, placement)
    else:
        layer = LayerData(
            *fibres.lines(item.volume, result[item.weight] if item.weight else None, placement), "vectors"
        )
    layer.settings.update(name=f"{role} ({', '.join(_title_of(result))})", visible=visible)
    layer.settings["metadata"].update(description=item.description, unit=item.unit)
    if item.kind == "image" and result.operator == "fmri.preprocess":
        layer.settings["metadata"].update(after_preprocessing(result, source))
    if item.kind == "fraction":
        layer.settings["gamma"] = 1.0
    if item.kind == "image" and isinstance(source, Image) and not source.rgb:
        layer.settings.update(contrast_limits=source.contrast_limits, colormap=source.colormap, gamma=source.gamma)
    return layer


def _scale_map(layer: Layer, result: Result, role: str) -> None:
    if isinstance(layer, Image) and not layer.rgb and result.maps[role].kind != "image":
        _add_scale(layer)


def show_inference(
    inference: Inference, alpha: float, viewer: ViewerModel, placement: Placement, source: Layer | None
) -> list[Layer]:
    """Show one test of a result over the anatomy. The last layer is the corrected map; another test replaces them."""
    result, statistic, name = inference.result, inference.statistic, inference.figure("statistic")
    placement = placement if placement.holds(statistic.volume) else Placement.of(statistic.volume)
    hidden = {
        "effect": ("effect", inference.effect),
        "p": (inference.p_name, inference.p),
        "statistic": (name, replace(statistic, threshold=None)),
    }
    suffix = f"({result.source}, {inference.contrast})" if inference.prefix else f"({result.source})"
    layers = {}
    for role, (title, item) in hidden.items():
        if item is not None:
            layers[role] = layer = _map_layer(item, result, placement)
            layer.settings.update(name=f"{title} {suffix}", visible=False)
            layer.settings["metadata"].update(description=item.description, unit=item.unit)
    layers["significant"] = _significant(inference, alpha, placement, f"significant {name} {suffix}")

    before = list(viewer.layers)
    beneath = _anatomy(statistic.volume, placement, viewer)
    if beneath is None and result.operator == "fmri.subject_test" and source in before:
        beneath = source  # unlike a group's maps, a run shows the brain
    # Only what is significant has colour. Where there is no anatomy, the whole statistic stands in for it.
    layers["statistic"].settings.update(colormap="gray", visible=beneath is None)
    shown = _put(viewer, _input_of(result), layers)
    for added in shown:
        _add_scale(added)
    if beneath is not None and not (beneath in before and shown[-1] in before):  # later, the order is the user's
        beneath.visible = True
        viewer.layers.move(viewer.layers.index(beneath), min(map(viewer.layers.index, shown)))
    if shown[-1] not in before:
        viewer.layers.selection.active = shown[-1]
    return shown


def show_beside(
    inference: Inference, alpha: float, title: str, main: Layer, beneath: list[Layer], viewer: ViewerModel
) -> list[Layer]:
    """Layers for a second tile: another test's corrected map, over copies of the layers `beneath` the `main` one."""
    layers = {}
    for layer in beneath:
        volume, place = locate(layer)
        look = {name: getattr(layer, name) for name in ("contrast_limits", "colormap", "gamma", "rgb")}
        layers[layer.name] = copy = _layer(replace(volume, name=f"{layer.name} copy"), place, "image", **look)
        copy.settings["metadata"]["description"] = f"{layer.name}, for a second tile"
    layers["beside"] = new = _significant(inference, alpha, locate(main)[1], f"{title} ({inference.result.source})")
    new.settings["metadata"]["description"] = f"{inference.statistic.description}, where {inference.p_name} ≤ {alpha:g}"
    shown = _put(viewer, (*_input_of(inference.result), "beside"), layers)
    _add_scale(shown[-1])
    return shown


def _significant(inference: Inference, alpha: float, placement: Placement, name: str) -> LayerData:
    look = colours.significant_appearance(inference.statistic)
    layer = _layer(inference.significant(alpha), placement, "image", rgb=False, **look)
    # In the 3D view the anatomy would bury it, and interpolating with NaN would eat its edges.
    layer.settings.update(name=name, blending="translucent_no_depth", interpolation3d="nearest")
    layer.settings["metadata"].update(_about(inference, alpha))
    return layer


def show_level(layer: Layer, inference: Inference, alpha: float, viewer: ViewerModel) -> bool:
    """Set the corrected map from `show_inference` to another level, unless it was closed, renamed or taken over."""
    is_ours = layer.metadata[_RUN_KEY] == _about(inference, alpha)[_RUN_KEY]
    if not (is_ours and layer in viewer.layers and layer.name == layer.metadata[_ROLE_KEY].layer_name):
        return False
    layer.data = layer.metadata[METADATA_KEY].to_layer(inference.significant(alpha).data)
    layer.metadata.update(_about(inference, alpha))
    return True


def role_of(layer: Layer) -> str | None:
    """The name of the map that a layer was made to show, unless the user has renamed the layer to keep it."""
    role = layer.metadata.get(_ROLE_KEY)
    return role.map if isinstance(role, _Role) and role.layer_name == layer.name else None


def close_layers(viewer: ViewerModel, layers: Iterable[Layer]) -> None:
    """Remove those that are still open, unless the user has renamed them to keep them."""
    for layer in layers:
        if layer in viewer.layers and role_of(layer):
            viewer.layers.remove(layer)


def _input_of(result: Result) -> tuple[str, ...]:
    return _operator_of(result), result.source, str(next(iter(result.values())).origin)


def _about(inference: Inference, alpha: float) -> dict[str, Any]:
    where = f"where its corrected p ({KINDS[inference.kind]}) is at most {alpha:g}"
    run = (id(inference.result), inference.prefix, inference.kind)
    return {"description": f"{inference.figure('statistic')} of {inference.contrast}, {where}", _RUN_KEY: run}


def _anatomy(statistic: Volume, placement: Placement, viewer: ViewerModel) -> Layer | None:
    """The layer to see beneath a statistic. The template is opened for it if need be."""
    template = next((layer for layer in viewer.layers if anatomy.TEMPLATE_KEY in layer.metadata), None)
    fits = anatomy.lies_in_mni_space(statistic)
    if template is not None and not fits:  # from an earlier run, on other maps
        template.visible = False
    if (scan := anatomy.open_anatomy(viewer, statistic, placement)) is not None or not fits:
        return scan
    if template is None and (volume := anatomy.mni_template()) is not None:
        new = layer_data(volume)
        new.settings["metadata"][anatomy.TEMPLATE_KEY] = True
        new.settings["contrast_limits"] = (0, 1.25 * new.settings["contrast_limits"][1])  # lets the colours stand out
        template = viewer.add_layer(Layer.create(*new))
    return template


def _add_scale(layer: Any) -> None:
    # A colour bar takes napari as long to make as its layer, so a hidden layer gets one when it is first seen.
    layer.colorbar.update({"visible": layer.visible, "size": (10, 80), "font_size": 8, "position": "bottom_right"})
    if not layer.visible:
        layer.events.visible.connect(_reveal_scale)
    layer.contrast_limits_range = layer.contrast_limits  # not an earlier run's
    layer.events.contrast_limits.connect(colours.hold_threshold)
    layer.events.gamma.connect(colours.hold_threshold)


def _reveal_scale(event: Any) -> None:
    if (layer := event.source).visible:
        layer.events.visible.disconnect(_reveal_scale)
        layer.colorbar.visible = True


def layer_data(volume: Volume, placement: Placement | None = None) -> LayerData:
    """A scan as a grey image, or as labels if it is marked as such and holds whole numbers."""
    placement = placement or Placement.of(volume)
    if holds_labels(volume) and (labels := whole_numbers(volume)) is not None:
        return _layer(labels, placement, "labels")
    return _layer(volume, placement, "image", rgb=False, contrast_limits=colours.contrast_limits(volume))


def whole_numbers(volume: Volume) -> Volume | None:
    """A copy of the volume that can be painted on, in an integer type, or None if that would change a value."""
    values = to_host(volume.data)
    dtype = {"f": "int32", "b": "uint8"}.get(values.dtype.kind, values.dtype.name)
    with np.errstate(invalid="ignore"):
        labels = np.array(values, dtype)
    return replace(volume, data=labels) if values.dtype.kind != "f" or np.array_equal(labels, values) else None


def _layer(volume: Volume, placement: Placement, layer_type: str, **settings: Any) -> LayerData:
    placement = placement.carrying(volume)
    remember(placement)
    data = volume.data if is_dask(volume.data) else to_host(volume.data)
    if not data.dtype.isnative:
        data = data.astype(data.dtype.newbyteorder("="))
    settings |= {"name": volume.name, "metadata": {METADATA_KEY: placement}, **placement.geometry.settings()}
    return LayerData(placement.to_layer(data), settings, layer_type)


def _map_layer(item: Map, result: Result, placement: Placement) -> LayerData:
    volume = item.volume
    if item.kind == "labels":
        layer = _layer(whole_numbers(volume) or volume, placement, "labels")
        table = next((table for table in result.tables.values() if "label" in table), None)
        if table is not None:
            layer.settings["features"] = table.rename(columns={"label": "index"})  # napari's name for it
        return layer
    if item.kind == "direction":
        rgb = colours.direction_colours(volume, result[item.weight] if item.weight else None)
        layer = _layer(volume.with_data(rgb[0]), placement, "image", rgb=True, contrast_limits=(0, 255))
        layer.settings["metadata"][VECTORS_KEY] = placement.to_layer(to_host(volume.data))
        return layer._replace(data=np.ascontiguousarray(np.moveaxis(placement.to_layer(rgb), 0, -1)))
    settings, threshold = colours.appearance(item)
    layer = _layer(volume, placement, "image", rgb=False, **settings)
    layer.settings["metadata"][colours.THRESHOLD_KEY] = threshold
    return layer


def layer_beneath(volume: Volume, name: str, viewer: ViewerModel) -> tuple[Placement, Layer | None]:
    """Where an open layer shows the grid of `volume`, and that layer if it is the input called `name`."""

    def is_input(layer: Layer) -> bool:
        origin = origin_of(layer)
        if origin is None or volume.origin is None:
            return bool(layer.name == name)
        return origin == volume.origin and name in (layer.name, re.sub(r" \[\d+]$", "", layer.name))  # napari's number

    for layer in sorted(viewer.layers, key=lambda layer: (not is_input(layer), layer.name != name)):
        if isinstance(layer, Image | Labels) and (is_input(layer) or METADATA_KEY in layer.metadata):
            with suppress(MedGPUError):
                if (placement := locate(layer)[1]).holds(volume):
                    return placement, layer if is_input(layer) else None
    return Placement.of(volume), None


def _put(viewer: ViewerModel, analysis: tuple[str, ...], layers: dict[str, LayerData]) -> list[Layer]:
    earlier = dict(_earlier_layers(viewer, analysis))
    shown = []
    for name, new in layers.items():
        if name in earlier and _can_become(earlier[name], new):
            layer = earlier.pop(name)
            _update(layer, new)
            if layer.metadata[_ROLE_KEY].wanted_name != new.settings["name"]:
                layer.name = new.settings["name"]
        else:
            layer = viewer.add_layer(Layer.create(*new))
        shown.append(layer)
    for stale in earlier.values():
        viewer.layers.remove(stale)
    for name, layer in zip(layers, shown, strict=True):
        layer.metadata[_ROLE_KEY] = _Role(analysis, name, layer.name, layers[name].settings["name"])
    return shown


def _earlier_layers(viewer: ViewerModel, analysis: tuple[str, ...]) -> Iterator[tuple[str, Layer]]:
    for layer in viewer.layers:
        role = layer.metadata.get(_ROLE_KEY)
        if isinstance(role, _Role) and (role.analysis, role.layer_name) == (analysis, layer.name):
            yield role.map, layer


def _can_become(layer: Layer, new: LayerData) -> bool:
    same_kind = type(layer).__name__.lower() == new.type and getattr(layer, "rgb", None) == new.settings.get("rgb")
    return same_kind and layer.data.ndim == new.data.ndim and (new.type != "vectors" or layer.ndim == new.data.shape[2])


def _update(layer: Any, new: LayerData) -> None:
    """Its visibility, opacity and place in the list stay as the user has set them."""
    layer.metadata.update(new.settings["metadata"])
    layer.data = new.data
    if isinstance(layer, Labels):
        layer._reset_history()  # or Undo would paint the old labels over the new; napari has no public way
    layer.rotate, layer.shear = np.eye(layer.ndim), np.eye(layer.ndim)
    for key in sorted(new.settings.keys() - {"name", "visible", "rgb", "metadata"}):  # colormap before contrast_limits
        setattr(layer, key, new.settings[key])
