"""The fMRI preprocessing panel."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

import napari_medgpu as mg
from napari_medgpu.filters.head_size import HUMAN_RADIUS_MM
from napari_medgpu.fmri.preprocessing.history import done_already
from napari_medgpu.fmri.preprocessing.operator import STEPS
from napari_medgpu.plugin.controls import button, show_row
from napari_medgpu.plugin.fields import Amount, Choice, Count, Mask, Scan, Ticks
from napari_medgpu.plugin.fmri.history import likeness_to_a_run, steps_of
from napari_medgpu.plugin.fmri.inputs import Reference
from napari_medgpu.plugin.fmri.motion_plots import MotionPlots
from napari_medgpu.plugin.paged_panel import PagedPanel
from napari_medgpu.plugin.placement import METADATA_KEY, Placement
from napari_medgpu.plugin.report import Report
from napari_medgpu.result import Result

FOR_A_TEST = ("slice-timing", "motion")

_ORDERS = {
    "from the sidecar": None,
    "ascending": "ascending",
    "descending": "descending",
    "interleaved: 0, 2, … 1, 3, …": "interleaved",
    "interleaved: 1, 3, … 0, 2, …": "interleaved-from-second",
    "interleaved, descending": "interleaved-descending",
    "interleaved, as Siemens does": "interleaved-siemens",
}
_OF_A_STEP = {
    "slice_order": "slice-timing",
    "multiband": "slice-timing",
    "reference": "motion",
    "head_radius": "motion",
    "fwhm": "smooth",
}


class Steps(Ticks):
    """With every box ticked it gives None, which stands for all the steps that the run has not had."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        return super()._make(STEPS, viewer)

    def set(self, value: Any) -> None:
        super().set(STEPS if value is None else value)

    def value(self, scan: Layer | None) -> Any:
        ticked = super().value(scan)
        return None if ticked == STEPS else ticked


class PreprocessPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.motion, self.hint = MotionPlots(), Report()
        self._run: Callable[[], Layer | None] = lambda: None
        self.test_button = button(
            "Only what the subject test needs",
            "Tick slice timing and motion. The subject test adds the smoothing and removes the drift.",
            self._prepare_for_a_test,
        )
        super().__init__(
            napari_viewer,
            pages={"Motion": self.motion},
            operator=mg.fmri.preprocess,
            public_name="fmri.preprocess",
            about="",
            scan=Scan(
                "bold",
                "Raw run",
                "A 4D fMRI scan.",
                suits=lambda layer: 2 * likeness_to_a_run(layer) - bool(steps_of(layer)),
            ),
            options=[
                Steps(
                    "steps",
                    "Steps",
                    "They are done from top to bottom. With all ticked, those that the run has had are skipped.",
                    {
                        "slice timing": "slice-timing",
                        "motion": "motion",
                        "smoothing": "smooth",
                        "detrending": "detrend",
                    },
                    layout="vertical",
                ),
                self.test_button,
                Choice("slice_order", "Slice order", "In the file's numbering of the slices.", _ORDERS),
                Count("multiband", "Multiband", "How many slices were acquired at once."),
                self.hint,
                Amount(
                    "fwhm",
                    "FWHM (mm)",
                    "The width of the smoothing. By default what the run lacks of 6 mm (two voxels for an animal).",
                    "to suit the scan",
                ),
                repetition_time(),
            ],
            rare=[
                Reference(),
                head_radius(),
                Mask(tip="Takes the place of the automatic mask. Smoothing then uses only its voxels."),
            ],
        )
        for name in ("bold", "steps", "slice_order"):
            self.fields[name].widget.changed.connect(self._follow_choices)
        self.motion.picked.connect(self._go_to)
        self.viewer.dims.events.point.connect(self._follow_slider)

    def _prepare_for_a_test(self) -> None:
        self.choose(steps=FOR_A_TEST)

    def _idle(self) -> Collection[str]:
        steps = self.fields["steps"].value(None)
        steps = STEPS if steps is None else steps
        idle = [name for name, step in _OF_A_STEP.items() if step not in steps]
        return idle + ["multiband"] * (self.fields["slice_order"].value(None) is None)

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
        idle, layer = self._idle(), self._scan.widget.value
        for name in _OF_A_STEP:
            show_row(self.fields[name], name not in idle)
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


def head_radius() -> Amount:
    tip = "Rotations count in the framewise displacement as arcs at this radius: 50 for a human head."
    return Amount("head_radius", "Head radius (mm)", tip, "to suit the scan")


def repetition_time() -> Amount:
    return Amount("tr", "TR (s)", "Seconds from one volume to the next.", "from the file")


def show_own_tr(field: Any, layer: Layer | None) -> None:
    place = None if layer is None else layer.metadata.get(METADATA_KEY)
    own = field.when_empty if place is None else f"{place.scan.tr:g}, from the file" if place.scan.tr else "not known"
    field.widget.native.setPlaceholderText(own)
