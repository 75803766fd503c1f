"""The fields for the images of a registration, and the start that a move by hand gives."""

from collections.abc import Callable
from typing import Any

import numpy as np
from magicgui import widgets
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer

from napari_medgpu.anatomy.templates import NAMES
from napari_medgpu.core.transform import Transform
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.fields import Field
from napari_medgpu.plugin.forms.layer_fields import Mask, Scan, offer
from napari_medgpu.plugin.forms.script import Code, layer_code, worked_out
from napari_medgpu.plugin.layers.from_layers import from_layer, locate
from napari_medgpu.plugin.layers.placement import KIND_KEY, METADATA_KEY, Placement

PICTURE_KEY = "medgpu comparison"
"""In the metadata of a layer that is only for looking at."""

_TEMPLATES = {NAMES[0]: "MNI template", **{name: name for name in NAMES[2:]}}


def is_scan(layer: Layer) -> bool:
    """Whether it is a grey image that no panel made."""
    return isinstance(layer, Image) and not layer.rgb and KIND_KEY not in layer.metadata


def is_data(layer: Layer) -> bool:
    return PICTURE_KEY not in layer.metadata and not getattr(layer, "rgb", False)


def before_move(layer: Layer) -> Volume | None:
    """A volume with the place that a layer came with, if it has since been shifted or turned by hand."""
    volume, now = locate(layer)
    origin = layer.metadata.get(METADATA_KEY) or Placement.of(Volume(np.broadcast_to(0, volume.grid_shape)))
    if (now.geometry.shape, now.geometry.units) != (origin.geometry.shape, origin.geometry.units):
        return None
    move = (now.geometry.matrix_mm @ np.linalg.inv(origin.geometry.matrix_mm))[:3, :3]
    is_rigid = np.allclose(move @ move.T, np.eye(3), atol=1e-4) and np.linalg.det(move) > 0
    return origin.scan if is_rigid and not now.geometry.coincides_with(origin.geometry) else None


def unmoved(layer: Layer, like: Layer | None = None) -> Volume:
    """A layer's volume where its file puts it, which is where a transform must start. `like` is a mask's scan."""
    volume = from_layer(layer, like=like)
    before = _place_for(layer, like)
    return volume if before is None else volume.with_data(volume.data, affine=before.affine, placed=before.placed)


def unmoved_code(layer: Layer, like: Layer | None = None) -> Code:
    code = layer_code(layer, like)
    if (before := _place_for(layer, like)) is None:
        return code
    affine = before.affine.tolist() if before.placed else None
    return lambda: f"(moved := {worked_out(code)}).with_data(moved.data, affine={affine})"


def _place_for(layer: Layer, like: Layer | None) -> Volume | None:
    """A mask that was drawn on a moved scan goes back with it."""
    if like is not None and METADATA_KEY not in layer.metadata:
        lies_on_it = locate(layer, like)[1].geometry.coincides_with(locate(like)[1].geometry)
        return before_move(like if lies_on_it else layer)
    return before_move(layer)


class Moving(Scan):
    def __init__(self, name: str) -> None:
        super().__init__(name, suits=is_scan)

    def _best(self) -> Image | None:
        """The selected scan or else that opened last, since the fixed one is usually open first."""
        best = super()._best()
        scans = [layer for layer in self._layers if is_scan(layer)]
        is_selected = best in self._first and best in scans and all(scan in self._older for scan in scans)
        return best if self._is_picked or is_selected or not scans else scans[-1]

    def value(self, scan: Layer | None) -> Volume:
        return unmoved(self.layers()[0])

    def code(self, scan: Layer | None) -> Code:
        return unmoved_code(self.layers()[0])


