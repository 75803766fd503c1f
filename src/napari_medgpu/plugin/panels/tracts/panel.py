"""The Track fibres panel."""

import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer, Points
from qtpy.QtWidgets import QCheckBox

import napari_medgpu as mg
from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.panel import Panel
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers import colours
from napari_medgpu.plugin.layers.edits import MAP_KEY, is_edited, note_contents
from napari_medgpu.plugin.layers.figure_options import Subject, layer_in_view
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import LINES_KEY, METADATA_KEY, Placement
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.saved import PANELS, PLUGIN
from napari_medgpu.plugin.layers.streamlines import Drawn
from napari_medgpu.plugin.layers.to_layers import layers_of, show_over
from napari_medgpu.plugin.panels.tracts import spheres
from napari_medgpu.plugin.panels.tracts.live import Live
from napari_medgpu.plugin.panels.tracts.regions import Region, Regions
from napari_medgpu.plugin.panels.tracts.source import Source
from napari_medgpu.plugin.widgets.clicks import on_click
from napari_medgpu.plugin.widgets.controls import button, button_row
from napari_medgpu.tracts.options import TRACKS

_ABOUT = "Run tracks the whole brain. For one bundle, make the seeds a sphere (○) and drag it, or paint them (✎)."
_BUNDLE_LINES = 5000
_DENSITY = "density"
_MEASURES = {"Mean…": "tracts.measure", "Profile…": "tracts.profile", "Connectome…": "tracts.connectome"}
_CHANGES = {"data", "set_data", "paint", "labels_update", "size", "selected_label", "show_selected_label"}


