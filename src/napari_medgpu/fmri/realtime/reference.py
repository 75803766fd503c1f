"""The volume that fixes a session's grid, and bringing the others onto it."""

import numpy as np

from napari_medgpu.compute import Array, to_host
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.values import LARGEST_VALUE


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
