"""Looking through the result of a permutation test. Everything here comes from the `Result`, with no new run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import QSignalBlocker, Qt, Signal

from napari_medgpu.core.result import Result
from napari_medgpu.fmri.methods_text import methods_text
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.tables.saved import write_table
from napari_medgpu.plugin.layers.inference_layers import show_inference, show_level
from napari_medgpu.plugin.layers.inferences import KINDS, Inference, first_shown, inferences_in
from napari_medgpu.plugin.layers.peak_marker import go_to, unmark
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.widgets.cluster_list import ClusterList
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row
from napari_medgpu.plugin.widgets.histogram import NullHistogram
from napari_medgpu.plugin.widgets.latest import Latest, explained
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.stats.inference import ALPHA

if TYPE_CHECKING:
    from pandas import DataFrame

_LEVELS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2)


class Findings(QtWidgets.QWidget):
    """A choice of contrast, inference and level, with the null histogram and the cluster table that follow from it."""

    changed = Signal()
    """Another test or level is in view."""

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._viewer = viewer
        self._inferences: list[Inference] = []
        self._placement: Placement | None = None
        self._source: Layer | None = None
        self._layer: Layer | None = None

        self.contrast = keep_narrow(QtWidgets.QComboBox())
        self.kind = keep_narrow(QtWidgets.QComboBox())
        self.contrast.setToolTip("Each contrast is corrected over its voxels, but not for the other contrasts.")
        self.kind.setToolTip("Decide on one before you look: keeping the best of several raises the error rate.")
        self.slider = QtWidgets.QSlider(Qt.Orientation.Horizontal)
        self.slider.setRange(0, len(_LEVELS) - 1)
        self.slider.setPageStep(1)
        self.level = QtWidgets.QDoubleSpinBox()
        self.level.setDecimals(4)
        self.level.setRange(_LEVELS[0], _LEVELS[-1])
        self.level.setKeyboardTracking(False)
        self.level.setButtonSymbols(QtWidgets.QAbstractSpinBox.ButtonSymbols.NoButtons)
        self.level.setSingleStep(0.001)
        self.level.setToolTip("The family-wise error rate. Voxels are shown if their corrected p is at most this.")
        self.histogram = NullHistogram()
        self.outcome = Report()
        self.clusters = ClusterList()
        self.note = Report()
        self.export_button = button("Export table…", "Save these clusters as a TSV file.", self._ask_and_export)
        self.methods_button = button("Copy methods", "Copy a paragraph on this test, with citations.", self._copy)
        self._table = Latest(self)
        self._lay_out()

        self.contrast.currentIndexChanged.connect(self._show_choice)
        self.kind.currentIndexChanged.connect(self._show_choice)
        self.slider.valueChanged.connect(self._slide)
        self.level.valueChanged.connect(self._show_level)
        self.clusters.picked.connect(self._jump)
        self._table.answered.connect(self._show_table)
        self._table.failed.connect(self.outcome.fail)

    @property
    def busy(self) -> bool:
        return self._table.busy

    @property
    def inference(self) -> Inference:
        chosen = self.contrast.currentData(), self.kind.currentData()
        return next(item for item in self._inferences if (item.prefix, item.kind) == chosen)

    @property
    def layer(self) -> Layer | None:
        """That of the corrected map."""
        return self._layer if self._layer in self._viewer.layers else None

    @property
    def alpha(self) -> float:
        return round(self.level.value(), self.level.decimals())

    def present(self, result: Result, placement: Placement, source: Layer | None) -> None:
        """Start on a new result, with the view that `mg.show` gives."""
        self._inferences = inferences_in(result)
        self._placement = placement
        self._source = source
        first = first_shown(self._inferences)
        with QSignalBlocker(self.contrast), QSignalBlocker(self.kind), QSignalBlocker(self.level):
            _offer(self.contrast, {item.prefix: item.contrast for item in self._inferences}, first.prefix)
            _offer(self.kind, {item.kind: KINDS[item.kind] for item in self._inferences}, first.kind)
            self.level.setValue(ALPHA)
        self._show_choice()

    def export(self, path: Path) -> None:
        with self._errors_in_place():
            if (table := self.clusters.table) is None:
                table = self.inference.clusters(self.alpha)
            with writing(path) as stage:
                write_table(table, stage(path))
            self._say(f"Saved {path}.")

    def _lay_out(self) -> None:
        choices = QtWidgets.QFormLayout()
        choices.setFieldGrowthPolicy(QtWidgets.QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        choices.addRow("Contrast", self.contrast)
        choices.addRow("Inference", self.kind)
        choices.addRow("Corrected p ≤", row(self.slider, self.level))
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addLayout(choices)
        column.addWidget(self.histogram)
        column.addWidget(self.outcome)
        column.addWidget(self.clusters, stretch=1)
        column.addWidget(row(self.export_button, self.methods_button))
        column.addWidget(self.note)

    def _slide(self, step: int) -> None:
        self.level.setValue(_LEVELS[step])

    def _show_choice(self) -> None:
        self._layer = None
        self._show_level()

    def _show_level(self) -> None:
        if self._placement is None:
            return
        inference = self.inference
        alpha = self.alpha
        with QSignalBlocker(self.slider):
            self.slider.setValue(int(np.abs(np.log(np.array(_LEVELS) / alpha)).argmin()))
        self.clusters.fill(None)
        self._table.ask(lambda: inference.clusters(alpha))
        with self._errors_in_place():
            unmark(self._viewer)
            if self._layer is None or not show_level(self._layer, inference, alpha, self._viewer):
                self._layer = show_inference(inference, alpha, self._viewer, self._placement, self._source)[-1]
            self.histogram.draw(inference.maxima, inference.critical(alpha), inference.null_title)
            self.changed.emit()

    def _show_table(self, table: "DataFrame") -> None:
        self.clusters.fill(table)
        inference = self.inference
        found = f"Nothing is significant. The smallest p is {inference.least_p:.3g}."
        if len(table):
            voxels = _counted(int(table["voxels"].sum()), "voxel")
            found = f"{voxels} in {_counted(table['cluster'].nunique(), 'cluster')}; peaks in mm."
        floor = f"No p can be below {inference.p_floor:.2g} with these shuffles, so this level is out of reach."
        self.outcome.tell(found, warnings=[floor] if self.alpha < inference.p_floor else [])

    def _jump(self, peak_mm: tuple[float, float, float]) -> None:
        if self._layer not in self._viewer.layers and self._placement is not None:
            self._layer = show_inference(self.inference, self.alpha, self._viewer, self._placement, self._source)[-1]
        if self._layer is not None:
            go_to(peak_mm, self._layer, self._viewer)

    def _copy(self) -> None:
        with self._errors_in_place():
            inference = self.inference
            text = methods_text(inference.result, inference.prefix, inference.kind, self.alpha)
            if (clipboard := QtWidgets.QApplication.clipboard()) is not None:
                clipboard.setText(text)
                self._say("The methods paragraph is on the clipboard.")

    def _ask_and_export(self) -> None:
        if name := QtWidgets.QFileDialog.getSaveFileName(self, "Export the clusters", "clusters.tsv", "*.tsv")[0]:
            self.export(Path(name))

    def _say(self, text: str) -> None:
        self.note.tell(text)
        self.note.show()

    @contextmanager
    def _errors_in_place(self) -> Iterator[None]:
        self.note.hide()
        try:
            yield
        except Exception as error:
            self.note.fail(explained(error))
            self.note.show()


def _offer(box: QtWidgets.QComboBox, choices: dict[str, str], chosen: str) -> None:
    box.clear()
    for value, text in choices.items():
        box.addItem(text, value)
    box.setCurrentIndex(list(choices).index(chosen))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
