"""`load` and `save`: an image with its sidecars, or a result as a folder."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import dicom, intents
from napari_medgpu.io.atomic import Stage, writing
from napari_medgpu.io.companions import Neighbours, check_gradient_files, check_spm_matrix, write_sidecar
from napari_medgpu.io.faults import check_present, reading
from napari_medgpu.io.gradient_files import with_gradients, write_gradients
from napari_medgpu.io.known_elsewhere import with_name_and_sidecar
from napari_medgpu.io.known_text import KEY, with_known_text
from napari_medgpu.io.listed_meaning import listed_meaning
from napari_medgpu.io.names import FORMATS, Format, beside, format_of, halves, image_suffix
from napari_medgpu.io.parts import choose
from napari_medgpu.io.privacy import patient_in, unnamed
from napari_medgpu.io.sidecars import WITHOUT_TEXT, sidecar_fields, with_sidecar
from napari_medgpu.io.text import as_path
from napari_medgpu.io.voxels import Allocate, Room
from napari_medgpu.known import Meaning
from napari_medgpu.result import Result
from napari_medgpu.volume import Volume


def load(path: str | os.PathLike[str], allocate: Allocate | None = None, *, series: str | int | None = None) -> Volume:
    """The one image in a file or folder, or the one that `series` names. Doubts about it are in its `notes`."""
    volumes, path = load_all(path, allocate), checked_path(path)
    # DICOM folders are often named after patients.
    return choose(volumes, series, "The DICOM folder" if holds_dicom(path) else str(path))


def load_all(path: str | os.PathLike[str], allocate: Allocate | None = None, *, to_look: bool = False) -> list[Volume]:
    """Every image that a file or folder holds, under names that differ.

    For `allocate` and `to_look`, see `Room`.
    """
    from napari_medgpu.io.result_folder import is_result, read_result

    path = checked_path(path)
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it never raises
        raise MedGPUError(f"{path} does not exist. Check the name and the folder.")
    if is_result(path):
        if not (maps := list(read_result(path).values())):
            raise MedGPUError(f"The result in {path} has no maps. Give an image.")
        return maps
    if holds_dicom(path):
        return dicom.read_all(path)
    if path.is_dir():
        raise MedGPUError(f"{path} is a folder that holds neither DICOM files nor a result. Give one of its files.")
    if (kind := format_of(path)) is None:
        formats = ", ".join(kind.name for kind in FORMATS)
        raise MedGPUError(f"{path} is not named like an image. Give a {formats} or DICOM file.")
    with reading(path):
        check_present(path, *halves(path))
        volumes, patient = _module(kind).read(path, Room(allocate, to_look))
    volumes = [with_files_beside(volume, path, patient) for volume in volumes]
    origin = Path(os.path.abspath(path))  # noqa: PTH100 - links stay
    return [replace(volume, path=path.absolute() if len(volumes) == 1 else None, origin=origin) for volume in volumes]


def with_files_beside(volume: Volume, path: Path, patient: Sequence[Any] = ()) -> Volume:
    """An image of the file `path` with what its sidecars say, under a name that is not its patient's."""
    volume = with_sidecar(volume, path)
    # Gradient files beside a header that has its own are most likely a converter's, for volumes in another order.
    if not (volume.gradients or volume.secondary):
        volume = with_gradients(volume, path)
    fields: dict[str, Any] = {}
    with suppress(MedGPUError):  # there is a note of it
        fields = sidecar_fields(beside(path, ".json"))
    if KEY in fields and image_suffix(path) in WITHOUT_TEXT:
        volume = with_known_text(volume, json.dumps({KEY: fields[KEY]}))
    is_described = volume.known.meaning is not None or volume.known.steps("analysed")
    if not is_described and (meaning := listed_meaning(path)) is not None:
        volume = volume.knowing(meaning=meaning)
    volume = with_name_and_sidecar(volume, path, fields)
    return unnamed(volume, path, [*patient, *patient_in(fields)])


def holds_dicom(path: Path) -> bool:
    """Scanners give their files any name, even that of half a pair."""
    header, voxels = halves(path)
    is_other = format_of(path) is not None and (header == voxels or (header.is_file() and voxels.is_file()))
    return (path.is_dir() or not is_other) and dicom.is_dicom(path)


def save(volume: Any, path: str | os.PathLike[str]) -> None:
    """Write an image as NIfTI, MGZ, NRRD or MRtrix's .mif with its sidecars, or a `Result` as a folder.

    Nothing gets its final name until everything is written, so a failure leaves existing files as they were.
    """
    from napari_medgpu.io.inputs import as_volume
    from napari_medgpu.io.result_folder import write_result

    path = checked_path(path)
    if isinstance(volume, Result):
        write_result(volume, path)
    else:
        with writing(path) as stage:
            write_volume(as_volume(volume), path, stage)


def check_image_name(path: Path) -> Format:
    """Refuse a name that `save` cannot write an image under."""
    kind, remedy = format_of(path), "End it with .nii.gz, .nii, .mgz, .nrrd, .mif or .mif.gz."
    if kind is None:
        raise MedGPUError(f"Cannot tell the format of {path} from its name. {remedy}")
    if image_suffix(path) not in kind.written:
        raise MedGPUError(f"Cannot write {path}: {image_suffix(path)} files are only read. {remedy}")
    return kind


def write_volume(volume: Volume, path: Path, stage: Stage, description: dict[str, Any] | None = None) -> None:
    """Write an image and the files beside it. `description` has further fields for its sidecar."""
    kind = check_image_name(path)
    neighbours = Neighbours.of(volume, path, load_all)
    check_gradient_files(volume, neighbours)
    check_spm_matrix(volume, neighbours)
    if volume.known.meaning is None and neighbours.is_replaced and listed_meaning(path) is not None:
        volume = volume.knowing(meaning=Meaning("image"))  # a result's list still describes the map that it replaces
    _module(kind).write(volume, path, stage)
    write_sidecar(volume, neighbours, stage, description or {})
    if kind.module != "mif":  # its header holds them
        write_gradients(volume, path, stage)


def as_labels(volume: Volume) -> Volume:
    """`volume`, marked so that its file says that it holds labels."""
    return intents.marked(volume, intents.LABELS)


def holds_labels(volume: Volume) -> bool:
    return volume.header.intent_code in (intents.LABELS, intents.NEURONAMES)


def _module(kind: Format) -> Any:
    return import_module(f"napari_medgpu.io.{kind.module}")


def checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise MedGPUError(f"The path must be a file name, not {type(path).__name__}.")
    return as_path(path)
