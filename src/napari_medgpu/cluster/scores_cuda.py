"""Brute-force assignment on a GPU. See scores.cu."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_medgpu.cluster.loops_cuda import SHARED_BYTES, THREADS
from napari_medgpu.cluster.points import Points
from napari_medgpu.compute import Array, blocks, read_source

_POINTS, _GROUP = 4, 8  # the scores that a thread holds at once
_FEATURES_IN_REGISTERS = 24


class CudaScores:
    """See `assignment.Chooser`."""

    name = "brute-force"

    def __init__(self, points: Points, k: int) -> None:
        self._points = points
        features = points.features
        groups = blocks(k, _GROUP)
        self._table_bytes = 4 * groups * _GROUP * (features + 1)
        self._table_bytes *= self._table_bytes <= SHARED_BYTES
        self._rows = points.backend.xp.zeros((groups * _GROUP, features + 1), np.float32)
        self._rows[k:, 0] = np.inf  # the centres that fill the last group can never win
        self._kernels = points.backend.load(
            read_source(Path(__file__).with_name("scores.cu")),
            THREADS=THREADS,
            POINTS=_POINTS,
            GROUP=_GROUP,
            FEATURES=features if features <= _FEATURES_IN_REGISTERS else 0,
            IN_SHARED=self._table_bytes > 0,
        )

    def __call__(self, centres: Array) -> Callable[[Array], Array]:
        points = self._points
        k, features = centres.shape
        centred = centres - self._points.mean
        lengths = (centred * centred).sum(axis=1)
        self._rows[:k, 0] = lengths
        self._rows[:k, 1:] = -2 * centred
        table = self._rows.reshape(-1, _GROUP, features + 1).transpose(0, 2, 1).copy(order="C")
        longest = lengths.max(keepdims=True).astype(np.float32)

        def choose(values: Array) -> Array:
            choices = points.backend.empty(count := values.shape[1], np.int32)
            self._kernels.launch(
                "nearest",
                blocks(count, _POINTS * THREADS),
                THREADS,
                *(values, count, features, points.single_mean, table, len(table), longest, points.rounding, choices),
                shared=self._table_bytes,
            )
            return choices

        return choose
