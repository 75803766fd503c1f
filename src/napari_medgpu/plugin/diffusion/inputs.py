"""The inputs that only the diffusion panel has: the model, a mask that it can make, and an earlier fit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QWidget

from napari_medgpu.batch.brain import brain_of
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.dmri.layout import Layout
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.controls import button, column, row
from napari_medgpu.plugin.diffusion.fits import MODELS, Fit
from napari_medgpu.plugin.fields import Amount, Choice, Count, Field, Mask, Seed, Switch, Text, Ticks, offer
from napari_medgpu.plugin.script import Code, call_code
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume

_FILE = "file"


class ModelChoice(Choice):
    """A built-in model, or a Python file."""

    def __init__(self) -> None:
        choices = {title: name for name, title in MODELS.items()} | {"your own, from a .py file": _FILE}
        super().__init__("model", "Model", "Kurtosis and NODDI need two or more shells.", choices)
        self.file = Text("", "Model", "It is run as Python, so choose only a file that you trust.", "model.py")
        self.file.files = "Python (*.py)"

    def native(self) -> QWidget:
        chooser = self.file.native()
        made = column(self.widget.native, chooser)
        chooser.hide()
        self.widget.changed.connect(lambda _: chooser.setVisible(self.is_file))
        return made

    def build(self, default: Any, viewer: ViewerModel) -> None:
        super().build(default, viewer)
        self.file.build(None, viewer)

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


class Shells(Text):
    """Empty stands for "auto"."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        return super()._make(None, viewer)

    def set(self, value: Any) -> None:
        super().set(", ".join(map(str, value)) if isinstance(value, list | tuple) else value != "auto" and value)

    def value(self, scan: Layer | None) -> Any:
        return super().value(scan) or "auto"


class BrainMask(Mask):
    def __init__(self, make: Callable[[], None]) -> None:
        super().__init__()
        self.button = button("Make", "Find the brain in the mean b = 0 volume, as a layer that you can edit.", make)

    def native(self) -> QWidget:
        made = row(self.widget.native, self.button)
        self.button.setFixedWidth(self.button.fontMetrics().horizontalAdvance("Make") + 20)
        return made


def find_brain(scan: Volume, bvals: np.ndarray | None, progress: ProgressCallback) -> Result:
    """A mask from the mean of the least weighted volumes or, without gradients, of all."""
    record = Record("brain mask")
    inside = brain_of(scan, bvals, progress)
    mask = Map(inside, "labels", "The brain", primary=True)
    return record.result(scan, [mask], device="cpu", settings={}, summary={"voxels": int(inside.data.sum())})


@dataclass
class EarlierFit(Choice):
    def offer(self, fits: Sequence[Fit]) -> None:
        chosen = self.widget.value if self.widget.value in fits else None
        offer(self.widget, [*self.choices.items(), *((fit.title, fit) for fit in fits)], chosen)

    def set(self, value: Any) -> None:
        self.widget.native.setCurrentIndex(self.widget.choices.index(value))

    def value(self, scan: Layer | None) -> Any:
        return None if self.widget.value is None else self.widget.value.result

    def code(self, scan: Layer | None) -> Code:
        if (fit := self.widget.value) is None:
            return "None"
        return lambda: call_code("dmri.fit", fit.codes, positional=2).replace("\n", "\n    ")


def options() -> list[Field]:
    presets = {"in vivo": "in-vivo", "ex vivo": "ex-vivo"}
    samplers = {"best fit": None, "posterior, by MCMC": "mcmc"}
    return [
        Shells(
            "shells",
            "Shells",
            "The b-values to fit, such as 1000, 2000 or 0-1500, or all. By default the tensor takes those up to 1500, "
            "kurtosis those up to 3000, and other models all.",
            "where the model holds",
        ),
        Choice("sticks", "Sticks", "How many fibre directions a voxel may have.", {"1": 1, "2": 2, "3": 3}),
        Choice(
            "gamma",
            "Gamma",
            "Gives the diffusivity a gamma distribution. Without it, several shells give false sticks.",
            {"for several shells": None, "yes": True, "no": False},
        ),
        Choice("preset", "Tissue", "Sets the diffusivities. Ex vivo also fits water that does not move.", presets),
        Choice("sampler", "Estimate", "MCMC gives each map's uncertainty too, and takes far longer.", samplers),
        Choice(
            "noise",
            "Noise",
            "A nonlinear fit allows once for the noise floor, as the scan's history and values show it. Rician does "
            "so for the tensor too. Gaussian is plain least squares.",
            {"as the scan shows": "auto", "Gaussian": "gaussian", "Rician": "rician"},
        ),
    ]


def more_options() -> list[Field]:
    return [
        Text("drop", "Drop", "Volumes to leave out, counting from 0, such as 3, 7, 10-12.", "no volume"),
        Choice(
            "b_scaling",
            "Vector lengths",
            "Some scanners hold the weighting in them: a b-value is then multiplied by the squared length.",
            {"as the signal shows": None, "scale the b-values": True, "are ignored": False},
        ),
        Switch("match_gains", "Match gains", "Brings series that were joined at different gains to one scale."),
        Amount(
            "sigma",
            "Sigma",
            "For a scan that was denoised and kept its noise floor: the noise's standard deviation before.",
            when_empty="found in the scan",
        ),
        Switch("force", "Force", "Fits a model even if the protocol cannot determine it at the scan's noise."),
        Count("burn_in", "Burn-in", "MCMC's first sweeps, which are discarded.", least=0, step=250),
        Count("length", "Length", "The sweeps that follow the burn-in.", step=250),
        Count("thin", "Thinning", "One sample is kept in this many sweeps.", step=5),
        Seed(),
        Choice(
            "search",
            "Search",
            "How the best fit is found. Only parameters that have a grid are searched on one.",
            {"the model's own": None, "Levenberg-Marquardt": "lm", "grid": "grid"},
        ),
        Ticks(
            "keep",
            "Keep",
            "Large 4D maps, to save or export. Clicking a voxel needs neither. Only MCMC has samples.",
            {"samples": "samples", "predicted": "predicted"},
        ),
    ]


def idle_options(model: str, sampler: str | None, layout: Layout | None) -> set[str]:
    """The options that have no effect on this fit. `layout` is None while the model is being read."""
    is_linear = model == "kurtosis"
    applies = {
        ("sticks", "gamma"): model == "ball-sticks",
        ("preset",): model in ("noddi", "noddi-bingham"),
        ("constants",): model == _FILE,
        ("fixed", "bounds", "start", "search", "noise", "sigma", "sampler"): not is_linear,
        ("force",): model in ("noddi", "noddi-bingham", _FILE),
        ("burn_in", "length", "thin", "priors", "seed"): sampler is not None and not is_linear,
        ("gradients", "shells", "b_scaling"): layout is None or layout.uses_b or layout.uses_gradient,
        ("match_gains",): layout is None or bool(layout.axes),
    }
    return {name for names, is_used in applies.items() if not is_used for name in names}
