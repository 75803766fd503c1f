"""Moving points by a field of displacements, or by its inverse."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, in_threads, read_source, spans

MOST_STEPS = 60
TOLERANCE_VOXELS = 1e-4
_THREADS = 128
_POINTS_PER_TASK = 1 << 17


@dataclass(frozen=True, eq=False)
class Field:
    """Takes x to x + u(x). As in ITK, u is interpolated linearly, and is 0 beyond the outermost voxels."""

    displacement: np.ndarray
    """u: float32 (3, z, y, x), in RAS mm."""
    affine: np.ndarray
    start: np.ndarray | None = None
    """An estimate of the inverse's displacement, on the same grid."""
    inverted: bool = False
    """Whether it stands for the inverse, which is solved for at each point and so has no error of interpolation."""

    @property
    def inverse(self) -> "Field":
        return replace(self, inverted=not self.inverted)

    def move_on_cpu(self, points: np.ndarray, before: np.ndarray) -> None:
        """Move (3, n) points in place: by the matrix `before`, and then by the field."""
        from napari_medgpu.core import displacement_cpu

        job = self._job(before)
        start = self.displacement if self.start is None else self.start
        has_start = self.start is not None

        def work(part: slice) -> None:
            if self.inverted:
                displacement_cpu.undo(
                    points, part.start, part.stop, self.displacement, start, has_start, job, MOST_STEPS
                )
            else:
                displacement_cpu.displace(points, part.start, part.stop, self.displacement, job)

        in_threads(work, spans(points.shape[1], _POINTS_PER_TASK))

    def mover(self, backend: Backend) -> Callable[[Array, np.ndarray], None]:
        """Put the field on a device, and give a function like `move_on_cpu` for float32 points there."""
        if not backend.is_gpu:
            return self.move_on_cpu
        kernels = backend.load(read_source(Path(__file__).with_name("displacement.cu")), MOST_STEPS=MOST_STEPS)
        field = backend.upload(self.displacement)
        start = backend.upload(self.start) if self.inverted and self.start is not None else None

        def move(points: Array, before: np.ndarray) -> None:
            count = points.shape[1]
            arguments = points, count, field, *field.shape[1:], backend.upload(self._job(before), np.float32)
            if self.inverted:
                kernels.launch("undo", blocks(count, _THREADS), _THREADS, *arguments, start)
            else:
                kernels.launch("displace", blocks(count, _THREADS), _THREADS, *arguments)

        return move

    def _job(self, before: np.ndarray) -> np.ndarray:
        """37 numbers: three 3x4 matrices (`before`, mm to voxels, voxels to mm), and the tolerance."""
        matrices = np.array([before, np.linalg.inv(self.affine), self.affine])
        return np.append(matrices[:, :3], TOLERANCE_VOXELS)
