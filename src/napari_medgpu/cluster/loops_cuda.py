"""The loops of k-means on a GPU."""

from pathlib import Path

import numpy as np

from napari_medgpu.cluster.lloyd import Centres
from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source

_THREADS, _WARP = 256, 32
_POINTS, _GROUP = 4, 8  # the scores that a thread holds at once
_STRIPS = 4
_FEATURES_IN_REGISTERS = 24
_SHARED_BYTES = 32 << 10
_RESIDENT_BLOCKS = 2048  # enough to fill any card, for kernels whose blocks each end with work of their own


class CudaLoops:
    """See `lloyd.Loops`."""

    def __init__(self, backend: Backend, features: int, k: int) -> None:
        self._backend = backend
        groups = blocks(k, _GROUP)
        self._table_bytes = 4 * groups * _GROUP * (features + 1)
        self._table_bytes *= self._table_bytes <= _SHARED_BYTES
        self._rows = backend.xp.zeros((groups * _GROUP, features + 1), np.float32)
        self._rows[k:, 0] = np.inf  # the centres that fill the last group can never win
        self._kernels: Kernels = backend.load(
            read_source(Path(__file__).with_name("loops.cu")),
            THREADS=_THREADS,
            POINTS=_POINTS,
            GROUP=_GROUP,
            STRIPS=_STRIPS,
            FEATURES=features if features <= _FEATURES_IN_REGISTERS else 0,
            IN_SHARED=self._table_bytes > 0,
        )

    def summarise(self, values: Array) -> np.ndarray:
        features, count = values.shape
        shares = min(blocks(count, 16 * _THREADS), blocks(_RESIDENT_BLOCKS, features))
        partial = self._backend.empty((features, shares * _THREADS // _WARP, 4), np.float64)
        self._kernels.launch("summarise", (features, shares), _THREADS, values, count, partial)
        sums, squares, least, most = self._backend.download(partial).transpose(2, 0, 1)
        with np.errstate(invalid="ignore"):
            return np.stack([sums.sum(axis=1), squares.sum(axis=1), least.min(axis=1), most.max(axis=1)], axis=1)

    def tabulate(self, lengths: Array, minus_twice: Array, mean: Array) -> tuple[Array, Array, Array]:
        k, features = minus_twice.shape
        self._rows[:k, 0], self._rows[:k, 1:] = lengths, minus_twice
        table = self._rows.reshape(-1, _GROUP, features + 1).transpose(0, 2, 1).copy(order="C")
        return table, lengths.max(keepdims=True).astype(np.float32), mean.astype(np.float32)

    def assign(self, values: Array, mean: Array, scale: Array, centres: Centres, labels: Array, sums: Array) -> None:
        (features, count), k = values.shape, centres.exact.shape[1]
        table, longest, single_mean = centres.table
        choices = self._backend.empty(count, np.int32)
        self._kernels.launch(
            "nearest",
            blocks(count, _POINTS * _THREADS),
            _THREADS,
            *(values, count, features, single_mean, table, len(table), longest, centres.rounding, choices),
            shared=self._table_bytes,
        )
        gathers = sums.nbytes <= _SHARED_BYTES
        self._kernels.launch(
            "settle",
            min(_RESIDENT_BLOCKS, blocks(count, _THREADS * _STRIPS)),
            _THREADS,
            *(values, count, features, mean, scale, centres.exact, k, choices, labels, sums, gathers),
            shared=sums.nbytes * gathers,
        )

    def distances(self, values: Array, centres: Centres, labels: Array) -> Array:
        features, count = values.shape
        out = self._backend.empty(count, np.float64)
        arguments = values, count, features, centres.exact, centres.exact.shape[1], labels, out
        self._kernels.launch("distances", blocks(count, _THREADS), _THREADS, *arguments)
        return out
