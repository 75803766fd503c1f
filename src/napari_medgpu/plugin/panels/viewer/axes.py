"""The choice of the axes that the slices run along."""

import numpy as np
from napari.layers import Layer
from qtpy import QtWidgets

from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.placement import WORLD_TO_RAS
from napari_medgpu.plugin.panels.viewer.scene import Scene
from napari_medgpu.plugin.widgets.controls import keep_narrow

_SAME = 1e-4


class Axes(QtWidgets.QWidget):
    """It lists one layer for each tilt, and is hidden while nothing is tilted."""

    def __init__(self, scene: Scene) -> None:
        super().__init__()
        self._scene = scene
        self.box = keep_narrow(QtWidgets.QComboBox())
        self.box.setToolTip("Layers with another tilt are cut obliquely, and stay in their true places.")
        self.box.activated.connect(self._choose)
        layout = QtWidgets.QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(QtWidgets.QLabel("Slice along"))
        layout.addWidget(self.box, 1)

    def refresh(self) -> None:
        choices = self._choices()
        placed = self._scene.placed
        names = [
            "the scanner's axes" if layer is None else f"{layer.name} ({placed[layer].tilt_degrees:.0f}°)"
            for layer in choices
        ]
        if names != [self.box.itemText(number) for number in range(self.box.count())]:  # or an open list would close
            self.box.clear()
            self.box.addItems(names)
        present = space.world_to_ras(self._scene.viewer)
        matches = [_are_parallel(axes, present) for axes in choices.values()]
        self.box.setCurrentIndex(matches.index(True) if any(matches) else -1)
        self.setVisible(bool(placed) and (len(choices) > 1 or not any(matches)))

    def _choices(self) -> dict[Layer | None, np.ndarray]:
        choices: dict[Layer | None, np.ndarray] = {None: WORLD_TO_RAS}
        for layer, place in reversed(self._scene.placed.items()):
            axes = place.upright().world_to_ras
            if not any(_are_parallel(axes, other) for other in choices.values()):
                choices[layer] = axes
        return choices

    def _choose(self, number: int) -> None:
        space.choose_axes(self._scene.viewer, list(self._choices())[number])


def _are_parallel(one: np.ndarray, other: np.ndarray) -> bool:
    return np.allclose(one[:3, :3], other[:3, :3], 0, _SAME)
