"""Every visible layer's value at the crosshair, and the name of the region there."""

from html import escape
from typing import Any, NamedTuple

import numpy as np
from napari.layers import Labels, Layer
from qtpy import QtWidgets
from qtpy.QtCore import Qt

from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.from_layers import VECTORS_KEY
from napari_medgpu.plugin.panels.viewer.scene import Scene, index_within

_LONGEST_NAME = 22
_NUDGE = 1e-5  # voxels
_NOTHING = "\N{EN DASH}"


class Reading(NamedTuple):
    layer: str
    text: str


def readings(scene: Scene) -> list[Reading]:
    """From the top layer down, each from the layer's own voxel."""
    point = space.crosshair_of(scene.viewer).tolist()
    visible = [layer for layer in scene.placed if layer.visible]
    names = _short_names([layer.name for layer in visible])
    return [Reading(name, _text_at(point, layer, scene)) for name, layer in zip(names, visible, strict=True)]


class Readout(QtWidgets.QLabel):
    def __init__(self) -> None:
        super().__init__()
        self.readings: list[Reading] = []
        self.setTextFormat(Qt.TextFormat.RichText)
        self.setWordWrap(True)
        self.setAlignment(Qt.AlignmentFlag.AlignTop)
        self.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        policy = self.sizePolicy()
        policy.setHorizontalPolicy(QtWidgets.QSizePolicy.Policy.Ignored)
        self.setSizePolicy(policy)

    def refresh(self, scene: Scene) -> None:
        found = readings(scene)
        if len(found) != len(self.readings):
            self.setMinimumHeight(0)
        self.readings = found
        self.setVisible(bool(self.readings))
        where = "{:z.1f}, {:z.1f}, {:z.1f} mm".format(*space.crosshair_of(scene.viewer))
        rows = "".join(
            f"<tr><td style='white-space: pre'>{escape(name)}  </td><td>{escape(text)}</td></tr>"
            for name, text in self.readings
        )
        self.setText(f"<b>Crosshair at {where}</b><table>{rows}</table>")
        self._fit()

    def resizeEvent(self, event: Any) -> None:
        super().resizeEvent(event)
        self._fit()

    def _fit(self) -> None:
        """The height only grows, so that the controls beneath keep still as long names come and go."""
        self.setMinimumHeight(max(self.heightForWidth(self.width()), 0))


def _text_at(point_mm: list[float], layer: Layer, scene: Scene) -> str:
    place = scene.placed[layer]
    if place.scan.known.label_names:  # midway between two voxels the file's later one counts, as in a cluster table
        point_mm = (point_mm + _NUDGE * place.scan.affine[:3, :3].sum(axis=1)).tolist()
    index = index_within(place, point_mm)
    frame = scene.frame_in_view(layer)
    if index is None or frame is None:
        return "outside"
    if (vectors := layer.metadata.get(VECTORS_KEY)) is not None and vectors.shape[1:] == layer.data.shape[:-1]:
        return ", ".join(f"{part:z.2f}" for part in vectors[:, *index])
    value = np.asarray(scene.voxels(layer, frame)[tuple(index)])
    if isinstance(layer, Labels):
        return _region(int(value), layer, scene)
    unit = layer.metadata.get("unit") if np.isfinite(value).all() else None
    return ", ".join(map(_number, np.ravel(value))) + (f" {unit}" if unit else "")


def _region(label: int, layer: Layer, scene: Scene) -> str:
    if not label or (name := scene.placed[layer].scan.known.label_names.get(label)) is None:
        return str(label)
    match scene.space_match(layer):
        case "other":
            return "not named: the image is in another space"
        case "unknown":
            return f"{name} ({label}), if the image is in MNI space"
    return f"{name} ({label})"


def _number(value: np.generic) -> str:
    if value.dtype.kind != "f":
        return str(int(value.item()))
    return _NOTHING if np.isnan(value) else f"{value.item():z.5g}"


def _short_names(names: list[str]) -> list[str]:
    """A result's layer loses the brackets that name its source, unless only they tell it from another."""
    titles = [name.partition(" (")[0] for name in names]
    return [_shortened(title if titles.count(title) == 1 else name) for name, title in zip(names, titles, strict=True)]


def _shortened(name: str) -> str:
    """Names differ at their ends as often as at their starts."""
    half = _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[: half + 2]}…{name[3 - half :]}"
