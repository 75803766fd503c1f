"""The diffusion panel's pages for finished fits."""

from collections.abc import Sequence
from functools import partial

from napari.components import ViewerModel
from napari.layers import Image, Layer
from qtpy.QtCore import QSignalBlocker, Qt, Signal
from qtpy.QtWidgets import QCheckBox, QComboBox, QFormLayout, QVBoxLayout, QWidget

from napari_medgpu.core.result import Result
from napari_medgpu.figures.colours import fraction_colours
from napari_medgpu.io.results.view import View
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.to_layers import VECTORS, add_over, layers_of, show_over
from napari_medgpu.plugin.panels.diffusion.fits import Fit, compare, fibre_axes
from napari_medgpu.plugin.panels.diffusion.voxel import Posterior, explain
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.voxel_plot import VoxelPlot

_NO_SCAN = "A saved fit does not hold its scan. To plot a voxel's signal, open the scan and run the fit again."
_BENEATH_LINES = ("gray", 1.8)
"""A fraction's colour map and gamma. Colour or brightness would drown the lines."""


class Results(QWidget):
    """The last fit: which of its maps is in view, and the voxel that was clicked."""

    shown = Signal()

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._viewer = viewer
        self.fit: Fit | None = None
        self._result: Result | None = None
        self._picked = ""
        self.also_wanted: Sequence[str] = ()
        """The maps that get a layer with every fit, besides the one in view and the direction."""
        self._layers: list[Layer] = []
        self.map = keep_narrow(QComboBox())
        self.vectors = QCheckBox("Fibre vectors")
        self.vectors.setToolTip("A line for each axis in each voxel, over the map in grey. Zoom in to see them.")
        self.about = Report()
        self.voxel = VoxelPlot(viewer, "predicted")
        self.posterior = Posterior()
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for widget in (row(self.map, self.vectors), self.about, self.voxel, self.posterior):
            column.addWidget(widget)
        self.posterior.hide()
        self.voxel.drawn.connect(self.posterior.present)
        self.map.currentIndexChanged.connect(self._pick)
        self.vectors.toggled.connect(self.show_map)

    def present(self, fit: Fit, result: Result, view: View | None = None) -> None:
        """`result` also has the large maps that `fit` does not keep.

        napari is slow to add a layer and a fit can have 40 maps, so the others get theirs when they are chosen.
        A saved fit comes with its `view`, and its layer is open.
        """
        self.hide_maps()
        if view is not None or self.fit is None or self.fit.scan is not fit.scan:
            self._picked = (view and view.map) or ""
        self.fit = fit
        self._result = result
        usual = next(name for name, item in result.maps.items() if item.primary)
        chosen = self._picked if self._picked in result else usual
        if view is None:
            first = [chosen, *self.also_wanted, *fibre_axes(result)[:1]]
            self._layers = show_over(result, self._viewer, fit.placement, fit.scan, only=first)
        else:
            self._layers = layers_of(result, self._viewer)
            with QSignalBlocker(self.vectors):
                self.vectors.setChecked(view.shows_vectors)
        with QSignalBlocker(self.map):
            self.map.clear()
            for place, (name, item) in enumerate(result.maps.items()):
                self.map.addItem(name, f"{item.description}{f', in {item.unit}' if item.unit else ''}.")
                self.map.setItemData(place, item.description, Qt.ItemDataRole.ToolTipRole)
            self.map.setCurrentText(chosen)
        self.vectors.setVisible(bool(fibre_axes(result)))
        self.show_map()
        if fit.scan is None:
            self.voxel.clear()
            self.voxel.report.tell(_NO_SCAN)
        else:
            self.voxel.watch(fit.scan, partial(explain, fit))

    def forget(self) -> None:
        self.fit = None
        self._result = None
        self._layers = []
        self.voxel.clear()

    def hide_maps(self) -> None:
        for layer in self._ours().values():
            if layer.visible:
                layer.visible = False

    def show_map(self) -> None:
        if (fit := self.fit) is None or (result := self._result) is None:
            return
        name = self.map.currentText()
        layers = self._viewer.layers
        ours = self._ours()
        roles = [name, *(axis + VECTORS for axis in fibre_axes(result) if self.vectors.isChecked())]
        for role in roles:
            if role not in ours:
                ours[role] = add_over(result, role, self._viewer, fit.placement, fit.scan)
        self._layers = list(ours.values())
        for role, layer in ours.items():
            if layer.visible != (role in roles):
                layer.visible = role in roles
        alone = fraction_colours(name, result.maps[name].description), 1.0
        before, after = (alone, _BENEATH_LINES) if len(roles) > 1 else (_BENEATH_LINES, alone)
        if result.maps[name].kind == "fraction" and (ours[name].colormap.name, ours[name].gamma) == before:
            ours[name].colormap, ours[name].gamma = after
        for layer in map(ours.__getitem__, roles):
            if any(above.visible and isinstance(above, Image) for above in layers[layers.index(layer) + 1 :]):
                layers.move(layers.index(layer), len(layers))
        layers.selection.active = ours[name]
        self.about.tell(f"Fit {fit.title}. {self.map.currentData()}")
        self.shown.emit()

    def _pick(self) -> None:
        self._picked = self.map.currentText()
        self.show_map()

    def _ours(self) -> dict[str, Layer]:
        return {role: layer for layer in self._layers if layer in self._viewer.layers and (role := role_of(layer))}


