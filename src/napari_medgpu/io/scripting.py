"""Loading for scripts. Panels and commands show a `Volume`'s notes themselves; a script gets them as warnings."""

import os
import warnings
from typing import Any

from napari_medgpu.errors import MedGPUWarning
from napari_medgpu.io import files
from napari_medgpu.io.result_folder import is_result, read_result
from napari_medgpu.volume import Volume


def load(path: str | os.PathLike[str], *, series: str | int | None = None) -> Any:
    """Read an image with its sidecars as a `Volume`, or a saved result folder as a `Result`.

    The data are in the file's voxel order reversed, ``(t, k, j, i)``. An uncompressed, unscaled file is memory-mapped.
    Doubts about the header or the sidecars are issued as `MedGPUWarning`.

    Parameters
    ----------
    path : str or path
        A NIfTI, Analyze, MGH, MINC, PAR/REC, AFNI, NRRD, MetaImage, MRtrix, ECAT or DICOM file, or a DICOM or result
        folder.
    series : str or int, optional
        Which image, where there are several: its name or a part of it, such as ``"phase"`` or a DICOM series' number.
    """
    if series is None and is_result(folder := files.checked_path(path)):
        return read_result(folder)
    return with_warnings(files.load(path, series=series))


def with_warnings(volume: Volume) -> Volume:
    for note in volume.notes:
        warnings.warn(note, MedGPUWarning, stacklevel=3)
    return volume
