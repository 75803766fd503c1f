"""What a fit says about one voxel: its predicted signal, and the posterior of each unknown."""

from collections.abc import Mapping

import numpy as np
import pyqtgraph as pg
from qtpy.QtCore import QSignalBlocker
from qtpy.QtWidgets import QComboBox, QLabel, QVBoxLayout, QWidget

from napari_medgpu.core.gradients import fsl_to_scanner, in_fsl_frame
from napari_medgpu.dmri.scan import b_scaling
from napari_medgpu.dmri.scan.shells import shells_of
from napari_medgpu.io.metadata.gradient_files import as_gradients
from napari_medgpu.plugin.panels.diffusion.fits import Fit, main_maps
from napari_medgpu.plugin.panels.diffusion.gradients import shell_b
from napari_medgpu.plugin.widgets.controls import keep_narrow, row
from napari_medgpu.plugin.widgets.plot import GREY, ORANGE, Plot
from napari_medgpu.plugin.widgets.report import Report
from napari_medgpu.plugin.widgets.voxel_plot import Abscissa, Curve, Voxel

_SAMPLES = "_samples"
_HEIGHT = 80
_MOST_TICKS = 6
_CHANGED = "The scan or the model's file has changed since this fit, so the curve is not that of the maps. Run again."


def explain(fit: Fit, voxel: Voxel) -> Curve:
    if (values := fit.at(voxel)) is None:
        return Curve(against=_abscissas(fit, None), text="not fitted.")
    names = [name for name in (*main_maps(fit.result), "residual") if name in values]
    was = fit.result["residual"].data[voxel]
    is_same = np.isclose(values["residual"], was, rtol=1e-2, atol=1e-4 * abs(values["s0"]))
    axis = next((values.get(name) for name, item in fit.result.maps.items() if item.kind == "direction"), None)
    text = ", ".join(f"{name}\xa0{values[name]:.3g}" for name in names)
    predicted = values["predicted"]
    if left_out := fit.result.settings.get("volumes_left_out"):
        predicted = np.minimum(predicted, np.delete(predicted, left_out).max())  # kurtosis soars beyond its shells
        text += f". {len(left_out)} of the volumes were not fitted"
    return Curve(predicted, _abscissas(fit, axis), text, [_CHANGED] if not is_same else [], values)


def _abscissas(fit: Fit, axis: np.ndarray | None) -> list[Abscissa]:
    scan = fit.arguments["dwi"]
    constants = fit.arguments.get("constants") or {}
    found = [Abscissa(name, np.array(values)) for name, values in constants.items() if isinstance(values, list)]
    given = fit.arguments.get("gradients") or scan.gradients
    if given is None or "gradients" not in fit.arguments or "b" in constants:
        return found
    table = in_fsl_frame(as_gradients(given), scan.affine)
    if fit.result.settings.get("b_scaling"):
        table = b_scaling.scaled(table)
    found.append(Abscissa("b-value", table.bvals))
    if not any(item.kind == "direction" for item in fit.result.maps.values()):
        return found
    # Within a shell the volumes run from along the main axis to across it, so that a fibre's signal is a smooth rise.
    vectors = table.bvecs @ fsl_to_scanner(scan.affine).T if scan.placed else as_gradients(given).bvecs
    alignment = np.zeros(len(table)) if axis is None else np.abs(vectors @ axis)
    shells = shells_of(table.bvals)
    order = np.concatenate([shell[np.argsort(-alignment[shell], kind="stable")] for shell in shells])
    rank = np.argsort(order)
    labelled = shells[:: -(-len(shells) // _MOST_TICKS)]
    ticks = [(float(rank[shell].mean()), shell_b(table.bvals[shell])) for shell in labelled]
    return [Abscissa("b, then angle", rank, ticks), *found]


class Posterior(QWidget):
    """A histogram of one unknown's samples in the voxel that was clicked."""

    def __init__(self) -> None:
        super().__init__()
        self._values: Mapping[str, np.ndarray] = {}
        self.unknown = keep_narrow(QComboBox())
        self.plot = Plot()
        self.report = Report()
        self.plot.hideAxis("left")
        self.plot.setFixedHeight(_HEIGHT)
        self.bars = pg.BarGraphItem(x0=[0], x1=[1], height=[0], brush=GREY, pen=pg.mkPen(None))
        self.mean = pg.InfiniteLine(pen=pg.mkPen(ORANGE, width=2))
        self.plot.addItem(self.bars)
        self.plot.addItem(self.mean)
        column = QVBoxLayout(self)
        column.setContentsMargins(0, 0, 0, 0)
        for widget in (row(QLabel("Posterior of"), self.unknown), self.plot, self.report):
            column.addWidget(widget)
        self.unknown.currentIndexChanged.connect(self._draw)

    def present(self, curve: Curve | None) -> None:
        self._values = (curve and curve.details) or {}
        names = [name.removesuffix(_SAMPLES) for name in self._values if name.endswith(_SAMPLES)]
        names = [name for name in names if name != "sigma"]  # it is no unknown of the model
        self.setVisible(bool(names))
        if names:
            chosen = self.unknown.currentText()
            with QSignalBlocker(self.unknown):
                self.unknown.clear()
                self.unknown.addItems(names)
                self.unknown.setCurrentText(chosen)
            self._draw()

    def _draw(self) -> None:
        name = self.unknown.currentText()
        samples = self._values[name + _SAMPLES].astype(float).ravel()
        mean = self._values[name]
        if mean.ndim:
            samples = np.degrees(np.arccos(np.minimum(np.abs(samples.reshape(-1, 3) @ mean), 1)))
            words = f"Degrees from the mean axis: 90% of the samples are within {np.quantile(samples, 0.9):.3g}°."
        else:
            low, high = np.quantile(samples, (0.05, 0.95))
            words = (
                f"{mean:.3g} ± {self._values[f'{name}_sd']:.2g}; 90% from {low:.3g} to {high:.3g}. "
                f"{len(samples)} samples, worth {self._values[f'{name}_ess']:.0f} independent ones."
            )
        counts, edges = np.histogram(samples[np.isfinite(samples)], int(np.clip(2 * len(samples) ** 0.5, 5, 40)))
        self.bars.setOpts(x0=edges[:-1], x1=edges[1:], height=counts)
        self.mean.setPos(0 if mean.ndim else float(mean))
        self.plot.setRange(xRange=(0 if mean.ndim else edges[0], edges[-1]), yRange=(0, counts.max()), padding=0.06)
        self.plot.follow_theme()
        self.report.tell(words)
