"""The diffusion preprocessing panel: the scan before and after, its outliers, and its motion."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QComboBox, QFormLayout, QWidget

import napari_medgpu as mg
from napari_medgpu.core.result import Result
from napari_medgpu.dmri.preprocessing.plan import USUAL, done_already
from napari_medgpu.filters.head_size import head_radius_for
from napari_medgpu.plugin.forms.fields import Ticks
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers.from_layers import locate
from napari_medgpu.plugin.layers.placement import METADATA_KEY, Placement, has_gradients
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.tiles import SideBySide
from napari_medgpu.plugin.layers.to_layers import show_over
from napari_medgpu.plugin.panels.dwi_preprocess.outliers import OutlierPicture
from napari_medgpu.plugin.panels.fmri.motion_plots import MotionPlots
from napari_medgpu.plugin.widgets.controls import column, keep_narrow
from napari_medgpu.plugin.widgets.report import Report

_RAW = "raw"
_VIEWS = {
    "before and after": [[_RAW], ["dwi"]],
    "the corrected scan": [["dwi"]],
    "the scan as it was": [[_RAW]],
    "the brain mask": [["dwi", "mask"]],
    "the noise": [["noise"]],
    "the distortion field": [["field"]],
    "the bias field": [["bias"]],
}
"""The layers of each tile."""


class _Steps(Ticks):
    """Only the usual steps have a box. The others follow from those and from the other inputs."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        group = super()._make(default, viewer)
        for box, step in zip(list(group), self._values, strict=True):
            if step not in USUAL:
                group.remove(box)
        self._values = USUAL
        return group


class DwiPreprocessPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.view = keep_narrow(QComboBox())
        self.outliers = OutlierPicture()
        self.figures = Report()
        self.motion = MotionPlots()
        self.hint = Report()
        self._layers: dict[str, Callable[[], Layer | None]] = {}
        self._slice_axis = 0
        choice = QWidget()
        form = QFormLayout(choice)
        form.setContentsMargins(0, 0, 0, 0)
        form.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        form.addRow("Show", self.view)
        pages = {"Results": column(choice, self.outliers, self.figures), "Motion": self.motion}
        scan = Scan("dwi", suits=lambda layer: 2 * has_gradients(layer) - bool(_done_to(layer)))
        super().__init__(napari_viewer, mg.dmri.preprocess, pages=pages, top=[scan, _Steps("steps"), self.hint])
        self._tiles = SideBySide(self.viewer)
        for name in ("dwi", "steps"):
            self.fields[name].widget.changed.connect(self._follow_choices)
        self.view.currentTextChanged.connect(self._show_view)
        self.outliers.picked.connect(self._go_to)
        self.motion.picked.connect(self._go_to)
        self.viewer.dims.events.point.connect(self._follow_slider)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        assert layer is not None
        self._tiles.end()
        shown = {role_of(own): own for own in show_over(result, self.viewer, placement, layer)} | {_RAW: layer}
        self._layers = {str(role): weakref.ref(own) for role, own in shown.items()}
        scan = result["dwi"]
        self._slice_axis = "kji".index(result.summary.get("slice_axis", "k"))
        self.outliers.draw(
            result.tables.get("slices"),
            scan.n_frames,
            scan.grid_shape[self._slice_axis],
            were_replaced="slices" in result.settings["steps"],
        )
        self.motion.draw(result.tables.get("motion"), head_radius_for(scan, None))
        self.figures.tell(f"Steps: {', '.join(result.settings['steps'])}.", _figures(result))
        with QSignalBlocker(self.view):
            self.view.clear()
            self.view.addItems([name for name, tiles in _VIEWS.items() if tiles[-1][-1] in shown])
        self._show_view()
        self._follow_slider()
        return {}

    def _layer(self, role: str) -> Layer | None:
        layer = self._layers[role]() if role in self._layers else None
        return layer if layer is not None and layer in self.viewer.layers else None

    def _show_view(self) -> None:
        tiles = [list(filter(None, map(self._layer, tile))) for tile in _VIEWS[self.view.currentText()]]
        tiles = [tile for tile in tiles if tile]
        if len(tiles) > 1:
            self._tiles.show(tiles)
            return
        self._tiles.end()
        for layer in filter(None, map(self._layer, self._layers)):
            layer.visible = any(layer in tile for tile in tiles)
        layers = self.viewer.layers
        for layer in tiles[0] if tiles else ():  # above the reversed image, or whatever else is open
            layers.move(layers.index(layer), len(layers))
            layers.selection.active = layer

    def _go_to(self, volume: int, number: int | None = None) -> None:
        """Show a volume and, if it is given, one of its slices, counted as in the file."""
        if (layer := self._layer(_RAW) or self._layer("dwi")) is None:
            return
        dims = self.viewer.dims
        first = dims.ndim - 4
        index = list(layer.world_to_data(dims.point))
        index[0] = volume
        if number is not None:
            placement = locate(layer)[1]
            axis = placement.axes.index(self._slice_axis)
            index[1 + axis] = placement.geometry.shape[axis] - 1 - number if placement.flipped[axis] else number
        dims.set_point(range(first, dims.ndim), layer.data_to_world(index))

    def _follow_slider(self) -> None:
        if (layer := self._layer(_RAW) or self._layer("dwi")) is not None and self.viewer.dims.ndim >= 4:
            volume = round(layer.world_to_data(self.viewer.dims.point)[0])
            self.motion.point_at(volume)
            self.outliers.point_at(volume)

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self._follow_choices()

    def _follow_choices(self) -> None:
        done = _done_to(self._scan.widget.value)
        steps = self.fields["steps"].value(None)
        if steps is None:
            self.hint.warn(f"Done already, and so skipped: {', '.join(done)}." if done else None)
        else:
            repeated = [step for step in done if step in steps]
            self.hint.warn(f"Done already: {', '.join(repeated)}. Untick it." if repeated else None)

    def _leave(self) -> None:
        super()._leave()
        if hasattr(self, "_tiles"):
            self._tiles.end()


def _done_to(layer: Layer | None) -> list[str]:
    placement = None if layer is None else layer.metadata.get(METADATA_KEY)
    return [] if placement is None else done_already(placement.scan.known)


def _figures(result: Result) -> dict[str, str]:
    summary = result.summary
    figures = {f"SNR at b = {name[5:]}": f"{value:.3g}" for name, value in summary.items() if name.startswith("snr_b")}
    for name, title in ("displacement", "movement"), ("eddy_shift", "eddy shift"), ("distortion", "distortion"):
        if (value := summary.get(f"largest_{name}_mm")) is not None:
            figures[f"largest {title}"] = f"{value:.1f} mm"
    return figures
