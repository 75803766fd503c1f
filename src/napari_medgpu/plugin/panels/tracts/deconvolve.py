"""The Deconvolve panel."""

from collections.abc import Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QComboBox, QLabel, QSizePolicy

import napari_medgpu as mg
from napari_medgpu.core.result import Result
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.panel import Panel
from napari_medgpu.plugin.layers.placement import Placement, has_gradients
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.saved import PANELS, PLUGIN, Saved
from napari_medgpu.plugin.layers.to_layers import VECTORS, add_over, layers_of, show_over
from napari_medgpu.plugin.panels.diffusion.gradients import GradientFiles
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row

_ABOUT = "Finds the fibre orientations in each voxel of a diffusion scan, for tracking."
_FOD = "fod"
_PEAKS = "the peaks, as lines"


class DeconvolvePanel(Panel):
    """Only the FODs and the highest peak get layers at first."""

    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.map = keep_narrow(QComboBox())
        self.map.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        self.track_button = button("Track fibres…", "Open the panel that tracks in these FODs.", self._track)
        self._outcome = row(QLabel("Show"), self.map, self.track_button)
        self._outcome.hide()
        scan = Scan("dwi", suits=lambda layer: 2 * has_gradients(layer) + (role_of(layer) == "dwi"), enough=3)
        super().__init__(napari_viewer, mg.dmri.deconvolve, top=[scan, GradientFiles("gradients")], about=_ABOUT)
        self._page.insertWidget(1, self._outcome)
        self.map.currentTextChanged.connect(self._show_map)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        shown = show_over(result, self.viewer, placement, layer, only=(_FOD, "direction"))
        return self._offer_maps(result, shown)

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        return self._offer_maps(saved.result, layers_of(saved.result, self.viewer))

    def _offer_maps(self, result: Result, layers: list[Layer]) -> Mapping[str, Any]:
        with QSignalBlocker(self.map):
            self.map.clear()
            self.map.addItems([_PEAKS, *result])
            visible = (role for layer in reversed(layers) if layer.visible and (role := role_of(layer)) in result)
            self.map.setCurrentText(next(visible, "direction"))
        return result.summary

    def _show_state(self) -> None:
        super()._show_state()
        self._outcome.setVisible(self.result is not None)

    def _show_map(self, name: str) -> None:
        if (result := self.result) is None:
            return
        lines = [f"{own}{VECTORS}" for own, item in result.maps.items() if item.kind == "direction"]
        wanted = ["wm", *lines] if name == _PEAKS else [name]
        with self._errors_in_place():
            shown = [self._layer(result, role) for role in wanted]
            for layer in layers_of(result, self.viewer):
                layer.visible = layer in shown
            layers = self.viewer.layers
            for layer in shown[1:]:
                layers.move(layers.index(layer), len(layers))

    def _layer(self, result: Result, role: str) -> Layer:
        layer = next((own for own in layers_of(result, self.viewer) if role_of(own) == role), None)
        return layer or add_over(result, role, self.viewer, self._place_of(result), None)

    def _track(self) -> None:
        viewer: Any = self.viewer
        if self.result is not None and hasattr(viewer, "window"):
            is_new = _FOD not in map(role_of, layers_of(self.result, viewer))
            fod = self._layer(self.result, _FOD)
            fod.visible &= not is_new
            dock, panel = viewer.window.add_plugin_dock_widget(PLUGIN, PANELS["tracts.track"])
            panel.choose(source=fod)
            dock.show()
            dock.raise_()
