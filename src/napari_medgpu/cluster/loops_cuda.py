"""The loops of k-means on a GPU, and assignment by float32 scores."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source

_THREADS, _WARP = 256, 32
_POINTS, _GROUP = 4, 8  # the scores that a thread holds at once
_FEATURES_IN_REGISTERS = 24
_SETTLERS = 6  # blocks for each multiprocessor; each ends by adding all its sums to the totals
_SHARED_BYTES = 32 << 10
_RESIDENT_BLOCKS = 2048  # enough to fill any card, for kernels whose blocks each end with work of their own


class CudaLoops:
    """See `points.Loops`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def _kernels(self, features: int) -> Kernels:
        source = read_source(Path(__file__).with_name("loops.cu"))
        return self._backend.load(source, THREADS=_THREADS, STRIPS=_strips(features))

    def summarise(self, values: Array) -> np.ndarray:
        features, count = values.shape
        shares = min(blocks(count, 16 * _THREADS), blocks(_RESIDENT_BLOCKS, features))
        partial = self._backend.empty((features, shares * _THREADS // _WARP, 4), np.float64)
        self._kernels(features).launch("summarise", (features, shares), _THREADS, values, count, partial)
        sums, squares, least, most = self._backend.download(partial).transpose(2, 0, 1)
        with np.errstate(invalid="ignore"):
            return np.stack([sums.sum(axis=1), squares.sum(axis=1), least.min(axis=1), most.max(axis=1)], axis=1)

    def settle(
        self, values: Array, mean: Array, scale: Array, centres: Array, choices: Array, labels: Array, sums: Array
    ) -> None:
        (features, count), gathers = values.shape, sums.nbytes <= _SHARED_BYTES
        self._kernels(features).launch(
            "settle",
            min(_SETTLERS * self._backend.multiprocessors, blocks(count, _THREADS * _strips(features))),
            _THREADS,
            *(values, count, features, mean, scale, centres, centres.shape[1], choices, labels, sums, gathers),
            shared=sums.nbytes * gathers,
        )

    def distances(self, values: Array, centres: Array, labels: Array) -> Array:
        features, count = values.shape
        out = self._backend.empty(count, np.float64)
        arguments = values, count, features, centres, centres.shape[1], labels, out
        self._kernels(features).launch("distances", blocks(count, _THREADS), _THREADS, *arguments)
        return out


def _strips(features: int) -> int:
    """With few features, a warp must look at more points to have enough work from those that move."""
    return 4 if features < _WARP else 1


class CudaScores:
    """See `assignment.Chooser`."""

    name = "brute-force"

    def __init__(self, points: Points, k: int) -> None:
        self._points, features, groups = points, points.features, blocks(k, _GROUP)
        self._table_bytes = 4 * groups * _GROUP * (features + 1)
        self._table_bytes *= self._table_bytes <= _SHARED_BYTES
        self._rows = points.backend.xp.zeros((groups * _GROUP, features + 1), np.float32)
        self._rows[k:, 0] = np.inf  # the centres that fill the last group can never win
        self._kernels = points.backend.load(
            read_source(Path(__file__).with_name("scores.cu")),
            THREADS=_THREADS,
            POINTS=_POINTS,
            GROUP=_GROUP,
            FEATURES=features if features <= _FEATURES_IN_REGISTERS else 0,
            IN_SHARED=self._table_bytes > 0,
        )

    def __call__(self, centres: Array) -> Callable[[Array], Array]:
        points, (k, features), centred = self._points, centres.shape, centres - self._points.mean
        lengths = (centred * centred).sum(axis=1)
        self._rows[:k, 0], self._rows[:k, 1:] = lengths, -2 * centred
        table = self._rows.reshape(-1, _GROUP, features + 1).transpose(0, 2, 1).copy(order="C")
        longest = lengths.max(keepdims=True).astype(np.float32)

        def choose(values: Array) -> Array:
            choices = points.backend.empty(count := values.shape[1], np.int32)
            self._kernels.launch(
                "nearest",
                blocks(count, _POINTS * _THREADS),
                _THREADS,
                *(values, count, features, points.single_mean, table, len(table), longest, points.rounding, choices),
                shared=self._table_bytes,
            )
            return choices

        return choose
