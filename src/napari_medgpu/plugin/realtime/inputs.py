"""The real-time panel's inputs."""

import os
from dataclasses import dataclass
from typing import Any

from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QFileDialog, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.controls import button, column, row
from napari_medgpu.plugin.fields import Amount, Choice, Field, Index, Lines, Mask, Scan, Switch, Text, offer
from napari_medgpu.plugin.fmri.history import likeness_to_a_run
from napari_medgpu.plugin.fmri.preprocess_panel import head_radius, repetition_time
from napari_medgpu.plugin.maps_field import IMAGE_FILES
from napari_medgpu.plugin.script import Code

OF_A_FOLDER = ("series", "pattern", "first", "timeout")


@dataclass
class Folder(Text):
    files: str = "folders"

    def _browse(self) -> None:
        if name := QFileDialog.getExistingDirectory(self.widget.native, self.label, self.path()):
            self.set(name)

    def value(self, scan: Layer | None) -> Any:
        return self.path() or None


@dataclass
class Source(Scan):
    """An export folder, or an open run to replay."""

    name: str = "source"
    label: str = "Source"
    tip: str = "The folder that the scanner writes each volume to, or an open run to replay as a rehearsal."

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self.folder = Folder("", "The scanner's export folder", self.tip, "the scanner's export folder")
        self.folder.build(None, viewer)
        self._folder_row = self.folder.native()
        self._layers = viewer.layers
        box = widgets.ComboBox()
        box.native.activated.connect(lambda _: self.set(box.value))
        box.native.currentIndexChanged.connect(lambda place: self._folder_row.setHidden(place > 0))
        return box

    def native(self) -> QWidget:
        return column(self.widget.native, self._folder_row)

    def set(self, value: Any) -> None:
        if isinstance(value, str | os.PathLike):
            self.folder.set(value)
            value = None
        self.widget.native.setCurrentIndex([None, *self._runs()].index(value))
        self._is_picked = True

    def refresh(self) -> None:
        runs, chosen = self._runs(), self.widget.value
        if chosen not in runs:
            chosen = None if self._is_picked or self.folder.path() else max(runs, key=likeness_to_a_run, default=None)
        offer(self.widget, [("watch a folder", None), *((f"replay {run.name}", run) for run in runs)], chosen)

    def _runs(self) -> list[Image]:
        return [layer for layer in self._layers if isinstance(layer, Image) and likeness_to_a_run(layer)]

    def count(self) -> int:
        return 1

    def layers(self) -> list[Image]:
        return [] if self.widget.value is None else [self.widget.value]

    def value(self, scan: Layer | None) -> Any:
        if self.layers():
            return super().value(scan)
        if not self.folder.path():
            raise MedGPUError("Choose the folder that the scanner writes to, or open a run to replay.")
        return self.folder.path()

    def code(self, scan: Layer | None) -> Code:
        return super().code(scan) if self.layers() else repr(self.value(scan))


@dataclass
class Region(Mask):
    name: str = "region"
    label: str = "Region"
    tip: str = "A Labels layer. Each label's percent signal change is the feedback. It is read at Start."

    def native(self) -> QWidget:
        self.paint = button("Paint", "Make a Labels layer on the scan, and take up the brush.", lambda: None)
        self.paint.setFixedWidth(52)
        return row(self.widget.native, self.paint)

    def refresh(self) -> None:
        layers = [layer for layer in self._layers if isinstance(layer, Labels)]
        chosen = self.widget.value if self.widget.value in layers else None
        offer(self.widget, [("none", None), *((layer.name, layer) for layer in layers)], chosen)

    def value(self, scan: Layer | None) -> Any:
        return super().value(None)  # it may have been painted on another scan

    def code(self, scan: Layer | None) -> Code:
        return super().code(None)


def classifier() -> list[Field]:
    return [
        Text("classify", "Classify", "The conditions to tell apart in each volume.", "such as: faces, houses, rest"),
        Amount(
            "train_seconds", "Train for (s)", "The classifier learns from the start of this run.", "not on this run"
        ),
        Lines(
            "train_runs", "Train on", "Earlier runs to learn from, one on each line.", "no earlier run", IMAGE_FILES, 1
        ),
        Lines(
            "train_events",
            "Their events",
            "One line for all the earlier runs, or a line for each.",
            "as this run's",
            "Events (*.tsv *.csv *.txt *.xlsx *.xls *.ods)",
            1,
        ),
    ]


def more_options() -> list[Field]:
    return [
        repetition_time(),
        Index("n_volumes", "Volumes", "The session ends after this many.", "not known"),
        Text(
            "reference",
            "Reference",
            "Motion is corrected to this. With it and the TR, all is checked and trained before the scan begins.",
            "the first volume",
            IMAGE_FILES,
        ),
        Switch("motion", "Align", "Correct head motion. Untick it if the scanner has done so."),
        Amount(
            "motion_limit",
            "Alert at (mm)",
            "The framewise displacement above which a volume raises the alert: 0.5 for a human head.",
            "to suit the scan",
        ),
        head_radius(),
        Amount("fwhm", "FWHM (mm)", "The width of the smoothing: 6 for a human head.", "to suit the scan"),
        Choice(
            "noise_model",
            "Noise",
            "Only the prewhitened map's threshold holds its error rate.",
            {"prewhitened": "ar", "taken as white": "ols"},
        ),
        Choice("hrf", "Response", "The haemodynamic response.", {"SPM": "spm", "Glover": "glover", "none": "none"}),
        Amount("delay", "Delay (s)", "By how much the signal lags the events, for the baseline and the classifier."),
        Text(
            "series",
            "Series",
            "A DICOM series number, 'newest' for the run in the folder, or 'next' for one that has yet to begin.",
            "the current or next run",
        ),
        Text("pattern", "File names", "Such as vol_#_*.nii, where # counts the volumes.", "any"),
        Index("first", "First number", "The number of the file at time 0 of the events.", "0 or 1"),
        Amount("timeout", "End after (s)", "Once the scan has begun, so long without a volume ends the session."),
    ]
