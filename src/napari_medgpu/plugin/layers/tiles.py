"""Layers side by side, in napari's grid mode."""

import weakref
from collections.abc import Sequence

from napari.components import ViewerModel
from napari.layers import Layer

from napari_medgpu.plugin.napari_private import one_scene_update

_TITLE_POINTS = 7  # napari's own size cuts off a long name in a small tile


def arrange(viewer: ViewerModel, tiles: Sequence[Sequence[Layer]]) -> None:
    """Show only these layers, under the name of each tile's last one.

    napari's grid deals out the list so many layers to a tile, so a tile with fewer is filled up with hidden ones.
    """
    with one_scene_update(viewer):
        _deal(viewer, tiles)
    if tiles:
        viewer.layers.selection.active = tiles[-1][-1]
    viewer.reset_view()


def _deal(viewer: ViewerModel, tiles: Sequence[Sequence[Layer]]) -> None:
    layers = viewer.layers
    grid = viewer.canvas.grid
    seen = [layer for tile in tiles for layer in tile]
    hidden = [layer for layer in layers if layer not in seen]
    grid.enabled = False
    for layer in layers:
        if layer.visible != (layer in seen):
            layer.visible = layer in seen
        layer.name_overlay.visible = any(layer is tile[-1] for tile in tiles)
    for tile in tiles:
        tile[-1].name_overlay.font_size = _TITLE_POINTS
    stride = max(map(len, tiles), default=1)
    order = []
    for tile in tiles:
        order += [*(hidden.pop() for _ in range(min(stride - len(tile), len(hidden)))), *tile]
    beneath = len(hidden) // stride * stride  # whole tiles of hidden layers take no room
    for place, layer in enumerate([*hidden[:beneath], *order, *hidden[beneath:]]):
        if layers[place] is not layer:
            layers.move(layers.index(layer), place)
    grid.stride = stride
    grid.enabled = len(tiles) > 1


class SideBySide:
    """A passing use of the grid, after which the layers are as the user had them."""

    def __init__(self, viewer: ViewerModel) -> None:
        self._viewer = viewer
        self._before: weakref.WeakKeyDictionary[Layer, tuple[bool, bool]] = weakref.WeakKeyDictionary()
        self._grid: tuple[bool, int] | None = None

    def begin(self) -> None:
        """Note the view. Call it before adding layers that are only for the tiles."""
        if self._grid is None:
            self._grid = self._viewer.canvas.grid.enabled, self._viewer.canvas.grid.stride
            self._before.update({layer: (layer.visible, layer.name_overlay.visible) for layer in self._viewer.layers})

    def show(self, tiles: Sequence[Sequence[Layer]]) -> None:
        self.begin()
        for layer in self._viewer.layers:  # one that was made for a tile is hidden afterwards
            self._before.setdefault(layer, (layer.visible and not any(layer in tile for tile in tiles), False))
        arrange(self._viewer, tiles)

    def end(self) -> None:
        if self._grid is None:
            return
        layers = self._viewer.layers
        grid = self._viewer.canvas.grid
        grid.enabled = False
        for layer in layers:
            layer.visible, layer.name_overlay.visible = self._before.get(layer, (layer.visible, False))
        for place, layer in enumerate(layer for layer in list(self._before) if layer in layers):
            if layers[place] is not layer:
                layers.move(layers.index(layer), place)
        grid.stride = self._grid[1]
        grid.enabled = self._grid[0]
        self._grid = None
        self._before.clear()
        self._viewer.reset_view()
