"""One panel for all of `mg.cluster`. Choosing a method swaps the operator and its inputs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from napari.components import LayerList, ViewerModel
from napari.layers import Image, Layer
from qtpy.QtWidgets import QFileDialog, QWidget

import napari_medgpu as mg
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.markers import Rare
from napari_medgpu.core.operator import operator_named
from napari_medgpu.core.result import Result
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.tables.saved import write_table
from napari_medgpu.plugin.forms.fields import Choice, Field, plain_option
from napari_medgpu.plugin.forms.generated import fields_for
from napari_medgpu.plugin.forms.layer_fields import MaskAbove
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.forms.rows import show_row
from napari_medgpu.plugin.layers.edited_result import UNEDITED, with_layer_edits
from napari_medgpu.plugin.layers.from_layers import unwrapped
from napari_medgpu.plugin.layers.placement import Placement, has_gradients
from napari_medgpu.plugin.layers.saved import Saved
from napari_medgpu.plugin.panels.cluster.centres import Centres
from napari_medgpu.plugin.panels.cluster.inputs import Counts, Images
from napari_medgpu.plugin.panels.cluster.methods import METHODS, holds_directions
from napari_medgpu.plugin.panels.cluster.results import Clusters
from napari_medgpu.plugin.panels.cluster.sweep import SweepPlots
from napari_medgpu.plugin.widgets.report import Report

_CLUSTERS = 1
_SWEEP = 2
_SHARED = ("data", "mask", "auto_mask", "device")
_ANISOTROPIC = 0.25  # FA
_FIGURES = {"ratio": "compression ratio", "rms_error": "RMS error", "moved_voxels": "voxels moved to connect"}


class ClusterPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        viewer = unwrapped(napari_viewer)
        titles = {name: method.title for name, method in METHODS.items()}
        self.method = Choice()
        self.method.build(plain_option("Method", "What to find, and how.", titles=titles), viewer)
        self.method.set(_method_for(viewer.layers))
        self.about = Report()
        self._images = Images("data", self._suits)
        self._mask = MaskAbove("mask")
        self._forms: dict[str, dict[str, Field]] = {}
        self.clusters = Clusters(viewer, self._ask_and_export)
        self.sweep = SweepPlots(self._ask_and_export)
        self._swept: dict[str, Any] = {}
        """The inputs of the sweep that is plotted, as k-means takes them."""
        self._suggested_mask: tuple[Layer | None, str] | None = None
        self._clustered: list[Any] = []
        pages = {"Clusters": self.clusters, "Choose k": self.sweep}
        super().__init__(viewer, mg.cluster.kmeans, pages=pages, own=[self._images, self._mask])
        self._page.setStretchFactor(self.clusters, 1)
        self.method.widget.changed.connect(self._follow_method)
        self._images.widget.changed.connect(self._suggest_mask)
        self.sweep.picked.connect(self.take)
        self._follow_method()

    def choose(self, **values: Any) -> None:
        """As for any panel. `method` is the name of a function in `mg.cluster`."""
        if "method" in values:
            self.method.set(values.pop("method"))
        super().choose(**values)

    def run(self) -> None:
        if not self.busy:
            self.sweep.table = None
            own = self._forms["kmeans"].keys() - {"k", "device"}
            self._swept = {name: field.widget.value for name, field in self.fields.items() if name in own}
            self._swept |= {"data": self._images.chosen(), "mask": self._mask.chosen(), "init": "k-means++"}
            super().run()

    def take(self, k: int) -> None:
        """Run k-means as the sweep did for `k`, so that the labels, the script and Save result are those of `k`."""
        if self._task is not None and self._task.needs is None:  # it is saving
            return
        if not self._swept:
            self.report.fail("A saved sweep does not hold its images. Open them and run it again.")
            return
        data = self._swept["data"]
        mask, _ = self._swept["mask"]
        used = [*(data if isinstance(data, list) else [data]), mask]
        if closed := [item.name for item in used if isinstance(item, Layer) and item not in self.viewer.layers]:
            self.report.fail(f"{closed[0]} was closed. Open it and run the sweep again.")
            return
        self.cancel()
        self.choose(method="kmeans", k=k, **self._swept)
        super().run()

    def export(self, name: str, path: Path) -> None:
        """Write the table `clusters`, `time_courses` or `sweep` as TSV, in the background."""
        table = self.sweep.table if name == "sweep" else None if self.result is None else self.result.tables[name]
        if table is None or self.busy:
            return
        message = f"Saved {path}."
        if name != "sweep" and self.result is not None:
            with self._errors_in_place():
                edited = with_layer_edits(self.result, self.viewer.layers)
                table = edited.tables[name if name in edited.tables else name + UNEDITED]
                message = " ".join([message, *edited.warnings[len(self.result.warnings) :]])

        def write(_: ProgressCallback) -> None:
            with writing(path) as stage:
                write_table(table, stage(path))

        self._start(write, "Saving", None, lambda _: self._aside(message))

    def save_result(self, folder: Path) -> None:
        if self.result is not None and self.result.operator == "cluster.kmeans" and not self.busy:
            self._forms["predict"]["fitted"].set(folder)
        super().save_result(folder)

    def _lay_out(self, about: str, usual: Sequence[Field | QWidget], rare: Sequence[Field]) -> None:
        """Each method has fields of its own, since the defaults differ."""
        shared = [self.fields[name] for name in _SHARED]
        for name in METHODS:
            own = [*shared, Counts("k")] if name == "sweep" else shared
            self._forms[name] = fields_for(operator_named(f"cluster.{name}"), own, self.viewer)
        self.fields = self._forms["kmeans"]
        others = [field for form in self._forms.values() for field in form.values() if field not in shared]
        self._follow_fields(others)
        usual = [self.method, self.about, *shared[:2], *(field for field in others if Rare not in field.option)]
        super()._lay_out(about, usual, [*(field for field in others if Rare in field.option), *shared[2:]])

    def _suits(self, layer: Image) -> int:
        """A scan goes before a map that was made from one."""
        fit = int(METHODS[self.method.widget.value].suits(layer))
        return fit and 2 * fit + ("description" not in layer.metadata)

    def _follow_method(self) -> None:
        name = self.method.widget.value
        self.declaration = operator_named(f"cluster.{name}")
        self.fields = self._forms[name]
        self.about.tell(self.declaration.docstring.short_description or "")
        self._show_rows()
        self._images.reconsider()
        self._suggest_mask()

    def _show_rows(self) -> None:
        for field in (field for form in self._forms.values() for field in form.values()):
            if field not in self.fields.values():
                show_row(field, False)
        super()._show_rows()

    def _suggest_mask(self) -> None:
        """Directions are noise where anisotropy is low, so a fit's directions come with its FA."""
        if self._mask.chosen() == self._suggested_mask:
            self._mask.set(None)
        self._suggested_mask = None
        layer = self._images.widget.value
        if isinstance(layer, Image) and holds_directions(layer) and self._mask.widget.value is None:
            name = f"fa ({layer.name.partition(' (')[2]}"
            if name in self.viewer.layers and self.viewer.layers[name] in self._mask.widget.choices:
                self._mask.set((self.viewer.layers[name], _ANISOTROPIC))
                self._suggested_mask = self._mask.chosen()

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        self._clustered = data if isinstance(data := arguments["data"], list) else [data]
        return super()._work(arguments, layer)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        images = self._clustered
        self._clustered = []
        if result.operator == "cluster.sweep":
            self.sweep.draw(result.tables["sweep"], result.summary["best_k"])
        elif self.sweep.table is not None:
            self.sweep.point_at(result.settings["k"])
        self.clusters.present(result, Centres.of(result, images), placement, layer)
        return {} if self.sweep.table is not None else _figures_of(result)

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        result = saved.result
        self.sweep.table = None
        self._swept = {}
        if result.operator == "cluster.sweep":
            self.sweep.draw(result.tables["sweep"], result.summary["best_k"])
        self.clusters.present(result, Centres.of(result, []), self._place_of(result), None, saved.view)
        return {} if self.sweep.table is not None else _figures_of(result)

    def _show_state(self) -> None:
        """The sweep stays in view while one of its k is taken."""
        was_sweep = self.tabs.currentIndex() == _SWEEP
        had_result = self.tabs.isTabEnabled(_CLUSTERS)
        super()._show_state()
        has_sweep = self.sweep.table is not None
        self.tabs.setTabEnabled(_SWEEP, has_sweep)
        is_new = not had_result and self.result is not None and self.result.operator == "cluster.sweep"
        if has_sweep and (was_sweep or is_new):
            self.turn_to(self.sweep)
        for export in (self.clusters.export_button, self.clusters.courses_button, self.sweep.export_button):
            export.setEnabled(not self.busy)

    def _ask_and_export(self, name: str) -> None:
        if path := QFileDialog.getSaveFileName(self, "Export the table", f"{name}.tsv", "*.tsv")[0]:
            self.export(name, Path(path))


def _figures_of(result: Result) -> dict[str, Any]:
    return {_FIGURES.get(name, name): value for name, value in result.summary.items() if name != "iterations"}


def _method_for(layers: LayerList) -> str:
    """The likeliest use of the image that is selected when the panel opens, or else of the topmost."""
    layer = next((item for item in (layers.selection.active, *reversed(layers)) if isinstance(item, Image)), None)
    if layer is not None and holds_directions(layer):
        return "directions"
    is_run = layer is not None and layer.ndim == 4 and not has_gradients(layer)
    return "parcels" if is_run else "tissues"
