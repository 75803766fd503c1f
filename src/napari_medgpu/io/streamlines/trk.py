"""TrackVis's .trk: points in mm along the voxel axes, from the first voxel's corner.

nibabel knows the header and its conventions. The records are taken apart here, so that every count is checked against
the size of the file before memory is set aside for it.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from nibabel.orientations import aff2axcodes
from nibabel.streamlines import trk
from nibabel.streamlines.tractogram_file import HeaderError

from napari_medgpu.compute import spans
from napari_medgpu.core.streamlines import Streamlines, offsets_of
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.streamlines.parts import LINES_PER_BLOCK, damaged, grid_from, miscount, reference_of

_HEADER_BYTES = 1000
_MOST_NAMES = 10


def read(path: Path) -> Streamlines:
    header, order = _header(path)
    width = 3 + int(header["nb_scalars_per_point"])
    tail = int(header["nb_properties_per_streamline"])
    if width < 3 or tail < 0 or header["nb_streamlines"] < 0 or path.stat().st_size % 4:
        raise damaged(path, "its header or its size does not fit whole records")
    words = np.fromfile(path, f"{order}i4", offset=_HEADER_BYTES).astype(np.int32, copy=False)
    starts = _record_starts(words, width, tail, path)
    notes = miscount(path, int(header["nb_streamlines"]) or len(starts), len(starts))  # 0 means not counted
    if header["version"] == 1 or header["voxel_to_rasmm"][3, 3] == 0:
        header["voxel_to_rasmm"] = np.eye(4)
        notes.append(
            f"{path} does not record where its image lay. As in nibabel, its points are given in that image's voxels, "
            "and not in mm. Multiply them by that image's affine, or export them again as .tck."
        )
    if not header["voxel_order"]:
        header["voxel_order"] = b"LPS"
        notes.append(f"{path} gives no voxel order. TrackVis's LPS was assumed: check left and right.")
    counts = words[starts].astype(np.int64)
    is_point, tails = _layout(starts, counts, width, tail)
    rows = words.view(np.float32)[is_point].reshape(-1, width)
    to_mm = _to_ras_mm(header, path)
    with np.errstate(all="ignore"):
        points = rows[:, :3] @ to_mm[:3, :3].T + to_mm[:3, 3]
    return Streamlines(
        points,
        offsets_of(counts),
        per_line=_named(words.view(np.float32)[tails], header["property_name"], "properties", path),
        per_point=_named(rows[:, 3:], header["scalar_name"], "scalars", path),
        grid=grid_from(header["dimensions"], header["voxel_to_rasmm"]),
        name=path.name,
        notes=notes,
    )


def write(lines: Streamlines, path: Path) -> None:
    grid = reference_of(lines)
    per_point, point_names = _columns(lines.per_point, len(lines.points))
    per_line, line_names = _columns(lines.per_line, len(lines))
    header = trk.TrkFile.create_empty_header() | {
        "dimensions": grid.shape_3d[::-1],
        "voxel_sizes": np.linalg.norm(grid.affine[:3, :3], axis=0).astype(np.float32),
        "voxel_to_rasmm": grid.affine.astype(np.float32),
        "voxel_order": "".join(aff2axcodes(grid.affine)).encode(),
        "nb_streamlines": len(lines),
        "nb_scalars_per_point": per_point.shape[1],
        "scalar_name": point_names,
        "nb_properties_per_streamline": per_line.shape[1],
        "property_name": line_names,
    }
    record = np.zeros((), trk.header_2_dtype.newbyteorder("<"))
    for key, value in header.items():
        record[key] = value
    from_mm = np.linalg.inv(trk.get_affine_trackvis_to_rasmm(header).astype(np.float64))
    width = 3 + per_point.shape[1]
    with path.open("wb") as file:
        file.write(record.tobytes())
        for part in spans(len(lines), LINES_PER_BLOCK):
            edges = lines.offsets[part.start : part.stop + 1]
            own = slice(edges[0], edges[-1])
            counts = np.diff(edges)
            starts = offsets_of(1 + counts * width + per_line.shape[1])[:-1]
            is_point, tails = _layout(starts, counts, width, per_line.shape[1])
            words = np.empty(len(is_point), "<f4")
            words.view("<i4")[starts] = counts
            words[is_point] = np.hstack(
                [lines.points[own] @ from_mm[:3, :3].T + from_mm[:3, 3], per_point[own]]
            ).ravel()
            words[tails] = per_line[part]
            file.write(words.data)


def _header(path: Path) -> tuple[dict[str, Any], str]:
    """The fields, and the byte order."""
    with path.open("rb") as file:
        content = file.read(_HEADER_BYTES)
    if not content.startswith(b"TRACK"):
        raise MedGPUError(f"{path} is no .trk file: it does not begin with 'TRACK'. Check its name.")
    if len(content) < _HEADER_BYTES:
        raise damaged(path, "it ends within its header")
    for order in "<", ">":
        record = np.frombuffer(content, trk.header_2_dtype.newbyteorder(order))[0]
        if record["hdr_size"] == _HEADER_BYTES:
            return {key: record[key] for key in trk.header_2_dtype.names or ()}, order
    raise damaged(path, "its header gives a wrong size for itself")


def _to_ras_mm(header: Mapping[str, Any], path: Path) -> np.ndarray:
    try:
        with np.errstate(all="raise", under="ignore"):
            matrix = np.asarray(trk.get_affine_trackvis_to_rasmm(header), np.float32)
    except (ValueError, TypeError, FloatingPointError, HeaderError):
        matrix = np.full((4, 4), np.nan)
    if not np.isfinite(matrix).all():
        raise damaged(path, "its voxel sizes, voxel order or affine make no sense")
    return matrix


def _record_starts(words: np.ndarray, width: int, tail: int, path: Path) -> np.ndarray:
    """Where each line's count of points stands. After it come `width` words a point, and `tail` for the line."""
    numbers = words.data
    starts = []
    place = 0
    while place < len(numbers):
        starts.append(place)
        count = numbers[place]
        place += 1 + count * width + tail
        if count < 0 or place > len(numbers):
            raise damaged(path, f"streamline {len(starts):,} claims {count:,} points, which it does not hold")
    return np.array(starts, np.int64)


