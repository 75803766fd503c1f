"""Opening a saved result as it was left: its layers, the view, and the hand-over to its panel."""

import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import napari
from napari.components import ViewerModel
from napari.layers import Layer
from napari.utils.notifications import show_info

from napari_medgpu.core.result import Result
from napari_medgpu.io.results.folder import read_result, read_view
from napari_medgpu.io.results.view import NO_UNDERLAY, TEMPLATE, View
from napari_medgpu.plugin import napari_private
from napari_medgpu.plugin.layers import underlays, views
from napari_medgpu.plugin.layers.edits import MAP_KEY, note_contents
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.inference_layers import inference_data, note_inference, template_data
from napari_medgpu.plugin.layers.layer_data import LayerData, layer_data
from napari_medgpu.plugin.layers.peak_marker import look_at
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.roles import ROLE_KEY
from napari_medgpu.plugin.layers.to_layers import result_data
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.inferences import Inference, first_shown, inferences_in

PLUGIN = "napari-medgpu"
PANELS = {
    "fmri.group_test": "Group test",
    "fmri.subject_test": "Subject test",
    "dmri.fit": "Diffusion fit",
    "dmri.deconvolve": "Deconvolve",
    "tracts.track": "Track fibres",
    "tracts.measure": "Bundle mean",
    "tracts.profile": "Bundle profile",
    "tracts.connectome": "Connectome",
    "regions.measure": "Regions",
    "cluster": "Cluster",
}
"""The title of the panel that shows the saved results of an operator, or of all in a field."""

_ARRIVING_KEY = "medgpu arriving"
_MISSING = "The scan that lay beneath this result is not saved with it, and was not found. Open it to see it again."


@dataclass(frozen=True, eq=False)
class Saved:
    result: Result
    view: View
    folder: Path

    @property
    def level(self) -> float:
        return self.view.level or self.result.settings.get("level", ALPHA)

    @property
    def inference(self) -> Inference | None:
        """The test to show, if the result has any."""
        inferences = inferences_in(self.result)
        return first_shown(inferences, self.view.contrast, self.view.inference) if inferences else None


@dataclass(frozen=True, eq=False)
class _Arriving:
    saved: Saved
    is_last: bool


_waiting: weakref.WeakKeyDictionary[ViewerModel, dict[str, Saved]] = weakref.WeakKeyDictionary()
_panels: weakref.WeakSet[Any] = weakref.WeakSet()


def panel_for(operator: str) -> str | None:
    return PANELS.get(operator) or PANELS.get(operator.partition(".")[0])


def saved_layers(path: Path) -> list[LayerData]:
    """For a reader. When the last layer has arrived, the view is restored and the result goes to its panel."""
    saved = Saved(read_result(path), read_view(path), (path if path.is_dir() else path.parent).absolute())
    result = saved.result
    inference = saved.inference
    viewer = napari.current_viewer()
    if not result.maps:
        if viewer is not None:
            _hand_over(saved, unwrapped(viewer))
        return result_data(result)
    beneath = _underlay_data(saved.view, viewer)
    if inference is not None:
        placement = Placement.of(inference.statistic.volume)
        layers = inference_data(inference, saved.level, placement, needs_anatomy=beneath is None)
        layers[-2].settings["visible"] |= saved.view.underlay == NO_UNDERLAY  # the whole statistic stands in for one
    else:
        has_chooser = hasattr(viewer, "window") and panel_for(result.operator) is not None
        layers = result_data(result, saved.view.map, only_visible=has_chooser)
    for layer in layers:
        layer.settings["metadata"][_ARRIVING_KEY] = _Arriving(saved, layer is layers[-1])
    napari_private.around_new_layers(_before_arrival, _arrived)
    return [*(beneath or ()), *layers]


def listen(panel: Any) -> None:
    """Call `panel.expect_saved()` whenever a result waits for it. It has a `viewer` and a `declaration`."""
    _panels.add(panel)


def stop_listening(panel: Any) -> None:
    _panels.discard(panel)


def result_behind(layer: Layer) -> Result | None:
    """The result of an open panel whose map a layer shows, unless the layer has been moved."""
    shown = layer.metadata.get(MAP_KEY, lambda: None)()
    if shown is None or not locate(layer)[1].holds(shown):
        return None
    results = (panel.result for panel in _panels if panel.result is not None)
    return next((result for result in results if any(volume is shown for volume in result.values())), None)


def take(viewer: ViewerModel, operator: str) -> Saved | None:
    """The result that waits for this operator's panel, unless its layers were all closed."""
    saved = _waiting.get(viewer, {}).pop(panel_for(operator) or "", None)
    return saved if saved is not None and (viewer.layers or not saved.result.maps) else None


def _underlay_data(view: View, viewer: ViewerModel | None) -> list[LayerData] | None:
    """The layers to add for the underlay that was saved, or None if the usual one must do."""
    if view.underlay == NO_UNDERLAY:
        return []
    new = None
    if view.underlay == TEMPLATE:
        new = template_data(viewer)
    elif view.underlay is not None:
        if viewer is not None and (layer := underlays.open_layer(view.underlay, viewer.layers)) is not None:
            layer.visible = True
            return []
        if (scan := underlays.remembered_scan(view.underlay)) is None:
            show_info(_MISSING)
        else:
            new = layer_data(scan)
            new.settings["metadata"][underlays.UNDERLAY_KEY] = True
    if new is None:
        return None
    new.settings["contrast_limits"] = view.underlay_limits or new.settings.get("contrast_limits")
    return [new]


def _before_arrival(viewer: ViewerModel, layer: Layer) -> None:
    """Make the layer one that a panel can update."""
    if _ARRIVING_KEY in layer.metadata and ROLE_KEY in layer.metadata:
        layer.metadata[ROLE_KEY] = replace(layer.metadata[ROLE_KEY], layer_name=layer.name)
        note_contents(layer)


def _arrived(viewer: ViewerModel, layer: Layer) -> None:
    arriving = layer.metadata.pop(_ARRIVING_KEY, None)
    if arriving is None or not arriving.is_last:
        return
    saved = arriving.saved
    if (inference := saved.inference) is not None:
        note_inference(layer, inference, saved.level)
        look_at(inference.peak_mm(saved.level), layer, viewer)
    if top := next(iter(views.maps_in_view(saved.result, viewer).values()), None):
        views.restore(saved.view, top, viewer)
    _hand_over(saved, viewer)


def _hand_over(saved: Saved, viewer: Any) -> None:
    if (title := panel_for(saved.result.operator)) is None:
        return
    _waiting.setdefault(viewer, {})[title] = saved
    for panel in _panels:
        if panel.viewer is viewer and panel_for(panel.declaration.name) == title:
            panel.expect_saved()
            return
    if hasattr(viewer, "window"):
        viewer.window.add_plugin_dock_widget(PLUGIN, title)