class Fixed(Field):
    """Another Image layer, or a template."""

    _is_picked = False

    def __init__(self, name: str, moving: Moving) -> None:
        super().__init__(name)
        self._moving = moving

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        self._layers = viewer.layers
        box = widgets.ComboBox()
        box.native.activated.connect(lambda _: self.set(box.value))
        return box

    def set(self, value: Any) -> None:
        super().set(value)
        self._is_picked = True

    def refresh(self) -> None:
        images = [layer for layer in self._layers if isinstance(layer, Image) and is_data(layer)]
        self._is_picked &= self.widget.value in [*images, *_TEMPLATES]
        others = [layer for layer in images if is_scan(layer) and layer is not self._moving.widget.value]
        chosen = self.widget.value if self._is_picked else next(iter(others), NAMES[0])
        templates = [(title, name) for name, title in _TEMPLATES.items()]
        offer(self.widget, [*((layer.name, layer) for layer in images), *templates], chosen)

    def layer(self) -> Layer | None:
        return self.widget.value if isinstance(self.widget.value, Layer) else None

    def value(self, scan: Layer | None) -> Any:
        layer = self.layer()
        if layer is None or scan is None:
            return self.widget.value
        if layer is scan:
            raise MedGPUError(f"{scan.name} is both the moving and the fixed image. Choose another for one of them.")
        fixed = from_layer(layer)
        if fixed.placed != (before_move(scan) or locate(scan)[0]).placed:  # one would be the other's mirror image
            plain = scan.name if fixed.placed else layer.name
            other = layer.name if fixed.placed else scan.name
            raise MedGPUError(f"{other} has a scale or a place, but {plain} has none. Give it one too.")
        return fixed

    def code(self, scan: Layer | None) -> Code:
        layer = self.layer()
        return repr(self.widget.value) if layer is None else layer_code(layer)

    def exported(self) -> Any:
        return self.widget.value


class MovingMask(Mask):
    def value(self, scan: Layer | None) -> Any:
        chosen = self.widget.value
        return unmoved(chosen, scan) if isinstance(chosen, Layer) else chosen

    def code(self, scan: Layer | None) -> Code:
        chosen = self.widget.value
        return unmoved_code(chosen, scan) if isinstance(chosen, Layer) else repr(chosen)


class FixedMask(Mask):
    def __init__(self, name: str, fixed: Callable[[], Layer | None]) -> None:
        super().__init__(name)
        self._fixed = fixed

    def value(self, scan: Layer | None) -> Any:
        return super().value(self._fixed())

    def code(self, scan: Layer | None) -> Code:
        return super().code(self._fixed())


def start_by_hand(moving: Layer, fixed: Layer | None) -> Transform | None:
    """The transform that pairs the points which the viewer shows together, if the moving layer was moved."""
    if (before := before_move(moving)) is None:
        return None
    place = locate(moving)[1]
    back = before.affine @ np.linalg.inv(place.scan.affine)
    if fixed is None:
        return Transform.linear(back)
    return Transform.linear(back @ place.world_to_ras @ np.linalg.inv(locate(fixed)[1].world_to_ras))


class DrawnLabels(Mask):
    """Labels that must be given. The newest Labels layer is chosen unasked."""

    def refresh(self) -> None:
        super().refresh()
        if self.widget.value is None:
            self.set(next((layer for layer in reversed(self._layers) if isinstance(layer, Labels)), None))

    def value(self, scan: Layer | None) -> Any:
        if self.widget.value is None:
            raise MedGPUError(f"No {self.label.lower()} are chosen. Draw them in a Labels layer, or open them.")
        return super().value(scan)


class Region(Mask):
    """A mask whose default is one of its words."""

    def _make(self, default: Any, viewer: ViewerModel) -> Any:
        box = super()._make(default, viewer)
        del self._words[None]
        return box

    def refresh(self) -> None:
        super().refresh()
        if self.widget.value is None:
            self.set(self.option.default)


class ImageOrLabels(Scan):
    """Any layer that has voxels. The newest that no panel made is chosen unasked."""

    def refresh(self) -> None:
        layers = [
            layer for layer in self._layers if isinstance(layer, Image | Labels) and PICTURE_KEY not in layer.metadata
        ]
        is_kept = self._is_picked and self.widget.value in layers
        newest = max(reversed(layers), key=lambda layer: KIND_KEY not in layer.metadata, default=None)
        chosen = self.widget.value if is_kept else newest
        offer(self.widget, [(layer.name, layer) for layer in layers], chosen)
