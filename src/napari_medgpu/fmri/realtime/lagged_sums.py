"""The sums from which a fit can be prewhitened with any filter, without keeping the run.

Let D_k pair each volume with those k before and after it, at half weight, so that y'D_k y is the sum of the products
at lag k. The inverse of an autoregressive covariance is a weighted sum of these matrices, up to the run's ends. So
y'D_k y and X'D_k y hold all that is needed of a voxel, both to estimate its noise and to whiten its fit.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source

_THREADS = 256
_MOST_LATE = 4  # a volume that is later than this finds some of its neighbours gone, and is not paired with those


class LaggedSums:
    """For a run of up to `length` volumes, which may come in any order."""

    def __init__(self, backend: Backend, lags: int, columns: int, voxels: int, length: int) -> None:
        self._backend = backend
        self.lags = lags
        self.squares = backend.xp.zeros((lags + 1, voxels), np.float64)
        """y'D_k y"""
        self.products = backend.xp.zeros((lags + 1, columns, voxels), np.float64)
        """X'D_k y"""
        self.paired = np.zeros((lags + 1, length), bool)
        """Whether the sums hold a volume's product with the one so many before it."""
        self._held = np.full(lags + _MOST_LATE + 1, -length - lags)
        self._recent = backend.xp.zeros((len(self._held) + 1, voxels), np.float32)  # the last is for a very late one
        if backend.is_gpu:
            self._kernels = backend.load(read_source(Path(__file__).with_name("lagged_sums.cu")))

    @staticmethod
    def bytes_per_voxel(lags: int, columns: int) -> int:
        return 8 * (lags + 1) * (columns + 1) + 4 * (lags + _MOST_LATE + 2)

    def prepare(self, index: int, values: Array, rows: Callable[[np.ndarray], np.ndarray]) -> Callable[[], None]:
        """Allocate what adding a volume needs, and return the function that adds it."""
        held = self._held.copy()
        slot = index % len(held)
        if held[slot] > index:
            slot = len(held)
            held = np.append(held, index)
        held[slot] = index
        slots = np.flatnonzero(np.abs(held - index) <= self.lags)
        partners = held[slots]
        lags = np.abs(partners - index)
        pairs = self._backend.upload(np.column_stack([slots, lags]), np.int32)
        halves = self._backend.upload(rows(np.append(partners, index)) / 2)

        def add() -> None:
            self._recent[slot] = values
            self._add_pairs(values, pairs, halves)
            self.paired[lags, np.maximum(partners, index)] = True
            self._held = held[: len(self._held)]

        return add

    def _add_pairs(self, values: Array, pairs: Array, halves: Array) -> None:
        arrays = values, self._recent, pairs, halves, self.squares, self.products
        if self._backend.is_gpu:
            sizes = len(pairs), halves.shape[1], len(values)
            self._kernels.launch("add_pairs", blocks(len(values), _THREADS), _THREADS, *arrays, *sizes)
        else:
            from napari_medgpu.fmri.realtime.model_cpu import add_pairs

            add_pairs(*arrays)
