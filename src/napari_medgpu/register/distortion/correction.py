"""Undoing known shifts in an image or a whole run."""

import math

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, all_true, spans
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.affine import spline_matrix
from napari_medgpu.register.distortion.columns import Columns

LEAST_STRETCH = 0.05
"""Where a field would fold the image, neighbours are kept this many voxels apart, so that there is an inverse."""

_BYTES_PER_VOXEL = 24
_MOST_GPU_VOXELS = 1 << 26


class Correction:
    """Undoes `shifts`, which are in voxels and have the phase-encoding axis first."""

    def __init__(self, backend: Backend, shifts: Array, *, jacobian: bool = True) -> None:
        self._backend = backend
        self._columns = Columns(backend)
        self._to_splines = backend.upload(spline_matrix(len(shifts)))
        self._jacobian = jacobian
        self.shifts = self._columns.unfold(shifts, LEAST_STRETCH)
        self.stretch = 1 + backend.xp.gradient(self.shifts, axis=0)

    def __call__(self, frames: Array) -> Array:
        """Correct (n, length, rows, width) frames. One that has no negative value gets none."""
        xp = self._backend.xp
        splines = xp.stack([self._to_splines @ frame.reshape(len(frame), -1) for frame in frames])
        corrected = self._columns.sample(splines.reshape(frames.shape), self.shifts)
        if self._jacobian:
            corrected *= self.stretch
        is_signed = (frames < 0).any(axis=(1, 2, 3), keepdims=True)
        return xp.where(is_signed, corrected, xp.maximum(corrected, 0))

    def inverse_shifts(self) -> Array:
        return self._columns.invert(self.shifts)

    def of_scan(self, scan: Volume, axis: int, progress: Progress) -> np.ndarray:
        """Correct every frame of a scan whose phase-encoding axis is `axis`. `progress` advances by 1 a frame."""
        backend = self._backend
        xp = backend.xp
        frames = scan.data if scan.ndim == 4 else scan.data[None]
        corrected = np.empty(frames.shape, np.float32)
        voxels = math.prod(scan.grid_shape)
        most = max(1, _MOST_GPU_VOXELS // voxels) if backend.is_gpu else 1
        batch = backend.how_many_fit(_BYTES_PER_VOXEL * voxels, reserved=_BYTES_PER_VOXEL * voxels, most=most)

        def correct(part: slice) -> None:
            values = finite(backend, frames[part], scan.name)
            values = self(xp.ascontiguousarray(xp.moveaxis(values, axis + 1, 1)))
            values = xp.ascontiguousarray(xp.moveaxis(values, 1, axis + 1))
            backend.synchronise()
            backend.copy(values, corrected[part])

        backend.each(correct, spans(len(frames), batch), lambda part: progress.advance(part.stop - part.start))
        return corrected.reshape(scan.shape)


def finite(backend: Backend, values: Array, name: str) -> Array:
    """Upload values as float32, refusing NaN and infinity."""
    values = backend.upload(values, np.float32)
    if not all_true(backend.xp.isfinite(values)):
        raise MedGPUError(f"{name} holds NaN or infinite values. Use the scan as it was acquired, or set them to 0.")
    return values
