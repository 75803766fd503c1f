"""The page of a run's clusters. The plot and the list follow the label that is selected in the Labels layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer
from napari.utils.colormaps import CyclicLabelColormap, label_colormap
from qtpy import QtWidgets

from napari_medgpu.cluster.outcome import POSITION
from napari_medgpu.core.result import Result
from napari_medgpu.io.results.view import View
from napari_medgpu.plugin.layers.placement import METADATA_KEY, Placement
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.to_layers import add_over, layers_of, show_over
from napari_medgpu.plugin.panels.cluster.centres import Centres, CentresPlot
from napari_medgpu.plugin.panels.cluster.table import ClusterTable
from napari_medgpu.plugin.widgets.clicks import on_click
from napari_medgpu.plugin.widgets.controls import button, keep_narrow, row
from napari_medgpu.plugin.widgets.report import Report


@dataclass(frozen=True)
class _Shown:
    result: Result
    centres: Centres
    placement: Placement
    source: Layer | None


class Clusters(QtWidgets.QWidget):
    def __init__(self, viewer: ViewerModel, export: Callable[[str], None]) -> None:
        """`export` is given the name of one of the result's tables."""
        super().__init__()
        self._viewer = viewer
        self._shown: _Shown | None = None
        self._layers: dict[str, Layer] = {}
        self._labels: Labels | None = None
        self._colours = np.zeros((0, 4))

        self.map = keep_narrow(QtWidgets.QComboBox())
        self.caption = Report()
        self.plot = CentresPlot()
        self.table = ClusterTable()
        self.map.setToolTip("Put one of the result's maps in view. Save result writes them all.")
        self.map.setSizePolicy(QtWidgets.QSizePolicy.Policy.Expanding, QtWidgets.QSizePolicy.Policy.Fixed)
        self.plot.setToolTip("Click a cluster in the image or in the list, or set the label in the layer's controls.")
        self.export_button = button("Export table…", "Save sizes and centres as TSV.", lambda: export("clusters"))
        self.courses_button = button(
            "Time courses…", "Save each parcel's mean time course as TSV.", lambda: export("time_courses")
        )
        self._chooser = row(QtWidgets.QLabel("Show"), self.map)
        column = QtWidgets.QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for widget in (self._chooser, self.caption, self.plot):
            column.addWidget(widget)
        column.addWidget(self.table, stretch=1)
        column.addWidget(row(self.export_button, self.courses_button))

        self.map.activated.connect(lambda _: self.show_map(self.map.currentData()))
        self.table.picked.connect(self._go_to)
        on_click(viewer, self, self._clicked)

    def present(
        self, result: Result, centres: Centres, placement: Placement, source: Layer | None, view: View | None = None
    ) -> None:
        """The labels and the main map get layers at once, and the other maps when they are first chosen.

        A saved result comes with its `view`, and the layer of its map is open.
        """
        main = next(name for name, item in result.maps.items() if item.primary)
        if view is None:
            layers = show_over(result, self._viewer, placement, source, only={main, "labels"})
        else:
            main = view.map if view.map and view.map in result else main
            layers = layers_of(result, self._viewer)
            if "labels" not in map(role_of, layers):
                layers.append(add_over(result, "labels", self._viewer, placement, source))
        for layer in self._layers.values():  # an earlier run's would show through
            if role_of(layer) and layer not in layers and layer is not source:
                layer.visible = False
        self._shown = _Shown(result, centres, placement, source)
        self._layers = {role: layer for layer in layers if (role := role_of(layer))}
        self.map.clear()
        for name in result:
            self.map.addItem(name.replace("_", " "), name)
        self._chooser.setVisible(len(result) > 1)
        self.courses_button.setVisible("time_courses" in result.tables)
        labels = self._layers["labels"]
        if not 1 <= labels.selected_label <= len(centres.values):
            labels.selected_label = 1
        self._watch(labels)
        self.show_map(main)

    def show_map(self, name: str) -> None:
        if (shown := self._shown) is None:
            return
        self._layers = {role: one for role, one in self._layers.items() if one in self._viewer.layers and role_of(one)}
        if name not in self._layers:
            self._layers[name] = add_over(shown.result, name, self._viewer, shown.placement, shown.source)
            if name == "labels":
                self._watch(self._layers[name])
        for role, layer in self._layers.items():
            layer.visible = role == name
        self._viewer.layers.selection.active = self._layers[name]
        self.map.setCurrentIndex(self.map.findData(name))

    def pick(self, position: Sequence[float]) -> None:
        """Select the cluster at a point in napari's world."""
        if (labels := self._labels) is not None:
            index = np.rint(labels.world_to_data(position)).astype(int)
            if (index >= 0).all() and (index < labels.data.shape).all() and (label := labels.data[tuple(index)]):
                labels.selected_label = int(label)

    def _clicked(self, position: Sequence[float]) -> None:
        if self.isVisible():
            self.pick(position)

    def _watch(self, labels: Labels) -> None:
        if self._labels is not None:
            self._labels.events.selected_label.disconnect(self._draw)
            self._labels.events.colormap.disconnect(self._fill)
        self._labels = labels
        if self._shown is not None and self._shown.result.operator == "cluster.directions":
            labels.colormap = _direction_colours(self._shown)
        labels.events.selected_label.connect(self._draw)
        labels.events.colormap.connect(self._fill)
        self._fill()

    def _fill(self) -> None:
        assert self._shown is not None and self._labels is not None
        table = self._shown.result.tables["clusters"]
        # While napari shows only the selected label, it gives the others no colour.
        colormap = self._labels.colormap.model_copy(update={"use_selection": False})
        self._colours = colormap.map(table["label"].to_numpy(np.int32))
        self.table.fill(table, self._shown.centres, self._colours)
        self._draw()

    def _draw(self) -> None:
        assert self._shown is not None and self._labels is not None
        label = int(self._labels.selected_label)
        centres = self._shown.centres
        self.plot.draw(centres, self._colours, label)
        self.table.point_at(label)
        if 1 <= label <= len(centres.values):
            self.caption.tell(centres.title.format(label))
        else:
            self.caption.tell(f"Label {label} is no cluster. Click one.")

    def _go_to(self, label: int) -> None:
        """Select a cluster and, if its centroid is known, move to the slice of that."""
        assert self._shown is not None and self._labels is not None
        labels = self._labels
        table = self._shown.result.tables["clusters"]
        dims = self._viewer.dims
        labels.selected_label = label
        if POSITION[0] in table and labels in self._viewer.layers:
            centroid = table[POSITION].to_numpy()[label - 1]
            if np.isfinite(centroid).all():
                point = labels.data_to_world(labels.metadata[METADATA_KEY].index_of(centroid))
                dims.set_point(range(dims.ndim - len(point), dims.ndim), point)


def _direction_colours(shown: _Shown) -> CyclicLabelColormap:
    """People read red as left-right, so labels take their axes' colours, unless parallel bundles must be told apart."""
    if shown.result.settings["position_weight"]:
        return label_colormap(49)  # napari's usual colours
    axes = np.abs(np.nan_to_num(shown.centres.values)).clip(0, 1)
    return CyclicLabelColormap(colors=np.vstack([np.zeros(4), np.column_stack([axes, np.ones(len(axes))])]))
