"""The registration panel."""

from collections.abc import Callable, Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

import napari_medgpu as mg
from napari_medgpu.anatomy.templates import template
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import KIND_KEY, Placement
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.to_layers import show, show_over
from napari_medgpu.plugin.panels.register.check import CheckPage, Shown, comparisons
from napari_medgpu.plugin.panels.register.inputs import Fixed, FixedMask, Moving, MovingMask, start_by_hand

_ABOUT = "Aligns the moving image to the fixed one. If you move its layer by hand, the search starts from there."


class RegisterPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.check = CheckPage(napari_viewer, self._start, self._guarded)
        self._made: list[Any] = []
        self._fixed_layer: Layer | None = None
        self._device = "auto"
        moving = Moving("moving")
        self._fixed = Fixed("fixed", moving)
        masks = [MovingMask("lesion"), MovingMask("moving_mask"), FixedMask("fixed_mask", self._fixed.layer)]
        form: dict[str, Any] = {"top": [moving, self._fixed], "own": masks, "about": _ABOUT}
        super().__init__(napari_viewer, mg.register.align, pages={"Check": self.check}, **form)
        moving.widget.changed.connect(self._fixed.refresh)

    def _guarded(self, action: Callable[[], None]) -> None:
        if not self.busy:
            with self._errors_in_place():
                action()

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self.check.other.refresh()

    def _arguments(self, layer: Layer | None) -> dict[str, Any]:
        arguments = super()._arguments(layer)
        if layer is not None and arguments["start"] is None:
            arguments["start"] = start_by_hand(layer, self._fixed.layer())
        return arguments

    def _codes(self, layer: Layer | None) -> dict[str, Code]:
        codes = super()._codes(layer)
        if layer is not None and codes["start"] == "None" and (start := start_by_hand(layer, self._fixed.layer())):
            codes["start"] = f"mg.Transform.linear({start.matrix.tolist()})"
        return codes

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        register = super()._work(arguments, layer)
        self._fixed_layer = self._fixed.layer()
        self._device = arguments["device"]
        made = self._made = []  # each run has its own, since a cancelled one may still end

        def work(progress: ProgressCallback) -> Result:
            result = register(progress)
            fixed = arguments["fixed"] if isinstance(arguments["fixed"], Volume) else template(arguments["fixed"])
            made.extend([fixed, comparisons(fixed, result["aligned"])])
            return result

        return work

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        fixed, pictures = self._made
        self._made = []
        fixed_layer = self._fixed_layer
        if fixed_layer is None or fixed_layer not in self.viewer.layers:
            (fixed_layer,) = show(fixed, self.viewer)
            fixed_layer.metadata[KIND_KEY] = "image"  # so that it is not taken for the next moving image
        if layer is not None:
            layer.visible = False
        placement = locate(fixed_layer)[1]
        layers = {role_of(new): new for new in show_over(result, self.viewer, placement, layer)}
        shown = Shown(result.transform, placement, layers["aligned"], fixed_layer, layers["transform"], self._device)
        self.check.present(shown, pictures)
        self._look_at(fixed_layer)
        return result.summary

    def _look_at(self, layer: Layer) -> None:
        """Bring the fixed image into view, if the slice misses it."""
        dims = self.viewer.dims
        low, high = layer.extent.world
        point = dims.point[-layer.ndim :]
        if any(not least <= place <= most for least, place, most in zip(low, point, high, strict=True)):
            dims.set_point(range(dims.ndim - layer.ndim, dims.ndim), (low + high) / 2)
            self.viewer.fit_to_view(layers=[layer])
