"""MRtrix's .tck: a text header, then points in RAS mm. NaNs end a line, and infinities the file.

nibabel reads and writes these a line at a time, which takes longer than tracking them.
"""

import json
import re
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np

from napari_medgpu.compute import spans
from napari_medgpu.core.grid import Grid
from napari_medgpu.core.streamlines import Streamlines
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.streamlines.parts import LINES_PER_BLOCK, damaged, facts_of, grid_from, miscount

_MAGIC = "mrtrix tracks"
_GRID = "medgpu_grid"
_TYPES = {"float32le": "<f4", "float32be": ">f4", "float64le": "<f8", "float64be": ">f8"}
_LARGEST_HEADER = 1 << 22  # bytes
_POINT = np.dtype("V12")


def read(path: Path) -> Streamlines:
    fields, header_bytes = _header(path)
    kind = _TYPES.get(fields.get("datatype", "").lower())
    place = re.fullmatch(r"\.\s+(\d{1,18})", fields.get("file", ""))
    if kind is None or place is None:
        raise damaged(path, "its header does not say what type the points have, or where they begin")
    start = int(place[1])
    size = path.stat().st_size
    count = (size - start) // (3 * np.dtype(kind).itemsize)
    if start < header_bytes or count < 1:
        raise damaged(path, f"its header puts the points at byte {start:,} of {size:,}")
    if not np.isinf(np.fromfile(path, kind, 3, offset=start + (count - 1) * 3 * np.dtype(kind).itemsize)).all():
        raise damaged(path, "the mark that ends its points is missing")
    with np.errstate(over="ignore", invalid="ignore"):
        rows = np.fromfile(path, kind, 3 * (count - 1), offset=start).astype(np.float32, copy=False).reshape(-1, 3)
    is_end = np.isnan(rows[:, 0])
    ends = np.flatnonzero(is_end)
    if len(rows) and not is_end[-1]:  # some programs end the last line with the file
        ends = np.append(ends, len(rows))
    claimed = int(text) if re.fullmatch(r"\d{1,30}", text := fields.get("count", "")) else len(ends)
    notes = miscount(path, claimed, len(ends))
    points = rows.view(_POINT)[:, 0][~is_end].view(np.float32).reshape(-1, 3)
    offsets = np.append(0, ends - np.arange(len(ends)))
    return Streamlines(points, offsets, grid=_grid_in(fields), name=path.name, notes=notes)


def write(lines: Streamlines, path: Path) -> None:
    text = f"{_MAGIC}\ndatatype: Float32LE\ncount: {len(lines)}\n"
    if (grid := lines.grid) is not None:
        described = {"dimensions": grid.shape_3d[::-1], "affine": grid.affine.tolist(), **facts_of(grid)}
        escaped = quote(json.dumps(described), safe='{}[]", ')  # other readers trip over a colon or a hash
        text += f"{_GRID}: {escaped}\n"
    start = (len(text) + 64) // 16 * 16
    with path.open("wb") as file:
        file.write(f"{text}file: . {start}\nEND\n".encode().ljust(start, b"\0"))
        end = np.full((1, 3), np.nan, "<f4").view(_POINT)[0]
        for part in spans(len(lines), LINES_PER_BLOCK):
            edges = lines.offsets[part.start : part.stop + 1]
            points = lines.points[edges[0] : edges[-1]].astype("<f4", copy=False)
            file.write(np.insert(points.view(_POINT)[:, 0], edges[1:] - edges[0], end).view(np.uint8).data)
        file.write(np.full(3, np.inf, "<f4").tobytes())


def _header(path: Path) -> tuple[dict[str, str], int]:
    with path.open("rb") as file:
        start = file.read(_LARGEST_HEADER)
    if not start.startswith(_MAGIC.encode()):
        raise MedGPUError(f"{path} is no .tck file: it does not begin with {_MAGIC!r}. Check its name.")
    if (end := re.search(rb"\nEND\r?\n", start)) is None:
        raise damaged(path, "its header has no end")
    pairs = (line.partition(":") for line in start[: end.start()].decode(errors="replace").splitlines()[1:])
    return {key.strip().lower(): value.strip() for key, _, value in pairs}, end.end()


def _grid_in(fields: dict[str, str]) -> Grid | None:
    try:
        described = json.loads(unquote(fields[_GRID]))
        return grid_from(described["dimensions"], described["affine"], described)
    except (KeyError, TypeError, ValueError, RecursionError):
        return None
