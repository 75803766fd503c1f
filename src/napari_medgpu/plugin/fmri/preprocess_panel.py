"""The fMRI preprocessing panel."""

import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer

import napari_medgpu as mg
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
_OF_A_STEP = {"slice_order": "slice-timing", "multiband": "slice-timing", "reference": "motion", "fwhm": "smooth"}


class PreprocessPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.motion, self.hint = MotionPlots(), Report()
        self._run: Callable[[], Layer | None] = lambda: None
        self.test_button = button(
            "Only what the subject test needs",
            "Tick slice timing and motion. The subject test smooths and removes drift by itself.",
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
                Ticks(
                    "steps",
                    "Steps",
                    "Each can be done alone. They are done from top to bottom.",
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
                Amount("fwhm", "FWHM (mm)", "The width of the smoothing."),
                repetition_time(),
            ],
            rare=[
                Reference(),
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
        idle = [name for name, step in _OF_A_STEP.items() if step not in steps]
        return idle + ["multiband"] * (self.fields["slice_order"].value(None) is None)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        assert layer is not None
        super()._present(result, placement, layer)
        self._run = weakref.ref(layer)
        self.motion.draw(result.tables.get("motion"))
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
        self.hint.warn("This run has no slice times. Name the order, or slice timing is skipped." * is_skipped)


def repetition_time() -> Amount:
    return Amount("tr", "TR (s)", "Seconds from one volume to the next.", "from the file")


def show_own_tr(field: Any, layer: Layer | None) -> None:
    place = None if layer is None else layer.metadata.get(METADATA_KEY)
    own = field.when_empty if place is None else f"{place.scan.tr:g}, from the file" if place.scan.tr else "not known"
    field.widget.native.setPlaceholderText(own)
