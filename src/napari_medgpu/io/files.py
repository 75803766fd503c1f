"""Loading whatever a path holds: an image, several, or a result's maps."""

import os
import warnings
from pathlib import Path

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError, MedGPUWarning
from napari_medgpu.io.formats.parts import choose, listed
from napari_medgpu.io.formats.voxels import Allocate, Allocator
from napari_medgpu.io.images import holds_dicom, read_images
from napari_medgpu.io.results.folder import is_result, map_files, read_result
from napari_medgpu.io.tables.text import as_path


def load(path: str | os.PathLike[str], allocate: Allocate | None = None, *, series: str | int | None = None) -> Volume:
    """The one image in a file or folder, or the one that `series` names. Warnings about it are in its `notes`."""
    path = checked_path(path)
    if series is None and is_result(path) and len(files := map_files(path)) > 1:
        names = listed([str(file) for file in files])
        raise MedGPUError(f"The result in {path} holds {len(files)} images. Give the file of one: {names}")
    volumes = load_all(path, allocate)
    # DICOM folders are often named after patients.
    return choose(volumes, series, "The DICOM folder" if holds_dicom(path) else str(path))


def load_all(path: str | os.PathLike[str], allocate: Allocate | None = None, *, to_look: bool = False) -> list[Volume]:
    """Every image that a file or folder holds, under names that differ.

    For `allocate` and `to_look`, see `Allocator`.
    """
    path = checked_path(path)
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it never raises
        raise MedGPUError(f"{path} does not exist. Check the name and the folder.")
    if is_result(path):
        if not (maps := list(read_result(path).values())):
            raise MedGPUError(f"The result in {path} has no maps. Give an image.")
        return maps
    return read_images(path, Allocator(allocate, to_look))


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise MedGPUError(f"The path must be a file name, not {type(path).__name__}.")
    return as_path(path)


def with_warnings(volume: Volume) -> Volume:
    for note in volume.notes:
        warnings.warn(note, MedGPUWarning, stacklevel=3)
    return volume
