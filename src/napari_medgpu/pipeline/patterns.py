"""A step's file: one for all scans, or a pattern such as `{folder}/{base}_mask.nii.gz`."""

import glob
import os
import re
from pathlib import Path

from napari_medgpu.core.options import Option
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import stem
from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.pipeline.bids import base_of

_FIELD = re.compile(r"\{(\w+)\}")
_OF_ANY_SCAN = ("folder", "stem", "base")
_ENTITIES = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run", "echo", "part", "space", "res", "desc")


def anchored(name: str, folder: Path) -> str:
    """A name that holds wherever a worker runs."""
    return name if name.startswith("{folder}") else str(folder / as_path(name))


def check_present(option: Option, name: str) -> None:
    """Refuse a file for all scans that is missing, or a pattern that no scan can fill."""
    if os.path.exists(name):  # noqa: PTH110 - unlike Path.exists, it never raises
        return
    if unknown := [field for field in _FIELD.findall(name) if field not in (*_OF_ANY_SCAN, *_ENTITIES)]:
        known = ", ".join(f"{{{field}}}" for field in (*_OF_ANY_SCAN, *_ENTITIES))
        raise MedGPUError(f"{name} holds {{{unknown[0]}}}, which stands for nothing. Use {known}.")
    if not _FIELD.search(name) and "*" not in name:
        raise MedGPUError(f"{name}, which is given as {option.name}, does not exist. Check the name and the folder.")


def file_for(scan: Path, option: Option, pattern: str) -> Path:
    """The one file that `pattern` stands for with this scan."""
    if os.path.exists(pattern):  # noqa: PTH110
        return Path(pattern)
    values = _fields_of(scan)
    if missing := [field for field in _FIELD.findall(pattern) if field not in values]:
        raise MedGPUError(f"{pattern} needs {{{missing[0]}}}, but the name {scan.name} has no {missing[0]}-.")
    wanted = _FIELD.sub(lambda field: values[field[1]], pattern)
    escaped = "*".join(glob.escape(_FIELD.sub(lambda field: values[field[1]], part)) for part in pattern.split("*"))
    found = sorted(glob.glob(escaped))  # noqa: PTH207 - the pattern is a whole name
    if not found:
        raise MedGPUError(f"{wanted}, which is this scan's {option.name}, does not exist.")
    if len(found) > 1:
        raise MedGPUError(f"{wanted} fits both {found[0]} and {found[1]}. Narrow the pattern of {option.name}.")
    return Path(found[0])


def pattern_for(scan: Path | None, file: str) -> str:
    """The reverse of `file_for`: a pattern for the file that is to other scans what `file` is to this one."""
    if scan is None:
        return file
    path = Path(file)
    values = _fields_of(scan)
    folder = str(path.parent)
    name = path.name
    if path.parent.is_relative_to(scan.parent):
        folder = str("{folder}" / path.parent.relative_to(scan.parent))
    for field in ("stem", "base"):
        if values[field] and re.match(rf"{re.escape(values[field])}[-_.]", name):
            name = f"{{{field}}}{name[len(values[field]) :]}"
            break
    pattern = f"{folder}{os.sep}{name}"
    for key in (key for key in _ENTITIES if key in values):
        pattern = re.sub(rf"(?<![^\W_]){key}-{values[key]}(?![^\W_])", f"{key}-{{{key}}}", pattern)
    return pattern


def _fields_of(scan: Path) -> dict[str, str]:
    return entities_of(scan) | {"folder": str(scan.parent), "stem": stem(scan), "base": base_of(scan)}
