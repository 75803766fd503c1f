"""The single-subject test's panel."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

import napari_medgpu as mg
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.fmri.subject.design import Recipe, design_from_events, design_from_matrix
from napari_medgpu.fmri.subject.runs import as_runs, timings_of
from napari_medgpu.io.tables.events import events_of_runs
from napari_medgpu.plugin.forms.design_preview import Build, DesignPreview
from napari_medgpu.plugin.forms.fields import Lines
from napari_medgpu.plugin.forms.maps_field import Maps
from napari_medgpu.plugin.layers import run_history as history
from napari_medgpu.plugin.layers.from_layers import unwrapped
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.saved import Saved
from napari_medgpu.plugin.panels.fmri import inputs
from napari_medgpu.plugin.panels.fmri.design_picture import TimeDesignPicture
from napari_medgpu.plugin.panels.fmri.inference_panel import InferencePanel
from napari_medgpu.plugin.panels.fmri.pages import Comparison, TimeCourse
from napari_medgpu.plugin.panels.fmri.preprocess_panel import show_own_tr
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.stats.analysis import Design

_RECIPE = tuple(field.name for field in fields(Recipe))
_MODEL = ("events", "contrast", "tr", "design", *_RECIPE)
_BAND_PASSED = "This run was band-pass filtered, so it cannot be tested. Choose the unfiltered run."
_SMOOTHED = "This run was smoothed by {:.3g}\xa0mm, which counts towards the FWHM."


class SubjectPanel(InferencePanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        viewer = unwrapped(napari_viewer)
        self.runs = Maps("bold", _suits)
        self.events = inputs.Events("events", self.runs)
        self.confounds = inputs.Confounds(self.runs)
        contrasts = Lines("contrast")
        self.preview = DesignPreview(self._prepare_design, contrasts, TimeDesignPicture())
        self.caution = Report()
        self.course = TimeCourse(viewer)
        self.comparison = Comparison(viewer, self._start)
        self._suggested: Mapping[str, Any] = {}
        self._filled: dict[str, Any] = {}
        self._tested: list[Volume] = []
        self._watched: Layer | None = None
        self._files: tuple[object, list[Volume]] = None, []
        top = [self.runs, self.caution, self.events, contrasts, self.confounds, self.preview]
        super().__init__(
            viewer, mg.fmri.subject_test, pages={"Voxel": self.course, "Compare": self.comparison}, top=top
        )
        for name in ("bold", "statistic", "as_is", *_MODEL):
            self.fields[name].widget.changed.connect(self._follow_choices)
        self.findings.changed.connect(self._follow_findings)
        self.fields["n_permutations"].widget.min = 1  # its pages show what permutations find
        self.course.adjusted.toggled.connect(self._follow_findings)
        self.course.voxel.also_listens_in = self.findings
        self.course.voxel.clicked.connect(self._show_voxel)

    def run(self) -> None:
        if not self.busy:
            self._forget()
        super().run()

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        asked = self._asked = dict(arguments)

        def work(progress: ProgressCallback) -> Result:
            asked["bold"] = as_runs(asked["bold"])  # files are read once, and not for each voxel that is clicked
            return mg.fmri.subject_test(**asked, progress=progress)

        return work

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        super()._present(result, placement, layer)
        self._tested = self._asked["bold"]
        self._watched = layer or self.findings.layer
        self.comparison.present(self.findings, self._asked, [] if layer is None else [layer])
        self._asked = {}
        self._follow_findings()
        return {}

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        self._forget()
        return super()._reopen(saved)

    def _offer_pages(self) -> None:
        """A voxel's signal and the comparisons need the runs, which a saved result does not hold."""
        super()._offer_pages()
        for number in range(2, self.tabs.count()):
            self.tabs.setTabEnabled(number, self.result is not None and bool(self._tested))

    def _follow_findings(self) -> None:
        if self._watched is not None:
            self.course.watch(self._watched, self._tested, self.findings.inference)
            self.comparison.follow()

    def _show_voxel(self) -> None:
        self.turn_to(self.course)

    def _forget(self) -> None:
        self._tested = []
        self._watched = None
        self.course.voxel.clear()
        self.comparison.forget()

    def _show_state(self) -> None:
        super()._show_state()
        self.comparison.beside.setEnabled(not self.busy)
        if not self.busy:
            self.comparison.settle()

    def _follow_layers(self) -> None:
        super()._follow_layers()
        for layer in self.viewer.layers:
            if history.steps_of(layer):  # preprocessing again changes the layer, and not the list
                layer.events.data.connect(self._follow_choices)
        self._follow_choices()

    def _follow_choices(self) -> None:
        layers = self.runs.open_layers()
        self._suggest(history.suggested_for(layers) if layers else history.events_beside(self.runs.files()))
        self.confounds.refresh()
        show_own_tr(self.fields["tr"], next(iter(layers), None))
        self._show_history([] if self.fields["as_is"].widget.value else layers)
        self.preview.refresh()

    def _show_history(self, layers: Sequence[Layer]) -> None:
        known = [history.known_of(layer) for layer in layers]
        smoothed_mm = min((own.smoothed_mm for own in known), default=0)
        if any(own.steps("band-passed") for own in known):
            self.caution.warn(_BAND_PASSED)
        elif smoothed_mm:
            self.caution.tell(_SMOOTHED.format(smoothed_mm))
            self.caution.show()
        else:
            self.caution.warn(None)

    def _suggest(self, values: Mapping[str, Any]) -> None:
        """Fill in what comes with the runs. What the user has typed stays, but what came with other runs goes."""
        if values == self._suggested:
            return
        earlier = self._filled
        self._suggested = values
        self._filled = {}
        for name in {*earlier, *values}:
            field = self.fields[name]
            default = self.fields[name].option.default
            if (field.widget.value or None) in (earlier.get(name), default or None):
                field.set(values.get(name, default))
                self._filled[name] = field.widget.value

    def _prepare_design(self) -> Build | None:
        idle = self._idle()
        model = {name: self.fields[name].value(None) for name in _MODEL if name not in idle}
        if self.runs.widget.value is None or not (model.get("events") or model["design"]):
            return None
        bold = self.runs.value(None)
        files = self.runs.files()

        def build() -> tuple[Design, Sequence[str]]:
            if files and self._files[0] != files:  # only their timing is kept
                self._files = files, [run.with_data(run.data[:, :1, :1, :1].copy()) for run in as_runs(bold)]
            return _design(self._files[1] if files else bold if isinstance(bold, list) else [bold], model)

        return build


def _design(runs: Sequence[Volume], model: Mapping[str, Any]) -> tuple[Design, Sequence[str]]:
    """With the names of the columns that are not drift or confounds."""
    for run in runs:
        run.require_frames(2, "a single-subject test", "Choose an fMRI run.")
    timings = timings_of(runs, model["tr"], [])
    recipe = Recipe(**{name: model[name] for name in _RECIPE if name in model})
    if model["design"]:
        design = design_from_matrix(timings, model["design"], model["contrast"], recipe)[0]
        return design, design.columns
    design = design_from_events(timings, model["events"], model["contrast"], recipe)[0]
    each = events_of_runs(model["events"], [(run.name, run.volumes * run.tr) for run in timings], [])
    return design, design.columns[: len({name for own in each for name in own}) * (1 + recipe.derivative)]


def _suits(layer: Layer) -> int:
    steps = history.steps_of(layer)
    likeness = history.likeness_to_a_run(layer)
    return likeness and 2 * likeness + (bool(steps) and "band-passed" not in steps)
