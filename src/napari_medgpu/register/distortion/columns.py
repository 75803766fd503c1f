"""The hot loops along the phase-encoding axis, on either device.

Arrays are float32 and (length, rows, width), with the phase-encoding axis first. Shifts are in voxels along it.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, in_threads, read_source, spans

_THREADS = 128
_VOXELS_PER_TASK = 1 << 18


class SevenPoint(NamedTuple):
    """A symmetric matrix that links each voxel with its six neighbours."""

    diagonal: Array
    upper: Array
    """The link with the next voxel of the column."""
    between_rows: float
    within_rows: float


class Columns:
    """Launches the kernels of columns.cu, or runs their CPU versions in threads."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._kernels = backend.load(read_source(Path(__file__).with_suffix(".cu"))) if backend.is_gpu else None

    def sample(self, splines: Array, shifts: Array, slopes: Array | None = None) -> Array:
        """The frames of cubic B-spline coefficients at each voxel's place plus its shift. Also fills `slopes`."""
        values = self._backend.empty(splines.shape)
        sizes = len(splines), *_flat(shifts)
        self._run("sample", shifts, shifts.size, sizes, splines, shifts, values, slopes)
        return values

    def multiply(self, matrix: SevenPoint, vector: Array) -> Array:
        product = self._backend.empty(vector.shape)
        links = np.float32(matrix.between_rows), np.float32(matrix.within_rows)
        self._run("multiply", vector, vector.size, vector.shape, matrix.diagonal, matrix.upper, *links, vector, product)
        return product

    def solve(self, matrix: SevenPoint, target: Array) -> Array:
        """Solve the system without its links between columns."""
        pivots = self._backend.empty(target.shape)
        solution = self._backend.empty(target.shape)
        sizes = _flat(target)
        self._run("solve", target, sizes[1], sizes, matrix.diagonal, matrix.upper, target, pivots, solution)
        return solution

    def unfold(self, shifts: Array, least_stretch: float) -> Array:
        """Change shifts only where they would bring neighbours closer than `least_stretch` voxels."""
        unfolded = self._backend.empty(shifts.shape)
        sizes = _flat(shifts)
        self._run("unfold", shifts, sizes[1], sizes, shifts, np.float32(1 - least_stretch), unfolded)
        return unfolded

    def invert(self, shifts: Array) -> Array:
        """The shifts that undo these, which must not fold."""
        inverse = self._backend.empty(shifts.shape)
        sizes = _flat(shifts)
        self._run("invert", shifts, sizes[1], sizes, shifts, inverse)
        return inverse

    def _run(self, name: str, grid: Array, threads: int, sizes: tuple[int, ...], *arguments: Any) -> None:
        if self._kernels is not None:
            self._kernels.launch(name, blocks(threads, _THREADS), _THREADS, *arguments, *sizes)
            return
        from napari_medgpu.register.distortion import columns_cpu

        loop = getattr(columns_cpu, name)
        length, rows, width = grid.shape
        parts = spans(rows, max(1, _VOXELS_PER_TASK // (length * width)))
        in_threads(lambda part: loop(*arguments, part.start, part.stop), parts)


def _flat(array: Array) -> tuple[int, int]:
    """The length of the columns, and their number."""
    return len(array), array.size // len(array)
