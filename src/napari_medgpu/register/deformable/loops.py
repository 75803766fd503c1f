"""Runs the loops of loops.cu, or those of loops_cpu.py, over one grid."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.compute import Backend, Kernels, blocks, in_threads, read_source, spans

_TILE = (32, 8)
_FILTERS = ("correlate", "pull", "adam", "smooth")
_BLOCKS_PER_MULTIPROCESSOR = 12
_LEAST_VOXELS_PER_THREAD = 1 << 14
_TAPS = 4


def load_kernels(backend: Backend) -> Kernels:
    return backend.load(read_source(Path(__file__).with_suffix(".cu")))


class Loops:
    """`loops(name, *arguments)` fills a (z, y, x) grid. On a GPU it does not wait."""

    def __init__(self, backend: Backend, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._kernels = load_kernels(backend) if backend.is_gpu else None
        depth, height, width = shape
        self._tiles = (blocks(width, _TILE[0]), blocks(height, _TILE[1]))
        # A filter reads a few planes beyond its own, so it takes as many as still leave the card enough blocks.
        slabs = blocks(_BLOCKS_PER_MULTIPROCESSOR * backend.multiprocessors, math.prod(self._tiles))
        self._filter_planes = min(max(depth // slabs, 4), 32)
        threads = min(backend.workers, blocks(math.prod(shape), _LEAST_VOXELS_PER_THREAD))
        self._slabs = spans(depth, blocks(depth, threads))

    def __call__(self, name: str, *arguments: Any) -> None:
        if self._kernels is not None:
            planes = self._filter_planes if name in _FILTERS else 2
            grid = (*self._tiles, blocks(self._shape[0], planes))
            self._kernels.launch(name, grid, _TILE, *arguments, *self._shape, planes)
            return
        from napari_medgpu.register.deformable import loops_cpu

        loop = getattr(loops_cpu, name)
        if len(self._slabs) == 1:
            loop(*arguments, 0, self._shape[0])
        else:
            in_threads(lambda slab: loop(*arguments, slab.start, slab.stop), self._slabs)


def gaussian_taps(sigma_voxels: np.ndarray) -> np.ndarray:
    """The taps of a Gaussian along x, y and z, from the centre outwards. They suit a sigma of up to 1.3 voxels."""
    taps = np.exp(-0.5 * (np.arange(_TAPS) / np.maximum(sigma_voxels, 1e-3)[:, None]) ** 2)
    return _normalised(np.where(taps < 1e-6, 0, taps))


def box_taps(radius_voxels: np.ndarray) -> np.ndarray:
    """The taps of a box with a radius of up to 2 voxels. A voxel that it covers in part counts in part."""
    return _normalised(np.clip(radius_voxels[:, None] + 1 - np.arange(_TAPS), 0, 1))


def _normalised(taps: np.ndarray) -> np.ndarray:
    return (taps / (2 * taps.sum(axis=1, keepdims=True) - taps[:, :1])).astype(np.float32)
