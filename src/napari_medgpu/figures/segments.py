"""A sample of streamlines as straight segments in direction colours, for figures and for napari."""

import math
from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.streamlines import Streamlines, offsets_of

MOST_LINES = 10_000

_MOST_SEGMENTS = 500_000
_VOXEL_MM = 2.0  # of the grid for lines that record none
_FEWEST_VOXELS = 32
_MOST_VOXELS = 256
_LARGEST_GRID = 1 << 26  # voxels
_POINTS_CHECKED = 1000
_MOSTLY = 0.9


@dataclass(frozen=True, eq=False)
class Segments:
    ends: np.ndarray
    """(segments, 2, 3) in RAS mm."""
    colours: np.ndarray
    """(segments, 3): red for left-right, green for front-back and blue for head-foot."""
    lines: int
    """How many streamlines they are of."""

    @classmethod
    def of(cls, lines: Streamlines) -> "Segments":
        """Of a random sample, since files often hold one bundle after another. Very fine steps are joined."""
        chosen = np.arange(len(lines))
        if len(lines) > MOST_LINES:
            chosen = np.sort(np.random.default_rng(0).choice(len(lines), MOST_LINES, replace=False))
        starts = lines.offsets[chosen]
        steps = np.maximum(lines.offsets[chosen + 1] - starts - 1, 0)
        stride = max(1, -(-int(steps.sum()) // _MOST_SEGMENTS))
        pieces = -(-steps // stride)
        edges = offsets_of(pieces)
        first = stride * np.arange(edges[-1]) + np.repeat(starts - stride * edges[:-1], pieces)
        last = np.minimum(first + stride, np.repeat(starts + steps, pieces))
        ends = lines.points.take(np.column_stack([first, last]), axis=0)
        ways = np.abs(ends[:, 1] - ends[:, 0])
        lengths = np.sqrt(np.einsum("ij,ij->i", ways, ways))
        return cls(ends, ways / np.maximum(lengths, np.float32(1e-30))[:, None], len(chosen))

    def within(self, normal: np.ndarray, low: float, high: float) -> "Segments":
        """The parts whose points' product with `normal` is from `low` to `high`."""
        start, end = (self.ends.reshape(-1, 3) @ normal.astype(np.float32)).reshape(-1, 2).T
        kept = np.flatnonzero((np.maximum(start, end) >= low) & (np.minimum(start, end) <= high))
        start = start[kept, None]
        rise = end[kept, None] - start
        is_level = rise == 0
        shares = np.where(is_level, (0, 1), (np.array([low, high]) - start) / np.where(is_level, 1, rise)).clip(0, 1)
        ends = self.ends[kept]
        cut = ends[:, :1] + shares[..., None].astype(np.float32) * (ends[:, 1:] - ends[:, :1])
        return Segments(cut, self.colours[kept], self.lines)


def grid_for(lines: Streamlines) -> Grid:
    """The grid that they record if it suits them, as a foreign header's may not, or else one along RAS axes."""
    grid = lines.grid
    if grid is not None and len(grid.shape) == 3 and math.prod(grid.shape) <= _LARGEST_GRID:
        is_held = grid.contains(lines.points[:: 1 + len(lines.points) // _POINTS_CHECKED])
        if is_held.sum() >= _MOSTLY * len(is_held):
            return grid
    axes = (lines.points if len(lines.points) else np.zeros((1, 3))).T
    least = np.array([axis.min() for axis in axes], np.float64)
    extent = np.array([axis.max() for axis in axes]) - least
    longest = float(extent.max()) or _FEWEST_VOXELS * _VOXEL_MM
    voxel_mm = np.clip(_VOXEL_MM, longest / _MOST_VOXELS, longest / _FEWEST_VOXELS)
    affine = np.diag([voxel_mm, voxel_mm, voxel_mm, 1])
    affine[:3, 3] = voxel_mm * np.floor(least / voxel_mm)
    return Grid(tuple((np.ceil(extent / voxel_mm) + 2).astype(int).tolist()[::-1]), affine)
