"""The subject test's pages besides its findings: a voxel's time course, and other tests of the same data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QCheckBox, QComboBox, QFormLayout, QVBoxLayout, QWidget

import napari_medgpu as mg
from napari_medgpu.compute import ProgressCallback, to_host
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.fmri.subject.time_course import time_course
from napari_medgpu.plugin.forms.panel import Start
from napari_medgpu.plugin.layers.inference_layers import show_beside
from napari_medgpu.plugin.layers.roles import close_layers
from napari_medgpu.plugin.layers.tiles import SideBySide
from napari_medgpu.plugin.widgets.controls import keep_narrow
from napari_medgpu.plugin.widgets.findings import Findings
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.voxel_plot import Abscissa, Curve, Voxel, VoxelPlot
from napari_medgpu.stats.reporting.inferences import KINDS, Inference, Parametric

_PARAMETRIC = {"Bonferroni": "bonferroni", "random fields": "rft", "FDR": "fdr"}
_STATISTICS = {"t": "linear model", "rcca": "restricted CCA"}
_ABOUT_PARAMETRIC = (
    "The parametric thresholds are voxelwise, and trust the noise model of a prewhitened fit. "
    "FDR does not hold the family-wise rate. Choose your test before you look."
)


class TimeCourse(QWidget):
    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self.voxel = VoxelPlot(viewer, "fitted")
        self.adjusted = QCheckBox("Leave out what is not in the contrast")
        self.voxel.plot.setFixedHeight(230)
        self.adjusted.setToolTip("Subtract the fit of the drift, the confounds and the other conditions.")
        self.adjusted.setChecked(True)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.voxel)
        column.addWidget(self.adjusted)

    def watch(self, layer: Layer, runs: Sequence[Volume], inference: Inference) -> None:
        self.voxel.watch(layer, partial(_explain, runs, inference, self.adjusted.isChecked()))


def _explain(runs: Sequence[Volume], inference: Inference, is_adjusted: bool, voxel: Voxel) -> Curve:
    result = inference.result
    if (table := time_course(runs, result, voxel, inference.prefix)) is None:
        return Curve(text="not tested.", measured=np.zeros(0), against=[Abscissa("time (s)", np.zeros(0))])
    measured, fitted = (
        table[name].to_numpy() for name in (("adjusted", "adjusted_fit") if is_adjusted else ("signal", "fit"))
    )
    value, p = (float(item.volume.data[voxel]) for item in (inference.statistic, inference.p))
    text = f"{inference.figure('statistic')}\xa0=\xa0{value:.3g}, corrected p\xa0=\xa0{p:.2g}."
    if fwhm := result.settings.get("added_fwhm", result.settings["fwhm"]):
        text += f" The signal is smoothed by a Gaussian of {fwhm:g}\xa0mm, and fitted by least squares."
    return Curve(fitted, [Abscissa("time (s)", table["time"].to_numpy())], text, measured=measured)


class Comparison(QWidget):
    """The test in view against the parametric corrections and the other statistic, at the same level."""

    def __init__(self, viewer: ViewerModel, start: Start) -> None:
        super().__init__()
        self._viewer = viewer
        self._start = start
        self._tiles = SideBySide(viewer)
        self._arguments: Mapping[str, Any] = {}
        self._needs: list[Layer] = []
        self.results: dict[str, Result] = {}
        """By their statistic. The run's own is first."""
        self._layers: list[Layer] = []
        self._shown = 0
        self.beside = keep_narrow(QComboBox())
        self.table = Report()
        self.note = Report()
        self.beside.setToolTip("The other statistic is computed when it is first chosen, with the run's settings.")
        choice = QFormLayout()
        choice.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        choice.addRow("Show beside it", self.beside)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addLayout(choice)
        column.addWidget(self.table)
        column.addWidget(self.note)
        self.beside.currentIndexChanged.connect(self._choose)

    def present(self, findings: Findings, arguments: Mapping[str, Any], needs: list[Layer]) -> None:
        self._findings = findings
        result = findings.inference.result
        own = result.settings["statistic"]
        self.results = {own: result}
        self._arguments = arguments
        self._needs = needs
        with QSignalBlocker(self.beside):
            self.beside.clear()
            self.beside.addItems(["nothing", _STATISTICS[self._other], *(_PARAMETRIC if own == "t" else ())])

    def leave(self) -> None:
        close_layers(self._viewer, self._layers)
        self._tiles.end()
        self._layers = []
        self._shown = 0
        self.settle()

    def forget(self) -> None:
        self.leave()
        self.results = {}
        self._arguments = {}
        self._needs = []

    def settle(self) -> None:
        """Name what is shown, since the other statistic's run may have failed or been cancelled."""
        with QSignalBlocker(self.beside):
            self.beside.setCurrentIndex(self._shown)

    def follow(self) -> None:
        """The contrast, the kind of inference or the level has changed."""
        if not self.results:
            return
        tests = self._tests()
        alpha = self._findings.alpha
        own = self._findings.inference
        figures = {name: _outcome(test, alpha) for name, test in tests.items()}
        warnings = [text for result in list(self.results.values())[1:] for text in result.warnings]
        status = f"{own.contrast}, at a corrected p of {alpha:g}. Permutation tests are {KINDS[own.kind]}."
        self.table.tell(status, figures, [text for text in warnings if text not in own.result.warnings])
        self.note.tell(_ABOUT_PARAMETRIC if "t" in self.results else "")
        if self._shown and (main := self._findings.layer) is not None:
            name = self.beside.itemText(self._shown)
            layers = self._viewer.layers
            under = [layer for layer in layers[: layers.index(main)] if layer.visible and isinstance(layer, Image)]
            beneath = [layer for layer in under if layer not in self._layers][-1:]
            self._tiles.begin()
            before = self._layers
            self._layers = show_beside(tests[name], alpha, name, main, beneath, self._viewer)
            if self._layers != before or not self._viewer.canvas.grid.enabled:
                self._tiles.show([[*beneath, main], self._layers])

    @property
    def _other(self) -> str:
        return "rcca" if next(iter(self.results)) == "t" else "t"

    def _tests(self) -> dict[str, Inference]:
        own = self._findings.inference
        tests = {_STATISTICS[name]: Inference(result, own.prefix, own.kind) for name, result in self.results.items()}
        if linear := self.results.get("t"):
            tests |= {name: Parametric(linear, own.prefix, "voxel", method) for name, method in _PARAMETRIC.items()}
        return tests

    def _choose(self, place: int) -> None:
        if not place:
            self.leave()
        elif self.beside.currentText() in self._tests():
            self._shown = place
            self.follow()
        else:
            other = {"statistic": self._other, "noise_model": "ols", "cluster_threshold": None}
            self._start(_test_with({**self._arguments, **other}), "Running", self._needs, self._add)

    def _add(self, result: Result) -> None:
        self.results[self._other] = result
        self._choose(self.beside.currentIndex())


def _test_with(arguments: Mapping[str, Any]) -> Callable[[ProgressCallback], Result]:
    return lambda progress: mg.fmri.subject_test(**arguments, progress=progress)


def _outcome(test: Inference, alpha: float) -> str:
    name = test.figure("statistic")
    if isinstance(test, Parametric) and f"{test.prefix}z" in test.result:
        name = "z"
    values = np.abs(to_host(test.result[test.prefix + name].data)[test.passes(alpha)])
    if not len(values):
        return "none"
    letter = {"correlation": "r"}.get(name, name)
    return f"{len(values):,}\xa0voxel{'s' * (len(values) > 1)}, {letter}\xa0≥\xa0{values.min():.3g}"
