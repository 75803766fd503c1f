"""`VoxelValues` as NumPy's .npz, with the arrays `places` and `values`."""

from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from napari_medgpu.core.voxel_values import VoxelValues
from napari_medgpu.errors import MedGPUError


def write(kept: VoxelValues, path: Path) -> None:
    with path.open("wb") as file:
        np.savez(file, places=kept.places, values=kept.values)


def read(path: Path) -> VoxelValues:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            kept = VoxelValues(arrays["places"], arrays["values"])
        if kept.places.dtype.kind != "i" or kept.values.ndim != 2 or kept.values.shape[1:] != kept.places.shape:
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError, EOFError, BadZipFile):
        raise MedGPUError(f"{path} was changed or cut short. Copy the whole folder again.") from None
    return kept
