"""The highest peaks of FODs: the local maxima among sampled axes, refined by Newton's method."""

from functools import cache
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source
from napari_medgpu.core import harmonics

PEAKS = 3

_DEGREE = 8
_AXES = 300
_NEIGHBOURS = 6
_THREADS = 128


class Peaks:
    bytes_per_voxel = 4 * (_AXES + harmonics.coefficient_count(_DEGREE) + 4 * PEAKS)

    def __init__(self, backend: Backend, order: int, least_share: float = 0.1) -> None:
        """Peaks below `least_share` of a voxel's highest are taken for the ripples of a truncated series."""
        self._backend = backend
        self._least_share = np.float32(least_share)
        self._axes = backend.upload(harmonics.axes(_AXES), np.float32)
        self._neighbours = backend.upload(_neighbours(), np.int32)
        self._basis = backend.upload(harmonics.basis_on_axes(_AXES, order), np.float32)
        self._to_terms = backend.upload(harmonics.to_polynomial(order, _DEGREE).T)
        if backend.is_gpu:
            source = read_source(Path(__file__).with_name("peaks.cu"))
            self._kernels = backend.load(source, DEGREE=_DEGREE, AXES=_AXES, NEIGHBOURS=_NEIGHBOURS, PEAKS=PEAKS)

    def __call__(self, fods: Array) -> Array:
        """(peaks, 4, voxels) for (coefficients, voxels): each peak's x, y, z and height, highest first, or zeros."""
        xp = self._backend.xp
        voxels = fods.shape[1]
        heights = xp.ascontiguousarray(self._basis @ fods)
        least = np.float32(0.8) * self._least_share * xp.maximum(heights.max(axis=0), 0)
        found = xp.zeros((PEAKS, 4, voxels), np.float32)
        arguments = xp.ascontiguousarray(self._to_terms @ fods), heights, least, self._axes, self._neighbours, found
        if self._backend.is_gpu:
            self._kernels.launch("find_peaks", blocks(voxels, _THREADS), _THREADS, *arguments, voxels)
        else:
            from napari_medgpu.dmri.deconvolution.peaks_cpu import find_peaks

            find_peaks(*arguments, (0,) * _DEGREE)
        is_forwards = found[:, :3].max(axis=1) >= -found[:, :3].min(axis=1)  # the largest component is positive
        found[:, :3] *= xp.where(is_forwards, np.float32(1), np.float32(-1))[:, None]
        return found * (found[:, 3:] >= self._least_share * found[0, 3])


@cache
def _neighbours() -> np.ndarray:
    axes = harmonics.axes(_AXES)
    return np.argsort(-np.abs(axes @ axes.T))[:, 1 : 1 + _NEIGHBOURS]
