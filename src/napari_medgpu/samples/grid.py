"""Voxel grids along the scanner's axes, and shapes to draw on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Position: TypeAlias = Sequence[np.ndarray]
"""x, y and z in RAS millimetres, as arrays that broadcast to the grid."""


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, int, int]
    """(k, j, i), which run along z, y and x."""
    spacing_mm: float
    centre_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """Its middle's x, y and z."""

    @property
    def affine(self) -> np.ndarray:
        affine = np.diag([self.spacing_mm] * 3 + [1.0])
        affine[:3, 3] = self.centre_mm - self.spacing_mm * (np.array(self.shape[::-1]) - 1) / 2
        return affine

    @property
    def position(self) -> Position:
        steps = [(np.arange(n, dtype=np.float32) - (n - 1) / 2) * self.spacing_mm for n in self.shape]
        steps = [step + middle for step, middle in zip(steps, self.centre_mm[::-1], strict=True)]
        return np.meshgrid(*steps, indexing="ij", sparse=True)[::-1]


def depth_in(position: Position, centre: Sequence[float], radii: Sequence[float]) -> np.ndarray:
    """Roughly how many mm each voxel lies inside an ellipsoid; negative outside it."""
    squares = [((axis - middle) / radius) ** 2 for axis, middle, radius in zip(position, centre, radii, strict=True)]
    return (1 - np.sqrt(squares[0] + squares[1] + squares[2])) * min(radii)


def fraction(depth_mm: np.ndarray, edge_mm: float) -> np.ndarray:
    """The part of each voxel that a shape fills, given how deep inside it the voxel lies."""
    return np.clip(0.5 + depth_mm / edge_mm, 0, 1)
