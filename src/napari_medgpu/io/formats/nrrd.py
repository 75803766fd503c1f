"""NRRD files, with the header attached or detached. pynrrd parses the header; the voxels are mapped or streamed."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import nrrd
import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.formats import intents, nrrd_gradients, voxels
from napari_medgpu.io.formats.faults import AGAIN, damaged, parsing
from napari_medgpu.io.formats.headers import no_orientation, repetition_time
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.formats.text_headers import LPS_TO_RAS, completed, data_files, intent_in, lines_of, values_in
from napari_medgpu.io.metadata.privacy import patient_in
from napari_medgpu.io.names import stem

_PACKINGS: dict[str, voxels.Packing] = {"raw": None, "gzip": "gzip", "gz": "gzip", "bzip2": "bzip2", "bz2": "bzip2"}
_TEXT = ("ascii", "text", "txt")
_SPACES = {"ras": (1, 1, 1, 1), "las": (-1, 1, 1, 1), "lps": (-1, -1, 1, 1)}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_COLOUR_KINDS = {"rgb-color": 3, "rgba-color": 4, "3-color": 3, "4-color": 4}
_MILLIMETRES = {
    "m": 1000.0,
    "cm": 10.0,
    "um": 1e-3,
    "\N{MICRO SIGN}m": 1e-3,
    "micron": 1e-3,
    "microns": 1e-3,
    "nm": 1e-6,
}
_TIME_UNITS = {"s": "sec", "sec": "sec", "ms": "msec", "msec": "msec"}


class _Layout(NamedTuple):
    """Axes are counted as in the file, from the fastest."""

    space: list[int]
    affine: np.ndarray
    """In the file's space, in mm."""
    steps: dict[int, tuple[float, str]]
    """Along the other axes, with their units."""


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    with parsing(path, "NRRD"):
        fields, pairs, files, start = _header(path)
        sizes = voxels.checked_shape(fields["sizes"], path)
        kinds = fields.get("kinds", ["none"] * len(sizes))
        if not fields["dimension"] == len(sizes) == len(kinds):
            raise damaged(path, "its sizes or kinds are not as many as its axes")
        space, affine, steps = _layout(fields, kinds, path)
        named = fields.get("space", "").lower().removesuffix("-time")
        named = "".join(word[0] for word in named.split("-")) if named.count("-") == 2 else named[:3]
        to_ras = np.diag(_SPACES.get(named, _SPACES["lps"]))  # with no name, it is ITK's
        oriented = "space directions" in fields and (named in _SPACES or not named)
        oriented = oriented and pairs.get("medgpu_place") != "guessed"
        values = _values(fields, sizes[::-1], files, start, allocator, path)

        others = sorted(steps, key=lambda axis: (kinds[axis] in ("time", *_SPATIAL_KINDS), kinds[axis] == "list"))
        components = [axis for axis in others if kinds[axis] in (*_COLOUR_KINDS, "complex")]
        time = [axis for axis in others if axis not in components][-1:]
        order = sorted(set(others) - set(time), key=lambda axis: axis not in components) + time + space[::-1]
        data = voxels.scaled(values, allocator).transpose([len(sizes) - 1 - axis for axis in order])
        if others:
            data = data[(..., *[None] * ((not time) + 3 - len(space)), *[slice(None)] * len(space))]
        if "complex" in kinds:
            real, imaginary = data
            dtype = np.result_type(data.dtype, np.complex64)
            data = voxels.converted(real.shape, dtype, lambda part: real[part] + 1j * imaginary[part], allocator)
        step, unit = steps[time[0]] if time else (0.0, "sec")
    code, parameters = (intents.LABELS, (0.0, 0.0, 0.0)) if "segment0_id" in pairs else intent_in(pairs)
    header = Header(sform_code=int(oriented), intent_code=code, intent_parameters=parameters)

    def make(part: Array, name: str) -> Volume:
        tr, notes = repetition_time(step, unit, name) if part.ndim == 4 else (None, [])
        notes += [no_orientation(name)] if not oriented else []
        volume = Volume(part, to_ras @ affine, tr=tr, name=name, header=header, notes=notes)
        if pairs.get("medgpu_place") == "none" and np.array_equal(volume.affine, np.eye(4)):
            volume = replace(volume, placed=False)
        return nrrd_gradients.added(volume, pairs, fields.get("measurement frame"), to_ras[:3, :3])

    colour = not _COLOUR_KINDS.keys().isdisjoint(kinds)
    return Contents(split(data, stem(path), make, allocator, colour=colour), patient_in(pairs))


def _header(path: Path) -> tuple[dict[str, Any], dict[str, str], list[Path], int]:
    """The fields, the key/value pairs, the files that hold the voxels, and the byte at which they start.

    pynrrd gets only the fields: it takes no list of data files, and no key with a field's name.
    """
    fields: dict[str, str] = {}
    pairs: dict[str, str] = {}
    files: list[Path] = []
    with path.open("rb") as file:
        if not re.fullmatch(rb"(\xef\xbb\xbf)?NRRD00[0.]\d+\s*", file.readline(32)):
            raise MedGPUError(f"{path} is not an NRRD image. {AGAIN}")
        for line in (lines := lines_of(file, path)):
            if not line and not files and path.suffix.lower() != ".nhdr":
                break
            if line and not line.startswith("#"):
                key, value = line.split(":", 1)
                key = re.sub(r"^(space|measurement|line|byte|data) ?(?=\w)", r"\1 ", key.strip().lower())
                if value.startswith("="):
                    pairs[line.partition(":")[0].strip().lower()] = value[1:].strip()
                elif key == "data file":
                    files = data_files(value.strip(), lines, path)
                else:
                    fields[key] = re.sub(r"\s+(?=[^(]*\))", "", value.lower()).replace(")(", ") (")
        start = 0 if files else file.tell()
    parsed = nrrd.read_header(["NRRD0005", *(f"{key}: {value}" for key, value in fields.items())])
    return parsed, pairs, files or [path], start


