"""From a raw volume to the aligned, smoothed values of the mask's voxels."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, Work, to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, MaskedGaussian
from napari_medgpu.filters.separable import MOST_WITHOUT_BLAS
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.fmri.preprocessing.motion import MotionCorrector
from napari_medgpu.volume import Volume


class Reference:
    """The volume that all others are compared with. Its `volume` is finite, 3D and float32."""

    def __init__(self, given: Volume) -> None:
        data = given.data[given.n_frames // 2] if given.ndim == 4 else given.data
        values = _as_floats(data).reshape((1, *given.grid_shape)[-3:])
        self.measured = abs(values) <= LARGEST_VALUE
        self.volume = given.with_data(np.where(self.measured, values, np.float32(0)))
        if not self.measured.any():
            raise MedGPUError(f"Every voxel of the reference {given.name} is NaN or infinite. Choose another.")

    def conformed(self, volume: Volume, notes: list[str]) -> np.ndarray:
        """The values in the reference's voxel order, with the reference's where there are none."""
        if volume.n_frames > 1:
            raise MedGPUError(f"{volume.name} holds {volume.n_frames} volumes. Add them one at a time.")
        values = _as_floats(volume.data_on_grid_of(self.volume)).reshape(self.volume.shape)
        if values.min() >= -LARGEST_VALUE and values.max() <= LARGEST_VALUE:
            return values
        measured = abs(values) <= LARGEST_VALUE
        if not measured.any():
            raise MedGPUError(f"Every voxel of {volume.name} is NaN or infinite. Check the image.")
        if lost := np.count_nonzero(self.measured & ~measured):
            notes.append(f"{lost:,} voxels are NaN or infinite, and were given the reference's values.")
        return np.where(measured, values, self.volume.data)


def _as_floats(data: Array) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(to_host(data), np.float32)


@dataclass(frozen=True, eq=False)
class Cleaned:
    pose: np.ndarray | None
    image: Array
    """The whole aligned volume, on the device."""
    raw: Array
    """The mask's voxels as they came."""
    smoothed: Array
    """Those of the aligned volume, less the reference's values, which spares float32 the image's brightness."""


class Cleaner:
    """Aligns as `preprocess` does, and smooths within the mask as `subject_test` does.

    That is over a hundred kernels, most of which take less time than Python takes to launch one. So they are recorded.
    """

    def __init__(self, backend: Backend, reference: Volume, mask: np.ndarray, motion: bool, fwhm: float) -> None:
        name, self._still = f"The reference {reference.name}", reference.data[None]
        corrector = MotionCorrector(backend, reference.data, reference.affine, name) if motion else None
        steps = _Steps(backend, reference, mask, corrector, fwhm)
        self._corrector, self.smooth = corrector, steps.smooth
        self.level = steps.level
        """What has been taken off the smoothed values."""

        def ready(work: Work, *examples: np.ndarray) -> Work:
            return backend.recorded(work, *examples) if is_recorded(backend, mask) else backend.unrecorded(work)

        if corrector is None:
            self._as_it_is = ready(steps.as_it_is, self._still)
        else:
            self._as_it_is = backend.unrecorded(steps.as_it_is)
            self._aligned = ready(steps.aligned, self._still, corrector.spike_limits(self._still))

    def __call__(self, values: np.ndarray) -> Cleaned | None:
        """None if the volume cannot be aligned. The arrays last until the next call."""
        volumes = values[None]
        if self._corrector is None:
            return Cleaned(None, *self._as_it_is(volumes))
        if np.array_equal(volumes, self._still):  # as in `preprocess`, the reference has not moved at all
            return Cleaned(np.eye(4), *self._as_it_is(volumes))
        found, *arrays = self._aligned(volumes, self._corrector.spike_limits(volumes))
        poses, trusted = self._corrector.judged(found)
        return Cleaned(poses[0], *arrays) if trusted[0] else None


def is_recorded(backend: Backend, mask: np.ndarray) -> bool:
    """Larger volumes are filtered by BLAS, which cannot be recorded. They spend little of their time on launches."""
    return backend.is_gpu and mask.size <= MOST_WITHOUT_BLAS


class _Steps:
    """The work on the device, from a (1, z, y, x) array to the arrays of a `Cleaned`."""

    def __init__(
        self, backend: Backend, reference: Volume, mask: np.ndarray, corrector: MotionCorrector | None, fwhm: float
    ) -> None:
        self._corrector, self._places = corrector, backend.upload(np.flatnonzero(mask))
        self._gaussian = MaskedGaussian(backend, mask, fwhm / FWHM_PER_SIGMA / reference.spacing_mm) if fwhm else None
        self._reference = backend.upload(reference.data[mask])
        self.level = backend.download(self.smooth(self._reference))

    def as_it_is(self, volumes: Array) -> tuple[Array, ...]:
        raw = volumes.take(self._places)
        return volumes, raw, self.smooth(raw - self._reference)

    def aligned(self, volumes: Array, limits: Array) -> tuple[Array, ...]:
        """With what the search has found in front."""
        assert self._corrector is not None
        image, found = self._corrector.align(volumes, limits)
        return found, image, volumes.take(self._places), self.smooth(image.take(self._places) - self._reference)

    def smooth(self, values: Array) -> Array:
        return values if self._gaussian is None else self._gaussian(values[None])[0]
