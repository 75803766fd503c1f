"""The crosshair on napari's canvas, and the position of the slice in view."""

import numpy as np
from napari.components import ViewerModel
from napari.components.overlays import TextOverlay
from vispy.scene.visuals import Line

from napari_medgpu.plugin.layers import orientation, space
from napari_medgpu.plugin.napari_private import add_to_scene
from napari_medgpu.plugin.panels.viewer.scene import Scene

COLOUR = (0.1, 0.85, 0.45, 0.8)
"""Neither sign of a statistic has it."""

_CAPTION_KEY = "medgpu_slice"
_GAP = 0.012  # of the longest side, about the centre
_ON_TOP = 1 << 20


def slice_caption(viewer: ViewerModel, across: int) -> str:
    """Such as "z = 24.0 mm", at the crosshair. `across` is the world's spatial axis across the slice."""
    return f"{'zyx'[across]} = {space.crosshair_of(viewer)[2 - across]:z.1f} mm"


class Crosshair:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._lines = Line(np.zeros((2, 3)), color=COLOUR, connect="segments")
        self._lines.order = _ON_TOP
        self._lines.set_gl_state("translucent", depth_test=False)
        self._lines.visible = False
        add_to_scene(scene.viewer, self._lines)

    def draw(self, *, wanted: bool) -> None:
        viewer = self._scene.viewer
        dims = viewer.dims
        shown = [axis - dims.ndim + 3 for axis in dims.displayed]
        wanted = wanted and dims.ndim >= 3 and min(shown) >= 0 and bool(self._scene.in_sight)
        wanted = wanted and not viewer.canvas.grid.enabled
        self._lines.visible = wanted
        if wanted:
            self._lines.set_data(self._segments(shown))
        self._write(slice_caption(viewer, 3 - sum(shown)) if wanted and len(shown) == 2 else "")

    def close(self) -> None:
        self._lines.parent = None
        self._write("")

    def _segments(self, shown: list[int]) -> np.ndarray:
        """From near the centre to each face of the layers' box, in the canvas's x, y and z."""
        point = np.array(self._scene.viewer.dims.point[-3:])[shown]
        box = self._scene.box_mm[:, shown]
        gap = _GAP * np.ptp(box, axis=0).max()
        ends = np.zeros((len(shown), 4, 3))
        ends[..., -len(shown) :] = point
        for axis, place in enumerate(point):
            near = place - gap
            far = place + gap
            ends[axis, :, axis - len(shown)] = min(box[0, axis], near), near, far, max(box[1, axis], far)
        return ends.reshape(-1, 3)[:, ::-1]

    def _write(self, text: str) -> None:
        overlays = self._scene.viewer.canvas.overlays
        ink = orientation.ink(self._scene.viewer)
        if not text:
            overlays.pop(_CAPTION_KEY, None)
        elif _CAPTION_KEY in overlays:
            overlays[_CAPTION_KEY].update({"text": text, "color": ink})
        else:
            look = {"position": "top_left", "color": ink, "font_size": 10}
            overlays[_CAPTION_KEY] = TextOverlay(text=text, visible=True, **look)
