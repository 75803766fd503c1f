"""Linear filters that work along one axis at a time."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, Kernels, array_module, blocks, is_cupy, product, read_source

_THREADS = 256
_MOST_FOR_PLAIN_PRODUCTS = 1 << 21  # values; CuPy takes three times as long to start a stack of products as one
MOST_WITHOUT_BLAS = 1 << 21
"""The voxels of a single volume up to which `Separable` uses its own kernel on a GPU."""


def along_axes(volumes: Array, matrices: Sequence[Array]) -> Array:
    """Multiply (n, z, y, x) volumes along z, y and x, each by a (new length, old length) matrix.

    BLAS does this faster than a loop over taps on either device. One NaN spoils its whole volume.
    """
    along_z, along_y, along_x = matrices
    count, depth, height, width = volumes.shape
    if is_cupy(volumes) and volumes.size <= _MOST_FOR_PLAIN_PRODUCTS:
        for matrix in along_x, along_y, along_z:  # each brings its axis to the front
            volumes = matrix @ volumes.reshape(-1, matrix.shape[1]).T
        volumes = array_module(volumes).ascontiguousarray(volumes.reshape(-1, count).T)
        return volumes.reshape(count, len(along_z), len(along_y), len(along_x))
    volumes = product(volumes.reshape(-1, width), along_x.T)
    volumes = product(along_y, volumes.reshape(count * depth, height, -1))
    volumes = product(along_z, volumes.reshape(count, depth, -1))
    return volumes.reshape(count, len(along_z), len(along_y), len(along_x))


def load_kernels(backend: Backend) -> Kernels:
    return backend.load(read_source(Path(__file__).with_suffix(".cu")))


class Separable:
    """`along_axes` with matrices that are used again and again, on batches or on single volumes.

    For one volume on a GPU, calling BLAS takes longer than the arithmetic, so a plain kernel does it.
    """

    def __init__(self, backend: Backend, matrices: Sequence[np.ndarray]) -> None:
        self._backend = backend
        self._transposed = [backend.upload(matrix.T, np.float32) for matrix in matrices]
        self._matrices = [backend.upload(matrix, np.float32) for matrix in matrices]
        self.nbytes = 2 * sum(matrix.nbytes for matrix in self._matrices)
        self._kernels = load_kernels(backend) if backend.is_gpu else None

    def __call__(self, volumes: Array) -> Array:
        is_small = len(volumes) == 1 and volumes.size <= MOST_WITHOUT_BLAS
        if self._kernels is None or not is_small or volumes.dtype != np.float32:
            return along_axes(volumes, [matrix.astype(volumes.dtype, copy=False) for matrix in self._matrices])
        values = self._backend.upload(volumes)
        shape = list(volumes.shape)
        for axis in 3, 2, 1:
            matrix = self._transposed[axis - 1]
            shape[axis] = matrix.shape[1]
            out = self._backend.empty(tuple(shape))
            arguments = values, matrix, *matrix.shape, math.prod(shape[axis + 1 :]), out, out.size
            self._kernels.launch("along_axis", blocks(out.size, _THREADS), _THREADS, *arguments)
            values = out
        return values
