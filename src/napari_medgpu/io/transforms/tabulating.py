"""Tables of displacements, for files that cannot hold an inverse that is solved for at each point."""

import math

import numpy as np

from napari_medgpu.core.displacement import Field
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Part, Transform

_MOST_VOXELS = 1 << 25
_MOST_REFINED_VOXELS = 1 << 24
_MOST_REFINEMENT = 4


def without_inverses(transform: Transform) -> list[Part]:
    """The transform's parts, with a table in the place of each inverted field.

    If that field is the first, its table holds the voxels of the fixed grid, so another tool carries images exactly.
    """
    parts = list(transform.parts)
    first = next((number for number, part in enumerate(parts) if isinstance(part, Field)), 0)
    field = parts[first]
    if isinstance(field, Field) and field.inverted and transform.fixed is not None:
        before = Transform.of_parts([np.eye(4), *parts[:first]]).matrix
        grid = _covering(np.linalg.solve(before, _corners(field)), transform.fixed)
        if math.prod(grid.shape) <= _MOST_VOXELS:
            grid = _refined(grid, float(np.linalg.norm(field.affine[:3, :3], axis=0).min()))
            there_and_back = Transform.of_parts([before, field, np.linalg.inv(before)])
            parts[: first + 1] = Field(displacement_on(there_and_back, grid), grid.affine), before
    tables = (_on_own_grid(part) if isinstance(part, Field) and part.inverted else part for part in parts)
    return list(Transform.of_parts(tables).parts)


def _on_own_grid(inverse: Field) -> Field:
    grid = _covering(_corners(inverse), Grid(inverse.displacement.shape[1:], inverse.affine))
    grid = _refined(grid, float(np.linalg.norm(inverse.affine[:3, :3], axis=0).min()))
    return Field(displacement_on(Transform.of_parts([inverse]), grid), grid.affine)


def _corners(field: Field) -> np.ndarray:
    """(4, 8): those of the field's grid, widened to hold all that the field moves out of it."""
    lengths = np.array(field.displacement.shape[:0:-1])
    to_voxels = np.linalg.inv(field.affine[:3, :3])
    margins = np.zeros(3)
    for axis in np.flatnonzero(lengths > 1):
        faces = field.displacement.take([0, -1], axis=3 - axis)
        margins[axis] = min(np.abs(np.tensordot(to_voxels[axis], faces, 1)).max(), lengths[axis])
    indices = np.where(np.indices((2, 2, 2)).reshape(3, -1).T, lengths - 1 + margins, -margins)
    return np.asarray(field.affine @ np.vstack([indices.T, np.ones(8)]))


def _covering(corners: np.ndarray, like: Grid) -> Grid:
    """The box of the voxels of `like`, within it or beyond, that holds these corners."""
    indices = np.linalg.solve(like.affine, corners)[:3].round(6)
    low = np.floor(indices.min(axis=1))
    lengths = (np.ceil(indices.max(axis=1)) - low + 1).astype(int)
    to_like = np.eye(4)
    to_like[:3, 3] = low
    return Grid(tuple(lengths[::-1].tolist()), like.affine @ to_like)


def _refined(grid: Grid, field_mm: float) -> Grid:
    """With voxels between the grid's own, down to half the field's size, as far as the file stays small."""
    lengths = np.array(grid.shape[::-1])
    spacing_mm = np.linalg.norm(grid.affine[:3, :3], axis=0)
    for wanted_mm in field_mm / 2, field_mm:
        factors = np.where(lengths > 1, np.clip(np.rint(spacing_mm / wanted_mm), 1, _MOST_REFINEMENT), 1)
        finer = ((lengths - 1) * factors + 1).astype(int)
        if finer.prod() <= _MOST_REFINED_VOXELS:
            return Grid(tuple(finer[::-1].tolist()), grid.affine @ np.diag([*1 / factors, 1]))
    return grid


def displacement_on(transform: Transform, grid: Grid) -> np.ndarray:
    """(3, z, y, x): how far the transform moves each voxel, in RAS mm."""
    displacement = np.empty((3, *grid.shape_3d), np.float32)
    j, i = np.indices(grid.shape_3d[1:])
    plane = np.stack([i, j], axis=-1) @ grid.affine[:3, :2].T + grid.affine[:3, 3]
    for k in range(grid.shape_3d[0]):
        points = plane + k * grid.affine[:3, 2]
        displacement[:, k] = np.moveaxis(transform.points(points) - points, -1, 0)
    return displacement
