"""The open layers whose place in the scanner is known, for the parts of the panel to share."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer
from qtpy.QtCore import QObject, QTimer, Signal

from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.from_layers import place_of
from napari_medgpu.plugin.layers.placement import Placement
from napari_medgpu.regions.spaces import check_same_space

SpaceMatch = Literal["same", "other", "unknown"]

_MOST_READ = 1 << 26  # voxels
_MOVES = {"data", "scale", "translate", "rotate", "shear", "affine", "units", "axis_labels", "name", "metadata"}
_CHANGES = {"inserted", "removed", "moved", "reordered", "visible", "colormap", *_MOVES}


class Scene(QObject):
    """Locating a layer is too slow to do whenever the mouse moves, so it is done when the layer changes."""

    changed = Signal()

    def __init__(self, viewer: ViewerModel, parent: Any) -> None:
        super().__init__(parent)
        self.viewer = viewer
        self._places: dict[Layer, Placement | None] = {}
        self._box_mm: np.ndarray | None = None
        self._read: dict[Layer, tuple[tuple[int, ...], np.ndarray]] = {}
        self._framed: set[Layer] = set()
        self._matches: dict[Layer, SpaceMatch] = {}
        self._timer = QTimer(self)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self.changed)

    def note(self, event: Any) -> None:
        """Take an event of the layer list or of its selection. Many in a row make one signal."""
        if event.type in _MOVES or event.type == "paint":
            self._read.pop(event.sources[0], None)
        if event.type in _MOVES:
            self._places.pop(event.sources[0], None)
        elif event.type == "removed":
            self._places.pop(event.value, None)
            self._read.pop(event.value, None)
        if event.type in ("inserted", "removed"):
            self._framed.clear()
        if event.type in _CHANGES or event.type == "active":
            self._box_mm = None
            self._matches.clear()
            self._timer.start(0)

    def forget(self) -> None:
        self._places.clear()
        self._read.clear()
        self._framed.clear()
        self._matches.clear()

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

    @property
    def box_mm(self) -> np.ndarray:
        """The least and the greatest world coordinates of the layers in sight. There must be some.

        Hiding a layer leaves it as it is, so that nothing shifts while the user blinks between two.
        """
        if self._box_mm is None:
            self._framed |= set(self.in_sight)
            boxes = np.array([place.geometry.box_mm for layer, place in self.placed.items() if layer in self._framed])
            self._box_mm = np.array([boxes[:, 0].min(axis=0), boxes[:, 1].max(axis=0)])
        return self._box_mm

    def frame_in_view(self, layer: Layer) -> tuple[int, ...] | None:
        """The index of a layer's frame: empty for a 3D layer, and None if the slider is beyond its frames."""
        place = self.placed[layer]
        if (frames := place.geometry.frames) is None:
            return ()
        frame = round((self.viewer.dims.point[-layer.ndim] - frames.start) / frames.step)
        return (frame,) if 0 <= frame < place.shape[0] else None

    def voxels(self, layer: Layer, frame: tuple[int, ...]) -> Any:
        """A frame's array. One from disk is kept, unless it is huge: the other planes cross all of it at every move."""
        data = layer.data[0] if layer.multiscale else layer.data
        if isinstance(data, np.ndarray) or self.is_too_large(layer):
            return data[frame]
        if layer not in self._read or self._read[layer][0] != frame:
            self._read[layer] = frame, np.asarray(data[frame])
        return self._read[layer][1]

    def is_too_large(self, layer: Layer) -> bool:
        """Whether a plane across its stored slices would hold up the window."""
        return not isinstance(layer.data, np.ndarray) and math.prod(self.placed[layer].geometry.shape) > _MOST_READ

    @property
    def top_image(self) -> Layer | None:
        """The map or scan that the user sees, and that an atlas would name."""
        return next((layer for layer in self.placed if layer.visible and isinstance(layer, Image)), None)

    def space_match(self, atlas: Layer) -> SpaceMatch:
        """Whether an atlas lies in the space of the top image."""
        if atlas not in self._matches:
            image = self.top_image
            self._matches[atlas] = "same" if image is None else _space_match(self.placed[atlas], self.placed[image])
        return self._matches[atlas]


def _space_match(atlas: Placement, image: Placement) -> SpaceMatch:
    warnings: list[str] = []
    try:
        check_same_space(atlas.blank, image.blank, warnings.append)
    except MedGPUError:
        return "other"
    return "unknown" if warnings else "same"


def index_within(place: Placement, point_mm: Sequence[float]) -> list[int] | None:
    """The layer's index for a point in RAS mm, if it has a voxel there. Ties go as in napari's slicing."""
    index = np.linalg.solve(place.index_to_ras, [*point_mm, 1])[:3].round(6).round().astype(int).tolist()
    return index if (np.greater_equal(index, 0) & np.less(index, place.geometry.shape)).all() else None
