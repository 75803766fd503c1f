"""The diffusion panel: its inputs, and how they follow one another."""

import itertools
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QFileSystemWatcher

import napari_medgpu as mg
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.dmri import catalogue
from napari_medgpu.dmri.models.layout import FROM_GRADIENTS, Layout
from napari_medgpu.dmri.solvers.estimator import Status
from napari_medgpu.io import as_mask
from napari_medgpu.io.results.view import View
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.placement import KIND_KEY, Placement, has_gradients
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.saved import Saved
from napari_medgpu.plugin.layers.to_layers import show_over
from napari_medgpu.plugin.panels.diffusion.fits import Fit, fibre_axes, main_maps, only
from napari_medgpu.plugin.panels.diffusion.gradients import GradientFiles, count_shells, shells_text, table_for
from napari_medgpu.plugin.panels.diffusion.inputs import (
    BrainMask,
    EarlierFit,
    ModelChoice,
    NoiseLevel,
    SearchChoice,
    find_brain,
)
from napari_medgpu.plugin.panels.diffusion.pages import Comparison, Results
from napari_medgpu.plugin.panels.diffusion.parameters import OPTIONS, ParameterTable, TableOption
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.slice_preview import Slice, SlicePreview

_SET_UP = 0
_RESULTS = 2
_COMPARE = 3
_OF_THE_MODEL = ("sticks", "gamma", "preset")
_FITS_KEPT = 6
_MAPS_PREVIEWED = 3


class DiffusionPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        viewer = unwrapped(napari_viewer)
        self.fits: list[Fit] = []
        self._numbers = itertools.count(1)
        self._shell_count = 0
        self._layout: Layout | None = None
        self._last_scan: Layer | None = None
        self.model = ModelChoice("model")
        self.gradients = GradientFiles("gradients")
        self.mask_field = BrainMask(self.make_mask)
        self.earlier = EarlierFit("start")
        self.table = ParameterTable(viewer)
        self.results = Results(viewer)
        self.comparison = Comparison(viewer)
        self.shells = Report()
        self.model_report = Report()
        self.hint = Report()
        self.hint.tell("With one shell, NODDI needs fiso fixed, such as at 0. Do that on the Parameters page.")
        scan = Scan("dwi", suits=_suits)
        super().__init__(
            viewer,
            mg.dmri.fit,
            pages={"Parameters": self.table, "Results": self.results, "Compare": self.comparison},
            top=[scan, self.gradients, self.shells, self.mask_field, self.model, self.model_report, self.hint],
            own=[
                self.earlier,
                SearchChoice("search"),
                NoiseLevel("sigma"),
                *(TableOption(name, self.table) for name in OPTIONS),
            ],
        )
        self.preview = SlicePreview(viewer, lambda: scan.layers()[0], self._prepare_preview, [self._inputs, self.table])
        self._page.insertWidget(len(self._pages), self.preview)

        self._describing = Latest(self)
        self._reading = Latest(self)
        self._watcher = QFileSystemWatcher(self)
        self._describing.answered.connect(self._show_model)
        self._describing.failed.connect(self._refuse_model)
        self._reading.answered.connect(self._show_shells)
        self._reading.failed.connect(self.shells.fail)
        self._watcher.fileChanged.connect(self._read_model)
        # The preview, a fit's map and a comparison would cover one another, so each makes way for the next.
        for shown in (self.preview.shown, self.comparison.shown):
            shown.connect(self.results.hide_maps)
        for shown in (self.preview.shown, self.results.shown):
            shown.connect(self.comparison.hide_map)
        for shown in (self.results.shown, self.comparison.shown):
            shown.connect(self.preview.stop)
        self.tabs.tabBarClicked.connect(self._return_to)
        for signal, slot in [
            (scan.widget.changed, self._follow_scan),
            (self.gradients.widget.changed, self._read_gradients),
            (self.model.widget.changed, self._change_model),
            (self.model.file.widget.changed, self._change_model),
            *((self.fields[name].widget.changed, self._read_model) for name in _OF_THE_MODEL),
        ]:
            signal.connect(slot)
        self._follow_scan()
        self._change_model()
        self._offer_fits()

    def choose(self, **values: Any) -> None:
        """A new scan clears the gradients, and a new model the table, so those two come first.

        `layers` names further maps that get a layer with the fit.
        """
        self.results.also_wanted = values.pop("layers", self.results.also_wanted)
        super().choose(**dict(sorted(values.items(), key=lambda item: item[0] not in ("dwi", "model"))))

    def run(self) -> None:
        self.preview.stop()
        super().run()

    def make_mask(self) -> None:
        if self.busy:
            return
        with self._errors_in_place():
            layer = self._scan.layers()[0]
            paths = self.gradients.paths()
            is_weighted = "gradients" not in self._idle()
            volume, placement = locate(layer)

            def work(progress: ProgressCallback) -> Result:
                return find_brain(volume, table_for(volume, paths).bvals if is_weighted else None, progress)

            def show(result: Result) -> None:
                (mask,) = show_over(result, self.viewer, placement, layer)
                mask.opacity = 0.35
                mask.visible = True
                self.mask_field.set(mask)
                self._aside(f"The mask has {result.summary['voxels']:,} voxels. Check it, and paint to correct it.")

            self._start(work, "Finding the brain", [layer], show)

    def _leave(self) -> None:
        super()._leave()
        if hasattr(self, "preview"):
            self.preview.stop()

    def _idle(self) -> set[str]:
        idle = super()._idle()
        if self._layout is not None and not (self._layout.uses_b or self._layout.uses_gradient):
            idle |= {"gradients", "shells", "b_scaling", "b_delta"}
        if self._layout is not None and not self._layout.is_directional:
            idle.add("match_gains")
        if self._layout is not None and not self._layout.uses_gradient:
            idle.add("gradient_check")
        if self._layout is not None and not self._layout.uses_timing:
            idle |= {"big_delta", "small_delta"}
        return idle

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        self._asked = arguments, self._codes(layer)
        return super()._work(arguments, layer)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        assert layer is not None
        small = only(result, [name for name in result if name != "predicted" and not name.endswith("_samples")])
        fit = Fit(next(self._numbers), layer, placement, *self._asked, small)
        self.fits = [*self.fits, fit][-_FITS_KEPT:]
        if (mask := self.mask_field.widget.value) is not None and role_of(mask) == "brain mask":
            mask.visible = False
        self.results.present(fit, result)
        self._offer_fits()
        self.tabs.setCurrentIndex(_RESULTS)
        counts = {name: count for name, count in result.summary.items() if name.upper() in Status.__members__}
        if result.settings["sampler"]:  # that a chain ran does not say that it converged
            counts = {{"converged": "sampled"}.get(name, name): count for name, count in counts.items()}
        outcomes = ", ".join(f"{count:,}\xa0{name.replace('_', ' ')}" for name, count in counts.items() if count)
        volumes = f"{result.summary['measurements']} of {fit.arguments['dwi'].n_frames}"
        shells = f", at b = {result.summary['shells']}" if "shells" in result.summary else ""
        return {"volumes": volumes + shells, "noise": result.summary["noise"], "voxels": outcomes}

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        self.preview.stop()
        self.results.present(Fit(0, None, self._place_of(saved.result), {}, {}, saved.result), saved.result, saved.view)
        self._offer_fits()
        self.tabs.setCurrentIndex(_RESULTS)
        return {"voxels": saved.result.summary["voxels"]}

    def _view(self, result: Result) -> View:
        view = super()._view(result)
        return replace(view, map=self.results.map.currentText(), shows_vectors=self.results.vectors.isChecked())

    def _prepare_preview(self, layer: Layer, part: Slice) -> Callable[[ProgressCallback], Result]:
        arguments = self._arguments(layer)

        def work(progress: ProgressCallback) -> Result:
            scan = arguments["dwi"]
            arguments.update(mask=scan.map_of(part.mask(as_mask(arguments["mask"], scan)), "the slice"), keep=())
            result = mg.dmri.fit(**arguments, progress=progress)
            axes = fibre_axes(result)[:1]
            weights = [weight for axis in axes if (weight := result.maps[axis].weight)]
            return only(result, [*main_maps(result)[:_MAPS_PREVIEWED], *weights, *axes])

        return work

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self.table.refresh()
        if any(fit.scan not in self.viewer.layers for fit in self.fits):  # a fit holds its scan's memory
            self.fits = [fit for fit in self.fits if fit.scan in self.viewer.layers]
            self._offer_fits()
        if hasattr(self, "_reading"):
            self._follow_scan()

    def _offer_fits(self) -> None:
        if (shown := self.results.fit) is None or (shown.scan is not None and shown not in self.fits):
            self.results.forget()
            if self.tabs.currentIndex() >= _RESULTS:
                self.tabs.setCurrentIndex(_SET_UP)
        self._offer_pages()
        self.comparison.offer(self.fits)
        self.earlier.offer(self.fits)

    def _offer_pages(self) -> None:
        """Each fit has its number, so it can stay in view while another runs."""
        self.tabs.setTabEnabled(_RESULTS, self.results.fit is not None)
        self.tabs.setTabEnabled(_COMPARE, bool(self.fits))

    def _turn_page(self, number: int) -> None:
        super()._turn_page(number)
        self.preview.setVisible(number < _RESULTS)

    def _return_to(self, page: int) -> None:
        if page == _RESULTS and self.tabs.currentIndex() != _RESULTS:
            self.results.show_map()

    def _follow_scan(self) -> None:
        if (layer := self._scan.widget.value) is not self._last_scan or layer is None:
            self._last_scan = layer
            with suppress(mg.MedGPUError):
                self.gradients.find_for(locate(layer)[0])
            self._read_gradients()

    def _read_gradients(self) -> None:
        self._reading.forget()
        self._shell_count = 0
        try:
            volume = locate(self._scan.layers()[0])[0]
            paths = self.gradients.paths()
        except mg.MedGPUError as error:
            self.shells.tell(str(error))
        else:
            self._reading.ask(lambda: table_for(volume, paths).bvals)

    def _show_shells(self, bvals: np.ndarray) -> None:
        self._shell_count = count_shells(bvals)
        if self.model.widget.value == "ball-sticks":
            self._read_model()
        self.shells.tell(shells_text(bvals))
        self._show_rows()

    def _change_model(self) -> None:
        self._layout = None
        self.table.describe(None)
        self._read_model()

    def _read_model(self) -> None:
        self._describing.forget()
        self._show_rows()
        self.model_report.hide()
        if self.model.widget.value == "kurtosis":
            self.table.report.tell("This model is fitted by linear least squares, so it has no parameters to set.")
            return
        try:
            model = self.model.value(None)
            idle = self._idle()
        except mg.MedGPUError as error:
            self.table.report.tell(str(error))
            return
        if watched := self._watcher.files():
            self._watcher.removePaths(watched)
        if self.model.is_file:
            self._watcher.addPath(model)
        self.table.report.tell("Reading the model…")
        chosen = {name: self.fields[name].value(None) for name in _OF_THE_MODEL if name not in idle}
        if chosen.get("gamma", False) is None:
            chosen["gamma"] = self._shell_count > 1
        self._describing.ask(partial(catalogue.describe, model, **chosen))

    def _show_model(self, layout: Layout) -> None:
        self._layout = layout
        self.table.describe(layout)
        self.table.report.tell("Empty cells keep the model's own settings, shown in grey. Only MCMC uses priors.")
        series = [name for name in layout.per_measurement if name not in FROM_GRADIENTS]
        if needed := [*series, *(item.name for item in layout.parameters if item.is_constant)]:
            self.model_report.tell(f"Give {', '.join(needed)} on the Parameters page.")
            self.model_report.show()
        elif self.model.widget.value in catalogue.SAMPLED:
            self.model_report.tell("It has several solutions, so it gives its posterior unless you choose a Search.")
            self.model_report.show()
        self._show_rows()
        self.preview.renew()

    def _refuse_model(self, message: str) -> None:
        self.table.report.fail(message)
        self.model_report.fail(message)
        self.model_report.show()

    def _show_rows(self) -> None:
        super()._show_rows()
        idle = self._idle()
        self.shells.setVisible("gradients" not in idle)
        self.hint.setVisible(self._shell_count == 1 and "preset" not in idle)
        self.table.show_priors("priors" not in idle)


def _suits(layer: Layer) -> int:
    """No map is a scan, not even a direction with its three frames."""
    is_direction = layer.ndim == 4 and layer.level_shapes[0][0] == 3 and "direction" in layer.name.lower()
    if layer.rgb or is_direction or layer.metadata.get(KIND_KEY, "image") != "image":
        return -1
    return (layer.ndim == 4) * (1 + has_gradients(layer))
