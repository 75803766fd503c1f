"""The denoising panel: its inputs, and how they follow one another."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer

from napari_medgpu.compute import ProgressCallback, is_dask
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.denoise import adaptive
from napari_medgpu.denoise.axes import Frames, choose_axes, fmri_caution, frames_without_reading, identify_frames
from napari_medgpu.denoise.operator import Denoised
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.images import as_labels
from napari_medgpu.plugin.forms.layer_fields import Scan
from napari_medgpu.plugin.forms.paged_panel import PagedPanel
from napari_medgpu.plugin.layers.from_layers import locate, unwrapped
from napari_medgpu.plugin.layers.layer_data import layer_data
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.panels.denoise import inputs
from napari_medgpu.plugin.panels.denoise.results import Results, Run, show_as_noise
from napari_medgpu.plugin.panels.denoise.work import Previews
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.slice_preview import Slice, SlicePreview

_SHORT_SERIES = 32  # frames; the filter reaches over most of them, so all cost little more than one
_FRAMES = {"time": "time", "cyclic": "a cycle", "channels": "channels"}


class DenoisePanel(PagedPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        viewer = unwrapped(napari_viewer)
        self.strength = inputs.Strength("strength")
        self.region = inputs.NoiseRegion(self.draw_region)
        self.caution = Report()
        self.results = Results(viewer, self._start)
        self._previews = Previews()
        self._glance: tuple[object, Frames | None] = (None, None)
        scan = Scan("image")
        self.preview = SlicePreview(viewer, lambda: scan.layers()[0], self._prepare_preview, [], _noise_figures)
        top = [scan, self.strength, self.preview, "refine", "noise", "dimensions", "fourth_axis", self.caution]
        super().__init__(viewer, adaptive, pages={"Results": self.results}, top=top, own=[self.region])
        self.preview.inputs.append(self._inputs)
        self.preview.shown.connect(self._style_preview)
        self.preview.switch.toggled.connect(self._switch_preview)
        self.strength.slider.actionTriggered.connect(self._begin_preview)
        for name in ("image", "dimensions", "fourth_axis"):
            self.fields[name].widget.changed.connect(self._follow_choices)

    def run(self) -> None:
        self.preview.stop()
        super().run()

    def draw_region(self) -> None:
        with self._errors_in_place():
            volume, placement = locate(self._scan.layers()[0])
            empty = as_labels(volume.map_of(np.zeros(volume.grid_shape, np.uint8), "noise region"))
            layer = self.viewer.add_layer(Layer.create(*layer_data(empty, placement)))
            layer.mode = "paint"
            self.region.set(layer)
            self._aside("Paint a part of the image that holds nothing but an even level and noise.")

    def _idle(self) -> set[str]:
        layer = self._scan.widget.value
        has_frames = layer is not None and layer.ndim + layer.rgb == 4
        return super()._idle() if has_frames else {*super()._idle(), "fourth_axis"}

    def _work(self, arguments: Mapping[str, Any], layer: Layer | None) -> Callable[[ProgressCallback], Result]:
        self._asked = arguments
        return super()._work(arguments, layer)

    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        assert layer is not None
        self.results.present(Run(layer, placement, self._asked, result))
        frames = result.summary.get("fourth_axis")
        filtered = f"{result.summary['dimensions']}D"
        if isinstance(result, Denoised) and result.axes.spares_fmri:
            filtered += ", frame by frame, as it looks like fMRI"
        elif frames:
            filtered += f", with the frames as {_FRAMES[frames]}"
        self.results.figures.tell(f"{layer.name} was filtered in {filtered}.", _noise_figures(result))
        return {}

    def _prepare_preview(self, layer: Layer, view: Slice) -> Callable[[ProgressCallback], Result]:
        arguments = self._arguments(layer)
        previews = self._previews
        caution = self.caution.plain_text
        frames = slice(view.frame, view.frame + 1) if self.preview.follows_frames else slice(None)
        part = (frames, *view.region())[-arguments["image"].ndim :]
        identity = layer.unique_id, id(layer.data), arguments["image"].affine.tolist()

        def work(progress: ProgressCallback) -> Result:
            found = previews(identity, arguments, part, progress)
            return replace(found, warnings=tuple(text for text in found.warnings if text not in caution))

        return work

    def _style_preview(self) -> None:
        if self.preview.result is not None:
            show_as_noise(self.preview.layers, self.preview.result)

    def _switch_preview(self, on: bool) -> None:
        self._previews.forget()
        if on:
            self.results.leave()

    def _begin_preview(self) -> None:
        self.preview.switch.setChecked(True)

    def _follow_layers(self) -> None:
        super()._follow_layers()
        for layer in self.viewer.layers:
            if isinstance(layer, Labels):
                layer.events.paint.connect(self._follow_paint)
        if self.results.run is not None and self.results.run.scan not in self.viewer.layers:
            self.results.forget()
        self._follow_choices()

    def _follow_paint(self, event: Any) -> None:
        if event.source in (self.region.widget.value, self.fields["mask"].widget.value):
            self.preview.renew()

    def _follow_choices(self) -> None:
        idle = self._idle()
        caution = None
        with suppress(MedGPUError):  # Run says what is wrong
            layer = self._scan.layers()[0]
            volume = locate(layer)[0]
            choice = self.fields["fourth_axis"].widget
            identity = layer.unique_id, id(layer.data), volume.shape, volume.tr, volume.gradients is None
            if identity != self._glance[0]:  # this is called for each layer that any panel adds
                self._glance = identity, _frames_at_a_glance(volume)
            frames = self._glance[1]
            choice.native.setItemText(0, f"automatic: {_FRAMES[frames.kind]}" if frames else "automatic")
            dimensions = self.fields["dimensions"].widget.value
            fourth_axis = "auto" if "fourth_axis" in idle else choice.value
            axes = choose_axes(volume, dimensions, fourth_axis, frames=frames or Frames("time"))
            caution = fmri_caution(volume, axes)
            is_long = axes.fourth == "time" and volume.n_frames > _SHORT_SERIES
            self.preview.follows_frames = volume.ndim == 4 and (axes.fourth is None or is_long)
        self.caution.warn(caution)

    def _show_state(self) -> None:
        super()._show_state()
        self.results.view.setEnabled(not self.busy and self.results.run is not None)
        if not self.busy:
            self.results.settle()

    def _leave(self) -> None:
        super()._leave()
        if hasattr(self, "preview"):
            self.preview.stop()


def _frames_at_a_glance(volume: Volume) -> Frames | None:
    """What the frames are, unless finding out would hold up the window by reading a file."""
    if volume.n_frames < 2:
        return None
    if is_dask(volume.data) or isinstance(volume.data, np.memmap):
        return frames_without_reading(volume)
    return identify_frames(volume)


def _noise_figures(result: Result) -> dict[str, Any]:
    sigma = result.summary["sigma"]
    kind = result.summary["noise"]
    where = " at a mean of 1" * kind.startswith("Poisson")
    origin = "estimated" if result.settings["sigma"] is None else "as given"
    return {"noise SD": f"{sigma:.3g}{where}, {origin}", "noise": kind}
