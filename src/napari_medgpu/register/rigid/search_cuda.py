"""The search for each volume's pose on a GPU. See phase.cu."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source
from napari_medgpu.filters import affine
from napari_medgpu.register.rigid.phase import DAMPING, LONGEST_STEP, MOST_ITERATIONS, RADIUS, Scale

_THREADS = 256
_WARP = 32
_SUMS = 29
_RESPONSES_PER_BLOCK = 4 * _THREADS
_MOST_BLOCKS = 128
_START = np.r_[np.eye(4).ravel(), 0, 0, 0]  # a `Search`


class CudaSearch:
    def __init__(self, backend: Backend, scales: Sequence[Scale]) -> None:
        self._backend = backend
        self._scales = scales
        self._kernels = backend.load(read_source(Path(__file__).with_name("phase.cu")), RADIUS=RADIUS, THREADS=_THREADS)
        self._resampling = affine.load_kernels(backend, 3)
        self._settings = [backend.upload(_settings(scale, scale.reach)) for scale in scales]
        self._without_rim = backend.upload(_settings(scales[-1], [np.inf] * 3))
        self._start = backend.upload(_START)
        self.nbytes = 0

    def __call__(self, volumes: Array, watch: bool = True) -> Array:
        """A `Search` for each volume, on the device. It starts as the rows of `CpuSearch` do.

        With `watch`, a scale ends when all volumes have settled. Without, the host never waits, and launches every
        iteration; those that come after a volume has settled change nothing.
        """
        searches = self._backend.empty((len(volumes), len(_START)), np.float64)
        searches[...] = self._start
        for scale, settings in zip(self._scales, self._settings, strict=True):
            self._refine(searches, scale, settings, scale.splines(volumes), watch)
        return searches

    def undo(self, splines: Array, searches: Array) -> Array:
        """As `MotionCorrector.undo`, for poses that are still on the device."""
        count = len(splines)
        shape = splines.shape[1:]
        jobs = self._backend.empty((count, 16))
        moved = self._backend.empty(splines.shape)
        self._kernels.launch("take_step", count, _WARP, searches, self._without_rim, None, 0, jobs)
        sampling = splines, *shape, jobs, 0.0, None, moved, *shape
        self._resampling.launch("sample", (blocks(math.prod(shape), _THREADS), count), _THREADS, *sampling)
        return moved

    def _refine(self, searches: Array, scale: Scale, settings: Array, splines: Array, watch: bool) -> None:
        backend = self._backend
        launch = self._kernels.launch
        count = len(splines)
        voxels = math.prod(scale.shape)
        responses = scale.slopes.shape[1]
        n_parts = min(blocks(responses, _RESPONSES_PER_BLOCK), _MOST_BLOCKS)
        jobs, moved, parts = (backend.empty((count, size)) for size in (16, voxels, n_parts * _SUMS))
        sampling = splines, *scale.shape, jobs, np.nan, scale.needed, moved, *scale.shape
        comparing = searches, moved, voxels, *scale.filter, scale.slopes, responses, parts
        launch("take_step", count, _WARP, searches, settings, None, 0, jobs)
        for _ in range(MOST_ITERATIONS):
            self._resampling.launch("sample", (blocks(voxels, _THREADS), count), _THREADS, *sampling)
            launch("compare_phases", (n_parts, count), _THREADS, *comparing)
            launch("take_step", count, _WARP, searches, settings, parts, n_parts, jobs)
            if watch and not backend.download(searches)[:, -1].any():
                break


def _settings(scale: Scale, reach: Sequence[float]) -> np.ndarray:
    """As the kernels' `Scale`."""
    matrices = (matrix.ravel() for matrix in (scale.to_index, scale.to_mm, scale.freedom))
    return np.r_[*matrices, reach, scale.voxel_mm, scale.tolerance, LONGEST_STEP, DAMPING]
