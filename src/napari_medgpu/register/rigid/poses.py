"""Rigid movements of the head.

A pose is a 4x4 matrix that takes a point of the head in the reference to where it is in another volume. Points are in
mm along the scanner's (RAS) axes, measured from the middle of the image.
"""

import numpy as np

from napari_medgpu.core.tables import Columns, matrix_columns

COLUMNS = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")


def index_to_mm(axes_mm: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Takes (z, y, x, 1) to a point. The columns of `axes_mm` are the steps from voxel to voxel along z, y and x."""
    matrix = np.eye(4)
    matrix[:3, :3] = axes_mm
    matrix[:3, 3] = -axes_mm @ (np.array(shape) - 1) / 2
    return matrix


def small_movements(steps: np.ndarray) -> np.ndarray:
    """Poses for (n, 6) translations and small rotation vectors. Cayley's transform keeps them exactly rigid."""
    half_turn = np.zeros((len(steps), 3, 3))
    half_turn[:, (2, 0, 1), (1, 2, 0)] = steps[:, 3:] / 2
    half_turn -= half_turn.transpose(0, 2, 1)
    poses = np.tile(np.eye(4), (len(steps), 1, 1))
    poses[:, :3, :3] = np.linalg.solve(np.eye(3) - half_turn, np.eye(3) + half_turn)
    poses[:, :3, 3] = steps[:, :3]
    return poses


def parameters(poses: np.ndarray) -> np.ndarray:
    """The `COLUMNS` of each pose: it turns about x, then y, then z, right-handed and in radians, and then shifts."""
    about_x = np.arctan2(poses[:, 2, 1], poses[:, 2, 2])
    about_y = np.arctan2(-poses[:, 2, 0], np.hypot(poses[:, 0, 0], poses[:, 1, 0]))
    about_z = np.arctan2(poses[:, 1, 0], poses[:, 0, 0])
    # Rounded, so that what cannot move in a single slice is 0 and not a regressor made of rounding errors.
    return np.column_stack([poses[:, :3, 3], about_x, about_y, about_z]).round(9) + 0.0


def framewise_displacement(values: np.ndarray, head_radius: float) -> np.ndarray:
    """In mm, from each row of `COLUMNS` to the next. As in fMRIPrep, the first has none."""
    change = np.abs(np.diff(values, axis=0, prepend=np.nan))
    return np.asarray((change[:, :3].sum(axis=1) + head_radius * change[:, 3:].sum(axis=1)).round(9))


def motion_table(poses: np.ndarray, head_radius: float) -> Columns:
    """With fMRIPrep's column names."""
    values = parameters(poses)
    return matrix_columns(values, COLUMNS) | {"framewise_displacement": framewise_displacement(values, head_radius)}


def displacement_summary(table: Columns) -> dict[str, float]:
    """Of a `motion_table`."""
    steps = table["framewise_displacement"][1:]
    mean, largest = (steps.mean(), steps.max()) if len(steps) else (np.nan, np.nan)
    return {"mean_framewise_displacement_mm": float(mean), "largest_framewise_displacement_mm": float(largest)}
