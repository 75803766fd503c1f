"""The scans of a dataset, as far as their names, headers and sidecars tell."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import nibabel
import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.io.metadata.sidecars import sidecar_fields
from napari_medgpu.io.names import stem
from napari_medgpu.pipeline.plan import descriptions_of


@dataclass(frozen=True)
class FieldSource:
    """The images that show a scan's distortion."""

    kind: Literal["field map", "reversed pair", "reversed image"]
    files: tuple[Path, ...]
    """A field map and its magnitude, two images of opposite phase directions, or one opposite to the scan's."""


@dataclass(frozen=True)
class Scan:
    path: Path
    entities: Mapping[str, str]
    volumes: int = 0
    """0 if its header cannot be read."""
    voxel_mm: float = 0.0
    """The side of a cube of a voxel's volume."""
    events: Path | None = None
    distortion: FieldSource | None = None
    anatomy: Path | None = None
    mask: Path | None = None
    confounds: Path | None = None
    """This and the mask are fMRIPrep's."""
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: Path) -> "Scan":
        try:
            image: Any = nibabel.load(path)
            voxel_mm = abs(float(np.linalg.det(image.affine))) ** (1 / 3)
            return cls(path, entities_of(path), (*image.shape, 1)[3], voxel_mm)
        except Exception:  # its stage reads it, and names the fault
            return cls(path, entities_of(path))

    @property
    def task(self) -> str:
        return self.entities.get("task", "")

    @property
    def session(self) -> str:
        return self.entities.get("ses", "")


@dataclass(frozen=True)
class Subject:
    label: str
    """Without "sub-"."""
    runs: tuple[Scan, ...] = ()
    diffusion: tuple[Scan, ...] = ()


@dataclass(frozen=True)
class Dataset:
    root: Path
    subjects: tuple[Subject, ...]
    raw: Path
    """The folder that holds the events and participants.tsv."""
    space: str = ""
    """That of fMRIPrep's runs. It is empty for a raw dataset."""
    notes: list[str] = field(default_factory=list)


def subject_folders(root: Path) -> list[Path]:
    return in_natural_order(path for path in root.glob("sub-*") if path.is_dir())


def images_in(subject: Path, datatype: str, suffix: str = "*") -> list[Path]:
    """A subject's images of all sessions. Of a file that is there both packed and unpacked, one is taken."""
    found = {
        (path.parent, stem(path)): path
        for folder in (subject / datatype, *subject.glob(f"ses-*/{datatype}"))
        for ending in (".nii", ".nii.gz")
        for path in folder.glob(f"*_{suffix}{ending}")
        if path.name.startswith(f"{subject.name}_")  # or a copy of a folder would count as a person
    }
    return in_natural_order(found.values())


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """With run-2 before run-10."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda number: number[0].zfill(20), str(path)))


def suffix_of(path: Path) -> str:
    return stem(path).rpartition("_")[2]


def fields_of(path: Path) -> dict[str, Any]:
    """What an image's sidecars say. Loading it warns of one that is damaged."""
    fields: dict[str, Any] = {}
    for sidecar in descriptions_of(path):
        with suppress(MedGPUError):
            fields |= sidecar_fields(sidecar)
    return fields


def joined(entities: Mapping[str, str], without: Iterable[str] = ()) -> str:
    """The start of a BIDS name."""
    return "_".join(f"{key}-{value}" for key, value in entities.items() if key not in without)
