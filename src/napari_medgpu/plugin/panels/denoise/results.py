"""The denoising panel's page for a finished run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QComboBox, QFormLayout, QVBoxLayout, QWidget

from napari_medgpu.compute import ProgressCallback, to_host
from napari_medgpu.core.result import Result
from napari_medgpu.plugin.forms.panel import Start
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.roles import close_layers, role_of
from napari_medgpu.plugin.layers.tiles import SideBySide
from napari_medgpu.plugin.layers.to_layers import show_over
from napari_medgpu.plugin.panels.denoise import work
from napari_medgpu.plugin.widgets.controls import keep_narrow
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.voxel_plot import Curve, Voxel, VoxelPlot

_SCAN = "scan"
_NOISE_RANGE = 3  # standard deviations


@dataclass(frozen=True)
class _View:
    about: str
    maps: tuple[str, ...]
    """Several stand side by side."""
    make: Callable[[Mapping[str, Any], Result, ProgressCallback], Result] | None = None


_REMOVED = "What was removed should look like noise. If anatomy shows in it, lower the strength."
_VIEWS = {
    "the denoised scan": _View("", ("denoised",)),
    "the scan as it was": _View("", (_SCAN,)),
    "what was removed": _View(_REMOVED, ("removed",), work.removed),
    "all three, side by side": _View(_REMOVED, (_SCAN, "denoised", "removed"), work.removed),
    "2D, 3D and 4D, side by side": _View(
        "The run's settings, with more and more axes filtered together.",
        (_SCAN, "2D", "3D", "4D"),
        work.in_each_dimension,
    ),
    "a diffusion scan's noise map": _View("The standard deviation of the noise.", ("noise",), work.noise),
    "the strength of structure": _View(
        "The magnitude of the scan's structure tensor.", ("tensor_magnitude",), work.structure
    ),
    "the orientation of structure": _View(
        "The direction across edges: red for left-right, green for front-back and blue for head-foot.",
        ("tensor_orientation",),
        work.structure,
    ),
}


@dataclass(frozen=True)
class Run:
    scan: Layer
    placement: Placement
    arguments: Mapping[str, Any]
    result: Result


class Results(QWidget):
    """What is in view, and the voxel that was clicked. `start` runs the work for a view that has no layers yet."""

    def __init__(self, viewer: ViewerModel, start: Start) -> None:
        super().__init__()
        self._viewer = viewer
        self._start = start
        self._tiles = SideBySide(viewer)
        self.run: Run | None = None
        self._layers: list[Layer] = []
        self._shown = 0
        self._warnings: dict[object, tuple[str, ...]] = {}
        self.view = keep_narrow(QComboBox())
        self.about = Report()
        self.voxel = VoxelPlot(viewer, "denoised")
        self.figures = Report()
        self.view.addItems(list(_VIEWS))
        choice = QFormLayout()
        choice.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        choice.addRow("Show", self.view)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addWidget(self.figures)
        column.addLayout(choice)
        column.addWidget(self.about)
        column.addWidget(self.voxel)
        self.view.currentIndexChanged.connect(self._choose)

    def present(self, run: Run) -> None:
        self._tiles.end()
        self._shown = 0
        self.about.hide()
        close_layers(self._viewer, [layer for role, layer in self._ours().items() if role != "denoised"])
        self.run = run
        self._warnings = {}
        self._layers = show_over(run.result, self._viewer, run.placement, run.scan)
        self._layers[-1].visible = True
        self.voxel.setVisible(run.scan.ndim == 4)
        if run.scan.ndim == 4:
            self.voxel.watch(run.scan, partial(_explain, run))
        else:
            self.voxel.clear()

    def forget(self) -> None:
        self.run = None
        self._layers = []
        self.figures.tell("The scan was closed.")
        self.voxel.clear()

    def leave(self) -> None:
        """Go back to the first view, which has no tiles."""
        self.view.setCurrentIndex(0)

    def settle(self) -> None:
        """Name the view that is shown, since the work for another may have failed or been cancelled."""
        with QSignalBlocker(self.view):
            self.view.setCurrentIndex(self._shown)

    def _choose(self) -> None:
        if (run := self.run) is None:
            return
        view = _VIEWS[self.view.currentText()]
        has_layers = all(name in self._ours() for name in self._names(view, run) if name not in (_SCAN, "denoised"))
        if view.make is None or has_layers:
            self._show(view, run)
        else:
            self._start(
                partial(view.make, run.arguments, run.result), "Computing", [run.scan], partial(self._add, view, run)
            )

    def _add(self, view: _View, run: Run, made: Result) -> None:
        if len(view.maps) > 1:
            self._tiles.begin()
        self._warnings[view.make] = made.warnings
        self._layers += show_over(made, self._viewer, run.placement, run.scan, only=view.maps)
        show_as_noise(self._layers, run.result)
        self._show(view, run)

    def _show(self, view: _View, run: Run) -> None:
        names = self._names(view, run)
        layers = self._viewer.layers
        if "denoised" in names and "denoised" not in self._ours():
            self._layers += show_over(run.result, self._viewer, run.placement, run.scan)
        ours = self._ours()
        wanted = [run.scan if name == _SCAN else ours[name] for name in names]
        if len(wanted) > 1:
            self._tiles.show([[layer] for layer in wanted])
        else:
            self._tiles.end()
            for layer in {*ours.values(), *wanted}:
                layer.visible = layer in wanted
            if wanted[0] is not run.scan and layers.index(wanted[0]) < layers.index(run.scan):
                layers.move(layers.index(wanted[0]), layers.index(run.scan) + 1)
            layers.selection.active = wanted[0]
        self._shown = list(_VIEWS.values()).index(view)
        self.about.tell(view.about, warnings=self._warnings.get(view.make, ()))
        self.about.setVisible(bool(view.about))

    def _names(self, view: _View, run: Run) -> list[str]:
        counts = work.dimensions_of(run.arguments["image"])
        return [name for name in view.maps if not name[0].isdigit() or int(name[0]) in counts]

    def _ours(self) -> dict[str, Layer]:
        return {role: layer for layer in self._layers if layer in self._viewer.layers and (role := role_of(layer))}


def show_as_noise(layers: list[Layer], result: Result) -> None:
    """What was removed is grey, on a scale that does not follow the strength."""
    for layer in layers:
        if role_of(layer) == "removed":
            top = _NOISE_RANGE * result.summary["sigma"]
            is_even = top > 0 and not result.summary["noise"].startswith("Poisson")
            top = top if is_even else max(map(abs, layer.contrast_limits))
            layer.colormap = "gray"
            layer.contrast_limits_range = (-top, top)
            layer.contrast_limits = (-top, top)
            layer.colorbar.size = (10, 130)  # or its seven ticks overlap


def _explain(run: Run, voxel: Voxel) -> Curve:
    before, after = (
        to_host(volume.data[(slice(None), *voxel)]).astype(float)
        for volume in (run.arguments["image"], run.result["denoised"])
    )
    known = np.isfinite(before)
    if not known.any():
        return Curve(text="no values.")
    return Curve(after, text=f"what was removed has an SD of {(before[known] - after[known]).std():.3g}.")
