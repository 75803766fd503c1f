"""The field for what fibres are followed in: a layer, the result that it belongs to, or a folder."""

from collections.abc import Hashable
from pathlib import Path
from typing import Any

from napari.layers import Image, Labels, Layer
from qtpy.QtWidgets import QFileDialog, QWidget

from napari_medgpu.core import harmonics
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.results.folder import is_result
from napari_medgpu.plugin.forms.layer_fields import Scan, offer
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers.from_layers import VECTORS_KEY, from_layer, locate, place_of
from napari_medgpu.plugin.layers.placement import METADATA_KEY, Placement, has_gradients
from napari_medgpu.plugin.layers.roles import role_of
from napari_medgpu.plugin.layers.saved import result_behind
from napari_medgpu.plugin.widgets.controls import button, row

_LEAST_ORDER = 4


def _suits(layer: Image) -> int:
    """FODs come first, and then a result's main direction. Any other map of such a result stands for it too."""
    if VECTORS_KEY in layer.metadata:
        return 1 + (role_of(layer) == "direction")
    if layer.ndim != 4 or has_gradients(layer):
        return 1 if "direction" in (result_behind(layer) or ()) else -1
    frames = layer.data.shape[0]
    return 3 if (harmonics.order_of(frames) or 0) >= _LEAST_ORDER else 0 if frames in (3, 6, 9, 12) else -1


class Source(Scan):
    """A layer of a panel's result stands for that whole result, with its FA, its other sticks and its samples."""

    def __init__(self, name: str) -> None:
        super().__init__(name, _suits, enough=3)
        self._folder: Path | None = None

    def native(self) -> QWidget:
        browse = button("…", "Choose the folder of a deconvolution, a fit or bedpostx.", self._browse)
        browse.setFixedWidth(28)
        return row(self.widget.native, browse)

    def set(self, value: Any) -> None:
        """A layer or a folder."""
        if isinstance(value, str | Path):
            self._folder = Path(value).absolute()
        elif value is not None:
            self._folder = None
            super().set(value)
        self.refresh()
        self.widget.changed.emit(value)

    def refresh(self) -> None:
        choices: list[tuple[str, Any]] = [(layer.name, layer) for layer in self._layers if isinstance(layer, Image)]
        if self._folder is None:
            offer(self.widget, choices, self._best())
        else:
            offer(self.widget, [(self._folder.name, None), *choices], None)

    def layers(self) -> list[Image]:
        if self._folder is None and self.widget.value is None:
            raise MedGPUError("There is nothing to track in. Run Deconvolve or Diffusion fit, or open an FOD image.")
        return [] if self._folder else [self.widget.value]

    def identity(self) -> Hashable:
        """It changes when another source is chosen, or the layer is moved or gets other data."""
        if not (layers := self.layers()):
            return self._folder
        return layers[0].unique_id, id(layers[0].data), locate(layers[0])[0].affine.round(4).tobytes()

    def placement(self) -> Placement:
        """The grid that new regions are drawn on: the source's, or for a folder that of the topmost scan."""
        if layers := self.layers():
            place = locate(layers[0])[1]
        else:
            scans = (place_of(layer) for layer in reversed(self._layers) if isinstance(layer, Image | Labels))
            if (place := next(filter(None, scans), None)) is None:  # type: ignore[assignment]
                raise MedGPUError("There is no image to place a region on. Open one of this subject.")
        if len(place.geometry.shape) < 3:
            raise MedGPUError(f"{place.scan.name} is 2D, and fibres are tracked in 3D. Choose another source.")
        return place

    def value(self, scan: Layer | None) -> Any:
        if not (layers := self.layers()):
            return str(self._folder)
        return result_behind(layers[0]) or from_layer(layers[0])

    def code(self, scan: Layer | None) -> Code:
        if not (layers := self.layers()):
            return repr(str(self._folder))
        if result_behind(layers[0]) is None:
            return super().code(scan)
        file = layers[0].metadata[METADATA_KEY].scan.path
        if file is not None and is_result(file.parent):
            return repr(str(file.parent))
        if VECTORS_KEY in layers[0].metadata:
            raise MedGPUError(
                f"A script needs the whole result that {layers[0].name} belongs to. Save that, and choose its folder."
            )
        return super().code(scan)

    def _browse(self) -> None:
        if folder := QFileDialog.getExistingDirectory(self.widget.native, "A deconvolution, a fit or bedpostx"):
            self.set(folder)
