"""The loops of k-means on a GPU, and assignment by float32 scores."""

from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, blocks, read_source

THREADS = 256
_WARP = 32
_SETTLERS = 6  # blocks for each multiprocessor; each ends by adding all its sums to the totals
SHARED_BYTES = 32 << 10
_RESIDENT_BLOCKS = 2048  # enough to fill any card, for kernels whose blocks each end with work of their own


def load_kernels(backend: Backend, features: int) -> Kernels:
    return backend.load(read_source(Path(__file__).with_name("loops.cu")), THREADS=THREADS, STRIPS=_strips(features))


class CudaLoops:
    """See `points.Loops`."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def summarise(self, values: Array) -> np.ndarray:
        features, count = values.shape
        shares = min(blocks(count, 16 * THREADS), blocks(_RESIDENT_BLOCKS, features))
        partial = self._backend.empty((features, shares * THREADS // _WARP, 4), np.float64)
        load_kernels(self._backend, features).launch("summarise", (features, shares), THREADS, values, count, partial)
        sums, squares, least, most = self._backend.download(partial).transpose(2, 0, 1)
        with np.errstate(invalid="ignore"):
            return np.stack([sums.sum(axis=1), squares.sum(axis=1), least.min(axis=1), most.max(axis=1)], axis=1)

    def settle(
        self, values: Array, mean: Array, scale: Array, centres: Array, choices: Array, labels: Array, sums: Array
    ) -> None:
        features, count = values.shape
        gathers = sums.nbytes <= SHARED_BYTES
        load_kernels(self._backend, features).launch(
            "settle",
            min(_SETTLERS * self._backend.multiprocessors, blocks(count, THREADS * _strips(features))),
            THREADS,
            *(values, count, features, mean, scale, centres, centres.shape[1], choices, labels, sums, gathers),
            shared=sums.nbytes * gathers,
        )

    def distances(self, values: Array, centres: Array, labels: Array) -> Array:
        features, count = values.shape
        out = self._backend.empty(count, np.float64)
        arguments = values, count, features, centres, centres.shape[1], labels, out
        load_kernels(self._backend, features).launch("distances", blocks(count, THREADS), THREADS, *arguments)
        return out


def _strips(features: int) -> int:
    """With few features, a warp must look at more points to have enough work from those that move."""
    return 4 if features < _WARP else 1
