"""A scan's grid with the phase-encoding axis first, and coarser grids of the same extent."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.filters.affine import without_tiny_weights
from napari_medgpu.filters.separable import along_axes

_SHORTEST = 4  # voxels; no axis is made shorter


@dataclass(frozen=True, eq=False)
class ColumnGrid:
    shape: tuple[int, ...]
    to_mm: np.ndarray
    """Takes an index of the array, and a 1, to RAS mm."""

    @classmethod
    def of(cls, shape: tuple[int, ...], affine: np.ndarray, first_axis: int = 0) -> "ColumnGrid":
        """The grid of a (z, y, x) array once its `first_axis` has been moved to the front."""
        order = [first_axis, *(axis for axis in range(3) if axis != first_axis)]
        return cls(tuple(shape[axis] for axis in order), affine[:, [*(2 - axis for axis in order), 3]])

    @property
    def spacing_mm(self) -> np.ndarray:
        return np.linalg.norm(self.to_mm[:3, :3], axis=0)

    def coarser(self, voxel_mm: float) -> "ColumnGrid":
        """The grid with voxels of about that size, as far as its axes allow."""
        lengths = np.rint(self.spacing_mm * self.shape / voxel_mm).clip(_SHORTEST)
        shape = np.minimum(lengths, self.shape).astype(int)
        factors = np.array(self.shape) / shape
        to_mine = np.diag([*factors, 1])
        to_mine[:3, 3] = (factors - 1) / 2
        return ColumnGrid(tuple(shape.tolist()), self.to_mm @ to_mine)

    def reading(self, source: "ColumnGrid", movement: np.ndarray | None = None) -> np.ndarray:
        """The (1, 4, 4) matrix that takes an index here to its place in `source`, after a `movement` in mm."""
        moved = self.to_mm if movement is None else movement @ self.to_mm
        return np.linalg.solve(source.to_mm, moved)[None]


def blurred(backend: Backend, volumes: Array, grid: ColumnGrid, target: ColumnGrid, sigma_mm: float) -> Array:
    """Smooth (n, ...) volumes on `grid` by a Gaussian, and give them on a `target` of the same extent."""
    return along_axes(volumes, blurring(backend, grid, target, sigma_mm))


def blurring(backend: Backend, grid: ColumnGrid, target: ColumnGrid, sigma_mm: float) -> list[Array]:
    """The matrices of `blurred`, for `along_axes`."""
    matrices = []
    for old, new, size_mm in zip(grid.shape, target.shape, grid.spacing_mm, strict=True):
        places = (np.arange(new) + 0.5) * old / new - 0.5
        squares = np.subtract.outer(places, np.arange(old)) ** 2
        weights = np.exp(-0.5 * (squares - squares.min(axis=1, keepdims=True)) * (size_mm / sigma_mm) ** 2)
        matrices.append(backend.upload(without_tiny_weights(weights / weights.sum(axis=1, keepdims=True))))
    return matrices
