"""The denoising panel's inputs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from napari.components import ViewerModel
from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QSlider, QWidget

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.controls import button, row
from napari_medgpu.plugin.fields import Amount, Choice, Field, Mask, Switch

_STEPS, _STRONGEST = 20, 3  # steps to a strength of 1
_OR_NOT = {"let the image decide": None, "yes": True, "no": False}


@dataclass
class Strength(Amount):
    """A slider over the useful range, beside a box that takes any value."""

    name: str = "strength"
    label: str = "Strength"
    tip: str = "Filter as if the noise were this many times as strong. 0 changes nothing."

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        edit = super()._make(default, viewer)
        edit.native.setFixedWidth(46)
        self.slider = QSlider(Qt.Orientation.Horizontal)
        self.slider.setRange(0, _STEPS * _STRONGEST)
        self.slider.setPageStep(_STEPS // 4)
        self.slider.setValue(round(default * _STEPS))
        self.slider.setToolTip(self.tip)
        self.slider.valueChanged.connect(self._slide)
        edit.changed.connect(self._follow_text)
        return edit

    def native(self) -> QWidget:
        return row(self.slider, self.widget.native)

    def _slide(self, step: int) -> None:
        self.set(step / _STEPS)

    def _follow_text(self) -> None:
        with suppress(MedGPUError), QSignalBlocker(self.slider):
            self.slider.setValue(round(min(self.value(None) or 0, _STRONGEST) * _STEPS))


class NoiseRegion(Mask):
    def __init__(self, draw: Callable[[], None]) -> None:
        super().__init__(
            "noise_region", "Measure in", "A flat part of the image, in which the noise is measured. None uses it all."
        )
        self.draw_button = button("Draw", "Add a layer in which to paint the region.", draw)

    def native(self) -> QWidget:
        self.draw_button.setFixedWidth(self.draw_button.fontMetrics().horizontalAdvance("Draw") + 16)
        return row(self.widget.native, self.draw_button)


def axis_options() -> list[Field]:
    return [
        Choice(
            "dimensions",
            "Filter in",
            "How many axes are filtered together: automatically all, but 3 for fMRI. "
            "In 2D these are the slices as the file stores them.",
            {"automatic": None, "2D, slice by slice": 2, "3D, frame by frame": 3, "4D": 4},
        ),
        Choice(
            "fourth_axis",
            "Frames",
            "What the fourth axis is. Channels, such as diffusion directions or echoes, have no order.",
            {"automatic": "auto", "time": "time", "a cycle: heartbeat": "cyclic", "channels": "channels"},
        ),
    ]


def noise_model() -> Field:
    return Choice(
        "noise",
        "Noise",
        "Rician also removes the bias of MR magnitudes. Automatic is Gaussian, and may rise with intensity.",
        {"automatic": "auto", "Gaussian": "gaussian", "Rician: MR magnitudes": "rician", "Poisson: counts": "poisson"},
    )


def second_stage() -> Field:
    return Switch("refine", "Best quality", "Run the second (DCT) stage. Without it the filter is faster but worse.")


def more_options(region: NoiseRegion) -> list[Field]:
    return [
        Mask(tip="Voxels where this layer is 0 are left as they are. A zero-filled background needs no mask."),
        region,
        Amount("sigma", "Noise level", "The noise's standard deviation, in the image's units.", "estimate it"),
        Choice("correlated", "Correlated", "Whether nearby voxels share their noise, as in CT.", _OR_NOT),
        Choice("varying", "Varying", "Whether the noise is stronger in some places.", _OR_NOT),
        Choice("per_frame", "Per frame", "Whether each frame has a noise level of its own, as in gated CT.", _OR_NOT),
        Choice(
            "method",
            "Method",
            "Monomial filtering is the published method. Multi-scale is faster, and as a rule better.",
            {"multi-scale": "multiscale", "monomial": "monomial"},
        ),
        Choice(
            "convolution",
            "Convolution",
            "How the monomial filters are applied.",
            {"whichever is faster": "auto", "spatial": "spatial", "FFT": "fft"},
        ),
    ]
