"""The panels that measure a layer of streamlines."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyqtgraph as pg
from napari.components import ViewerModel
from napari.layers import Image, Layer

import napari_medgpu as mg
from napari_medgpu.core.result import Result
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.streamlines.files import read_streamlines
from napari_medgpu.plugin.forms.layer_fields import Mask, Scan, offer
from napari_medgpu.plugin.forms.panel import Panel
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.plugin.layers.saved import Saved
from napari_medgpu.plugin.layers.streamlines import has_lines, lines_in
from napari_medgpu.plugin.widgets.plot import ORANGE, Plot
from napari_medgpu.tracts.bundles import BUNDLE, PROFILE
from napari_medgpu.tracts.tables import MATRIX

_PLOT_HEIGHTS = (150, 260)


class _Lines(Scan):
    """Until the user chooses, the topmost layer of streamlines."""

    def refresh(self) -> None:
        layers = [layer for layer in self._layers if has_lines(layer)]
        self._is_picked &= self.widget.value in layers
        chosen = self.widget.value if self._is_picked else next(reversed(layers), None)
        offer(self.widget, [(layer.name, layer) for layer in layers], chosen)

    def layers(self) -> list[Image]:
        if self.widget.value is None:
            raise MedGPUError("No streamlines are open. Run Track fibres, or open a .tck, .trk or .trx file.")
        return []

    def value(self, scan: Layer | None) -> Any:
        return lines_in(self.widget.value.as_layer_data_tuple()[1])

    def code(self, scan: Layer | None) -> Code:
        lines = self.value(scan)
        from_layer = f"mg.from_layer(viewer.layers[{self.widget.value.name!r}])"
        return lambda: repr(str(lines.origin)) if _are_in_their_file(lines) else from_layer


def _are_in_their_file(lines: Streamlines) -> bool:
    with suppress(MedGPUError):
        return lines.origin is not None and np.array_equal(read_streamlines(lines.origin).points, lines.points)
    return False


class _Map(Mask):
    """Until the user chooses, an open map of FA."""

    def refresh(self) -> None:
        layers = [layer for layer in self._layers if isinstance(layer, Image) and not layer.rgb and layer.ndim == 3]
        of_fa = (layer for layer in reversed(layers) if "fa" in layer.name.lower().replace("_", " ").split())
        chosen = self.widget.value if self.widget.value in layers else next(of_fa, None)
        offer(self.widget, [("choose…", None), *((layer.name, layer) for layer in layers)], chosen)

    def value(self, scan: Layer | None) -> Any:
        if self.widget.value is None:
            raise MedGPUError("No map is chosen. Open one such as FA, or run Diffusion fit.")
        return super().value(scan)


class _TablePanel(Panel):
    def _present(self, result: Result, placement: Placement, layer: Layer | None) -> Mapping[str, Any]:
        return self._draw(result)

    def _reopen(self, saved: Saved) -> Mapping[str, Any]:
        return self._draw(saved.result)

    def _draw(self, result: Result) -> Mapping[str, Any]:
        raise NotImplementedError


class BundlePanel(_TablePanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        about = "Averages a map over all the streamlines of a layer."
        super().__init__(napari_viewer, mg.tracts.measure, own=[_Lines("tracks"), _Map("image")], about=about)
        self.figure_button.hide()

    def _draw(self, result: Result) -> Mapping[str, Any]:
        return {**result.summary, **{name: float(result.tables[BUNDLE][name].iloc[0]) for name in ("median", "sd")}}


class _PlotPanel(_TablePanel):
    def __init__(self, viewer: ViewerModel, operator: Any, **form: Any) -> None:
        self.plot = Plot()
        self.plot.limit_height(*_PLOT_HEIGHTS)
        self.plot.hide()
        super().__init__(viewer, operator, **form)
        self._page.insertWidget(1, self.plot)

    def _show_state(self) -> None:
        super()._show_state()
        self.plot.setVisible(self.result is not None)


class ProfilePanel(_PlotPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        about = "Measures a map along a bundle whose streamlines run between the same two ends."
        super().__init__(napari_viewer, mg.tracts.profile, own=[_Lines("tracks"), _Map("image")], about=about)

    def _draw(self, result: Result) -> Mapping[str, Any]:
        distance, mean, sd = result.tables[PROFILE][["distance_mm", "mean", "sd"]].to_numpy(float).T
        self.plot.clear()
        for side in (-1, 1):
            self.plot.plot(distance, mean + side * sd, pen=pg.mkPen(f"{ORANGE}70"), connect="finite")
        self.plot.plot(distance, mean, pen=pg.mkPen(ORANGE, width=2), connect="finite")
        self.plot.setLabels(bottom=f"mm, {result.summary['course']}", left="mean ± SD")
        return result.summary


class ConnectomePanel(_PlotPanel):
    def __init__(self, napari_viewer: ViewerModel) -> None:
        about = "Counts the streamlines that join each two regions of an atlas in their space."
        super().__init__(napari_viewer, mg.tracts.connectome, own=[_Lines("tracks")], about=about)

    def _arguments(self, layer: Layer | None) -> dict[str, Any]:
        if self.fields["labels"].chosen() is None:
            raise MedGPUError("No regions are chosen. Choose a Labels layer, a file or an atlas.")
        return super()._arguments(layer)

    def _draw(self, result: Result) -> Mapping[str, Any]:
        counts = result.tables[MATRIX].drop(columns=["label", "name"]).to_numpy(float)
        picture = pg.ImageItem(np.log1p(counts), levels=(0, np.log1p(max(counts.max(), 1))), colorMap="inferno")
        picture.setPos(0.5, 0.5)
        self.plot.clear()
        self.plot.addItem(picture)
        self.plot.getPlotItem().invertY()
        self.plot.setLabels(bottom="region; the colour is the logarithm of the count")
        return result.summary
