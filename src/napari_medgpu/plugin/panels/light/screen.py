"""Shows a rendered picture in napari's 3D view, as a layer.

The picture is projected along the line of sight onto the anatomy's bounding box. The layer so keeps the anatomy's
extent however the camera turns, and no panel takes it for a scan.
"""

import itertools
from dataclasses import dataclass

import numpy as np
from napari.components import ViewerModel
from napari.layers import Image, Labels, Layer, Surface
from numpy.typing import ArrayLike
from PIL import Image as Pillow

from napari_medgpu.plugin.layers.placement import AXIS_LABELS, BESIDE_KEY
from napari_medgpu.render.camera import Camera

_FACES = np.array([
    (0, 1, 3), (0, 3, 2), (4, 6, 7), (4, 7, 5), (0, 4, 5), (0, 5, 1),
    (2, 3, 7), (2, 7, 6), (0, 2, 6), (0, 6, 4), (1, 5, 7), (1, 7, 3),
])  # fmt: skip
_RIGHT_HANDED = ("towards", "down", "right")
_LONGEST_SIDE = 2000
# A ray meets two faces of the box, which between them must cover as much as the picture does.
_HALF_COVER = np.rint(255 * (1 - np.sqrt(1 - np.arange(256) / 255))).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class Frame:
    camera: Camera
    texture: np.ndarray

    @classmethod
    def of(cls, camera: Camera, picture: np.ndarray, enlargement: int) -> "Frame":
        """napari does not interpolate a texture, so a coarse picture is enlarged here."""
        if enlargement > 1:
            size = tuple(enlargement * side for side in camera.shape[::-1])
            picture = np.array(Pillow.fromarray(picture).resize((size[0], size[1]), Pillow.Resampling.BILINEAR))
        picture[..., 3] = _HALF_COVER[picture[..., 3]]
        picture[[0, -1]] = picture[:, [0, -1]] = 0  # the edge is repeated beyond it
        return cls(camera, picture)


