"""A run while it is worked on: passes over its volumes or its time courses, within the memory budget."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, count_true, spans
from napari_medgpu.filters.values import LARGEST_VALUE

PASS = 100
"""What each pass adds to the progress."""

_VALUES_PER_PART = {False: 1 << 19, True: 1 << 26}  # by whether the device is a GPU
_MOST_VOLUMES = 4096
_ROOM_PER_VOXEL = 800  # bytes: the most that a prepared reference and the work on a few volumes take
_COURSE_COPIES = 6  # and slice timing pads each course by 32 values


class Series:
    """Reads `source`, and ends in `target`. In between, the run stays on a GPU if it fits, or else in `target`."""

    def __init__(self, backend: Backend, source: Array, target: Array, progress: Progress) -> None:
        self.backend = backend
        self._progress = progress
        self.reserved = 0
        """Bytes of the budget that no pass may use."""
        self._end_in(target)
        missing = []

        def count_missing(volumes: Array, _: slice) -> Array:
            missing.append(volumes.size - count_true(abs(volumes) <= LARGEST_VALUE))
            return volumes

        self._pass(source, self._volume_parts(12 * self.voxels), count_missing)
        self.missing = sum(missing)
        """How many values are NaN or infinite."""

    def volume(self, number: int) -> np.ndarray:
        return self.backend.download(self.backend.upload(self._store[number]))

    def each_volumes(self, work: Callable[[Array, slice], Array | None], bytes_each: float) -> None:
        """Call `work(volumes, their numbers)` on batches, maybe in threads. What it returns replaces them."""
        self._pass(self._store, self._volume_parts(bytes_each), work)

    def each_courses(self, work: Callable[[Array, tuple[slice, ...]], Array | None], axis: int | None = None) -> None:
        """The same with (time, voxels) courses and the box that they fill. With `axis`, it is one slice thick."""
        first, second, third = (0, 1, 2) if axis is None else (axis, *(other for other in range(3) if other != axis))
        line = self.frames * self.grid_shape[third]
        lines = self._how_many(4 * _COURSE_COPIES * line * (1 + 32 / self.frames), line)
        slices = max(1, lines // self.grid_shape[second]) if axis is None else 1
        boxes = [
            {first: across, second: along}
            for across in spans(self.grid_shape[first], slices)
            for along in spans(self.grid_shape[second], lines)
        ]

        def on_box(values: Array, part: tuple[slice, ...]) -> Array | None:
            changed = work(values.reshape(self.frames, -1), part[1:])
            return None if changed is None else changed.reshape(values.shape)

        parts = [(slice(None), *(box.get(number, slice(None)) for number in range(3))) for box in boxes]
        self._pass(self._store, parts, on_box)

    def regrid(self, target: Array, work: Callable[[Array, slice], Array], bytes_each: float) -> None:
        """As `each_volumes`, for work that gives volumes on the grid of `target`, in which the run then ends."""
        source = self._store
        freed = 0 if source is self._target else source.nbytes
        self._end_in(target)
        self._pass(source, self._volume_parts(bytes_each), work)
        self.reserved -= freed

    def finish(self) -> None:
        if self._store is not self._target:
            self.backend.synchronise()
            self.backend.copy(self._store, self._target)

    def _end_in(self, target: Array) -> None:
        backend = self.backend
        self._target = target
        self.frames, *grid = target.shape
        self.grid_shape = tuple(grid)
        self.voxels = math.prod(grid)
        resident = backend.is_gpu and self.reserved + target.nbytes + _ROOM_PER_VOXEL * self.voxels <= backend.budget
        self._store = backend.empty(target.shape) if resident else target
        self.reserved += target.nbytes * resident

    def _how_many(self, bytes_each: float, values_each: int) -> int:
        backend = self.backend
        most = max(1, _VALUES_PER_PART[backend.is_gpu] // values_each)
        return backend.how_many_fit(bytes_each * backend.workers, reserved=self.reserved, most=most)

    def _volume_parts(self, bytes_each: float) -> list[slice]:
        return spans(self.frames, min(_MOST_VOLUMES, self._how_many(bytes_each, self.voxels)))

    def _pass(self, source: Array, parts: Sequence[Any], work: Callable[[Array, Any], Array | None]) -> None:
        backend = self.backend
        shares = iter(np.diff(np.linspace(0, PASS, len(parts) + 1).astype(int)))

        def on_part(part: Any) -> None:
            with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and counts as missing
                values = backend.upload(source[part], np.float32)
            if (changed := work(values, part)) is not None:
                backend.synchronise()
                backend.copy(changed, self._store[part])

        backend.each(on_part, parts, lambda _: self._progress.advance(next(shares)))
