"""`load` and `save`: an image with its sidecars, or a result as a folder."""

import os
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import intents
from napari_medgpu.io.atomic import Stage, writing
from napari_medgpu.io.faults import check_present, reading
from napari_medgpu.io.gradient_files import with_gradients, write_gradients
from napari_medgpu.io.names import FORMATS, Format, format_of, halves, image_suffix
from napari_medgpu.io.parts import choose
from napari_medgpu.io.sidecars import with_sidecar, write_sidecar
from napari_medgpu.io.text import as_path
from napari_medgpu.io.voxels import Allocate, Room
from napari_medgpu.result import Result
from napari_medgpu.volume import Volume


def load(path: str | os.PathLike[str], allocate: Allocate | None = None, *, series: str | int | None = None) -> Volume:
    """The one image in a file or folder, or the one that `series` names. Doubts about it are in its `notes`."""
    return choose(load_all(path, allocate), series, _as_path(path))


def load_all(path: str | os.PathLike[str], allocate: Allocate | None = None, *, to_look: bool = False) -> list[Volume]:
    """Every image that a file or folder holds, under names that differ.

    For `allocate` and `to_look`, see `Room`.
    """
    path = _as_path(path)
    if not os.path.exists(path):  # noqa: PTH110 - unlike Path.exists, it never raises
        raise MedGPUError(f"{path} does not exist. Check the name and the folder.")
    if path.is_dir() or not (kind := format_of(path)):
        what = "is a folder" if path.is_dir() else "is not named like an image"
        raise MedGPUError(f"{path} {what}. Give one of {', '.join(kind.name for kind in FORMATS)}.")
    with reading(path):
        check_present(path, *halves(path))
        volumes = _module(kind).read(path, Room(allocate, to_look))
    volumes = [with_gradients(with_sidecar(volume, path), path) for volume in volumes]
    origin = Path(os.path.abspath(path))  # noqa: PTH100 - links stay
    return [replace(volume, path=path.absolute() if len(volumes) == 1 else None, origin=origin) for volume in volumes]


def save(volume: Any, path: str | os.PathLike[str]) -> None:
    """Write an image as NIfTI, MGZ or NRRD with its sidecars, or a `Result` as a folder.

    Nothing gets its final name until everything is written, so a failure leaves existing files as they were.
    """
    from napari_medgpu.io.inputs import as_volume
    from napari_medgpu.io.result_folder import write_result

    path = _as_path(path)
    with writing(path) as stage:
        if isinstance(volume, Result):
            write_result(volume, path, stage)
        else:
            write_volume(as_volume(volume), path, stage)


def check_image_name(path: Path) -> Format:
    """Refuse a name that `save` cannot write an image under."""
    kind, remedy = format_of(path), "End it with .nii.gz, .nii, .mgz or .nrrd."
    if kind is None:
        raise MedGPUError(f"Cannot tell the format of {path} from its name. {remedy}")
    if image_suffix(path) not in kind.written:
        raise MedGPUError(f"Cannot write {path}: {image_suffix(path)} files are only read. {remedy}")
    return kind


def write_volume(volume: Volume, path: Path, stage: Stage) -> None:
    _module(check_image_name(path)).write(volume, path, stage)
    write_sidecar(volume, path, stage)
    write_gradients(volume, path, stage)


def as_labels(volume: Volume) -> Volume:
    """`volume`, marked so that its file says that it holds labels."""
    return intents.marked(volume, intents.LABELS)


def holds_labels(volume: Volume) -> bool:
    return volume.header.intent_code in (intents.LABELS, intents.NEURONAMES)


def _module(kind: Format) -> Any:
    return import_module(f"napari_medgpu.io.{kind.module}")


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise MedGPUError(f"The path must be a file name, not {type(path).__name__}.")
    return as_path(path)
