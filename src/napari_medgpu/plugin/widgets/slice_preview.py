"""An operator's result for the slice in view, kept up to date while the slider moves and the settings change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy import QtWidgets
from qtpy.QtCore import Signal

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.roles import close_layers
from napari_medgpu.plugin.layers.to_layers import show_over
from napari_medgpu.plugin.widgets.jobs import WAITING, Job, Jobs
from napari_medgpu.plugin.widgets.latest import explained
from napari_medgpu.plugin.widgets.report import Report

_POLL_MS = 150
_FIRST = "Previewing… The first time compiles the code."


@dataclass(frozen=True)
class Slice:
    """One slice of a scan, in the voxel order of its `Volume`."""

    grid_shape: tuple[int, ...]
    axis: int | None
    """Of the grid. None stands for an image that is a single slice."""
    index: int = 0
    frame: int = 0

    def region(self, margin: int = 0) -> tuple[slice, ...]:
        """Indexes the grid: this slice, and `margin` more on either side."""
        near = slice(max(self.index - margin, 0), self.index + margin + 1)
        return tuple(near if axis == self.axis else slice(None) for axis in range(len(self.grid_shape)))

    def mask(self, inside: np.ndarray | None = None) -> np.ndarray:
        """The voxels of the grid that are in this slice, and also `inside` if that is given."""
        mask = np.zeros(self.grid_shape, bool)
        mask[self.region()] = True if inside is None else inside[self.region()]
        if not mask.any():
            raise MedGPUError("The mask has no voxel in this slice. Move to another slice.")
        return mask


def slice_in_view(layer: Layer, viewer: ViewerModel) -> Slice:
    space.turn_to(viewer, layer)  # a preview is of one of its own slices
    volume, placement = locate(layer)
    if (spatial := len(placement.axes)) == 2:
        return Slice(volume.grid_shape, None)
    across = [axis for axis in range(spatial) if viewer.dims.ndim - spatial + axis not in viewer.dims.displayed]
    if len(across) != 1:
        raise MedGPUError("No single slice is in view. Switch napari to a 2D view of two spatial axes.")
    index = np.rint(layer.world_to_data(viewer.dims.point)[-spatial:]).astype(int).tolist()
    if not 0 <= index[across[0]] < placement.geometry.shape[across[0]]:
        raise MedGPUError(f"The slice in view is outside {layer.name}. Move the slider.")
    axis = placement.axes[across[0]]
    frame = np.clip(np.rint(layer.world_to_data(viewer.dims.point)[0]), 0, volume.n_frames - 1)
    return Slice(volume.grid_shape, axis, placement.voxel_at(index)[axis], int(frame))


class SlicePreview(QtWidgets.QWidget):
    """A switch and its status line.

    Parameters
    ----------
    scan
        Gives the layer to preview.
    prepare
        Reads the panel's inputs, and gives the background work for a slice of that layer. The work's maps lie on the
        scan's whole grid.
    inputs
        A change of any control within these widgets renews the preview.
    figures
        What to list about a result.
    """

    shown = Signal()

    def __init__(
        self,
        viewer: ViewerModel,
        scan: Callable[[], Layer],
        prepare: Callable[[Layer, Slice], Callable[[ProgressCallback], Result]],
        inputs: list[QtWidgets.QWidget],
        figures: Callable[[Result], Mapping[str, Any]] = lambda result: {},
    ) -> None:
        super().__init__()
        self._viewer = viewer
        self._scan = scan
        self._prepare = prepare
        self._figures = figures
        self.inputs = inputs
        self.follows_frames = False
        self.result: Result | None = None
        self.layers: list[Layer] = []
        self._running: tuple[Job, Layer] | None = None
        self._seen: object = None
        self._is_due = False
        self.switch = QtWidgets.QCheckBox("Preview the slice in view")
        self.report = Report()
        self.switch.setToolTip("Computes only this slice, and again whenever the slice or a setting changes.")
        self.switch.toggled.connect(self._switch)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.switch)
        column.addWidget(self.report)
        self.report.hide()
        self._jobs = Jobs(self, self._poll, _POLL_MS)

    @property
    def busy(self) -> bool:
        return self.switch.isChecked() and (self._is_due or self._running is not None or self._seen != self._state())

    def renew(self) -> None:
        """For a change that no control shows."""
        self._seen = None

    def stop(self) -> None:
        """Switch off, and take the preview's layers away."""
        self.switch.setChecked(False)

    def _switch(self, on: bool) -> None:
        self.report.setVisible(on)
        self.renew()
        if on:
            self.report.tell("Previewing…")
            self._jobs.start()
        else:
            self._jobs.stop()
            self._abandon()
            self._replace_layers([])

    def _state(self) -> object:
        dims = self._viewer.dims
        controls = [child for widget in self.inputs for child in widget.findChildren(QtWidgets.QWidget)]
        first = dims.ndim - 3 - self.follows_frames
        place = [point for axis, point in enumerate(dims.point) if axis >= first and axis not in dims.displayed]
        return place, dims.displayed, [value for child in controls if (value := _value_of(child)) is not None]

    def _poll(self) -> None:
        if (state := self._state()) != self._seen:  # work begins once nothing has changed for one turn
            self._seen = state
            self._is_due = True
            self._abandon()
            return
        try:
            if self._is_due:
                self._is_due = False
                layer = self._scan()
                self._running = self._jobs.launch(self._prepare(layer, slice_in_view(layer, self._viewer))), layer
            elif self._running is not None:
                self._follow(*self._running)
        except Exception as error:  # an earlier preview must not pass for that of these settings
            self._running = None
            self._replace_layers([])
            self.report.fail(explained(error))

    def _follow(self, job: Job, layer: Layer) -> None:
        if not job.outcome.done():
            doing = job.remark or (f"Previewing… {job.fraction:.0%}" if job.fraction or self.result else _FIRST)
            self.report.tell(doing if job.started else WAITING, self.result and self._figures(self.result))
            return
        self._running = None
        result = job.outcome.result()
        preview = replace(result, source=f"{result.source} preview")
        self._replace_layers(show_over(preview, self._viewer, locate(layer)[1], layer, only=list(preview)))
        self.result = result
        status = f"This slice took {result.seconds:.2f} s on {result.device}."
        self.report.tell(status, self._figures(result), result.warnings)
        self.shown.emit()

    def _abandon(self) -> None:
        self._jobs.cancel()
        self._running = None

    def _replace_layers(self, layers: list[Layer]) -> None:
        earlier = self.layers
        self.layers = layers
        self.result = None
        close_layers(self._viewer, [layer for layer in earlier if layer not in layers])


def _value_of(control: Any) -> object:
    if isinstance(control, QtWidgets.QComboBox):
        return control.currentText()
    if isinstance(control, QtWidgets.QCheckBox):
        return control.isChecked()
    if isinstance(control, QtWidgets.QTextEdit):
        return control.toPlainText()
    return control.text() if isinstance(control, QtWidgets.QLineEdit) else None
