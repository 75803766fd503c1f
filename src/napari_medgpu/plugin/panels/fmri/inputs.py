"""The fields that take a line for each run."""

from typing import Any

from napari.layers import Image, Layer
from qtpy.QtWidgets import QCheckBox, QFileDialog, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.options import MOTION
from napari_medgpu.plugin.forms.fields import Lines, is_file
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.maps_field import Maps, in_order
from napari_medgpu.plugin.forms.script import Code, list_code
from napari_medgpu.plugin.layers.run_history import MOTION_KEY, motion_of
from napari_medgpu.plugin.widgets.controls import column


class _ForEachRun(Lines):
    """With several runs, a line for each."""

    def __init__(self, name: str, runs: Scan) -> None:
        super().__init__(name)
        self.runs = runs

    def exported(self) -> Any:
        value = self.value(None)
        return value[0] if self.runs.count() > 1 and isinstance(value, list) else value

    def _browse(self) -> None:
        names = QFileDialog.getOpenFileNames(self.widget.native, self.label, "", f"{self.files};;All files (*)")[0]
        if names:
            self.take(names)

    def take(self, names: list[str]) -> None:
        """As many files as there are runs are dealt out to them. Any other number make up the next run's line."""
        paths = [str(path) for path in in_order(names)]
        count = self.runs.count()
        earlier = [line for line in self.widget.value.splitlines() if line.strip()]
        self.set(paths if count in (1, len(paths)) else [*(earlier if len(earlier) < count else ()), "; ".join(paths)])


class Events(_ForEachRun):
    """Semicolons part the files of one run."""

    def value(self, scan: Layer | None) -> Any:
        lines = [self._sources(line.strip()) for line in self.widget.value.splitlines() if line.strip()]
        if len(lines) != 1:
            return lines or None
        # A list has an item for each run, so one run's several files must be said to serve them all.
        return lines * self.runs.count() if isinstance(lines[0], list) and self.runs.count() > 1 else lines[0]

    def _sources(self, line: str) -> Any:
        parts = [line] if is_file(line) else [part.strip() for part in line.split(";") if part.strip()]
        named = [("", part) if is_file(part) or "=" not in part else part.split("=", 1) for part in parts]
        if not any(is_file(text) or any(mark in text for mark in "/\\") for _, text in named):
            return line
        sources = [{name.strip(): self._read(text)} if name else self._read(text) for name, text in named]
        return sources if len(sources) > 1 else sources[0]


class Confounds(_ForEachRun):
    """Files, or the motion tables that the runs have from their preprocessing."""

    runs: Maps

    def __init__(self, runs: Maps) -> None:
        super().__init__("confounds", runs)
        self.motion = QCheckBox("the run's head motion")
        self.motion.setToolTip("The six parameters that were found when the run was corrected in this window.")

    def native(self) -> QWidget:
        self._files = super().native()
        self.motion.toggled.connect(self._files.setHidden)
        self.motion.toggled.connect(self.widget.changed.emit)
        return column(self.motion, self._files)

    def refresh(self) -> None:
        layers = self.runs.open_layers()
        has_motion = bool(layers) and all(motion_of(layer) is not None for layer in layers)
        self.motion.setVisible(has_motion or self.motion.isChecked())  # a tick that cannot be met is refused at Run

    def set(self, value: Any) -> None:
        self.motion.setChecked(value == MOTION)
        super().set(None if value == MOTION else value)
        self.refresh()

    def value(self, scan: Layer | None) -> Any:
        return [motion_of(layer) for layer in self._corrected()] if self.motion.isChecked() else super().value(scan)

    def code(self, scan: Layer | None) -> Code:
        if not self.motion.isChecked():
            return super().code(scan)
        return list_code(f"viewer.layers[{layer.name!r}].metadata[{MOTION_KEY!r}]" for layer in self._corrected())

    def chosen(self) -> Any:
        return MOTION if self.motion.isChecked() else super().chosen()

    def exported(self) -> Any:
        return MOTION if self.motion.isChecked() else super().exported()

    def _corrected(self) -> list[Image]:
        layers = self.runs.layers()
        if not layers or any(motion_of(layer) is None for layer in layers):
            raise MedGPUError("Not every run was corrected for motion in this window. Untick motion, or correct them.")
        return layers
