"""Resample to match."""

import itertools

from napari.layers import Layer
from qtpy import QtWidgets

from napari_medgpu.plugin.layers.matching import add_copy, resampler
from napari_medgpu.plugin.panels.viewer.scene import Scene
from napari_medgpu.plugin.widgets.controls import button, keep_narrow
from napari_medgpu.plugin.widgets.jobs import Job, Jobs
from napari_medgpu.plugin.widgets.latest import explained
from napari_medgpu.plugin.widgets.report import Report

_RESAMPLE = "Resample to match"


class Match(QtWidgets.QWidget):
    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self._running: tuple[Job, Layer, Layer] | None = None
        self._offered: list[object] = []
        self.report = Report()
        self.moving, self.target = (keep_narrow(QtWidgets.QComboBox()) for _ in range(2))
        self._is_picked = False
        for box in (self.moving, self.target):
            box.activated.connect(self._pick)
        tip = "Show a copy of the layer on the other's grid. Analyses are better run on the original."
        self.run_button = button(_RESAMPLE, tip, self._pressed)
        rows = QtWidgets.QFormLayout(self)
        rows.setContentsMargins(0, 0, 0, 0)
        rows.setFieldGrowthPolicy(QtWidgets.QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        rows.addRow("Layer", self.moving)
        rows.addRow("On grid of", self.target)
        rows.addRow(self.run_button)
        rows.addRow(self.report)
        self.report.hide()
        self._jobs = Jobs(self, self._poll)

    @property
    def busy(self) -> bool:
        return self._running is not None

    def refresh(self) -> None:
        placed = self._scene.placed
        self.setVisible(len(placed) > 1)
        chosen = self._chosen()
        layers = list(placed)
        self._is_picked &= None not in chosen
        if not self._is_picked:
            by_size = sorted(layers, key=lambda layer: -placed[layer].scan.voxel_mm3)
            chosen = [*by_size[:1], *by_size[-1:]]
        self._offered = [layer.unique_id for layer in layers]
        names = [layer.name for layer in layers]
        for box, layer in itertools.zip_longest((self.moving, self.target), chosen):
            if names != [box.itemText(number) for number in range(box.count())]:  # or an open list would close
                box.clear()
                box.addItems(names)
            box.setCurrentIndex(layers.index(layer) if layer in layers else -1)

    def cancel(self) -> None:
        self._jobs.cancel()
        self._running = None
        self._jobs.stop()
        self.run_button.setText(_RESAMPLE)

    def _pick(self) -> None:
        self._is_picked = True

    def _chosen(self) -> list[Layer | None]:
        layers = {layer.unique_id: layer for layer in self._scene.placed}
        boxes = (self.moving, self.target)
        return [layers.get(self._offered[box.currentIndex()]) if box.currentIndex() >= 0 else None for box in boxes]

    def _pressed(self) -> None:
        self.report.hide()
        moving, target = self._chosen()
        if self.busy:
            self.cancel()
        elif moving is None or target is None or moving is target:
            self._fail("Choose two different layers.")
        else:
            self._running = self._jobs.launch(resampler(moving, self._scene.placed[target])), moving, target
            self.run_button.setText("Cancel")

    def _poll(self) -> None:
        if self._running is None:
            return
        job, layer, target = self._running
        if not self._scene.placed.keys() >= {layer, target}:
            self.cancel()
            return
        if not job.outcome.done():
            self.run_button.setText(f"Cancel ({job.fraction:.0%})")
            return
        self.cancel()
        try:
            add_copy(job.outcome.result(), layer, target, self._scene.viewer)
        except Exception as error:
            self._fail(explained(error))

    def _fail(self, message: str) -> None:
        self.report.fail(message)
        self.report.show()