def _values(
    fields: dict[str, Any],
    shape: tuple[int, ...],
    files: list[Path],
    start: int,
    allocator: voxels.Allocator,
    path: Path,
) -> np.ndarray:
    encoding = fields["encoding"]
    if encoding not in (*_PACKINGS, *_TEXT):
        raise MedGPUError(f"The encoding of {path} is not read. Save it as raw, gzip, bzip2 or text.")
    # pynrrd tells a type by reading no values of it.
    empty = {"endian": "little"} if encoding in _TEXT else {key: fields[key] for key in fields.keys() & {"endian"}}
    empty |= {"type": fields["type"], "encoding": "raw", "dimension": 1, "sizes": np.zeros(1, int)}
    dtype = nrrd.read_data(empty, io.BytesIO()).dtype
    starts = [_after_lines(file, start, fields.get("line skip", 0)) for file in files]
    skip = fields.get("byte skip", 0)
    packing = _PACKINGS.get(encoding)
    if skip < 0 and (skip < -1 or packing):
        raise damaged(path, "its byte skip does not fit its encoding")
    return values_in(files, shape, dtype, allocator, packing, starts=starts, skip=skip, is_text=encoding in _TEXT)


def _after_lines(path: Path, start: int, count: int) -> int:
    with path.open("rb") as file:
        file.seek(start)
        while count > 0 and file.readline(voxels.CHUNK_BYTES):
            count -= 1
        return file.tell()


def _layout(fields: dict[str, Any], kinds: list[str], path: Path) -> _Layout:
    count = len(kinds)
    spacings = fields.get("spacings", np.full(count, np.nan)).reshape(count)
    units, space_units = (fields.get(key, []) + [""] * 16 for key in ("units", "space units"))
    steps = {axis: (float(spacings[axis]), _TIME_UNITS.get(units[axis], "unknown")) for axis in range(count)}
    if "space directions" in fields:
        rows = zip(range(count), fields["space directions"], strict=True)
        vectors = {axis: row for axis, row in rows if row is not None and not np.isnan(row).all()}
        space = [axis for axis, vector in vectors.items() if vector[:3].any() or not vector.any()]
        for axis in vectors.keys() - space:
            steps[axis] = float(vectors[axis][3]), _TIME_UNITS.get(space_units[3], "unknown")
        columns = np.array([vectors[axis][:3] for axis in space]).T
        width = len(vectors[space[0]])
        origin = fields.get("space origin", np.zeros(width)).reshape(width)[:3]
        unit = space_units[0]
    else:
        space = [axis for axis in range(count) if kinds[axis] in _SPATIAL_KINDS][:3]
        columns = np.diag(np.nan_to_num(spacings[space], nan=1))
        origin = np.zeros(3)
        unit = units[space[0]]
    if len(space) not in (2, 3):
        raise MedGPUError(f"{path} has {len(space)} spatial axes, but an image has 2 or 3.")
    to_mm = _MILLIMETRES.get(unit, 1.0)
    return _Layout(space, completed(columns * to_mm, origin * to_mm), {a: steps[a] for a in steps if a not in space})


def write(volume: Volume, path: Path, stage: Stage) -> None:
    """In LPS space, with the frames as a list along the slowest axis, which is how ITK and 3D Slicer take them."""
    data = volume.data[None] if volume.ndim == 2 else volume.data
    dtype = voxels.stored_type(volume.data)
    affine = LPS_TO_RAS @ volume.affine + 0.0
    kept = volume.header
    directions = [_vector(column) for column in affine[:3, :3].T]
    kinds = ["domain"] * 3
    if volume.ndim == 4:
        directions.append("none")
        kinds.append({3: "RGB-color", 4: "RGBA-color"}[volume.n_frames] if intents.holds_colour(volume) else "list")
    lines = [
        "NRRD0005",
        f"type: {({'float32': 'float', 'float64': 'double'}).get(dtype.name, dtype.name)}",
        f"dimension: {data.ndim}",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, data.shape[::-1]))}",
        f"space directions: {' '.join(directions)}",
        f"kinds: {' '.join(kinds)}",
        "endian: little",
        "encoding: gzip",
        f"space origin: {_vector(affine[:3, 3])}",
    ]
    if volume.ndim == 4 and volume.tr:
        lines += [f"spacings: nan nan nan {volume.tr!r}", 'units: "" "" "" "s"']
    lines += nrrd_gradients.lines(volume)
    if kept.intent_code and not intents.holds_colour(volume):
        lines.append(f"intent_code:={kept.intent_code}")
        lines += [f"intent_p{number}:={value!r}" for number, value in enumerate(kept.intent_parameters, 1) if value]
    if not volume.placed:
        lines.append("medgpu_place:=none")
    elif not kept.has_orientation:
        lines.append("medgpu_place:=guessed")
    stage(path).write_bytes("\n".join([*lines, "", ""]).encode())
    with voxels.created(stage(path), volume.data.nbytes, compress=True, mode="ab") as file:
        voxels.write_values(file, data, dtype.newbyteorder("<"))


def _vector(values: np.ndarray) -> str:
    return f"({','.join(map(repr, values.tolist()))})"
