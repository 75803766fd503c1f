"""Looking through the result of a permutation test. Everything here comes from the `Result`, with no new run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import QSignalBlocker, Qt, Signal

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.methods_text import methods_text
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.results.view import View
from napari_medgpu.io.tables.saved import write_table
from napari_medgpu.plugin.layers.findings_layers import FindingsLayers
from napari_medgpu.plugin.layers.listing import Listing
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.widgets.cluster_list import ClusterList
from napari_medgpu.plugin.widgets.controls import button, button_row, keep_narrow, row
from napari_medgpu.plugin.widgets.histogram import NullHistogram
from napari_medgpu.plugin.widgets.latest import Latest, explained
from napari_medgpu.plugin.widgets.naming import Naming
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.subject_values import SubjectValues
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.inferences import KINDS, Inference, first_shown, inferences_in

if TYPE_CHECKING:
    from pandas import DataFrame

_LEVELS = (0.0001, 0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.025, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2)


class Findings(QtWidgets.QWidget):
    """A choice of contrast, inference and level, with the null histogram and the cluster table that follow from it."""

    changed = Signal()
    """Another test or level is in view."""
    renamed = Signal(object)
    """With the result, whose clusters now have another atlas's names."""

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._inferences: list[Inference] = []
        self._layers = FindingsLayers(viewer)
        self._listing: Listing | None = None
        self._first_row: int | None = None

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
        self.naming = Naming(viewer, self)
        self.labels = QtWidgets.QCheckBox("Labels")
        self.labels.setToolTip("Show the clusters as a Labels layer, numbered as in the table.")
        self.values = SubjectValues()
        self.values_button = button("Export values…", "", self._ask_and_export_values)
        self.histogram = NullHistogram()
        self.outcome = Report()
        self.clusters = ClusterList()
        self.note = Report()
        self.export_button = button("Export table…", "Save this table as a TSV file.", self._ask_and_export)
        self.methods_button = button("Copy methods", "Copy a paragraph on this test, with citations.", self._copy)
        self._table = Latest(self)
        self._lay_out()

        self.contrast.currentIndexChanged.connect(self._show_contrast)
        self.kind.currentIndexChanged.connect(self._show_choice)
        self.slider.valueChanged.connect(self._slide)
        self.level.valueChanged.connect(self._show_choice)
        self.clusters.picked.connect(self._jump)
        self.labels.toggled.connect(self._show_labels)
        self.naming.named.connect(self._rename)
        self.naming.failed.connect(self._fail)
        self._table.answered.connect(self._show_table)
        self._table.failed.connect(self.outcome.fail)

    @property
    def busy(self) -> bool:
        return self._table.busy or self.naming.busy

    @property
    def inference(self) -> Inference:
        chosen = self.contrast.currentData(), self.kind.currentData()
        return next(item for item in self._inferences if (item.prefix, item.kind) == chosen)

    @property
    def layer(self) -> Layer | None:
        """That of the corrected map."""
        return self._layers.corrected

    @property
    def alpha(self) -> float:
        return round(self.level.value(), self.level.decimals())

    def present(self, result: Result, placement: Placement, source: Layer | None, view: View | None = None) -> None:
        """Start on a new result as `mg.show` does, or on a saved one with its `view`, whose layers are open."""
        self._inferences = inferences_in(result)
        wanted = view or View()
        first = first_shown(self._inferences, wanted.contrast, wanted.inference)
        self._layers.begin(result, placement, source)
        self._first_row = wanted.label
        kinds = {item.kind: KINDS[item.kind] if item.has_maps else "over the regions" for item in self._inferences}
        with QSignalBlocker(self.contrast), QSignalBlocker(self.kind), QSignalBlocker(self.level):
            _offer(self.contrast, {item.prefix: item.contrast for item in self._inferences}, first.prefix)
            _offer(self.kind, kinds, first.kind)
            self.level.setValue(wanted.level or result.settings.get("level", ALPHA))
        if view is not None:
            with QSignalBlocker(self.labels):
                self.labels.setChecked(view.shows_labels)
        for widget in (self._atlas_label, self._atlas_row):
            widget.setVisible(first.has_maps)
        self.values_button.setVisible(result.operator == "fmri.group_test")
        self._show_level(goes_to_peak=view is None)
        self.naming.present(result)

    def in_view(self, view: View) -> View:
        """Add this page's choices to the viewer's."""
        row = self.clusters.currentIndex().row()
        view = replace(view, contrast=self.inference.prefix, inference=self.inference.kind, level=self.alpha)
        return replace(view, map=None, label=None if row < 0 else row, shows_labels=self.labels.isChecked())

    def export(self, path: Path) -> None:
        with self._errors_in_place():
            self._write(self._present_listing().table, path)

    def export_values(self, path: Path) -> None:
        """Write each subject's mean in each cluster and value at each peak, with the design's variables."""
        with self._errors_in_place():
            if (listing := self._present_listing()).values is None:
                raise MedGPUError(listing.why_no_values)
            self._write(listing.values, path)

    def _present_listing(self) -> Listing:
        return self._listing or Listing.of(self.inference, self.alpha)

    def _write(self, table: "DataFrame", path: Path) -> None:
        with writing(path) as stage:
            write_table(table, stage(path))
        self._say(f"Saved {path}.")

    def _lay_out(self) -> None:
        atlas = self.naming.field.native()
        atlas.setSizePolicy(QtWidgets.QSizePolicy.Policy.Expanding, QtWidgets.QSizePolicy.Policy.Fixed)
        self._atlas_label = QtWidgets.QLabel("Atlas")
        self._atlas_row = row(atlas, self.labels)
        choices = QtWidgets.QFormLayout()
        choices.setFieldGrowthPolicy(QtWidgets.QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        choices.addRow("Contrast", self.contrast)
        choices.addRow("Inference", self.kind)
        choices.addRow("Corrected p ≤", row(self.slider, self.level))
        choices.addRow(self._atlas_label, self._atlas_row)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.setSpacing(4)
        column.addLayout(choices)
        column.addWidget(self.histogram, stretch=1)
        column.addWidget(self.outcome)
        column.addWidget(self.clusters, stretch=2)
        column.addWidget(self.values, stretch=1)
        column.addWidget(button_row(self.export_button, self.values_button, self.methods_button))
        column.addWidget(self.note)
        self.note.hide()

    def _slide(self, step: int) -> None:
        self.level.setValue(_LEVELS[step])

    def _show_contrast(self) -> None:
        self._show_level(goes_to_peak=True)

    def _show_choice(self) -> None:
        self._show_level()

    def _show_level(self, *, goes_to_peak: bool = False) -> None:
        if not self._inferences:
            return
        inference = self.inference
        alpha = self.alpha
        with QSignalBlocker(self.slider):
            self.slider.setValue(int(np.abs(np.log(np.array(_LEVELS) / alpha)).argmin()))
        self._list()
        with self._errors_in_place():
            if inference.has_maps:
                self._layers.show(inference, alpha, goes_to_peak=goes_to_peak)
            self.histogram.draw(inference.maxima, inference.critical(alpha), inference.null_title)
            self.changed.emit()

    def _list(self) -> None:
        self._listing = None
        self.clusters.fill(None)
        self._table.ask(partial(Listing.of, self.inference, self.alpha))

    def _rename(self, result: Result) -> None:
        warnings = [text for text in result.warnings if text not in self.inference.result.warnings]
        self._inferences = inferences_in(result)
        self._layers.follow(self.inference, self.alpha)
        self._list()
        self.note.warn(*warnings)
        self.renamed.emit(result)

    def _show_table(self, listing: Listing) -> None:
        self._listing = listing
        self.clusters.fill(listing.table, listing.atlas_names)
        least = listing.inference.p_floor
        floor = f"No p can be below {least:.2g} with these shuffles, so this level is out of reach."
        self.outcome.tell(listing.outcome, warnings=[floor] if self.alpha < least else [])
        self.values_button.setToolTip(listing.why_no_values or "Save each subject's values in these rows as TSV.")
        if len(listing.table):
            is_saved = self._first_row is not None and self._first_row < len(listing.table)
            number = self._first_row or 0 if is_saved else listing.row_at(self._layers.crosshair_mm)
            self.clusters.selectRow(number)
            self.values.present(listing, number)
        else:
            self.values.hide()
        self._first_row = None
        self._show_labels()

    def _show_labels(self) -> None:
        if self._listing is not None and self._listing.clusters is not None:
            self._layers.show_labels(self._listing.labels() if self.labels.isChecked() else None)

    def _jump(self, number: int) -> None:
        if (listing := self._listing) is not None:
            self.values.present(listing, number)
            if (peak_mm := listing.peak_mm(number)) is not None:
                self._layers.go_to(peak_mm, listing.inference, listing.alpha)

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

    def _ask_and_export_values(self) -> None:
        if name := QtWidgets.QFileDialog.getSaveFileName(self, "Export the values", "subject_values.tsv", "*.tsv")[0]:
            self.export_values(Path(name))

    def _fail(self, message: str) -> None:
        self.note.fail(message)
        self.note.show()

    def _say(self, text: str) -> None:
        self.note.tell(text)
        self.note.show()

    @contextmanager
    def _errors_in_place(self) -> Iterator[None]:
        self.note.hide()
        try:
            yield
        except Exception as error:
            self._fail(explained(error))


def _offer(box: QtWidgets.QComboBox, choices: dict[str, str], chosen: str) -> None:
    box.clear()
    for value, text in choices.items():
        box.addItem(text, value)
    box.setCurrentIndex(list(choices).index(chosen))
