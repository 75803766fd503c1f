"""The clusterings that the panel offers, and which layers suit each."""

from collections.abc import Callable
from typing import NamedTuple

from napari.layers import Image

from napari_medgpu.plugin.layers.from_layers import VECTORS_KEY


class Method(NamedTuple):
    title: str
    suits: Callable[[Image], int] = lambda layer: 1 + (not layer.rgb)
    """How well a layer does as its input. With 0 it is of no use."""


def holds_directions(layer: Image) -> bool:
    return VECTORS_KEY in layer.metadata


METHODS = {
    "tissues": Method("Tissues", lambda layer: 0 if layer.rgb else 1 + (layer.ndim < 4)),
    "parcels": Method("Parcels", lambda layer: layer.ndim == 4 and not layer.rgb),
    "directions": Method(
        "Fibre directions",
        lambda layer: 2 * holds_directions(layer) or (layer.ndim == 4 and layer.level_shapes[0][0] == 3),
    ),
    "compress": Method("Compression"),
    "sweep": Method("Choosing k"),
    "kmeans": Method("Plain k-means"),
    "predict": Method("Saved centres"),
}
"""By their names in `mg.cluster`."""
