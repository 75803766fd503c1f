"""A permutation test as layers: what is significant, over the anatomy."""

import weakref
from dataclasses import replace
from typing import Any

import napari
from napari.components import ViewerModel
from napari.layers import Layer

from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.metadata.spaces import lies_in_mni_space
from napari_medgpu.plugin.layers import anatomy, colours, space
from napari_medgpu.plugin.layers.colour_bar import add_colour_bar, add_on_arrival
from napari_medgpu.plugin.layers.edits import refill
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.layer_data import LayerData, layer_data, map_layer, placed_layer
from napari_medgpu.plugin.layers.names import layer_name
from napari_medgpu.plugin.layers.pacing import let_window_draw
from napari_medgpu.plugin.layers.placement import KIND_KEY, METADATA_KEY, Placement
from napari_medgpu.plugin.layers.roles import ROLE_KEY, earlier_layers, input_of, put, with_roles
from napari_medgpu.plugin.layers.underlays import UNDERLAY_KEY, underlay_of
from napari_medgpu.stats.reporting.inferences import KINDS, Inference

_RUN_KEY = "medgpu run"

_shown: weakref.WeakKeyDictionary[Layer, tuple[Inference, float]] = weakref.WeakKeyDictionary()


def show_inference(
    inference: Inference, alpha: float, viewer: ViewerModel, placement: Placement, source: Layer | None
) -> list[Layer]:
    """Show one test of a result over the anatomy. The last layer is the corrected map; another test replaces them."""
    result = inference.result
    statistic = inference.statistic
    placement = placement if placement.holds(statistic.volume) else Placement.of(statistic.volume)
    layers = _layers_of(inference, alpha, placement)
    before = list(viewer.layers)
    earlier = dict(earlier_layers(viewer, input_of(result))).get("significant")
    beneath = None if earlier is None else underlay_of(earlier, viewer)
    if beneath is None or UNDERLAY_KEY not in beneath.metadata:
        beneath = _anatomy(statistic.volume, placement, viewer)
    if beneath is None and result.operator == "fmri.subject_test" and source in before:
        beneath = source  # unlike a group's maps, a run shows the brain
    if beneath is None and source is None and "anatomy" in result:  # of a run that is not open
        layers = {"anatomy": _own_anatomy(result, placement), **layers}
    layers["statistic"].settings["visible"] = beneath is None and "anatomy" not in layers
    shown = put(viewer, input_of(result), layers)
    note_inference(shown[-1], inference, alpha)
    for role, added in zip(layers, shown, strict=True):
        if role != "anatomy":
            add_colour_bar(added)
    if beneath is not None and not (beneath in before and shown[-1] in before):  # later, the order is the user's
        beneath.visible = True
        viewer.layers.move(viewer.layers.index(beneath), min(map(viewer.layers.index, shown)))
    if beneath is not None and anatomy.TEMPLATE_KEY in beneath.metadata and shown[-1] not in before:
        space.turn_to(viewer, beneath)  # not along some subject's scan that is open too
    if shown[-1] not in before:
        viewer.layers.selection.active = shown[-1]
    let_window_draw()
    return shown


def inference_data(inference: Inference, alpha: float, placement: Placement, *, needs_anatomy: bool) -> list[LayerData]:
    """The layers of `show_inference`, for a reader."""
    result = inference.result
    layers = _layers_of(inference, alpha, placement)
    statistic = inference.statistic.volume
    for layer in layers.values():
        add_on_arrival(layer.settings["metadata"])
    viewer = napari.current_viewer()
    beneath = []
    if needs_anatomy and (viewer is None or anatomy.open_anatomy(viewer, statistic, placement) is None):
        if lies_in_mni_space(statistic):
            beneath = [new] if (new := template_data(viewer)) is not None else []
        elif "anatomy" in result:
            layers = {"anatomy": _own_anatomy(result, placement), **layers}
        else:
            layers["statistic"].settings["visible"] = True
    return [*beneath, *with_roles(input_of(result), layers)]


def show_beside(
    inference: Inference, alpha: float, title: str, main: Layer, beneath: list[Layer], viewer: ViewerModel
) -> list[Layer]:
    """Layers for a second tile: another test's corrected map, over copies of the layers `beneath` the `main` one."""
    layers = {}
    for layer in beneath:
        volume, place = locate(layer)
        look = {name: getattr(layer, name) for name in ("contrast_limits", "colormap", "gamma", "rgb")}
        layers[layer.name] = copy = placed_layer(replace(volume, name=f"{layer.name} copy"), place, "image", **look)
        copy.settings["metadata"]["description"] = f"{layer.name}, for a second tile"
    layers["beside"] = new = _significant(inference, alpha, locate(main)[1], layer_name(title, inference.result.source))
    new.settings["metadata"]["description"] = f"{inference.statistic.description}, where {inference.p_name} ≤ {alpha:g}"
    shown = put(viewer, (*input_of(inference.result), "beside"), layers)
    add_colour_bar(shown[-1])
    return shown