class Screen:
    """Owns the layer, and the viewer's state for as long as that is shown: scans are hidden in the 3D view."""

    def __init__(self, viewer: ViewerModel, name: str, box_mm: np.ndarray, *, in_mm: bool) -> None:
        self._viewer = viewer
        self._camera = viewer.scene.camera
        self._corners = np.array(list(itertools.product(*box_mm.T)))
        self._frame: Frame | None = None
        self._hidden: list[Layer] = []
        self._before = viewer.dims.ndisplay, viewer.dims.order, self._camera.orientation, self._camera.perspective
        units = {"units": ("millimeter",) * 3, "axis_labels": AXIS_LABELS} if in_mm else {}
        self.layer = Surface(
            (_swapped(self._corners), _FACES),
            name=name,
            vertex_colors=np.ones((8, 4)),
            texture=np.zeros((1, 1, 4), np.uint8),
            texcoords=np.zeros((8, 2)),
            shading="none",
            blending="translucent_no_depth",
            **units,
        )
        self._hide_scans()
        viewer.add_layer(self.layer)
        viewer.dims.order = tuple(range(viewer.dims.ndim))
        viewer.dims.ndisplay = 3
        self._camera.perspective = 0
        if self._camera.handedness == "left":
            self._camera.orientation = _RIGHT_HANDED

    @property
    def is_shown(self) -> bool:
        return bool(self.layer.visible) and self._viewer.dims.ndisplay == 3

    def straighten(self) -> None:
        """In 3D, napari ignores the order of the axes when it draws a Surface layer, so no other order will do."""
        dims = self._viewer.dims
        camera = self._camera
        if self.is_shown and dims.order != (straight := tuple(range(dims.ndim))):
            facing = np.array([camera.view_direction, camera.up_direction, camera.center])
            forward, up, centre = map(tuple, facing[:, np.argsort(dims.displayed)])
            dims.order = straight
            camera.center = centre
            camera.set_view_direction(forward, up)  # it keeps facing the side that it was turned to

    def look(self, forward: np.ndarray, up: np.ndarray, outline_mm: np.ndarray | None = None) -> None:
        """Turn napari's camera, and with an outline, fit that to the canvas."""
        self.straighten()
        self._camera.set_view_direction(_in_world(forward), _in_world(up))
        if outline_mm is not None:
            fitted = Camera.framing(outline_mm, forward, up, self._viewer.canvas.size)
            self._camera.center = _in_world((outline_mm.min(axis=0) + outline_mm.max(axis=0)) / 2)
            self._camera.zoom = 0.88 / fitted.pixel_mm

    def directions(self) -> tuple[np.ndarray, np.ndarray]:
        """Forward and up, in RAS."""
        return _swapped(self._camera.view_direction), _swapped(self._camera.up_direction)

    def camera(self, pixel_ratio: float) -> Camera:
        """For the part of the canvas that the box takes up, with the display's own pixels."""
        forward, up = self.directions()
        axes = np.array([up, np.cross(forward, up)])
        centre = _swapped(self._camera.center)
        places = (self._corners - centre) @ axes.T
        half = np.array(self._viewer.canvas.size) / 2 / self._camera.zoom
        low = places.min(axis=0).clip(-half, half)
        high = places.max(axis=0).clip(-half, half)
        pixel_mm = max(1 / (self._camera.zoom * pixel_ratio), float((high - low).max()) / _LONGEST_SIDE)
        rows, columns = np.ceil((high - low) / pixel_mm).astype(int) + 2
        return Camera(centre + (low + high) / 2 @ axes, forward, up, pixel_mm, (int(rows), int(columns)))

    def show(self, frame: Frame) -> None:
        self._frame = frame
        self.layer.texture = frame.texture
        self.face_camera()

    def face_camera(self) -> None:
        """Until the next picture is ready, the last one stays flat on the canvas."""
        if self._frame is None or not self.is_shown:
            return
        taken = self._frame.camera
        forward, up = self.directions()
        pivot = self._corners.mean(axis=0)
        # If the user mirrors napari's scene, the picture still is not.
        right = np.cross(forward, up) * (-1 if self._camera.handedness == "left" else 1)
        places = (self._corners - pivot) @ np.array([right, up]).T
        places -= np.array([taken.right, taken.up]) @ (taken.centre - pivot)
        self.layer.texcoords = 0.5 + places / (taken.pixel_mm * np.array(taken.shape[::-1]))

    def follow_display(self) -> None:
        """Scans come back for the 2D view, and while the layer is hidden."""
        if self.is_shown:
            self._hide_scans()
        else:
            self._show_scans()

    def close(self) -> None:
        viewer = self._viewer
        ndisplay, order, orientation, perspective = self._before
        if self.layer in viewer.layers:
            viewer.layers.remove(self.layer)
        if viewer.dims.ndisplay == 3:
            viewer.dims.ndisplay = ndisplay
            self._camera.orientation = orientation
            self._camera.perspective = perspective
            if len(order) == viewer.dims.ndim:
                viewer.dims.order = order
            viewer.reset_view()
        self._show_scans()

    def _hide_scans(self) -> None:
        for layer in self._viewer.layers:
            if layer.visible and (isinstance(layer, Image | Labels) or BESIDE_KEY in layer.metadata):
                layer.visible = False
                self._hidden.append(layer)

    def _show_scans(self) -> None:
        while self._hidden:
            if (layer := self._hidden.pop()) in self._viewer.layers:
                layer.visible = True


def _swapped(points: ArrayLike) -> np.ndarray:
    """From RAS to napari's world (see `placement`), and back."""
    return -np.asarray(points)[..., ::-1]


def _in_world(ras: np.ndarray) -> tuple[float, float, float]:
    return -float(ras[2]), -float(ras[1]), -float(ras[0])
