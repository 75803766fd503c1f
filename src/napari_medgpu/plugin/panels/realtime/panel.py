"""The real-time fMRI panel."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Layer

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.apart import run_apart
from napari_medgpu.fmri.realtime.follow import follow_scan
from napari_medgpu.plugin.contributions import sample_data
from napari_medgpu.plugin.forms.fields import (
    Text,
)
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers import run_history as history
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.panels.fmri.inputs import Events
from napari_medgpu.plugin.panels.fmri.preprocess_panel import show_own_tr
from napari_medgpu.plugin.panels.realtime import inputs
from napari_medgpu.plugin.panels.realtime.layers import LiveLayers, new_region
from napari_medgpu.plugin.panels.realtime.light import LiveLight
from napari_medgpu.plugin.panels.realtime.traces import LivePage
from napari_medgpu.plugin.widgets.controls import button
from napari_medgpu.plugin.widgets.plot import legible
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.samples.head import CENTRE_MM

_SAMPLE = {"classify": "faces, houses, rest", "train_seconds": 124, "speed": 8, "output": None, "tr": 2}
_MOST_COLOURED = 32


class RealTimePanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        viewer = unwrapped(napari_viewer)
        self.source = inputs.Source("source")
        self.region = inputs.Region("region")
        self.caution = Report()
        self.layers = LiveLayers(viewer)
        self.light = LiveLight(viewer)
        self.live = LivePage(self.light)
        self.sample_button = button(
            "Try it: replay the sample",
            "Open a simulated run, and replay it at eight times its speed.",
            self.try_sample,
        )
        self._news: deque[tuple[str, Any]] = deque()
        self._pictures: deque[Any] = deque(maxlen=1)
        self._stop = threading.Event()
        self._is_live = False
        self._suggested_by: Layer | None = None
        model = [self.source, "speed", Events("events", self.source), Text("contrast"), "mask", self.region]
        training = ["classify", "train_seconds", inputs.ShortLines("train_runs"), inputs.ShortLines("train_events")]
        top: list[Any] = [*model, *training, "output", self.caution, self.sample_button]
        super().__init__(viewer, follow_scan, pages={"Live": self.live}, top=top, own=[Text("reference")])
        self.run_button.setText("Start")
        self.run_button.setToolTip(
            "Start the session. It catches up on a run that is under way, or else waits for one."
        )
        self.cancel_button.setText("Stop")
        self.cancel_button.setToolTip("End the session, and keep its results.")
        self.light.failed.connect(self.live.note)
        self.region.paint.clicked.connect(self.paint_region)
        for name in ("source", "output"):
            self.fields[name].widget.changed.connect(self._follow_choices)
        self.source.widget.native.currentIndexChanged.connect(self._follow_choices)

    def cancel(self) -> None:
        if self._is_live:
            self._stop.set()
            self._aside("Stopping…")

    def try_sample(self) -> None:
        self.load_sample()
        self.run()

    def load_sample(self) -> None:
        layers = self.viewer.layers
        if not ("task run" in layers and "feedback regions" in layers):
            new = [self.viewer.add_layer(Layer.create(*data)) for data in sample_data.task_with_regions()]
            run, regions = new[1:]
            regions.contour = 1
            regions.opacity = 0.6
            regions.colormap = {None: "transparent", 1: "#2fc85f", 2: "#d070f0"}
            self.viewer.dims.set_point(0, 0)
            space.move_crosshair(self.viewer, CENTRE_MM)  # this slice has both regions
        else:
            run = layers["task run"]
            regions = layers["feedback regions"]
        unused = dict.fromkeys(("train_runs", "train_events", "reference", "n_volumes"))
        self.choose(source=run, region=regions, **unused, **_SAMPLE, **self._suggestions(run))

    def paint_region(self) -> None:
        with self._errors_in_place():
            layers = self.viewer.layers
            scans = [*self.source.layers(), self.layers.shown.get("volume"), layers.selection.active, *layers[::-1]]
            scan = next((layer for layer in scans if isinstance(layer, Image) and layer in layers), None)
            if scan is None:
                raise MedGPUError("Open a scan to paint on, such as an earlier run of this subject.")
            self.region.set(new_region(self.viewer, *locate(scan)))

    def _idle(self) -> set[str]:
        return super()._idle().union(inputs.OF_A_FOLDER if self.source.layers() else ["speed"])

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        # Each session has its own, since an abandoned one may have something left to say.
        self._news = deque()
        self._pictures = deque(maxlen=1)
        self._stop = threading.Event()
        news = self._news
        pictures = self._pictures
        stop = self._stop
        self.layers.forget()
        self.light.forget()
        self.live.begin(self._region_colours(arguments["region"]))
        self._is_live = True
        self.light.device = arguments["device"]

        def work(progress: ProgressCallback) -> Result:
            def receive(kind: str, content: Any) -> None:
                progress(0, 1)
                if kind == "picture":
                    pictures.append(content)
                elif kind != "beat":
                    news.append((kind, content))

            return run_apart(arguments, receive, stop)

        return work

    def _region_colours(self, region: Any) -> dict[str, str]:
        colours: dict[str, str] = {}
        for label in [] if region is None else np.unique(region.data)[:_MOST_COLOURED].tolist():
            if (colour := self.region.widget.value.get_color(label)) is not None:
                colours[str(label)] = legible(colour).name()
        return colours

    def _poll(self) -> None:
        task = self._task
        is_over = task is None or task.job.outcome.done()
        if self._is_live:
            self._draw()
        if not self._is_live or is_over or (task is not None and not task.job.started):
            super()._poll()

    def _draw(self) -> None:
        news = [self._news.popleft() for _ in range(len(self._news))]
        for kind, content in news:
            if kind == "line":
                self.live.add(content)
            elif kind == "earlier":
                self.live.restart(content)
            elif content.endswith("…"):
                self._aside(content)
            elif content:
                self.live.note(content)
        if any(kind != "note" for kind, _ in news):
            self.live.draw()
            self.bar.hide()
            self._note.setVisible(self._stop.is_set())
        if self._pictures:
            self.layers.show(picture := self._pictures.pop())
            self.live.mapped.setText(picture.description)
            self.light.shine(picture)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        self.live.notes.warn()  # the report has them all
        accuracy = result.summary.get("accuracy")
        return {"volumes": result.summary["volumes"]} | (
            {} if accuracy is None else {"classified right": f"{accuracy:.0%}"}
        )

    def _leave(self) -> None:
        super()._leave()
        self.light.setChecked(False)

    def _end(self) -> None:
        self._is_live = False
        super()._end()

    def _offer_pages(self) -> None:
        has_news = self._is_live or self.result is not None or bool(self.live.lines)
        self.tabs.setTabEnabled(1, has_news)
        self.sample_button.setEnabled(not self.busy)
        if self._is_live or not has_news:
            self.tabs.setCurrentIndex(int(has_news))

    def _follow_layers(self) -> None:
        super()._follow_layers()
        self._follow_choices()

    def _follow_choices(self) -> None:
        layer = self.source.widget.value
        self._show_rows()
        show_own_tr(self.fields["tr"], layer)
        is_unsaved = layer is None and not self.fields["output"].value(None)
        self.caution.warn(
            "Without a folder to write to, there is no log, and no feedback leaves this window." if is_unsaved else ""
        )
        if layer is not None and layer is not self._suggested_by:
            self._suggested_by = layer
            self.choose(
                **{name: text for name, text in self._suggestions(layer).items() if not self.fields[name].widget.value}
            )

    def _suggestions(self, run: Layer) -> dict[str, Any]:
        return {name: value for name, value in history.suggested_for([run]).items() if name in self.fields}