def show_level(layer: Layer, inference: Inference, alpha: float, viewer: ViewerModel) -> bool:
    """Set the corrected map from `show_inference` to another level, unless it was closed, renamed, edited or reused."""
    is_ours = layer.metadata[_RUN_KEY] == _about(inference, alpha)[_RUN_KEY]
    if not (is_ours and layer in viewer.layers and layer.name == layer.metadata[ROLE_KEY].layer_name):
        return False
    values = inference.significant(alpha).data
    if not refill(layer, layer.metadata[METADATA_KEY].to_layer(values)):
        return False
    look = colours.significant_appearance(values)
    if layer.colormap.name.startswith("significant"):  # or it is the user's choice
        layer.colormap = look["colormap"]
    layer.contrast_limits = look["contrast_limits"]
    layer.contrast_limits_range = look["contrast_limits"]
    note_inference(layer, inference, alpha)
    layer.metadata.update(_about(inference, alpha))
    return True


def note_inference(layer: Layer, inference: Inference, alpha: float) -> None:
    _shown[layer] = inference, alpha


def inference_in(layer: Layer) -> tuple[Inference, float] | None:
    """The test whose corrected map a layer shows, and the level."""
    return _shown.get(layer)


def is_corrected(layer: Layer) -> bool:
    """Whether it holds only the significant voxels of a statistic."""
    return _RUN_KEY in layer.metadata


def _layers_of(inference: Inference, alpha: float, placement: Placement) -> dict[str, LayerData]:
    result = inference.result
    statistic = inference.statistic
    name = inference.figure("statistic")
    hidden = {
        "effect": ("effect", inference.effect),
        "p": (inference.p_name, inference.p),
        "statistic": (name, replace(statistic, threshold=None)),
    }
    origin = (result.source, inference.contrast) if inference.prefix else (result.source,)
    layers = {}
    for role, (title, item) in hidden.items():
        if item is not None:
            layers[role] = layer = map_layer(item, result, placement)
            layer.settings.update(name=layer_name(title, *origin), visible=False)
    layers["significant"] = _significant(inference, alpha, placement, layer_name(f"significant {name}", *origin))
    # Only what is significant has colour. Where there is no anatomy, the whole statistic stands in for it.
    layers["statistic"].settings["colormap"] = "gray"
    return layers


def _significant(inference: Inference, alpha: float, placement: Placement, name: str) -> LayerData:
    volume = inference.significant(alpha)
    layer = placed_layer(volume, placement, "image", rgb=False, **colours.significant_appearance(volume.data))
    layer.settings.update(name=name, **colours.OVERLAY)
    layer.settings["metadata"].update(_about(inference, alpha) | {KIND_KEY: "statistic"})
    return layer


def _about(inference: Inference, alpha: float) -> dict[str, Any]:
    where = f"where its corrected p ({KINDS[inference.kind]}) is at most {alpha:g}"
    run = (id(inference.statistic.volume), inference.prefix, inference.kind)
    return {"description": f"{inference.figure('statistic')} of {inference.contrast}, {where}", _RUN_KEY: run}


def _anatomy(statistic: Volume, placement: Placement, viewer: ViewerModel) -> Layer | None:
    """The layer to see beneath a statistic. The template is opened for it if need be."""
    template = next((layer for layer in viewer.layers if anatomy.TEMPLATE_KEY in layer.metadata), None)
    fits = lies_in_mni_space(statistic)
    if template is not None and not fits:  # from an earlier run, on other maps
        template.visible = False
    if (scan := anatomy.open_anatomy(viewer, statistic, placement)) is not None:
        return scan
    if not fits:
        return None
    if template is None and (new := template_data()) is not None:
        let_window_draw()
        template = viewer.add_layer(Layer.create(*new))
    return template


def _own_anatomy(result: Result, placement: Placement) -> LayerData:
    """The mean of a subject's run, within the voxels that were tested."""
    new = layer_data(replace(result["anatomy"], name=layer_name("anatomy", result.source)), placement)
    new.settings["metadata"].update({"description": result.maps["anatomy"].description, KIND_KEY: "image"})
    return new


def template_data(viewer: ViewerModel | None = None) -> LayerData | None:
    """None if it is missing, or is in sight in `viewer` already."""
    if viewer is not None and any(anatomy.TEMPLATE_KEY in old.metadata and old.visible for old in viewer.layers):
        return None
    if (volume := anatomy.mni_template()) is None:
        return None
    new = layer_data(volume)
    new.settings["metadata"][anatomy.TEMPLATE_KEY] = True
    new.settings["contrast_limits"] = (0, 1.25 * new.settings["contrast_limits"][1])  # lets the colours stand out
    return new
