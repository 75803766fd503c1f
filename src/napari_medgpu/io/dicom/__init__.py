"""DICOM files and folders.

dcm2niix puts MR and PET together, since it knows each maker's private fields. Other scans, heart scans in phases and
live exports are stacked by the standard's fields. No name, note or message holds the patient or a path.
"""

from itertools import islice
from pathlib import Path

from napari_medgpu.core.volume import Volume
from napari_medgpu.io.dicom.signature import files_under, is_dicom_file

__all__ = ["is_dicom", "read_all", "scans_under"]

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


def scans_under(folder: Path) -> dict[Path, str]:
    """The scans of a tree, but for localisers and phase images, each with its name. Only headers are read.

    A scan stands as the topmost folder that holds no other, or else as one of its files.
    """
    from napari_medgpu.io.dicom.folders import scans

    return scans(folder)