class Comparison(QWidget):
    """Two fits of one scan, side by side in BIC."""

    shown = Signal()

    def __init__(self, viewer: ViewerModel) -> None:
        super().__init__()
        self._viewer = viewer
        self._fits: list[Fit] = []
        self._layer: Layer | None = None
        self.first = keep_narrow(QComboBox())
        self.second = keep_narrow(QComboBox())
        self.report = Report()
        self.button = button("Compare by BIC", "BIC weighs a closer fit against more unknowns.", self._compare)
        rows = QFormLayout()
        rows.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        rows.addRow("Fit", self.first)
        rows.addRow("Against", self.second)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        column.addLayout(rows)
        column.addWidget(self.button)
        column.addWidget(self.report)
        self._comparing = Latest(self)
        self._comparing.answered.connect(self._show)
        self._comparing.failed.connect(self.report.fail)
        for box in (self.first, self.second):
            box.currentIndexChanged.connect(self._forget)

    @property
    def busy(self) -> bool:
        return self._comparing.busy

    def offer(self, fits: Sequence[Fit]) -> None:
        """The last two are chosen."""
        self._fits = list(fits)
        for back, box in enumerate((self.first, self.second), 1):
            box.clear()
            box.addItems([f"{fit.title} ({fit.result.source})" for fit in fits])
            box.setCurrentIndex(max(len(fits) - back, 0))
        self._forget()

    def hide_map(self) -> None:
        if self._layer is not None:
            self._layer.visible = False

    def _forget(self) -> None:
        self._comparing.forget()
        self.button.setEnabled(len(self._fits) > 1)
        self.report.tell("" if len(self._fits) > 1 else "Fit a second model to the same scan, and compare them here.")

    def _compare(self) -> None:
        first, second = (self._fits[box.currentIndex()] for box in (self.first, self.second))
        self.report.tell("Comparing…")
        self._comparing.ask(lambda: (first, *compare(first, second)))

    def _show(self, answer: tuple[Fit, Result, str]) -> None:
        first, result, words = answer
        (layer,) = show_over(result, self._viewer, first.placement, first.scan)
        layer.visible = True
        self._viewer.layers.move(self._viewer.layers.index(layer), len(self._viewer.layers))
        self._layer = layer
        self.report.tell(words, warnings=result.warnings)
        self.shown.emit()
