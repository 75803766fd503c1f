"""Many coloured segments as one node of vispy's scene."""

from typing import Any

import numpy as np
from vispy.scene.visuals import Line
from vispy.visuals.filters import Filter

_NEARER = "void nearer() { gl_Position.z -= $shift * gl_Position.w; }"
_IN_THUMBNAIL = 5000  # segments


class LineNode(Line):
    """In 3D the lines hide one another, but no image hides them: napari draws a volume at its brightest voxels."""

    def __init__(self) -> None:
        self._nearer: Any = Filter(vcode=_NEARER, vhook="post", vpos=99)
        super().__init__(connect="segments")
        self._nearer.vshader["shift"] = 0.0
        self.attach(self._nearer)

    def show(self, ends: np.ndarray, colours: np.ndarray, to_node: np.ndarray, width_pixels: float) -> None:
        """`ends` are (segments, 2, axes), and `to_node` is an affine matrix for them. Both are in NumPy's order."""
        axes = ends.shape[-1]
        rows = np.zeros((3, axes + 1), np.float32)  # vispy's buffer cannot change its width
        rows[:axes] = to_node[axes - 1 :: -1]
        points = ends.reshape(-1, axes) @ rows[:, :axes].T + rows[:, axes]
        opaque = np.ones((len(ends), 2, 4), np.float32)
        opaque[..., :3] = colours[:, None]
        if not len(ends):  # vispy cannot draw nothing
            points = np.zeros((2, 3), np.float32)
            opaque = np.zeros((1, 2, 4), np.float32)
        self._nearer.vshader["shift"] = 0.5 if axes == 3 else 0.0
        self.set_data(points, opaque.reshape(-1, 4), width_pixels)

    def _interpret_color(self, color_in: Any = None) -> Any:
        """vispy would check and copy every colour."""
        return (self.color, None) if isinstance(self.color, np.ndarray) else super()._interpret_color(color_in)


def thumbnail(ends: np.ndarray, colours: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The segments along their last two axes, as bytes of colour and opacity."""
    picture = np.zeros(shape, np.uint8)
    if len(ends):
        step = 1 + len(ends) // _IN_THUMBNAIL
        places = ends[::step, 0, -2:] - ends[::step, 0, -2:].min(axis=0)
        rows, columns = (places * (shape[0] - 1) / (places.max() or 1)).astype(int).T
        picture[rows, columns, :3] = 255 * colours[::step]
        picture[rows, columns, 3] = 255
    return picture
