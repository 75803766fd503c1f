"""Which way the patient lies on the screen: planes, conventions and the letters at the edges."""

import weakref
from collections.abc import Sequence

import numpy as np
from napari.components import ViewerModel
from napari.components.overlays import TextOverlay

PLANES = {"Axial": (0, 1, 2), "Coronal": (1, 0, 2), "Sagittal": (2, 0, 1)}
"""The order of the world's spatial axes: across the slices, down the screen, and along it."""

_TOWARDS, _AWAY = "IPL", "SAR"  # along each spatial axis of the world
_RIGHT_LEFT = 2
_EDGES = ("middle_right", "middle_left", "top_center", "bottom_center")
_LEAST_SHARE = 0.3  # of a direction, for its letter to be shown
_INK_ON_DARK = "#e8a317"
_INK_ON_LIGHT = "#9a5b00"

_neurological: weakref.WeakSet[ViewerModel] = weakref.WeakSet()


def show_plane(viewer: ViewerModel, plane: str, *, neurological: bool) -> None:
    dims = viewer.dims
    if (first := dims.ndim - 3) >= 0:
        dims.order = (*range(first), *(first + axis for axis in PLANES[plane]))
        set_convention(viewer, neurological=neurological)
        viewer.scene.camera.angles = (0, 0, 0)


def plane_in_view(viewer: ViewerModel) -> str | None:
    order = _spatial(viewer, viewer.dims.order[-3:])
    return next((name for name, axes in PLANES.items() if axes == order and viewer.dims.ndisplay == 2), None)


def set_convention(viewer: ViewerModel, *, neurological: bool) -> None:
    """Neurological is the patient's right on the right. A sagittal view faces left in both conventions."""
    if neurological:
        _neurological.add(viewer)
    else:
        _neurological.discard(viewer)
    order = _spatial(viewer, viewer.dims.order[-3:])
    mirrored = neurological and order[-1] == _RIGHT_LEFT
    # Mirroring the screen, like swapping two axes, would make the 3D view a mirror image, unless depth is turned too.
    swapped = len(order) == 3 and order not in ((0, 1, 2), (1, 2, 0), (2, 0, 1))
    depth = "away" if mirrored != swapped else "towards"
    viewer.scene.camera.orientation = (depth, "down", "left" if mirrored else "right")


def is_neurological(viewer: ViewerModel) -> bool | None:
    """None if right and left do not run across the screen."""
    if _spatial(viewer, viewer.dims.order)[-1] != _RIGHT_LEFT:
        return None
    return str(viewer.scene.camera.orientation[2]) == "left"


def convention_is_neurological(viewer: ViewerModel) -> bool:
    """A sagittal view tells nothing, so there it is the convention that was last set."""
    seen = is_neurological(viewer)
    return viewer in _neurological if seen is None else seen


def edge_letters(viewer: ViewerModel) -> tuple[str, ...]:
    """For the right, left, top and bottom of the canvas. A direction between axes gets several, the nearest first."""
    camera = viewer.scene.camera
    shown = _spatial(viewer, viewer.dims.displayed)
    _, vertical, horizontal = map(str, camera.orientation)
    if len(shown) == 3:
        up = np.array(camera.up_direction)
        right = np.cross(camera.view_direction, up) * (1 if str(camera.handedness) == "right" else -1)
    else:
        up = np.array([-1 if vertical == "down" else 1, 0])
        right = np.array([0, 1 if horizontal == "right" else -1])
    return tuple(_name_of(direction, shown) for direction in (right, -right, up, -up))


def plane_letters(plane: str, *, neurological: bool) -> tuple[str, ...]:
    """`edge_letters` for an upright plane."""
    _, down, along = PLANES[plane]
    sides = _TOWARDS[along], _AWAY[along]
    is_mirrored = neurological and along == _RIGHT_LEFT
    return (*(sides[::-1] if is_mirrored else sides), _AWAY[down], _TOWARDS[down])


def ink(viewer: ViewerModel) -> str:
    """The colour of words on the canvas, which can be read on the theme's background and on a scan's black."""
    return _INK_ON_LIGHT if np.mean(viewer.canvas.background_color[:3]) > 0.5 else _INK_ON_DARK


def show_letters(viewer: ViewerModel, letters: Sequence[str] = ("",) * 4) -> None:
    overlays = viewer.canvas.overlays
    for edge, text in zip(_EDGES, letters, strict=True):
        key = f"medgpu_{edge}"
        if not text:
            overlays.pop(key, None)
        elif key in overlays:
            overlays[key].update({"text": text, "color": ink(viewer)})
        else:  # one set serves all tiles: with a set for each, napari fails when their number grows
            overlays[key] = TextOverlay(text=text, position=edge, visible=True, color=ink(viewer), font_size=13)


def _spatial(viewer: ViewerModel, axes: Sequence[int]) -> tuple[int, ...]:
    """Counted from the first spatial axis, so that time is negative."""
    return tuple(axis - viewer.dims.ndim + 3 for axis in axes)


def _name_of(direction: np.ndarray, axes: Sequence[int]) -> str:
    shares = sorted(zip(direction, axes, strict=False), key=lambda pair: -abs(pair[0]))
    named = [(share, axis) for share, axis in shares if axis >= 0 and abs(share) >= _LEAST_SHARE]
    return "".join((_TOWARDS if share > 0 else _AWAY)[axis] for share, axis in named)
