"""A permutation test as layers: what is significant, over the anatomy."""

from dataclasses import replace
from typing import Any

import napari
from napari.components import ViewerModel
from napari.layers import Layer

from napari_medgpu.core.volume import Volume
from napari_medgpu.io.metadata.spaces import lies_in_mni_space
from napari_medgpu.plugin.layers import anatomy, colours, space
from napari_medgpu.plugin.layers.colour_bar import add_colour_bar, add_on_arrival
from napari_medgpu.plugin.layers.edits import refill
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.inferences import KINDS, Inference
from napari_medgpu.plugin.layers.layer_data import LayerData, layer_data, map_layer, placed_layer
from napari_medgpu.plugin.layers.pacing import let_window_draw
from napari_medgpu.plugin.layers.placement import KIND_KEY, METADATA_KEY, Placement
from napari_medgpu.plugin.layers.roles import ROLE_KEY, input_of, put

_RUN_KEY = "medgpu run"


def show_inference(
    inference: Inference, alpha: float, viewer: ViewerModel, placement: Placement, source: Layer | None
) -> list[Layer]:
    """Show one test of a result over the anatomy. The last layer is the corrected map; another test replaces them."""
    result = inference.result
    statistic = inference.statistic
    placement = placement if placement.holds(statistic.volume) else Placement.of(statistic.volume)
    layers = _layers_of(inference, alpha, placement)
    before = list(viewer.layers)
    beneath = _anatomy(statistic.volume, placement, viewer)
    if beneath is None and result.operator == "fmri.subject_test" and source in before:
        beneath = source  # unlike a group's maps, a run shows the brain
    layers["statistic"].settings["visible"] = beneath is None
    shown = put(viewer, input_of(result), layers)
    for added in shown:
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


def inference_data(inference: Inference, alpha: float, placement: Placement) -> list[LayerData]:
    """The layers of `show_inference`, for a reader."""
    layers = _layers_of(inference, alpha, placement)
    statistic = inference.statistic.volume
    for layer in layers.values():
        add_on_arrival(layer.settings["metadata"])
    viewer = napari.current_viewer()
    if viewer is not None and anatomy.open_anatomy(viewer, statistic, placement) is not None:
        return list(layers.values())
    if lies_in_mni_space(statistic):
        if viewer is not None and any(anatomy.TEMPLATE_KEY in old.metadata and old.visible for old in viewer.layers):
            return list(layers.values())
        if (template := _template_data()) is not None:
            return [template, *layers.values()]
    layers["statistic"].settings["visible"] = True
    return list(layers.values())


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
    layers["beside"] = new = _significant(inference, alpha, locate(main)[1], f"{title} ({inference.result.source})")
    new.settings["metadata"]["description"] = f"{inference.statistic.description}, where {inference.p_name} ≤ {alpha:g}"
    shown = put(viewer, (*input_of(inference.result), "beside"), layers)
    add_colour_bar(shown[-1])
    return shown


def show_level(layer: Layer, inference: Inference, alpha: float, viewer: ViewerModel) -> bool:
    """Set the corrected map from `show_inference` to another level, unless it was closed, renamed, edited or reused."""
    is_ours = layer.metadata[_RUN_KEY] == _about(inference, alpha)[_RUN_KEY]
    if not (is_ours and layer in viewer.layers and layer.name == layer.metadata[ROLE_KEY].layer_name):
        return False
    if not refill(layer, layer.metadata[METADATA_KEY].to_layer(inference.significant(alpha).data)):
        return False
    layer.metadata.update(_about(inference, alpha))
    return True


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
    suffix = f"({result.source}, {inference.contrast})" if inference.prefix else f"({result.source})"
    layers = {}
    for role, (title, item) in hidden.items():
        if item is not None:
            layers[role] = layer = map_layer(item, result, placement)
            layer.settings.update(name=f"{title} {suffix}", visible=False)
    layers["significant"] = _significant(inference, alpha, placement, f"significant {name} {suffix}")
    # Only what is significant has colour. Where there is no anatomy, the whole statistic stands in for it.
    layers["statistic"].settings["colormap"] = "gray"
    return layers


def _significant(inference: Inference, alpha: float, placement: Placement, name: str) -> LayerData:
    look = colours.significant_appearance(inference.statistic)
    layer = placed_layer(inference.significant(alpha), placement, "image", rgb=False, **look)
    layer.settings.update(name=name, **colours.OVERLAY)
    layer.settings["metadata"].update(_about(inference, alpha) | {KIND_KEY: "statistic"})
    return layer


def _about(inference: Inference, alpha: float) -> dict[str, Any]:
    where = f"where its corrected p ({KINDS[inference.kind]}) is at most {alpha:g}"
    run = (id(inference.result), inference.prefix, inference.kind)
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
    if template is None and (new := _template_data()) is not None:
        let_window_draw()
        template = viewer.add_layer(Layer.create(*new))
    return template


def _template_data() -> LayerData | None:
    if (volume := anatomy.mni_template()) is None:
        return None
    new = layer_data(volume)
    new.settings["metadata"][anatomy.TEMPLATE_KEY] = True
    new.settings["contrast_limits"] = (0, 1.25 * new.settings["contrast_limits"][1])  # lets the colours stand out
    return new
