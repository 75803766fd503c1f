"""The group test's panel."""

from collections.abc import Sequence

from napari.components import ViewerModel

import napari_medgpu as mg
from napari_medgpu.plugin.forms.design_preview import Build, DesignPreview
from napari_medgpu.plugin.forms.fields import Lines
from napari_medgpu.plugin.layers.placement import has_gradients
from napari_medgpu.plugin.panels.fmri.group_inputs import Formula, MapsOrTable
from napari_medgpu.plugin.panels.fmri.inference_panel import InferencePanel
from napari_medgpu.plugin.widgets.design_picture import DesignPicture
from napari_medgpu.stats.analysis import Design
from napari_medgpu.stats.designs.design import build_design

_MODEL = ("design", "contrasts", "formula", "f_tests", "blocks")
_OF_VOXELS = {"mask", "inference", "cluster_threshold", "connectivity", "variance_fwhm", "tfce_convention"}
_OF_VOXELS |= {"atlas", "check_space", "registered"}


class GroupPanel(InferencePanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        contrasts = Lines("contrasts")
        self.preview = DesignPreview(self._prepare_design, contrasts, DesignPicture())
        self.maps = MapsOrTable("maps", suits=lambda layer: layer.ndim == 4 and not has_gradients(layer))
        self.formula = Formula("formula", lambda: self.fields["design"].value(None))
        top = [self.maps, "measure", "mask", "design", self.formula, contrasts, self.preview]
        super().__init__(napari_viewer, mg.fmri.group_test, top=top)
        for name in ("maps", "measure", *_MODEL):
            self.fields[name].widget.changed.connect(self.preview.refresh)

    def _idle(self) -> set[str]:
        return super()._idle() | (_OF_VOXELS if self.maps.is_table else {"measure"})

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self.preview.refresh()

    def _prepare_design(self) -> Build | None:
        if self.maps.widget.value is None:
            return None
        find_names = self.maps.names(self.fields["measure"].chosen())
        model = {name: self.fields[name].value(None) for name in _MODEL}

        def build() -> tuple[Design, Sequence[str]]:
            if len(names := find_names()) < 2:
                raise mg.MedGPUError("This is one map. Choose a 4D layer, select several layers, or choose files.")
            return build_design(names, **model), names

        return build
