"""The Regions panel."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Layer
from qtpy.QtWidgets import QFileDialog

import napari_medgpu as mg
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.results.view import View
from napari_medgpu.io.tables.saved import write_table
from napari_medgpu.plugin.forms.maps_field import Maps
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.anatomy import TEMPLATE_KEY
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.saved import PANELS, PLUGIN, Saved
from napari_medgpu.plugin.panels.fmri.group_inputs import Measured
from napari_medgpu.plugin.panels.regions.inputs import SPHERES, Regions
from napari_medgpu.plugin.panels.regions.measures import Measures, time_courses
from napari_medgpu.plugin.widgets.latest import Latest
from napari_medgpu.regions.spheres import spheres_in
from napari_medgpu.regions.table import REGIONS

_ABOUT = "Measures maps or 4D scans in the regions of an atlas, drawn labels, spheres or a test's clusters."


class RegionsPanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        self.measures = Measures(self._ask_and_export, self._test)
        self.regions = Regions("labels")
        self._asked: tuple[Mapping[str, Any], Mapping[str, Code]] = {}, {}
        self._made_by: Mapping[str, Code] | Path = {}
        self._placed: Any = None
        """The spheres or the labels that were measured, or what loads them."""
        images = Maps("images", suits=lambda layer: not layer.rgb and TEMPLATE_KEY not in layer.metadata)
        form: dict[str, Any] = {"top": [images, self.regions, "radius"], "about": _ABOUT}
        super().__init__(napari_viewer, mg.regions.measure, pages={"Results": self.measures}, **form)
        self._page.setStretchFactor(self.measures, 1)
        self._finding = Latest(self)
        self._finding.answered.connect(self._move_to)
        self._finding.failed.connect(self._aside)
        self.measures.picked.connect(self._go_to)

    def export(self, name: str, path: Path) -> None:
        """Write the table `regions` or `time_courses` as TSV, in the background."""
        if self.result is None or self.busy:
            return
        table = self.result.tables[REGIONS]

        def write(_: ProgressCallback) -> None:
            with writing(path) as stage:
                write_table(table if name == REGIONS else time_courses(table), stage(path))

        self._start(write, "Saving", None, lambda _: self._aside(f"Saved {path}."))

    def measured(self) -> Measured:
        assert self.result is not None
        return Measured(self.result, self._made_by)

    def _idle(self) -> set[str]:
        chosen = self.regions.chosen()
        is_table = isinstance(chosen, str) and Path(chosen).suffix.lower() in (".tsv", ".csv", ".txt", ".xlsx")
        return super()._idle() | ({"names"} if chosen == SPHERES or is_table else {"radius"})

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        self._asked = {name: arguments.get(name) for name in ("labels", "names")}, self._codes(layer)
        return super()._work(arguments, layer)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        arguments, self._made_by = self._asked
        self._placed = _Centres(arguments["labels"], arguments["names"])
        self.measures.present(result.tables[REGIONS])
        return {}

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        self._placed = None
        self._made_by = saved.folder
        self.measures.present(saved.result.tables[REGIONS], saved.view.label)
        return {}

    def _view(self, result: Result) -> View:
        return replace(super()._view(result), label=self.measures.label)

    def _go_to(self, label: int) -> None:
        if (centres := self._placed) is not None:
            self._finding.ask(lambda: centres.of(label))

    def _move_to(self, point_mm: np.ndarray | None) -> None:
        if point_mm is not None and self.viewer.dims.ndim >= 3:
            space.move_crosshair(self.viewer, point_mm.tolist())

    def _test(self) -> None:
        viewer: Any = self.viewer
        if self.result is not None and hasattr(viewer, "window"):
            dock, panel = viewer.window.add_plugin_dock_widget(PLUGIN, PANELS["fmri.group_test"])
            panel.choose(maps=self.measured())
            panel.tabs.setCurrentIndex(0)
            dock.show()
            dock.raise_()

    def _ask_and_export(self, name: str) -> None:
        if path := QFileDialog.getSaveFileName(self, "Export the table", f"{name}.tsv", "*.tsv")[0]:
            self.export(name, Path(path))


class _Centres:
    """Where the regions lie. A file is read when the first is asked for."""

    def __init__(self, labels: Any, names: Any) -> None:
        self._given = labels, names
        self._regions: Any = None

    def of(self, label: int) -> np.ndarray | None:
        """A sphere's centre or the region's voxel that is nearest to its centroid, in RAS mm."""
        if self._regions is None:
            self._regions = spheres_in(self._given[0], 0) or mg.regions.atlas(*self._given)
        if not isinstance(atlas := self._regions, mg.Volume):
            return np.asarray(atlas.centres_mm[label - 1])
        voxels = np.argwhere(atlas.data == label)
        if not (atlas.placed and len(voxels) and atlas.ndim > 2):
            return None
        points = voxels[:, :-4:-1] @ atlas.affine[:3, :3].T + atlas.affine[:3, 3]
        return np.asarray(points[np.linalg.norm(points - points.mean(axis=0), axis=1).argmin()])
