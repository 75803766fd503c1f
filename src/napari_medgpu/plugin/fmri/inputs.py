"""The subject test's inputs."""

import os
import re
from dataclasses import dataclass
from typing import Any

from napari.layers import Image, Layer
from qtpy.QtWidgets import QCheckBox, QFileDialog, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.controls import column
from napari_medgpu.plugin.fields import Amount, Choice, Field, Lines, Mask, Seed, Switch, Text
from napari_medgpu.plugin.fmri.history import MOTION_KEY, motion_of
from napari_medgpu.plugin.inference_panel import cluster_options
from napari_medgpu.plugin.maps_field import IMAGE_FILES, Maps, in_order
from napari_medgpu.plugin.script import Code, list_code


class _ForEachRun(Lines):
    """With several runs, a line for each."""

    runs: Maps

    def _browse(self) -> None:
        names = QFileDialog.getOpenFileNames(self.widget.native, self.label, "", f"{self.files};;All files (*)")[0]
        if names:
            self.take(names)

    def take(self, names: list[str]) -> None:
        """As many files as there are runs are dealt out to them. Any other number make up the next run's line."""
        paths, count = [str(path) for path in in_order(names)], self.runs.count()
        earlier = [line for line in self.widget.value.splitlines() if line.strip()]
        self.set(paths if count in (1, len(paths)) else [*(earlier if len(earlier) < count else ()), "; ".join(paths)])


class Events(_ForEachRun):
    def __init__(self, runs: Maps) -> None:
        super().__init__(
            "events",
            "Events",
            "A BIDS events file; FSL's three-column files, as NAME=FILE; or a cycle of blocks in seconds. "
            "Several runs take one line for all or a line each, with semicolons between a run's files.",
            "a file, or: rest 20, task 20",
            files="Events (*.tsv *.csv *.txt *.xlsx *.xls *.ods)",
        )
        self.runs = runs

    def value(self, scan: Layer | None) -> Any:
        lines = [self._sources(line.strip()) for line in self.widget.value.splitlines() if line.strip()]
        if len(lines) != 1:
            return lines or None
        # A list has an item for each run, so one run's several files must be said to serve them all.
        return lines * self.runs.count() if isinstance(lines[0], list) and self.runs.count() > 1 else lines[0]

    def _sources(self, line: str) -> Any:
        parts = [line] if _is_file(line) else [part.strip() for part in line.split(";") if part.strip()]
        named = [("", part) if _is_file(part) or "=" not in part else part.split("=", 1) for part in parts]
        if not any(_is_file(text) or any(mark in text for mark in "/\\") for _, text in named):
            return line
        sources = [{name.strip(): self._read(text)} if name else self._read(text) for name, text in named]
        return sources if len(sources) > 1 else sources[0]


class Confounds(_ForEachRun):
    """Files, or the motion tables that the runs have from their preprocessing."""

    def __init__(self, runs: Maps) -> None:
        super().__init__(
            "confounds",
            "Confounds",
            "A table of nuisance regressors, such as motion.tsv or fMRIPrep's; with several runs, one on each line.",
            "none",
            files="Confounds (*.tsv *.csv *.txt *.par *.1D *.xlsx *.xls *.ods)",
        )
        self.runs, self.motion = runs, QCheckBox("the run's head motion")
        self.motion.setToolTip("The six parameters that were found when the run was corrected in this window.")

    def native(self) -> QWidget:
        self._files = super().native()
        self.motion.toggled.connect(self._files.setHidden)
        return column(self.motion, self._files)

    def refresh(self) -> None:
        layers = self.runs.open_layers()
        has_motion = bool(layers) and all(motion_of(layer) is not None for layer in layers)
        self.motion.setVisible(has_motion or self.motion.isChecked())  # a tick that cannot be met is refused at Run

    def set(self, value: Any) -> None:
        self.motion.setChecked(value == "motion")
        super().set(None if value == "motion" else value)
        self.refresh()

    def value(self, scan: Layer | None) -> Any:
        return [motion_of(layer) for layer in self._corrected()] if self.motion.isChecked() else super().value(scan)

    def code(self, scan: Layer | None) -> Code:
        if not self.motion.isChecked():
            return super().code(scan)
        return list_code(f"viewer.layers[{layer.name!r}].metadata[{MOTION_KEY!r}]" for layer in self._corrected())

    def _corrected(self) -> list[Image]:
        layers = self.runs.layers()
        if not layers or any(motion_of(layer) is None for layer in layers):
            raise MedGPUError("Not every run was corrected for motion in this window. Untick motion, or correct them.")
        return layers


