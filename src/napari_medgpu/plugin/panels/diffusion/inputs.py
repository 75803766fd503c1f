"""The inputs that only the diffusion panel has: the model, a mask that it can make, and an earlier fit."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QWidget

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.options import Option
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.pipeline.brain import brain_of
from napari_medgpu.plugin.forms.fields import (
    Amount,
    Choice,
    file_field,
    plain_option,
)
from napari_medgpu.plugin.forms.layer_fields import Mask, offer
from napari_medgpu.plugin.forms.script import Code, call_code
from napari_medgpu.plugin.panels.diffusion.fits import MODELS, Fit
from napari_medgpu.plugin.widgets.controls import button, column, row

_FILE = "file"


class ModelChoice(Choice):
    """A built-in model, or a Python file."""

    def _titles(self) -> dict[Any, str]:
        return {**MODELS, _FILE: "your own, from a .py file"}

    def native(self) -> QWidget:
        chooser = self.file.native()
        made = column(self.widget.native, chooser)
        chooser.hide()
        self.widget.changed.connect(lambda _: chooser.setVisible(self.is_file))
        return made

    def build(self, option: Option, viewer: ViewerModel) -> None:
        super().build(option, viewer)
        self.file = file_field("Model", self.tip, "model.py", "Python (*.py)", viewer)

    @property
    def is_file(self) -> bool:
        return bool(self.widget.value == _FILE)

    def set(self, value: Any) -> None:
        if value not in MODELS:
            self.file.set(value)
        super().set(value if value in MODELS else _FILE)

    def value(self, scan: Layer | None) -> str:
        if not self.is_file:
            return str(self.widget.value)
        if not (path := self.file.path()).lower().endswith(".py"):
            raise MedGPUError("Choose the .py file that defines your model.")
        return path


class SearchChoice(Choice):
    """No tick boxes, since for the tensor the default is neither search."""

    def _titles(self) -> dict[Any, str]:
        return {
            None: "automatic",
            "grid,lm": "grid, then Levenberg-Marquardt",
            "lm": "Levenberg-Marquardt",
            "grid": "grid",
            "none": "none: only sample",
        }

    def set(self, value: Any) -> None:
        super().set(None if value is None else ",".join(sorted(self.option.checked(value))) or "none")

    def chosen(self) -> tuple[str, ...] | None:
        text = self.widget.value
        return None if text is None else tuple(self.option.kind.from_text(self.label, text))


class BrainMask(Mask):
    def __init__(self, make: Callable[[], None]) -> None:
        super().__init__("mask")
        self.button = button("Make", "Find the brain in the mean b = 0 volume, as a layer that you can edit.", make)

    def native(self) -> QWidget:
        made = row(self.widget.native, self.button)
        self.button.setFixedWidth(self.button.fontMetrics().horizontalAdvance("Make") + 20)
        return made


class NoiseLevel(Mask):
    """A noise map among the layers, or else a number."""

    def build(self, option: Option, viewer: ViewerModel) -> None:
        super().build(option, viewer)
        self.number = Amount()
        self.number.build(plain_option(self.label, self.tip, "found"), viewer)
        self.number.native().setFixedWidth(56)
        self._words = {None: "one number"}
        self.widget.changed.connect(lambda _: self.number.native().setVisible(self.widget.value is None))

    def native(self) -> QWidget:
        return row(self.widget.native, self.number.native())

    def set(self, value: Any) -> None:
        super().set(value if isinstance(value, Layer) else None)
        self.number.set(None if isinstance(value, Layer) else value)

    def chosen(self) -> Any:
        return self.number.chosen() if self.widget.value is None else self.widget.value

    def value(self, scan: Layer | None) -> Any:
        return self.number.value(scan) if self.widget.value is None else super().value(scan)

    def code(self, scan: Layer | None) -> Code:
        return self.number.code(scan) if self.widget.value is None else super().code(scan)

    def exported(self) -> Any:
        return self.number.exported() if self.widget.value is None else self.widget.value


def find_brain(scan: Volume, bvals: np.ndarray | None, progress: ProgressCallback) -> Result:
    """A mask from the mean of the least weighted volumes or, without gradients, of all."""
    record = Record("brain mask")
    inside = brain_of(scan, bvals, progress, device="cpu")
    mask = Map(inside, "labels", "The brain", primary=True)
    return record.result(scan, [mask], device="cpu", settings={}, summary={"voxels": int(inside.data.sum())})


class EarlierFit(Choice):
    def offer(self, fits: Sequence[Fit]) -> None:
        chosen = self.widget.value if self.widget.value in fits else None
        offer(self.widget, [(self.when_empty, None), *((fit.title, fit) for fit in fits)], chosen)

    def set(self, value: Any) -> None:
        self.widget.native.setCurrentIndex(self.widget.choices.index(value))

    def value(self, scan: Layer | None) -> Any:
        return None if self.widget.value is None else self.widget.value.result

    def code(self, scan: Layer | None) -> Code:
        if (fit := self.widget.value) is None:
            return "None"
        return lambda: call_code("dmri.fit", fit.codes, positional=2).replace("\n", "\n    ")

    def exported(self) -> None:
        if self.widget.value is not None:
            raise MedGPUError("A batch cannot start from an earlier fit of this window. Choose the model's starts.")
