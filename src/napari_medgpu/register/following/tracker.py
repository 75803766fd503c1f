"""Registers frames to the one that was labelled, and carries its labels to them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, ProgressCallback
from napari_medgpu.core.volume import Volume
from napari_medgpu.register.deformable import fields, solver
from napari_medgpu.register.deformable.pyramid import Raster, Scan, intensity_window, prepare, regridded
from napari_medgpu.register.deformable.solver import Pair, Schedule

# Each frame starts from its neighbour's field, so few steps do. A chamber must be free to change its volume.
_SCHEDULE = Schedule(iterations=(15, 20, 30, 30), force_sigma=1.3, field_sigma=0.75, stiffness=0, is_signed=True)
_CONTRAST_GAIN = np.float32(3)  # lifts soft tissue's edges above the solver's floor of variance
_BYTES_PER_VOXEL = solver.BYTES_PER_VOXEL + 24


@dataclass(frozen=True, eq=False)
class Followed:
    frame: int
    labels: Array
    """int32, on the device."""
    correlation: float
    """The mean local correlation with the labelled frame, at the coarsest level, which has little noise."""


class Tracker:
    """Every frame is matched with the labelled one itself, so errors do not add up from frame to frame."""

    def __init__(
        self, backend: Backend, series: Volume, frame: int, smoothness: float, progress: ProgressCallback | None
    ) -> None:
        self._backend = backend
        self._series = series
        self._grid = Raster.of(series)
        backend.how_many_fit(_BYTES_PER_VOXEL * math.prod(self._grid.shape))
        self._schedule = replace(_SCHEDULE, field_sigma=smoothness * _SCHEDULE.field_sigma)
        self._levels = solver.plan_levels(self._grid, self._grid.finest_mm, self._schedule)
        self._counter = Progress(progress, (series.n_frames - 1) * solver.work_of(self._levels))
        name = f"Frame {frame} of {series.name}"
        self._window = intensity_window(backend, series.data[frame], self._grid, name)
        self._labelled = self._scan(frame)

    def walk(self, frames: Sequence[int], labels: Array) -> Iterator[Followed]:
        """Carry int32 labels on the device to each of `frames`, which lead away from the labelled one."""
        field = None
        for frame in frames:
            field, correlation = self._match(self._scan(frame), field)
            yield Followed(frame, fields.carry(self._backend, field, labels), correlation)

    def _scan(self, frame: int) -> Scan:
        scan = prepare(self._backend, self._series.data[frame], self._grid, None, self._series.name, self._window)
        return replace(scan, values=scan.values * _CONTRAST_GAIN)

    def _match(self, scan: Scan, start: Array | None) -> tuple[Array, float]:
        backend = self._backend
        images = (backend, self._labelled, scan, np.eye(4))
        field = solver.solve(*images, self._levels, self._schedule, self._counter, start)[0]
        fields.unfold(backend, field, self._grid)
        coarsest = self._levels[0]
        correlation = Pair(*images, coarsest).correlation(regridded(backend, field, self._grid, coarsest.grid))
        return field, correlation.signed
