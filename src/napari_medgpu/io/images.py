"""Reading and writing an image with the files beside it, in whichever format its name says."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from napari_medgpu.core.known import Meaning
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import dicom
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.formats import intents
from napari_medgpu.io.formats.faults import check_present, reading
from napari_medgpu.io.formats.voxels import Allocator
from napari_medgpu.io.metadata.atlas_names import with_names_beside
from napari_medgpu.io.metadata.companions import Neighbours, check_gradient_files, check_spm_matrix, write_sidecar
from napari_medgpu.io.metadata.gradient_files import with_gradients, with_stated_encoding, write_gradients
from napari_medgpu.io.metadata.known_elsewhere import with_name_and_sidecar
from napari_medgpu.io.metadata.known_text import KEY, with_known_text
from napari_medgpu.io.metadata.listed_meaning import listed_meaning
from napari_medgpu.io.metadata.privacy import patient_in, unnamed
from napari_medgpu.io.metadata.sidecars import WITHOUT_TEXT, sidecar_fields, with_sidecar
from napari_medgpu.io.names import FORMATS, Format, beside, format_of, halves, image_suffix


def read_images(path: Path, allocator: Allocator | None = None) -> list[Volume]:
    """The images in a file or a DICOM folder."""
    if holds_dicom(path):
        return dicom.read_all(path)
    if path.is_dir():
        raise MedGPUError(f"{path} is a folder that holds neither DICOM files nor a result. Give one of its files.")
    if (kind := format_of(path)) is None:
        formats = ", ".join(kind.name for kind in FORMATS)
        raise MedGPUError(f"{path} is not named like an image. Give a {formats} or DICOM file.")
    with reading(path):
        check_present(path, *halves(path))
        volumes, patient = _module(kind).read(path, allocator or Allocator())
    volumes = [with_files_beside(volume, path, patient) for volume in volumes]
    origin = Path(os.path.abspath(path))  # noqa: PTH100 - links stay
    return [replace(volume, path=path.absolute() if len(volumes) == 1 else None, origin=origin) for volume in volumes]


def with_files_beside(volume: Volume, path: Path, patient: Sequence[Any] = ()) -> Volume:
    """An image of the file `path` with what its sidecars say, under a name that is not its patient's."""
    volume = with_sidecar(volume, path)
    # Gradient files beside a header that has its own are most likely a converter's, for volumes in another order.
    if not (volume.gradients or volume.secondary):
        volume = with_gradients(volume, path)
    volume = with_stated_encoding(volume, path)
    fields: dict[str, Any] = {}
    with suppress(MedGPUError):  # there is a note of it
        fields = sidecar_fields(beside(path, ".json"))
    if KEY in fields and image_suffix(path) in WITHOUT_TEXT:
        volume = with_known_text(volume, json.dumps({KEY: fields[KEY]}))
    is_described = volume.known.meaning is not None or volume.known.steps("analysed")
    if not is_described and (meaning := listed_meaning(path)) is not None:
        volume = volume.knowing(meaning=meaning)
    volume = with_name_and_sidecar(volume, path, fields)
    volume = with_names_beside(volume, path)
    return unnamed(volume, path, [*patient, *patient_in(fields)])


def holds_dicom(path: Path) -> bool:
    """Scanners give their files any name, even that of half a pair."""
    header, voxels = halves(path)
    is_other = format_of(path) is not None and (header == voxels or (header.is_file() and voxels.is_file()))
    return (path.is_dir() or not is_other) and dicom.is_dicom(path)


def check_image_name(path: Path) -> Format:
    """Refuse a name that `save` cannot write an image under."""
    kind = format_of(path)
    remedy = "End it with .nii.gz, .nii, .mgz, .nrrd, .mif or .mif.gz."
    if kind is None:
        raise MedGPUError(f"Cannot tell the format of {path} from its name. {remedy}")
    if image_suffix(path) not in kind.written:
        raise MedGPUError(f"Cannot write {path}: {image_suffix(path)} files are only read. {remedy}")
    return kind


def write_volume(volume: Volume, path: Path, stage: Stage, description: dict[str, Any] | None = None) -> None:
    """Write an image and the files beside it. `description` has further fields for its sidecar."""
    kind = check_image_name(path)
    neighbours = Neighbours.of(volume, path, read_images)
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
    return import_module(f"napari_medgpu.io.formats.{kind.module}")
