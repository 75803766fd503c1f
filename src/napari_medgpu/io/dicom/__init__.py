"""DICOM files and folders.

Voxels and their places come from the standard's fields, through pydicom. dcm2niix supplies what only makers' private
fields say, such as gradients. Nothing that leaves this package names the patient or holds a path.
"""

from itertools import islice
from pathlib import Path

from napari_medgpu.io.dicom.signature import files_under, is_dicom_file
from napari_medgpu.volume import Volume

__all__ = ["is_dicom", "read_all"]

_MOST_FILES_TRIED = 2000  # a disc may hold a viewer's many files before its images


def is_dicom(path: Path) -> bool:
    """Whether `path` is a DICOM file, or a folder with one somewhere in it, whatever their names."""
    return is_dicom_file(path) or any(map(is_dicom_file, islice(files_under(path), _MOST_FILES_TRIED)))


def read_all(path: Path) -> list[Volume]:
    """Every series under a folder, or the whole series that a file belongs to, from the files beside it.

    A series that mixes echoes or orientations gives a volume for each. If only some series can be read, the `notes` of
    the first main volume say why the others cannot.
    """
    from napari_medgpu.io.dicom.folders import read

    return read(path)
