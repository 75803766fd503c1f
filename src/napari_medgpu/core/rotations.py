"""Rotation matrices. SciPy has them too, but takes a fifth of a second to import."""

import numpy as np
from numpy.typing import ArrayLike


def from_vectors(degrees: ArrayLike) -> np.ndarray:
    """(..., 3, 3): the right-handed turns about (..., 3) vectors, by their lengths. This is Rodrigues' formula."""
    vectors = np.radians(np.asarray(degrees, float))
    turns = np.linalg.norm(vectors, axis=-1)[..., None, None] / (2 * np.pi)
    cross = np.cross(np.eye(3), vectors[..., None, :])
    return np.asarray(np.eye(3) + np.sinc(2 * turns) * cross + np.sinc(turns) ** 2 / 2 * (cross @ cross))


def from_angles(degrees: ArrayLike) -> np.ndarray:
    """(..., 3, 3): for (..., 3) angles, the turn about x, then about y, and then about z."""
    about_x, about_y, about_z = np.moveaxis(from_vectors(np.asarray(degrees)[..., None] * np.eye(3)), -3, 0)
    return np.asarray(about_z @ about_y @ about_x)
