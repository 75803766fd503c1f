"""From a raw volume to the aligned, smoothed values of the mask's voxels."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, Backend, to_host
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA, MaskedGaussian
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
    image: Array
    """The whole aligned volume, on the device."""
    raw: Array
    """The mask's voxels as they came."""
    smoothed: Array
    """Those of the aligned volume, less the reference's values, which spares float32 the image's brightness."""
    pose: np.ndarray | None


class Cleaner:
    """Aligns as `preprocess` does, and smooths within the mask as `subject_test` does."""

    def __init__(self, backend: Backend, reference: Volume, mask: np.ndarray, motion: bool, fwhm: float) -> None:
        self._backend, self._places = backend, backend.upload(np.flatnonzero(mask))
        name = f"The reference {reference.name}"
        self.corrector = MotionCorrector(backend, reference.data, reference.affine, name) if motion else None
        self._gaussian = MaskedGaussian(backend, mask, fwhm / FWHM_PER_SIGMA / reference.spacing_mm) if fwhm else None
        self._still, self._reference = reference.data, backend.upload(reference.data[mask])
        self.level = backend.download(self.smooth(self._reference))
        """What has been taken off the smoothed values."""

    def __call__(self, values: np.ndarray) -> Cleaned | None:
        """None if the volume cannot be aligned."""
        volumes, pose = self._backend.upload(values[None]), None
        raw = volumes.take(self._places)
        if self.corrector is not None:
            is_reference = np.array_equal(values, self._still)  # as in `preprocess`, it has not moved at all
            poses, trusted = (np.eye(4)[None], [True]) if is_reference else self.corrector.estimate(volumes)
            if not trusted[0]:
                return None
            volumes, pose = self.corrector.undo(volumes, poses), poses[0]
        return Cleaned(volumes, raw, self.smooth(volumes.take(self._places) - self._reference), pose)

    def smooth(self, values: Array) -> Array:
        return values if self._gaussian is None else self._gaussian(values[None])[0]
