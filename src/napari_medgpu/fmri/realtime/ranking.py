"""Finds the voxels whose variance some classes explain best, from sums that are kept on the device."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from napari_medgpu.compute import Array, Backend, array_module

_LEAST_VARIANCE = np.float32(1e-10)  # where the image is blank, only rounding varies


class Ranking:
    """Each run loses its own mean, which is that of all its volumes, whatever their condition."""

    def __init__(self, backend: Backend, classes: Sequence[str], voxels: int) -> None:
        self._backend = backend
        self._classes = classes
        self._run = backend.xp.zeros((len(classes) + 2, voxels), np.float32)
        """Sums of each class, of the squares of all classes, and of all volumes."""
        self._ended = backend.xp.zeros((len(classes) + 1, voxels), np.float32)
        """The earlier runs' `_centred` sums."""
        self._counts = np.zeros((2, len(classes) + 1, 1), np.float32)
        """In this run and in all: the volumes of each class, and all volumes."""
        work = partial(_explained, self._run, self._ended)
        self._explained = backend.recorded(work, self._counts + 1, np.ones(1, np.float32))

    @staticmethod
    def maps(classes: int) -> int:
        """How many floats a voxel it takes at most."""
        return 7 * classes + 20

    def add(self, values: Array, condition: str | None) -> None:
        squares = values * values  # first, so that nothing has changed if the memory runs out
        self._counts[:, -1] += 1
        self._run[-1] += values
        if condition in self._classes:
            self._counts[:, self._classes.index(condition)] += 1
            self._run[self._classes.index(condition)] += values
            self._run[-2] += squares

    def end_run(self) -> None:
        sums, squares = _centred(self._run, self._backend.upload(self._counts[0]))
        self._ended[:-1] += sums
        self._ended[-1] += squares
        self._run.fill(0)
        self._counts[0] = 0

    def best(self, count: int, doubt: float) -> np.ndarray:
        """Their places, in order. `doubt` times the mean variance is added to each voxel's."""
        explained = self._backend.download(self._explained(self._counts, np.full(1, doubt, np.float32))[0])
        return _largest(explained, min(count, len(explained)))


def _centred(run: Array, counts: Array) -> tuple[Array, Array]:
    """A run's sums of each class and of their squares, as they are without its mean."""
    mean = run[-1] / array_module(run).maximum(counts[-1], 1)
    sums = run[:-2] - counts[:-1] * mean
    return sums, run[-2] - mean * (run[:-2] + sums).sum(axis=0)


def _explained(run: Array, ended: Array, counts: Array, doubt: Array) -> tuple[Array]:
    sums, squares = _centred(run, counts[0])
    xp = array_module(run)
    count = counts[1, :-1].sum()
    sums += ended[:-1]
    mean_part = xp.square(sums.sum(axis=0)) / count
    between = (sums * sums / counts[1, :-1]).sum(axis=0) - mean_part
    total = squares + ended[-1] - mean_part
    return (between / xp.maximum(total + doubt * total.mean(), _LEAST_VARIANCE * count),)


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, in order. Faster than `argpartition`, and of equal values it takes the first on any machine."""
    candidates = np.flatnonzero(~(values < np.partition(values, -count)[-count]))
    return np.sort(candidates[np.argsort(-values[candidates], kind="stable")[:count]])
