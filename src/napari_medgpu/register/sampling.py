"""Where a transform takes the voxels of a grid, and the values of an image there."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback, blocks, in_threads, read_source, spans
from napari_medgpu.core.displacement import Field
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.transform import Transform
from napari_medgpu.filters.affine import spline_matrix
from napari_medgpu.filters.gaussian import Gaussian
from napari_medgpu.filters.regrid import filled
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.filters.values import LARGEST_VALUE, largest_size

Order = Literal[0, 1, 3]

_THREADS = 256
_POINTS_PER_TASK = 1 << 17
_MOST_VALUES = 1 << 25  # in one array on the device
_BYTES_PER_PLACE = 28
_BYTES_PER_SLOPES = 112
_BYTES_READ = {0: 4, 1: 12 + Gaussian.BYTES_PER_VOXEL, 3: 12 + Gaussian.BYTES_PER_VOXEL}
_BYTES_WRITTEN = 20
_HALF_STEP = 0.25  # voxels. At a field's own voxels, any step up to 1 gives the central difference


class Mapping:
    """A transform on a device, for the voxels of one grid. Each method works on a slab: a span of the grid's slices."""

    def __init__(self, backend: Backend, transform: Transform, grid: Grid) -> None:
        self.backend = backend
        self.grid = grid
        fields = [part for part in transform.parts if isinstance(part, Field)]
        self._reserved = sum(field.displacement.nbytes * (1 + field.inverted) for field in fields) * backend.is_gpu
        backend.how_many_fit(1, reserved=self._reserved)
        self._steps = [part.mover(backend) if isinstance(part, Field) else part for part in transform.parts]

    @property
    def room(self) -> int:
        """The bytes that the fields leave of the budget."""
        return int(self.backend.budget - self._reserved)

    def slabs(self, bytes_per_voxel: int, reserved: int = 0, most_voxels: int = _MOST_VALUES) -> Iterator[slice]:
        depth, height, width = self.grid.shape_3d
        most = max(1, most_voxels // (height * width))
        slices = self.backend.how_many_fit(
            bytes_per_voxel * height * width, reserved=self._reserved + reserved, most=most
        )
        yield from spans(depth, slices)

    def places(self, slab: slice, after: np.ndarray, offset: np.ndarray | None = None) -> Array:
        """(3, voxels) moving points, taken on by the matrix `after`. `offset` is added to each voxel's i, j and k."""
        xp = self.backend.xp
        shape = (slab.stop - slab.start, *self.grid.shape_3d[1:])
        to_slab = np.eye(4)
        to_slab[2, 3] = slab.start
        to_slab[:3, 3] += 0 if offset is None else offset
        pending = self.grid.affine @ to_slab
        k, j, i = (self.backend.upload(axis, np.float32) for axis in np.ix_(*map(np.arange, shape)))
        points = None
        for step in self._steps:
            if isinstance(step, np.ndarray):
                pending = step @ pending
                continue
            if points is None:
                points = _mapped(xp, np.eye(4), i, j, k).reshape(3, -1)
            step(points, pending)
            pending = np.eye(4)
        return _mapped(xp, after @ pending, *((i, j, k) if points is None else points)).reshape(3, -1)

    def points(self, xyz: np.ndarray) -> np.ndarray:
        """As `Transform.points`, for (n, 3), in float32. On a GPU that spares a command the import of Numba."""
        points = self.backend.upload(xyz.T, np.float32).copy()
        for step in self._steps:
            if isinstance(step, np.ndarray):
                points = _mapped(self.backend.xp, step, *points)
            else:
                step(points, np.eye(4))
        return self.backend.download(points).T

    def slopes(self, slab: slice) -> list[Array]:
        """For each of i, j and k: (3, voxels) mm that the moving point travels per voxel."""
        slopes = []
        for offset in np.eye(3) * _HALF_STEP:
            slope = self.places(slab, np.eye(4), offset)
            slope -= self.places(slab, np.eye(4), -offset)
            slope *= np.float32(0.5 / _HALF_STEP)
            slopes.append(slope)
        return slopes


def _mapped(xp: Array, matrix: np.ndarray, x: Array, y: Array, z: Array) -> Array:
    out = xp.empty((3, *np.broadcast_shapes(x.shape, y.shape, z.shape)), np.float32)

    def work(part: slice) -> None:
        own_x, own_y, own_z = (values[part] if len(values) > 1 else values for values in (x, y, z))
        for axis, (a, b, c, d) in enumerate(matrix[:3].tolist()):
            xp.add(a * own_x, b * own_y + (c * own_z + d), out=out[axis, part])

    if xp is np:
        in_threads(work, spans(out.shape[1], max(1, _POINTS_PER_TASK // math.prod(out.shape[2:]))))
    else:
        work(slice(None))
    return out


def sample_at(backend: Backend, volumes: Array, places: Array, order: Order, fill: float) -> Array:
    """Sample float32 (frames, z, y, x) volumes at (3, n) places, given as i, j and k. It gives (frames, n).

    For order 3 the volumes hold spline coefficients. Half a voxel beyond the outermost centres, `fill` takes over.
    """
    count = places.shape[1]
    out = backend.empty((len(volumes), count))
    if backend.is_gpu:
        kernels = backend.load(read_source(Path(__file__).with_name("sampling.cu")), ORDER=order)
        kernels.launch(
            "sample_at", blocks(count, _THREADS), _THREADS, volumes, *volumes.shape, places, count, fill, out
        )
        return out
    from napari_medgpu.register import sampling_cpu

    def work(part: slice) -> None:
        sampling_cpu.sample_at(volumes, places, part.start, part.stop, order, float(fill), out)

    in_threads(work, spans(count, _POINTS_PER_TASK))
    return out


def carry(
    mapping: Mapping,
    source: Array,
    affine: np.ndarray,
    target: Array,
    order: Order,
    outside: float,
    progress: ProgressCallback | None = None,
) -> None:
    """Fill `target` from `source`, which has this affine. Both are (t, z, y, x), and in the user's memory."""
    backend = mapping.backend
    voxels_read = math.prod(source.shape[1:])
    bytes_read = _BYTES_READ[order] * voxels_read
    counter = Progress(progress, len(target) * target.shape[1])
    for slab in mapping.slabs(_BYTES_PER_PLACE + _BYTES_WRITTEN, bytes_read):
        places = mapping.places(slab, np.linalg.inv(affine))
        count = places.shape[1]
        fitting = (mapping.room - _BYTES_PER_PLACE * count) // (bytes_read + _BYTES_WRITTEN * count)
        for frames in spans(len(source), max(1, min(fitting, _MOST_VALUES // max(count, voxels_read)))):
            with np.errstate(over="ignore"):
                values = backend.upload(source[frames], np.float32)
            values = _interpolated(backend, values, places, order, outside).reshape(len(values), -1, *target.shape[2:])
            backend.synchronise()
            backend.copy(values, target[frames, slab])
            counter.advance(values.shape[0] * values.shape[1])


def _interpolated(backend: Backend, values: Array, places: Array, order: Order, outside: float) -> Array:
    """As `sample_at`, of values. Gaps of NaN or infinity keep their extent, and do not spread."""
    nearest = None
    if order and not largest_size(values) <= LARGEST_VALUE:
        nearest = sample_at(backend, values, places, 0, outside)
        values = filled(backend, values, abs(values) <= LARGEST_VALUE, rounds=1 if order == 1 else 2)
    if order == 3:
        values = along_axes(values, [backend.upload(spline_matrix(length)) for length in values.shape[1:]])
    smooth = sample_at(backend, backend.xp.ascontiguousarray(values), places, order, outside)
    return smooth if nearest is None else backend.xp.where(abs(nearest) <= LARGEST_VALUE, smooth, nearest)


def determinants(mapping: Mapping) -> np.ndarray:
    """The moving volume per fixed volume, at each voxel of the grid."""
    out = np.empty(mapping.grid.shape_3d, np.float32)

    def fill(slab: slice) -> None:
        ratio = _triple_product(*mapping.slopes(slab)) / float(np.linalg.det(mapping.grid.affine))
        out[slab] = mapping.backend.download(ratio).reshape(out[slab].shape)

    most = _MOST_VALUES if mapping.backend.is_gpu else _POINTS_PER_TASK
    mapping.backend.each(fill, mapping.slabs(_BYTES_PER_SLOPES * mapping.backend.workers, most_voxels=most))
    return out


def turn_directions(mapping: Mapping, directions: Array) -> None:
    """Turn (3, z, y, x) moving directions on the grid into fixed ones, in place. They keep their lengths."""
    backend = mapping.backend
    xp = backend.xp
    for slab in mapping.slabs(_BYTES_PER_SLOPES):
        old = backend.upload(directions[:, slab], np.float32).reshape(3, -1)
        a, b, c = mapping.slopes(slab)
        # Cramer's rule gives the step in voxels that the transform takes to the old direction.
        sign = xp.sign(_triple_product(a, b, c))
        step = [sign * _triple_product(*columns) for columns in ((old, b, c), (a, old, c), (a, b, old))]
        new = _mapped(xp, mapping.grid.affine * (1, 1, 1, 0), *step)
        new *= xp.sqrt((old * old).sum(axis=0) / xp.maximum((new * new).sum(axis=0), np.float32(1e-30)))
        backend.synchronise()
        backend.copy(new.reshape(3, -1, *directions.shape[2:]), directions[:, slab])


def _triple_product(a: Array, b: Array, c: Array) -> Array:
    return a[0] * (b[1] * c[2] - b[2] * c[1]) + a[1] * (b[2] * c[0] - b[0] * c[2]) + a[2] * (b[0] * c[1] - b[1] * c[0])