class TrackPanel(Panel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.source = Source("source")
        parts = self.source.placement, lambda message: self.report.fail(message)
        self.seeds = Region("seeds", "seed", "white", *parts)
        self._regions: list[Region | Regions] = [
            self.seeds,
            Regions("waypoints", "waypoint", "cyan", *parts),
            Regions("exclude", "exclusion", "red", *parts),
            Region("stop", "stop", "yellow", *parts),
            Region("mask", "tracking mask", None, *parts),
        ]
        self.follow = QCheckBox("Track as the regions change")
        self.follow.setToolTip("A few streamlines follow the mouse, and all of them when it rests.")
        self.follow.setChecked(True)
        self._had_seeds = False
        self._shown: weakref.WeakSet[Layer] = weakref.WeakSet()
        self._hidden: weakref.WeakSet[Layer] = weakref.WeakSet()
        """Those of `_shown` that an error has hidden."""
        top: list[Any] = [self.source, *self._regions, self.follow, "select", "count"]
        super().__init__(napari_viewer, mg.tracts.track, top=top, about=_ABOUT)
        self.live = Live(self, self)
        self.measure_buttons = [
            button(text, f"Open the panel {PANELS[name]}.", partial(self._open, name))
            for text, name in _MEASURES.items()
        ]
        self._page.insertWidget(1, button_row(*self.measure_buttons))
        self.seeds.widget.changed.connect(self._follow_seeds)
        self.follow.toggled.connect(self._touch)
        for field in self.fields.values():
            field.widget.changed.connect(self._touch)
        self.finished.connect(self._touch)
        self.viewer.layers.events.connect(self._layer_changed)
        spheres.drag_spheres(self.viewer, self, self._spheres_in_reach)
        on_click(self.viewer, self, self._move_seed)

    def run(self) -> None:
        self.live.stop()
        super().run()

    def cancel(self) -> None:
        if self.live.busy and not self.busy:
            self.report.tell("Cancelled.")
        self.live.stop()
        super().cancel()
        self._show_state()

    def live_inputs(self) -> tuple[Hashable, Hashable] | None:
        """The whole brain takes too long to follow each change."""
        if not self.follow.isChecked() or self.seeds.chosen() is None or not self.fields["store"].chosen():
            return None
        others = {name: value for name, value in self._chosen().items() if self.fields[name] not in self._regions}
        return self.source.identity(), (*(region.contents() for region in self._regions), *others.values())

    def live_arguments(self) -> dict[str, Any]:
        return self._arguments(None)

    def live_started(self) -> None:
        if self._task is not None and self._task.needs is not None:  # saving goes on
            self._abandon("Cancelled, because the inputs changed.")
        self.result = None
        self._show_state()
        self.cancel_button.setEnabled(True)
        if not self.report.plain_text:
            self.report.tell("Starting. The first run compiles its code, so it takes longer.")

    def live_tracked(self, result: Result, drawn: Drawn, *, is_whole: bool) -> None:
        self.error = None
        self._note.hide()
        if not _renewed(result, drawn, self.viewer):
            layer = next(iter(self.source.layers()), None)
            with self._adding_layers():
                self._present(result, self._place_of(result) if layer is None else locate(layer)[1], layer)
        self._note_layers(result)
        if is_whole:
            self.result = result
            self.report.tell(f"Done in {result.seconds:.2f} s on {result.device}.", result.summary, result.warnings)
            self._show_state()
        elif not self.report.plain_text.startswith("Tracking"):
            self.report.tell("Tracking…")

    def live_failed(self, message: str) -> None:
        """Earlier streamlines must not pass for those of the present regions."""
        self.result = None
        self.error = MedGPUError(message)
        self.report.fail(message)
        self._show_state()
        for layer in self._shown:
            if layer.visible:
                layer.visible = False
                self._hidden.add(layer)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        """The regions stay on top, and the one that is being painted stays selected."""
        layers = self.viewer.layers
        active = layers.selection.active
        shown = show_over(result, self.viewer, placement, layer)
        regions = [own for region in self._regions for own in region.layers()]
        for own in (own for own in regions if isinstance(own, Points)):
            if layers.index(own) < max(map(layers.index, shown)):
                layers.move(layers.index(own), len(layers))
        if active in regions:
            layers.selection.active = active
        self._note_layers(result)
        return result.summary

    def _note_layers(self, result: Result) -> None:
        self._shown = weakref.WeakSet(layers_of(result, self.viewer))
        for layer in self._hidden & self._shown:
            layer.visible = True
        self._hidden.clear()

    def _arguments(self, layer: Layer | None) -> dict[str, Any]:
        return super()._arguments(None)  # regions need not lie on the source's grid

    def _codes(self, layer: Layer | None) -> dict[str, Code]:
        return super()._codes(None)

    def _idle(self) -> set[str]:
        return super()._idle() | {"radius"}  # each sphere has its own

    def _figure(self, result: Result) -> Subject:
        layers = {role_of(layer): layer for layer in layers_of(result, self.viewer)}
        if TRACKS not in layers or not layers[TRACKS].visible:
            return super()._figure(result)
        if _DENSITY not in layers:
            return Subject(result)
        seen = layer_in_view(layers[_DENSITY], self.viewer)
        options = {name: value for name, value in seen.options.items() if name in ("radiological", "underlay")}
        return replace(seen, source=result, options=options)

    def _follow_seeds(self) -> None:
        """A bundle is so many streamlines, but the whole brain so many seeds."""
        has_seeds = self.seeds.chosen() is not None
        select = self.fields["select"]
        if has_seeds != self._had_seeds and select.chosen() == (None if has_seeds else str(_BUNDLE_LINES)):
            select.set(_BUNDLE_LINES if has_seeds else None)
        self._had_seeds = has_seeds

    def _touch(self) -> None:
        self.live.touch()

    def _layer_changed(self, event: Any) -> None:
        if event.type in _CHANGES and self.seeds.chosen() is not None:
            self.live.touch()
        if event.type == "size":
            for region in self._regions:
                region.show_controls()

    def _spheres_in_reach(self) -> list[Points]:
        if not self.isVisible() or self.visibleRegion().isEmpty():  # as behind another tab
            return []
        return [layer for region in self._regions for layer in region.layers() if isinstance(layer, Points)]

    def _move_seed(self, position: Sequence[float]) -> None:
        layer = self.seeds.chosen()
        if layer in self._spheres_in_reach() and len(layer.data) == 1:
            spheres.move_sphere(layer, 0, position)

    def _open(self, operator: str) -> None:
        viewer: Any = self.viewer
        if hasattr(viewer, "window"):
            dock, panel = viewer.window.add_plugin_dock_widget(PLUGIN, PANELS[operator])
            for layer in layers_of(self.result, self.viewer) if self.result else ():
                if role_of(layer) == TRACKS:
                    panel.choose(tracks=layer)
            dock.show()
            dock.raise_()

    def _leave(self) -> None:
        super()._leave()
        if hasattr(self, "live"):
            self.viewer.layers.events.disconnect(self._layer_changed)
            self.follow.setChecked(False)
            self.live.stop()


def _renewed(result: Result, drawn: Drawn, viewer: ViewerModel) -> bool:
    """Put a result into the layers of an earlier one on its grid, if there are such. It is far quicker than showing."""
    layers = {role_of(layer): layer for layer in layers_of(result, viewer)}
    item = result.maps[_DENSITY]
    if layers.keys() != {_DENSITY, TRACKS} or is_edited(density := layers[_DENSITY]):
        return False
    if not (placement := locate(density)[1]).holds(item.volume):
        return False
    density.metadata[METADATA_KEY] = placement.carrying(item.volume)
    density.metadata[MAP_KEY] = weakref.ref(item.volume)
    density.data = placement.to_layer(item.volume.data)
    density.contrast_limits = colours.count_limits(item)
    note_contents(density)
    layers[TRACKS].metadata[LINES_KEY] = drawn
    layers[TRACKS].refresh(extent=False)
    return True
