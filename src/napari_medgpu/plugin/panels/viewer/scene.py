"""The open layers whose place in the scanner is known, for the parts of the panel to share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtCore import QObject, QTimer, Signal

from napari_medgpu.plugin.layers.from_layers import place_of
from napari_medgpu.plugin.layers.placement import Placement

_MOVES = {"data", "scale", "translate", "rotate", "shear", "affine", "units", "axis_labels", "name"}
_CHANGES = {"inserted", "removed", "moved", "reordered", "visible", "colormap", *_MOVES}


class Scene(QObject):
    """Locating a layer is too slow to do whenever the mouse moves, so it is done when the layer changes."""

    changed = Signal()

    def __init__(self, viewer: ViewerModel, parent: Any) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self._places: dict[Layer, Placement | None] = {}
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self.changed)

    def note(self, event: Any) -> None:
        """Take an event of the layer list or of its selection. Many in a row make one signal."""
        if event.type in _MOVES:
            self._places.pop(event.sources[0], None)
        elif event.type == "removed":
            self._places.pop(event.value, None)
        if event.type in _CHANGES or event.type == "active":
            self._timer.start(0)

    def forget(self) -> None:
        self._places.clear()

    @property
    def placed(self) -> dict[Layer, Placement]:
        """Images and labels, from the top down."""
        layers = [layer for layer in reversed(self.viewer.layers) if isinstance(layer, Image | Labels)]
        self._places = {layer: self._places[layer] if layer in self._places else place_of(layer) for layer in layers}
        return {layer: place for layer, place in self._places.items() if place is not None}

    @property
    def in_sight(self) -> dict[Layer, Placement]:
        """The selected layer first, then from the top down."""
        active = self.viewer.layers.selection.active
        visible = [(layer, place) for layer, place in self.placed.items() if layer.visible]
        return dict(sorted(visible, key=lambda pair: pair[0] is not active))


def index_within(place: Placement, point_mm: Sequence[float]) -> list[int] | None:
    """The layer's index for a point in RAS mm, if it has a voxel there."""
    index = place.index_of(point_mm)
    return index if (np.greater_equal(index, 0) & np.less(index, place.geometry.shape)).all() else None
