"""The page on which a registration is judged, and applied to other layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QCheckBox, QComboBox, QFormLayout, QWidget

import napari_medgpu as mg
from napari_medgpu.core.operator import declaration_of
from napari_medgpu.core.result import Result
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.plugin.forms.fields import plain_option
from napari_medgpu.plugin.forms.panel import Start
from napari_medgpu.plugin.layers.from_layers import from_layer
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.roles import put
from napari_medgpu.plugin.panels.register import pictures
from napari_medgpu.plugin.panels.register.inputs import ImageOrLabels, unmoved
from napari_medgpu.plugin.panels.register.plain import show_transformed
from napari_medgpu.plugin.widgets.controls import button, keep_narrow
from napari_medgpu.plugin.widgets.report import Report

VIEWS = {
    "edges": "With the fixed image's edges",
    "chequerboard": "As a chequerboard",
    "flick": "By flicking",
    "alone": "Alone",
}
_FLICK_MS = 500
_ANALYSIS = ("register", "comparison")


@dataclass(frozen=True)
class Shown:
    """A registration and its layers."""

    transform: Transform
    placement: Placement
    aligned: Layer
    fixed: Layer
    grid: Layer
    device: str


class CheckPage(QWidget):
    def __init__(self, viewer: ViewerModel, start: Start, guard: Callable[[Callable[[], None]], None]) -> None:
        """`guard` runs an action unless the panel is busy, and shows its errors."""
        super().__init__()
        self._viewer = viewer
        self._start = start
        self._shown: Shown | None = None
        self._pictures: dict[str, Layer] = {}
        self._timer = QTimer(self)
        self._timer.setInterval(_FLICK_MS)
        self._timer.timeout.connect(self.flick)

        self.view = keep_narrow(QComboBox())
        for name, title in VIEWS.items():
            self.view.addItem(title, name)
        self.view.setToolTip("How to compare the aligned image with the fixed one.")
        self.view.currentIndexChanged.connect(self._show_view)
        self.grid = QCheckBox("Draw the warp as a grid")
        self.grid.setToolTip(
            "A square grid on the moving image, as it lies now. A warp is drawn without its affine part."
        )
        self.grid.toggled.connect(self._show_view)
        self.other = ImageOrLabels()
        self.other.build(plain_option("Apply to", "A layer in the space of the moving image."), viewer)
        self.backwards = QCheckBox("From fixed to moving")
        self.backwards.setToolTip("Use the inverse, as to bring an atlas onto the scan.")
        self.apply_button = button("Apply", "Carry the layer through the transform.", lambda: guard(self._apply))
        self.notes = Report()

        form = QFormLayout(self)
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow("Show", self.view)
        form.addRow("", self.grid)
        form.addRow("Apply to", self.other.native())
        for widget in (self.backwards, self.apply_button):
            form.addRow("", widget)
        form.addRow(self.notes)

    def present(self, shown: Shown, made: dict[str, Volume]) -> None:
        """Take over a new registration, with its `comparisons`."""
        self._shown = shown
        layers = {}
        for name, volume in made.items():
            layers[name] = pictures.picture_layer(volume, shown.placement, is_edges=name == "edges")
            layers[name].settings["visible"] = False
        self._pictures = dict(zip(layers, put(self._viewer, _ANALYSIS, layers), strict=True))
        stack = self._viewer.layers
        for layer in (shown.aligned, *self._pictures.values(), shown.grid):
            stack.move(stack.index(layer), len(stack))
        stack.selection.active = shown.aligned
        self.notes.warn("")
        self._show_view()

    def choose_view(self, name: str) -> None:
        self.view.setCurrentIndex(list(VIEWS).index(name))

    def flick(self) -> None:
        if self._shown is not None:
            self._shown.aligned.visible = not self._shown.aligned.visible

    def hideEvent(self, event: Any) -> None:
        if self._timer.isActive():
            self.choose_view("alone")
        super().hideEvent(event)

    def _show_view(self) -> None:
        if (shown := self._shown) is None:
            return
        view = self.view.currentData()
        self._timer.stop()
        shown.fixed.visible = shown.aligned.visible = True
        shown.grid.visible = self.grid.isChecked()
        for name, layer in self._pictures.items():
            layer.visible = name == view
        if view == "flick":
            self._timer.start()

    def _apply(self) -> None:
        if (shown := self._shown) is None:
            return
        (layer,) = self.other.layers()
        inverse = self.backwards.isChecked()
        volume = from_layer(layer) if inverse else unmoved(layer)
        options = {"inverse": inverse, "device": shown.device}
        operator = declaration_of(mg.register.apply)

        def show(result: Result) -> None:
            show_transformed(result, self._viewer)
            self.notes.warn(*result.warnings)

        self._start(
            lambda progress: operator.result(volume, shown.transform, **options, progress=progress),
            "Applying",
            [layer],
            show,
        )


def comparisons(fixed: Volume, aligned: Volume) -> dict[str, Volume]:
    """The pictures of the page. They take a moment, so they are made in the background."""
    return {"chequerboard": pictures.chequerboard(fixed, aligned), "edges": pictures.edges(fixed)}