@dataclass
class BrainOrMask(Mask):
    def _words(self) -> dict[str, Any]:
        return {"none: all voxels": None, "find the brain": "auto"}


@dataclass
class TestedVoxels(Mask):
    tip: str = "The brain is found in the run's mean. Or choose a layer: only voxels where it is not 0 are tested."

    def set(self, value: Any) -> None:
        super().set(None if isinstance(value, str) and value == "auto" else value)

    def _words(self) -> dict[str, Any]:
        return {"find the brain": None, "none: all voxels": "all"}


class Reference(Text):
    """A volume's number, or the file of another image."""

    def __init__(self) -> None:
        super().__init__(
            "reference",
            "Reference",
            "The volume to align with, counted from 0. Or an image on the same grid, such as the first run.",
            "the middle volume",
            files=IMAGE_FILES,
        )

    def set(self, value: Any) -> None:
        super().set(None if value is None else str(value))

    def value(self, scan: Layer | None) -> int | str | None:
        text = self.widget.value.strip()
        if re.fullmatch(r"[0-9]{1,9}", text):
            return int(text)
        if text and not _is_file(text):
            raise MedGPUError(f"Reference must be a volume's number from 0, or an image file, not {text!r}.")
        return self.path() or None


class Columns(Text):
    def set(self, value: Any) -> None:
        super().set(", ".join(value) if isinstance(value, list | tuple) else value)

    def value(self, scan: Layer | None) -> Any:
        return [name.strip() for name in self.widget.value.split(",") if name.strip()] or None


def more_options() -> list[Field]:
    return [
        Choice("hrf", "Response", "The haemodynamic response.", {"SPM": "spm", "Glover": "glover", "none": "none"}),
        Switch("derivative", "Derivative", "Give each condition a second column, which takes up shifts in time."),
        Choice(
            "drift",
            "Drift",
            "The slow change that is removed from each run.",
            {"cubic": "cubic", "cosines": "cosine", "none": "none"},
        ),
        Amount("high_pass", "Up to (Hz)", "The highest frequency of the cosines."),
        Columns(
            "confound_columns",
            "Columns",
            "Which confounds to use, such as: trans_*, rot_*, csf",
            "motion, or else all",
        ),
        Choice(
            "noise_model",
            "Fit by",
            "The permutation test allows for autocorrelation with either.",
            {"least squares": "ols", "AR(1) prewhitening": "ar"},
        ),
        Choice(
            "null_model",
            "Noise",
            "The autoregressive model of the permutations. AR(4) is not valid at a short TR.",
            {"order by the TR": "adaptive", "AR(4)": "ar4"},
        ),
        Choice(
            "scaling",
            "Effects in",
            "For percent, the runs are first brought to one gain.",
            {"percent": "percent", "the data's units": "none"},
        ),
        Switch(
            "as_is",
            "As it is",
            "Take no account of earlier smoothing, filtering or cleaning, or of outliers. P may then be too small.",
        ),
        Choice("basis", "CCA filters", "Those of restricted CCA.", {"4 within each slice": "2d", "7 in space": "3d"}),
        Text(
            "design",
            "Design",
            "A ready design matrix with its own drift, in place of the events.",
            "from the events",
            files="Designs (*.tsv *.csv *.txt *.mat *.xlsx *.xls *.ods)",
        ),
        *cluster_options(),
        Seed(),
    ]


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text.strip()))  # noqa: PTH111, PTH113
