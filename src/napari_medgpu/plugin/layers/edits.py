"""Noticing that the user has changed a layer of ours, by the brush or from the console, so that the change is kept."""

import zlib
from typing import Any, NamedTuple

import numpy as np
from napari.layers import Labels, Layer
from napari.utils.notifications import show_info

MAP_KEY = "medgpu map"
"""In a layer's metadata: a weak reference to the volume of the result that it shows."""

_CONTENTS_KEY = "medgpu contents"
_LARGEST_CHECKED = 1 << 26  # bytes


class _Contents(NamedTuple):
    layer_id: Any
    """napari copies metadata to a duplicate, which is not ours."""
    fingerprint: object


def note_contents(layer: Layer) -> None:
    """Record what a layer holds, once we have filled it."""
    layer.metadata[_CONTENTS_KEY] = _Contents(layer.unique_id, _fingerprint(layer))


def is_edited(layer: Layer) -> bool:
    """Whether a layer that we filled holds something else. Paint that was undone is no edit."""
    noted = layer.metadata.get(_CONTENTS_KEY)
    return noted is not None and noted.layer_id == layer.unique_id and noted.fingerprint != _fingerprint(layer)


def keep_if_edited(layer: Layer) -> bool:
    """Rename an edited layer, which makes it the user's, and say whether it was."""
    if not is_edited(layer):
        return False
    name = layer.name
    layer.name = f"{name} edited"
    show_info(f"Your changes to {name} are kept in the layer {layer.name}.")
    return True


def refill(layer: Layer, data: Any) -> bool:
    """Give a layer new data unless it was edited, and say whether it got them."""
    if keep_if_edited(layer):
        return False
    layer.data = data
    note_contents(layer)
    return True


def _fingerprint(layer: Layer) -> object:
    """A checksum of the values. A large or lazy image would take too long, so only its replacement is noticed."""
    data = layer.data
    if isinstance(data, np.ndarray) and (isinstance(layer, Labels) or data.nbytes <= _LARGEST_CHECKED):
        return data.shape, zlib.crc32(np.ascontiguousarray(data).data)
    return id(data)
