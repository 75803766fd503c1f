"""The volumes of a scan, kept on the device if there is room, and worked on in batches."""

import math
from collections.abc import Callable

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, blocks, spans

_COPIES = 2  # of the scan that a job holds at once
_SHARE_FOR_COPIES = 0.45  # of a GPU's budget
_SHARE_FOR_BATCHES = 0.4
_MOST_GPU_VALUES = 1 << 25
_CPU_VALUES = 1 << 20
_LEAST_CPU_TASKS = 16  # whatever the cores, so that rounding does not depend on them


class Frames:
    """Makes (volumes, z, y, x) float32 arrays of one shape, and walks them.

    Read a part with `backend.upload` and write it with `write`: both are cheap where the array is on the device.
    """

    def __init__(self, backend: Backend, shape: tuple[int, ...], progress: Progress) -> None:
        self.backend = backend
        self.shape = shape
        self.progress = progress
        self._is_on_device = 4 * _COPIES * math.prod(shape) <= _SHARE_FOR_COPIES * backend.budget

    def empty(self) -> Array:
        return self.backend.empty(self.shape) if self._is_on_device else np.empty(self.shape, np.float32)

    def write(self, values: Array, target: Array) -> None:
        """Copy an array of the device into a view of one from `empty`."""
        if self._is_on_device:
            target[...] = values
        else:
            self.send(values, target)

    def send(self, values: Array, target: Array) -> None:
        """Copy an array of the device into a view of any array."""
        values = self.backend.xp.ascontiguousarray(values)
        self.backend.synchronise()  # only now: that may launch a kernel, and a copy waits for none
        self.backend.copy(values, target)

    def by_volumes(self, work: Callable[[slice], object], bytes_per_value: int) -> None:
        """Call `work` on spans of volumes, which it may process with so many bytes for each value."""
        self._walk(work, self.shape[0], math.prod(self.shape[1:]), bytes_per_value)

    def by_slices(self, work: Callable[[slice], object], bytes_per_value: int) -> None:
        """The same for spans along z, with all their volumes."""
        self._walk(work, self.shape[1], self.shape[0] * math.prod(self.shape[2:]), bytes_per_value)

    def mean(self, frames: Array, chosen: np.ndarray) -> Array:
        """Of some volumes, on the device."""
        total = self.backend.xp.zeros(self.shape[1:], np.float32)
        for number in chosen.tolist():
            total += self.backend.upload(frames[number])
        return total / len(chosen)

    def sums(self, frames: Array, weights: Array) -> np.ndarray:
        """Each volume's sum, with these weights on its voxels."""
        sums = np.empty(len(frames))

        def add(part: slice) -> None:
            sums[part] = self.backend.download((self.backend.upload(frames[part]) * weights).sum(axis=(1, 2, 3)))

        self.by_volumes(add, 8)
        return sums

    def _walk(self, work: Callable[[slice], object], count: int, values_each: int, bytes_per_value: int) -> None:
        backend = self.backend
        most = max(1, (_MOST_GPU_VALUES if backend.is_gpu else _CPU_VALUES) // values_each)
        most = most if backend.is_gpu else min(most, blocks(count, _LEAST_CPU_TASKS))
        reserved = (1 - _SHARE_FOR_BATCHES) * backend.budget if backend.is_gpu else 0
        batch = backend.how_many_fit(bytes_per_value * values_each, reserved=reserved, most=most)
        backend.each(work, spans(count, batch), lambda _: self.progress.advance(0))