def _layout(starts: np.ndarray, counts: np.ndarray, width: int, tail: int) -> tuple[np.ndarray, np.ndarray]:
    """Whether each word belongs to a point, and the places of the lines' own values."""
    tails = (starts + 1 + counts * width)[:, None] + np.arange(tail)
    is_point = np.ones(int(counts.sum()) * width + len(starts) * (1 + tail), bool)
    is_point[starts] = False
    is_point[tails] = False
    return is_point, tails


def _named(columns: np.ndarray, names: np.ndarray, rest: str, path: Path) -> dict[str, np.ndarray]:
    found = {}
    first = 0
    for encoded in names if columns.shape[1] else ():
        try:
            name, count = trk.decode_value_from_name(encoded)
        except (HeaderError, ValueError):
            name, count = encoded.partition(b"\0")[0].decode("latin1"), 1
        if count < 0 or first + count > columns.shape[1]:
            raise damaged(path, "its header names more values than its records hold")
        if count:
            found[name if name not in found else f"{name} {first}"] = columns[:, first : first + count]
            first += count
    if first < columns.shape[1]:
        found[rest] = columns[:, first:]
    return {name: np.ascontiguousarray(own[:, 0] if own.shape[1] == 1 else own) for name, own in found.items()}


def _columns(values: Mapping[str, np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The values side by side, and their names as the header has them."""
    if len(values) > _MOST_NAMES:
        raise MedGPUError(f".trk holds at most {_MOST_NAMES} kinds of value for lines or points. Save as .trx.")
    blocks = [own[:, None] if own.ndim == 1 else own for own in values.values()]
    names = np.zeros(_MOST_NAMES, "S20")
    for place, (name, block) in enumerate(zip(values, blocks, strict=True)):
        try:
            if not name or "\0" in name:
                raise ValueError
            names[place] = trk.encode_value_in_name(block.shape[1], name)
        except ValueError:
            raise MedGPUError(
                f".trk cannot hold the name {name!r}, but only up to 20 Latin letters. Rename it, or save as .trx."
            ) from None
    return np.hstack([np.empty((rows, 0)), *blocks], dtype=np.float32), names
