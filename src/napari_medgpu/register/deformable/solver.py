"""Greedy diffeomorphic registration: many small smooth steps up the local correlation, composed from coarse to fine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.register.deformable.loops import Loops, box_taps, gaussian_taps
from napari_medgpu.register.deformable.pyramid import Raster, Scan, regridded

_BOX_RADIUS = 2
_WIDEST_SIGMA = 1.3
_FIRST_DECAY = 0.9  # as in the loops
_SECOND_DECAY = 0.99

BYTES_PER_VOXEL = 80
"""The most that `solve` takes for each voxel of its finest level."""


@dataclass(frozen=True)
class Schedule:
    """How the solver works. Lengths are in the voxels of each level."""

    iterations: Sequence[int] = (30, 50, 100, 100)
    """For each level, from the finest. Each has half the resolution of the one before; small images have fewer."""
    coarsest_length: int = 16
    """The fewest voxels along a level's longest axis."""
    rate: float = 0.4
    """About the length of a step."""
    force_sigma: float = 1.0
    field_sigma: float = 0.76
    stiffness: float = 0.25
    """The resistance to uneven changes of volume."""
    is_signed: bool = False
    """Whether only edges of the same sign match, as within one contrast."""


@dataclass(frozen=True)
class Level:
    grid: Raster
    detail_mm: float
    iterations: int


@dataclass(frozen=True)
class Correlation:
    """Means of the local correlation, over the places where the fixed image has structure."""

    size: float
    signed: float


def plan_levels(fixed: Raster, finest_mm: float, schedule: Schedule) -> list[Level]:
    """The levels from coarse to fine."""
    levels: list[Level] = []
    for number, iterations in enumerate(schedule.iterations):
        detail_mm = finest_mm * 2**number
        grid = fixed.coarsened(detail_mm)
        if levels and max(grid.shape) < schedule.coarsest_length:
            break
        levels.insert(0, Level(grid, detail_mm, iterations))
    return levels


def work_of(levels: Sequence[Level]) -> int:
    """What `solve` adds to its counter."""
    return sum(level.iterations * math.prod(level.grid.shape) for level in levels)


class Pair:
    """Two images at one level. `matrix` takes fixed points to moving points in mm."""

    def __init__(self, backend: Backend, moving: Scan, fixed: Scan, matrix: np.ndarray, level: Level) -> None:
        self._backend = backend
        self._level = level
        shape = level.grid.shape
        self._loops = Loops(backend, shape)
        fixed = fixed.reduced(backend, level.grid, level.detail_mm)
        self._fixed = fixed.values
        self._fixed_weight = backend.xp.ones(shape, np.float32) if fixed.weight is None else fixed.weight
        # The moving image stays twice as fine, so that interpolation blurs it little.
        moving_mm = level.detail_mm * magnification(matrix, moving.grid)
        self._moving = moving.reduced(backend, moving.grid.coarsened(moving_mm / 2), moving_mm)
        to_moving = np.linalg.solve(self._moving.grid.affine, matrix @ level.grid.affine)
        self._matrix = backend.upload(to_moving[:3], np.float32)
        self._voxels_per_unit = level.grid.voxels_per_unit
        self._box = backend.upload(box_taps(_BOX_RADIUS * self._voxels_per_unit))
        self._sampled = backend.empty((2, *shape))
        self._warped = self._sampled[0]
        self._weight = self._sampled[1]
        self._terms = backend.empty((3, *shape))

    def _correlate(self, field: Array, *, is_signed: bool = False, is_measuring: bool = False) -> None:
        moving = self._moving
        is_masked = moving.weight is not None
        source = (moving.values, moving.weight if is_masked else moving.values, *moving.grid.shape, is_masked)
        self._loops("warp", field, self._matrix, *source, self._fixed_weight, self._warped, self._weight)
        images = (self._fixed, self._warped, self._weight)
        self._loops("correlate", *images, self._box, is_signed, is_measuring, self._terms)

    def images(self, field: Array) -> tuple[Array, Array, Array]:
        """The fixed image, the moving one through `field`, and each voxel's weight. Other calls overwrite them."""
        self._correlate(field)
        return self._fixed, self._warped, self._weight

    def correlation(self, field: Array) -> Correlation:
        self._correlate(field, is_measuring=True)
        size, signed, structure = (float(channel.sum()) for channel in self._terms)
        return Correlation(size / structure, signed / structure) if structure > 0 else Correlation(0.0, 0.0)

    def improve(self, field: Array, schedule: Schedule, counter: Progress) -> None:
        """Run the level's iterations on `field`, in place. None of them allocates, or waits for the device."""
        backend = self._backend
        loops = self._loops
        scale = backend.upload(self._voxels_per_unit, np.float32)
        force_taps = backend.upload(gaussian_taps(schedule.force_sigma * self._voxels_per_unit))
        # A wider Gaussian is several narrow ones. An odd number of them ends in `field`.
        passes = math.ceil((schedule.field_sigma / _WIDEST_SIGMA) ** 2) | 1
        field_taps = backend.upload(gaussian_taps(schedule.field_sigma / math.sqrt(passes) * self._voxels_per_unit))
        rate = float(schedule.rate)
        stiffness = float(schedule.stiffness)
        first = backend.xp.zeros(field.shape, np.float32)
        second = backend.xp.zeros(field.shape[1:], np.float32)
        # Arrays that are not needed at the same time share their memory.
        force = composed = backend.empty(field.shape)
        step = self._terms
        jacobians = self._sampled
        central = jacobians[0]
        for number in range(1, self._level.iterations + 1):
            self._correlate(field, is_signed=schedule.is_signed)
            loops("pull", self._terms, self._fixed, self._warped, self._weight, self._box, scale, force)
            if stiffness:
                loops("jacobian", field, jacobians)
            gains = (1 / (1 - _FIRST_DECAY**number), 1 / (1 - _SECOND_DECAY**number))
            loops("adam", force, force_taps, scale, first, second, *gains, rate, central, stiffness, step)
            loops("compose", step, field, composed)
            loops("smooth", composed, field_taps, field)
            for _ in range(passes // 2):
                loops("smooth", field, field_taps, composed)
                loops("smooth", composed, field_taps, field)
            counter.advance(second.size)


def no_field(backend: Backend, grid: Raster) -> Array:
    return backend.xp.zeros((3, *grid.shape), np.float32)


def magnification(matrix: np.ndarray, moving: Raster) -> float:
    """How many mm in the moving image a mm in the fixed one is."""
    return float(abs(np.linalg.det(matrix[:3, :3])) ** (1 / np.count_nonzero(moving.lengths > 1)))


def solve(
    backend: Backend,
    moving: Scan,
    fixed: Scan,
    matrix: np.ndarray,
    levels: Sequence[Level],
    schedule: Schedule,
    counter: Progress,
    start: Array | None = None,
) -> tuple[Array, Pair]:
    """The field in the voxels of the finest level, and the images there. `start` is such a field, and is used up."""
    grid = levels[0 if start is None else -1].grid
    field = no_field(backend, grid) if start is None else start
    for level in levels:
        field = regridded(backend, field, grid, level.grid)
        grid = level.grid
        pair = Pair(backend, moving, fixed, matrix, level)
        pair.improve(field, schedule, counter)
    return field, pair
