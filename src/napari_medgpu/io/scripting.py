"""Loading for scripts. Panels and commands show a `Volume`'s notes themselves; a script gets them as warnings."""

import os
import warnings

from napari_medgpu.errors import MedGPUWarning
from napari_medgpu.io import files
from napari_medgpu.volume import Volume


def load(path: str | os.PathLike[str]) -> Volume:
    """Read a NIfTI or Analyze image, with the `.json`, `.bval` and `.bvec` files beside it.

    The data are in the file's voxel order reversed, ``(t, k, j, i)``. An uncompressed, unscaled file is memory-mapped.
    Doubts about the header or the sidecars are issued as `MedGPUWarning`.
    """
    return with_warnings(files.load(path))


def with_warnings(volume: Volume) -> Volume:
    for note in volume.notes:
        warnings.warn(note, MedGPUWarning, stacklevel=3)
    return volume
