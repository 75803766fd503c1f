"""A map from the points of one image to those of another."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from napari_medgpu.compute import Array, in_threads, to_host
from napari_medgpu.core.displacement import Field
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError

Part: TypeAlias = np.ndarray | Field
"""A 4x4 matrix, or a field of displacements."""


@dataclass(frozen=True, eq=False, repr=False)
class Transform:
    """A rigid, affine or deformable transform, which carries a moving image onto a fixed one.

    As in ITK, it maps the points of the fixed image to those of the moving one, but in RAS mm. ``a @ b`` carries an
    image by `a` and then by `b`. Nothing is interpolated until `register.apply` is called.

    Attributes
    ----------
    fixed, moving
        The `shape`, `affine` and `space` of the two images, or None where a file does not tell.
    """

    parts: tuple[Part, ...]
    """In the order in which they act on a fixed point. No two matrices are adjacent. Private to the package."""
    fixed: Grid | None = None
    moving: Grid | None = None

    @classmethod
    def linear(
        cls, matrix: ArrayLike, *, fixed: Volume | Grid | None = None, moving: Volume | Grid | None = None
    ) -> "Transform":
        """Make a transform from a 4x4 matrix that takes fixed points to moving points, in RAS mm."""
        return cls.of_parts([_checked_matrix(matrix)], fixed=fixed, moving=moving)

    @classmethod
    def deformable(
        cls,
        matrix: ArrayLike,
        displacement: Array,
        grid_affine: ArrayLike,
        inverse_displacement: Array | None = None,
        *,
        fixed: Volume | Grid | None = None,
        moving: Volume | Grid | None = None,
    ) -> "Transform":
        """Make the transform that takes a fixed point x to ``matrix @ (x + displacement(x))``.

        Parameters
        ----------
        matrix : (4, 4) array
        displacement : (3, z, y, x) array
            Its x, y and z in RAS mm. It is interpolated linearly, and is 0 beyond its grid.
        grid_affine : (4, 4) array
            The affine of that grid.
        inverse_displacement : (3, z, y, x) array, optional
            An estimate of the inverse on the same grid. The inverse is solved for at each point, starting from this.
        fixed, moving : Volume, optional
        """
        forward = _checked_displacement(displacement)
        start = None if inverse_displacement is None else _checked_displacement(inverse_displacement)
        if start is not None and start.shape != forward.shape:
            raise MedGPUError("The displacement and its inverse differ in shape. Give both on one grid.")
        field = Field(forward, _checked_matrix(grid_affine), start)
        return cls.of_parts([field, _checked_matrix(matrix)], fixed=fixed, moving=moving)

    @classmethod
    def of_parts(
        cls, parts: Iterable[Part], *, fixed: Volume | Grid | None = None, moving: Volume | Grid | None = None
    ) -> "Transform":
        """Make a transform of matrices and fields, in the order in which they act on a fixed point."""
        merged: list[Part] = []
        for part in parts:
            if isinstance(part, np.ndarray) and merged and isinstance(merged[-1], np.ndarray):
                merged[-1] = part @ merged[-1]
            else:
                merged.append(part)
        return cls(tuple(merged), Grid.of(fixed) if fixed else None, Grid.of(moving) if moving else None)

    def __repr__(self) -> str:
        spaces = [(grid and grid.space) or name for grid, name in ((self.moving, "moving"), (self.fixed, "fixed"))]
        return f"<Transform, {'linear' if self.is_linear else 'deformable'}, of images from {' to '.join(spaces)}>"

    def __matmul__(self, other: "Transform") -> "Transform":
        if not isinstance(other, Transform):
            return NotImplemented
        if conflict := self._conflict_before(other):
            raise MedGPUError(
                f"Of two transforms in a row, the first must end where the second starts, but {conflict}. "
                "Check the order, and whether one needs its inverse."
            )
        return self.of_parts([*other.parts, *self.parts], fixed=other.fixed, moving=self.moving)

    def _conflict_before(self, other: "Transform") -> str | None:
        if not (self.fixed and other.moving):
            return None
        if conflict := self.fixed.conflict_with(other.moving) or self.fixed.conflict_of_kind(other.moving):
            return conflict
        if not (other.fixed and self.moving and other.fixed.has_voxels_of(self.moving)):
            return None
        is_one_template = self.fixed.is_in_template and other.moving.is_in_template
        is_joined = is_one_template or any(other.moving.has_voxels_of(end) for end in (self.fixed, other.fixed))
        return None if is_joined else "they join only in the other order"

    @property
    def is_linear(self) -> bool:
        """Whether it is rigid or affine."""
        return not any(isinstance(part, Field) for part in self.parts)

    @property
    def matrix(self) -> np.ndarray:
        """The 4x4 matrix from fixed points to moving points, without any deformation."""
        product = np.eye(4)
        for part in self.parts:
            if isinstance(part, np.ndarray):
                product = part @ product
        return product

    @property
    def inverse(self) -> "Transform":
        """The transform that carries the fixed image onto the moving one."""
        parts = [part.inverse if isinstance(part, Field) else np.linalg.inv(part) for part in reversed(self.parts)]
        return self.of_parts(parts, fixed=self.moving, moving=self.fixed)

    def points(self, xyz: ArrayLike) -> np.ndarray:
        """Find the points of the moving image that match these of the fixed one, (..., 3) in RAS mm.

        To carry points along with the moving image, use ``transform.inverse.points``.
        """
        try:
            given = np.array(to_host(xyz), np.float64)
        except (TypeError, ValueError):
            given = np.empty(0)
        if given.shape[-1:] != (3,):
            raise MedGPUError("The points must be numbers with x, y and z along the last axis. Give an (n, 3) array.")
        points = np.ascontiguousarray(given.reshape(-1, 3).T)
        for part in self.parts:
            if isinstance(part, Field):
                part.move_on_cpu(points, np.eye(4))
            else:
                points = part[:3, :3] @ points + part[:3, 3:]
        return points.T.reshape(given.shape)


def _checked_matrix(matrix: ArrayLike) -> np.ndarray:
    try:
        checked = np.array(matrix, np.float64)
    except (TypeError, ValueError):
        checked = np.empty(0)
    if (
        checked.shape != (4, 4)
        or not np.isfinite(checked).all()
        or not np.allclose(checked[3], (0, 0, 0, 1), atol=1e-4)
    ):
        raise MedGPUError("A transform's matrix must be finite and 4x4, with 0, 0, 0, 1 as its last row. Correct it.")
    if np.linalg.matrix_rank(checked[:3, :3]) < 3:
        raise MedGPUError("A transform's matrix is singular, so it flattens the image. Register again.")
    checked[3] = 0, 0, 0, 1
    return checked


def _checked_displacement(displacement: Array) -> np.ndarray:
    values = np.ascontiguousarray(to_host(displacement), np.float32)
    if values.ndim != 4 or len(values) != 3 or not values.size:
        raise MedGPUError(f"A displacement has the shape {values.shape}. Give one of (3, z, y, x).")
    if not all(in_threads(lambda part: np.isfinite(part).all(), values)):
        raise MedGPUError("A displacement holds NaN or infinite values. Register again.")
    return values
