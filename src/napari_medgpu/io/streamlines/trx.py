""".trx: a zip file of a JSON header and flat arrays, each named NAME.TYPE or NAME.COLUMNS.TYPE. Points are in RAS mm.

Nothing is unpacked to disk, and each array's size is checked against the header before it is read.
"""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.streamlines.parts import damaged, facts_of, grid_from, miscount, reference_of

_HEADER = "header.json"
_FACTS = "MEDGPU"
_LARGEST_HEADER = 1 << 20  # bytes
_MOST_INFLATION = 1032  # of deflate
_MEMBER = re.compile(
    r"(?:(?P<folder>dpv|dps|groups)/)?(?P<name>[^/]+?)(?:\.(?P<columns>[1-9]\d{0,5}))?"
    r"\.(?P<type>u?int(?:8|16|32|64)|float(?:16|32|64)|bit|bool)"
)
_UNFIT_NAME = re.compile(r"[./\\\x00-\x1f]|^$")


def read(path: Path) -> Streamlines:
    try:
        with zipfile.ZipFile(path) as archive:
            return _read(archive, path)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, UnicodeDecodeError) as error:
        raise damaged(path, f"it is no whole zip file ({str(error).rstrip('.') or 'it ends early'})") from None


def write(lines: Streamlines, path: Path) -> None:
    grid = reference_of(lines)
    header = {
        "DIMENSIONS": grid.shape_3d[::-1],
        "VOXEL_TO_RASMM": grid.affine.tolist(),
        "NB_VERTICES": len(lines.points),
        "NB_STREAMLINES": len(lines),
        _FACTS: facts_of(grid),
    }
    groups = {name: members.astype(np.uint32) for name, members in lines.groups.items()}
    arrays = {"positions": lines.points, "offsets": lines.offsets.astype(np.uint64)}
    for folder, named in (("dpv", lines.per_point), ("dps", lines.per_line), ("groups", groups)):
        for name, values in named.items():
            if _UNFIT_NAME.search(name):
                raise MedGPUError(f".trx cannot hold the name {name!r}. Rename it without dots and slashes.")
            arrays[f"{folder}/{name}"] = values
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        for name, values in arrays.items():
            columns = f".{values.shape[1]}" if values.ndim == 2 else ""
            kind = "bit" if values.dtype == bool else values.dtype.name
            content = np.ascontiguousarray(values, values.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
            archive.writestr(zipfile.ZipInfo(f"{name}{columns}.{kind}"), content.data)


def _read(archive: zipfile.ZipFile, path: Path) -> Streamlines:
    header = _header(archive, path)
    count = header["NB_STREAMLINES"]
    vertices = header["NB_VERTICES"]
    allowed = {"positions": [vertices], "offsets": [count, count + 1], "dpv": [vertices], "dps": [count, count + 1]}
    found: dict[str, dict[str, np.ndarray]] = {"": {}, "dpv": {}, "dps": {}, "groups": {}}
    for entry in archive.infolist():
        member = _MEMBER.fullmatch(entry.filename)
        if member and (member["folder"] or member["name"] in allowed):
            rows = allowed.get(member["folder"] or member["name"])
            found[member["folder"] or ""][member["name"].strip()] = _array(archive, entry, member, rows, path)
    if count and found[""].keys() != {"positions", "offsets"}:
        raise damaged(path, "it lacks the positions or the offsets")
    offsets = found[""].get("offsets", np.zeros(1, np.int64))
    if len(offsets) == count or offsets[-1] < vertices:  # early files lack the closing entry
        offsets = np.append(offsets.astype(np.int64), vertices)
    return Streamlines(
        found[""].get("positions", np.empty((0, 3))),
        offsets,
        per_line=found["dps"],
        per_point=found["dpv"],
        groups=found["groups"],
        grid=grid_from(header.get("DIMENSIONS"), header.get("VOXEL_TO_RASMM"), header.get(_FACTS)),
        name=path.name,
        notes=miscount(path, count, len(offsets) - 1),
    )


def _header(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    try:
        with archive.open(_HEADER) as file:
            header = dict(json.loads(file.read(_LARGEST_HEADER)))
        if all(isinstance(header[key], int) and header[key] >= 0 for key in ("NB_STREAMLINES", "NB_VERTICES")):
            return header
    except (KeyError, ValueError, TypeError, RecursionError):
        pass
    raise damaged(path, f"it has no {_HEADER} that counts its streamlines and points")


def _array(
    archive: zipfile.ZipFile, entry: zipfile.ZipInfo, member: re.Match[str], allowed: list[int] | None, path: Path
) -> np.ndarray:
    """`allowed` has the numbers of rows that fit the header."""
    kind = np.dtype("bool" if member["type"] == "bit" else member["type"]).newbyteorder("<")
    columns = int(member["columns"] or 1)
    rows, rest = divmod(entry.file_size, kind.itemsize * columns)
    if rest or (allowed and rows not in allowed):
        claimed = f"its header claims {allowed[0]:,} rows, and " if allowed else ""
        raise damaged(path, f"{claimed}{entry.filename} holds {rows + rest / (kind.itemsize * columns):,.10g}")
    if entry.file_size > _MOST_INFLATION * path.stat().st_size:
        raise damaged(path, f"{entry.filename} claims more bytes than the file can hold")
    if entry.file_size > compute.free_memory(1):
        raise MedGPUError(f"{path} does not fit in the free memory. Close other programs, or open a part of it.")
    values = np.frombuffer(bytearray(archive.read(entry)), np.uint8)
    if len(values) != entry.file_size:
        raise damaged(path, f"{entry.filename} ends early")
    return values.view(kind).reshape((rows, columns) if member["columns"] else rows)
