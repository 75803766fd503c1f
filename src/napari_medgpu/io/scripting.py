"""`mg.load` and `mg.save`. Panels and commands show a `Volume`'s notes themselves; a script gets them as warnings."""

import os
from typing import Any

from napari_medgpu.core.result import Result
from napari_medgpu.io import files
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.files import checked_path, with_warnings
from napari_medgpu.io.images import write_volume
from napari_medgpu.io.inputs import as_volume
from napari_medgpu.io.results.folder import is_result, read_result, write_result


def load(path: str | os.PathLike[str], *, series: str | int | None = None) -> Any:
    """Read an image with its sidecars as a `Volume`, or a saved result folder as a `Result`.

    The data are in the file's voxel order reversed, ``(t, k, j, i)``. An uncompressed, unscaled file is memory-mapped.
    Warnings about the header or the sidecars are issued as `MedGPUWarning`.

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


def save(volume: Any, path: str | os.PathLike[str]) -> None:
    """Write an image as NIfTI, MGZ, NRRD or MRtrix's .mif with its sidecars, or a `Result` as a folder.

    Nothing gets its final name until everything is written, so a failure leaves existing files as they were.
    """
    path = checked_path(path)
    if isinstance(volume, Result):
        write_result(volume, path)
    else:
        with writing(path) as stage:
            write_volume(as_volume(volume), path, stage)
