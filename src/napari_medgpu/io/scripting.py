"""`mg.load` and `mg.save`. Panels and commands show a `Volume`'s notes themselves; a script gets them as warnings."""

import os
import warnings
from pathlib import Path
from typing import Any

from napari_medgpu.core.grid import Grid
from napari_medgpu.core.result import Result
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.core.transform import Transform
from napari_medgpu.errors import MedGPUError, MedGPUWarning, check_count
from napari_medgpu.io import files
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.files import checked_path, with_warnings
from napari_medgpu.io.images import write_volume
from napari_medgpu.io.inputs import as_volume
from napari_medgpu.io.results.folder import is_result, read_result, write_result
from napari_medgpu.io.streamlines.files import is_streamlines, read_streamlines, write_streamlines
from napari_medgpu.io.transforms.files import is_transform, read_transforms, with_grids, write_transform


def load(
    path: str | os.PathLike[str], *, series: str | int | None = None, moving: Any = None, fixed: Any = None
) -> Any:
    """Read an image with its sidecars as a `Volume`, a `Transform`, `Streamlines`, or a result folder as a `Result`.

    The data are in the file's voxel order reversed, ``(t, k, j, i)``. An uncompressed, unscaled file is memory-mapped.
    Warnings about the header or the sidecars are issued as `MedGPUWarning`.

    Parameters
    ----------
    path : str or path
        A NIfTI, Analyze, MGH, MINC, PAR/REC, AFNI, NRRD, MetaImage, MRtrix, ECAT or DICOM file, or a DICOM or result
        folder. Or a transform of ITK, ANTs, FLIRT, FNIRT or FreeSurfer. Or streamlines: .tck, .trk or .trx.
    series : str or int, optional
        Which image, where there are several: its name or a part of it, such as ``"phase"`` or a DICOM series' number.
        For a file with a transform for each frame, the frame, from 0.
    moving, fixed : image, optional
        The images that a transform joins. FSL's files need them. With either, the file is read as a transform.
    """
    if series is None and is_result(folder := files.checked_path(path)):
        return read_result(folder)
    if is_streamlines(checked_path(path)):
        return _load_streamlines(checked_path(path))
    if moving is not None or fixed is not None or is_transform(checked_path(path)):
        return _load_transform(checked_path(path), series, moving, fixed)
    return with_warnings(files.load(path, series=series))


def _load_streamlines(path: Path) -> Streamlines:
    lines = read_streamlines(path)
    for note in lines.notes:
        warnings.warn(note, MedGPUWarning, stacklevel=3)
    return lines


def _load_transform(path: Path, frame: str | int | None, moving: Any, fixed: Any) -> Transform:
    grids = [None if image is None else Grid.of(as_volume(image)) for image in (moving, fixed)]
    transforms = read_transforms(path, *grids)
    if frame is None and len(transforms) > 1:
        raise MedGPUError(f"{path} holds {len(transforms)} transforms. Choose one with series=, counting from 0.")
    return with_grids(transforms[check_count("series", frame or 0, 0, len(transforms) - 1)], *grids)


def save(volume: Any, path: str | os.PathLike[str]) -> None:
    """Write an image as NIfTI, MGZ, NRRD or MRtrix's .mif with its sidecars, or a `Result` as a folder.

    A `Transform` goes into ITK's .h5, .mat, .tfm or .nii.gz, FLIRT's matrix as .fsl, or FreeSurfer's .lta.
    `Streamlines` go into .tck, .trk or .trx.
    Nothing gets its final name until everything is written, so a failure leaves existing files as they were.
    """
    path = checked_path(path)
    if isinstance(volume, Result):
        write_result(volume, path)
    elif isinstance(volume, Transform):
        write_transform(volume, path)
    elif isinstance(volume, Streamlines):
        write_streamlines(volume, path)
    else:
        with writing(path) as stage:
            write_volume(as_volume(volume), path, stage)
