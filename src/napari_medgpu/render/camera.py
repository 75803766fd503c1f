"""Where a picture is taken from, in RAS millimetres. The projection is parallel, and never a mirror image."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from napari_medgpu.errors import MedGPUError, check_choice

VIEWS = {
    "left": (-90.0, 0.0),
    "right": (90.0, 0.0),
    "anterior": (0.0, 0.0),
    "posterior": (180.0, 0.0),
    "superior": (180.0, 90.0),
    "inferior": (0.0, -90.0),
}
FIRST_VIEW = (120.0, 35.0)

View: TypeAlias = str | tuple[float, float]


@dataclass(frozen=True, eq=False)
class Camera:
    centre: np.ndarray
    forward: np.ndarray
    up: np.ndarray
    """With `forward`, a pair of perpendicular unit vectors."""
    pixel_mm: float
    shape: tuple[int, int]
    """Rows and columns."""

    @property
    def right(self) -> np.ndarray:
        return np.cross(self.forward, self.up)

    @classmethod
    def framing(cls, points: np.ndarray, forward: np.ndarray, up: np.ndarray, shape: tuple[int, int]) -> "Camera":
        """The camera whose picture holds these (n, 3) points, with a little room around them."""
        axes = np.array([up, np.cross(forward, up), forward])
        places = points @ axes.T
        low = places.min(axis=0)
        high = places.max(axis=0)
        return cls((low + high) / 2 @ axes, forward, up, 1.08 * float(((high - low)[:2] / shape).max()), shape)


def directions(view: View) -> tuple[np.ndarray, np.ndarray]:
    """Forward and up for a named view, or for degrees from the front towards the right, and above the horizontal."""
    if isinstance(view, str):
        check_choice("view", view, VIEWS)
        view = VIEWS[view]
    try:
        angles = np.radians(np.array(view, float))
    except (TypeError, ValueError):
        angles = np.empty(0)
    if angles.shape != (2,) or not np.isfinite(angles).all():
        raise MedGPUError(f"view must be a name such as 'left', or (azimuth, elevation) in degrees, not {view!r}.")
    azimuth, elevation = angles
    level = np.array([np.sin(azimuth), np.cos(azimuth), 0])
    above = np.array([0, 0, 1])
    return -np.cos(elevation) * level - np.sin(elevation) * above, np.cos(elevation) * above - np.sin(elevation) * level


def angles_of(forward: np.ndarray, up: np.ndarray) -> tuple[float, float]:
    """The reverse of `directions`. It leaves out any roll about the line of sight."""
    level = -forward if abs(forward[2]) < 0.9999 else up * np.sign(forward[2])
    return float(np.degrees(np.arctan2(level[0], level[1]))), float(np.degrees(np.arcsin(np.clip(-forward[2], -1, 1))))
