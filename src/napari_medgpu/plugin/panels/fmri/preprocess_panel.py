"""The fMRI preprocessing panel."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

import napari_medgpu as mg
from napari_medgpu.core.result import Result
from napari_medgpu.filters.head_size import HUMAN_RADIUS_MM
from napari_medgpu.fmri.preprocessing.history import done_already
from napari_medgpu.fmri.subject.preprocessed import BEFORE_A_TEST
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers.placement import METADATA_KEY, Placement
from napari_medgpu.plugin.layers.run_history import likeness_to_a_run, steps_of
from napari_medgpu.plugin.panels.fmri.motion_plots import MotionPlots
from napari_medgpu.plugin.widgets.controls import button
from napari_medgpu.plugin.widgets.report import Report


class PreprocessPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.motion = MotionPlots()
        self.hint = Report()
        self._run: Callable[[], Layer | None] = lambda: None
        self.test_button = button(
            "Only what the subject test needs",
            "Tick slice timing and motion. The subject test adds the smoothing and removes the drift.",
            self._prepare_for_a_test,
        )
        scan = Scan("bold", suits=lambda layer: 2 * likeness_to_a_run(layer) - bool(steps_of(layer)))
        top = [scan, "steps", self.test_button, "slice_order", "multiband", self.hint, "fwhm"]
        super().__init__(napari_viewer, mg.fmri.preprocess, pages={"Motion": self.motion}, top=top)
        for name in ("bold", "steps", "slice_order"):
            self.fields[name].widget.changed.connect(self._follow_choices)
        self.motion.picked.connect(self._go_to)
        self.viewer.dims.events.point.connect(self._follow_slider)

    def _prepare_for_a_test(self) -> None:
        self.choose(steps=BEFORE_A_TEST)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        assert layer is not None
        super()._present(result, placement, layer)
        self._run = weakref.ref(layer)
        self.motion.draw(result.tables.get("motion"), result.settings.get("head_radius", HUMAN_RADIUS_MM))
        self._follow_slider()
        return {"steps": [step.replace("-", " ") for step in result.settings["steps"]] or None}

    def _go_to(self, volume: int) -> None:
        if (run := self._run()) is not None and run in self.viewer.layers:
            self.viewer.dims.set_point(self.viewer.dims.ndim - 4, run.data_to_world((volume, 0, 0, 0))[0])

    def _follow_slider(self) -> None:
        if (run := self._run()) is not None and run in self.viewer.layers and self.viewer.dims.ndim >= 4:
            self.motion.point_at(round(run.world_to_data(self.viewer.dims.point)[0]))

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self._follow_choices()

    def _follow_choices(self) -> None:
        idle = self._idle()
        layer = self._scan.widget.value
        show_own_tr(self.fields["tr"], layer)
        place = None if layer is None else layer.metadata.get(METADATA_KEY)
        is_known = place is not None and (place.scan.slice_times is not None or place.scan.start_time is not None)
        is_skipped = layer is not None and not is_known and "slice_order" not in idle and "multiband" in idle
        hints = ["This run has no slice times. Name the order, or slice timing is skipped."] if is_skipped else []
        if place is not None:
            hints += self._repeats(done_already(place.scan.known))
        self.hint.warn(" ".join(hints))

    def _repeats(self, done: list[str]) -> list[str]:
        """Say what becomes of the ticked steps that the run has had."""
        steps = self.fields["steps"].value(None)
        if steps is None:
            return [f"Done already, and so skipped: {', '.join(done)}."] if done else []
        repeated = [step for step in done if step in steps and step != "slice-timing"]
        return [f"Done already: {', '.join(repeated)}. Untick it, or it is done again."] if repeated else []


def show_own_tr(field: Any, layer: Layer | None) -> None:
    place = None if layer is None else layer.metadata.get(METADATA_KEY)
    own = field.when_empty if place is None else f"{place.scan.tr:g}, from the file" if place.scan.tr else "not known"
    field.widget.native.setPlaceholderText(own)
