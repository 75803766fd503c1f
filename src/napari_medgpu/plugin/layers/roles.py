"""Which layer shows what, so that showing it again updates that layer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from napari.components import ViewerModel
from napari.layers import Labels, Layer

from napari_medgpu.core.result import Result
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.edits import is_edited, keep_if_edited, note_contents
from napari_medgpu.plugin.layers.layer_data import LayerData
from napari_medgpu.plugin.layers.pacing import let_window_draw
from napari_medgpu.plugin.napari_private import forget_first_affine, forget_undo_history

ROLE_KEY = "medgpu role"


@dataclass(frozen=True)
class Role:
    """What a layer was made to show, so that showing that again finds it."""

    analysis: tuple[str, ...]
    map: str
    layer_name: str = ""
    """A layer that the user has renamed or duplicated is theirs to keep."""
    wanted_name: str = ""
    """napari adds a number to a name that is taken."""


def put(viewer: ViewerModel, analysis: tuple[str, ...], layers: dict[str, LayerData]) -> list[Layer]:
    """Add layers, or update those of the same analysis. One that the user has edited is kept beside the new one."""
    for name, layer in list(earlier_layers(viewer, analysis)):
        if is_edited(layer) and not (name in layers and _holds(layer, layers[name])):
            keep_if_edited(layer)
            layer.visible = False  # it would show through the new one
    earlier = dict(earlier_layers(viewer, analysis))
    shown = []
    for name, new in layers.items():
        let_window_draw()
        if name in earlier and _can_become(earlier[name], new):
            layer = earlier.pop(name)
            _update(layer, new)
            space.place(viewer, layer)
            if layer.metadata[ROLE_KEY].wanted_name != new.settings["name"]:
                layer.name = new.settings["name"]
        else:
            layer = viewer.add_layer(Layer.create(*new))
        shown.append(layer)
    for stale in earlier.values():
        let_window_draw()
        viewer.layers.remove(stale)
    for name, layer in zip(layers, shown, strict=True):
        layer.metadata[ROLE_KEY] = Role(analysis, name, layer.name, layers[name].settings["name"])
        note_contents(layer)
    let_window_draw()
    return shown


def with_roles(analysis: tuple[str, ...], layers: dict[str, LayerData]) -> list[LayerData]:
    """For a reader: the layers, marked as `put` marks them."""
    for name, new in layers.items():
        new.settings["metadata"][ROLE_KEY] = Role(analysis, name, new.settings["name"], new.settings["name"])
    return list(layers.values())


def earlier_layers(viewer: ViewerModel, analysis: tuple[str, ...]) -> Iterator[tuple[str, Layer]]:
    for layer in viewer.layers:
        role = layer.metadata.get(ROLE_KEY)
        if isinstance(role, Role) and (role.analysis, role.layer_name) == (analysis, layer.name):
            yield role.map, layer


def role_of(layer: Layer) -> str | None:
    """The name of the map that a layer was made to show, unless the user has renamed the layer to keep it."""
    role = layer.metadata.get(ROLE_KEY)
    return role.map if isinstance(role, Role) and role.layer_name == layer.name else None


def close_layers(viewer: ViewerModel, layers: Iterable[Layer]) -> None:
    """Remove those that are still open, unless the user has renamed or edited them."""
    for layer in layers:
        if layer in viewer.layers and role_of(layer) and not keep_if_edited(layer):
            viewer.layers.remove(layer)


def input_of(result: Result) -> tuple[str, ...]:
    return operator_of(result), result.source, str(next(iter(result.values())).origin)


def operator_of(result: Result) -> str:
    """A sweep's labels are those of one k-means, and share their layer with those of another k."""
    return "cluster.kmeans" if result.operator == "cluster.sweep" else result.operator


def _holds(layer: Layer, new: LayerData) -> bool:
    """Whether it has the new values already, as when a script changes an array and shows it again."""
    is_in_memory = isinstance(layer.data, np.ndarray) and isinstance(new.data, np.ndarray)
    return is_in_memory and np.array_equal(layer.data, new.data, equal_nan=True)


def _can_become(layer: Layer, new: LayerData) -> bool:
    same_kind = type(layer).__name__.lower() == new.type and getattr(layer, "rgb", None) == new.settings.get("rgb")
    return same_kind and layer.data.ndim == new.data.ndim and (new.type != "vectors" or layer.ndim == new.data.shape[2])


def _update(layer: Any, new: LayerData) -> None:
    """Its visibility, opacity and place in the list stay as the user has set them."""
    layer.metadata.update(new.settings["metadata"])
    layer.data = new.data
    if isinstance(layer, Labels):
        forget_undo_history(layer)  # or Undo would paint the old labels over the new
    layer.rotate = np.eye(layer.ndim)
    layer.shear = np.eye(layer.ndim)
    for key in sorted(new.settings.keys() - {"name", "visible", "rgb", "metadata"}):  # colormap before contrast_limits
        setattr(layer, key, new.settings[key])
    forget_first_affine(layer)
