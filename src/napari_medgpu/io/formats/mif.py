"""MRtrix's .mif and .mif.gz files.

The header describes the image along its own axes, and `layout` says in which order and direction they are stored.
A `Volume` has the stored order, as the NIfTI file that mrconvert makes of it has.
"""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner, with_directions
from napari_medgpu.core.volume import Header, Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.formats import voxels
from napari_medgpu.io.formats.faults import AGAIN, damaged, parsing
from napari_medgpu.io.formats.headers import no_orientation, repetition_time
from napari_medgpu.io.formats.parts import Contents, split
from napari_medgpu.io.formats.text_headers import lines_of
from napari_medgpu.io.metadata.gradient_files import check_length, from_mrtrix
from napari_medgpu.io.metadata.known_text import KEY, checksum, known_text, with_known_text
from napari_medgpu.io.metadata.sidecars import DIRECTIONS, timing_fields, with_timing
from napari_medgpu.io.names import image_suffix, stem

Fields: TypeAlias = dict[str, list[str]]
"""A key may stand on many lines."""

_MAGIC = "mrtrix image"
_TYPE = re.compile(r"(uint|int|float|cfloat)(8|16|32|64)(le|be|)")
_PATIENT = re.compile(r"([^\[]*)\[[A-Z]{2}\].*|DOB:(.*)")  # the comments that MRtrix makes of DICOM's fields
_TIMING = ("RepetitionTime", "SliceTiming", "SliceEncodingDirection", "StartTime", "SliceTimingCorrected", "TimeOffset")
_LONGEST_VALUE = 100_000
_ALIGNMENT = 16


def read(path: Path, allocator: voxels.Allocator) -> Contents:
    packing = voxels.packing_of(path)
    with parsing(path, "MRtrix"):
        fields, length = _header(path, packing)
        sizes = voxels.checked_shape([int(size) for size in fields["dim"][-1].split(",")], path)
        layout = [entry.strip() for entry in fields["layout"][-1].split(",")]
        ranks = [abs(int(entry)) for entry in layout]
        if not len(sizes) == len(ranks) == len(set(ranks)):
            raise damaged(path, "its layout does not name each of its axes once")
        backwards = [axis for axis, entry in enumerate(layout) if entry.startswith("-")]
        stored = sorted(range(len(sizes)), key=ranks.__getitem__)  # the fastest axis first
        values = _values(fields, [sizes[axis] for axis in stored[::-1]], length, allocator, packing, path)

        space = [axis for axis in stored if axis < 3]
        order = [*space, *range(3, len(sizes))][::-1]
        data = values.transpose([stored[::-1].index(axis) for axis in order])
        data = data[tuple(slice(None, None, -1 if axis > 2 and axis in backwards else 1) for axis in order)]
        spacing = [*_numbers(fields["vox"][-1]), 1.0, 1.0, 1.0]
        affine = _affine(fields, (*sizes, 1, 1)[:3], spacing[:3])
        for axis in set(backwards) & set(space):
            affine[:, 3] += affine[:, axis] * (sizes[axis] - 1)
            affine[:, axis] *= -1
        affine = affine[:, [*space, *range(len(space), 4)]]
    place = fields.get("medgpu_place", [""])[-1]
    oriented = "transform" in fields and place != "guessed"
    placed = place != "none" or not np.array_equal(affine, np.eye(4))
    timing = _timing(fields, space, backwards)

    def make(part: Array, name: str) -> Volume:
        tr, notes = repetition_time(spacing[3], "unknown", name) if part.ndim == 4 else (None, [])
        if not oriented:
            notes.append(no_orientation(name))
        header = Header(sform_code=int(oriented))
        volume = Volume(part, affine, tr=tr, name=name, placed=placed, header=header, notes=notes)
        if part.ndim == 4:  # MRtrix passes a scan's keys on to its maps
            volume = _with_gradients(with_timing(volume, timing, dict.fromkeys(timing, path.name)), fields)
        return _with_intent(with_known_text(volume, "".join(fields.get(KEY, ()))), fields)

    about = [_PATIENT.fullmatch(comment) for comment in fields.get("comments", ())]
    return Contents(split(data, stem(path), make, allocator), [found[1] or found[2] for found in about if found])


def _header(path: Path, packing: voxels.Packing) -> tuple[Fields, int]:
    """The fields, and the number of bytes that they take."""
    fields: Fields = defaultdict(list)
    with voxels.opened(path, packing) as file:
        if file.readline(len(_MAGIC) + 2).strip() == _MAGIC.encode():
            for line in lines_of(file, path):
                key, _, value = line.partition("#")[0].partition(":")
                if key.strip() == "END":
                    return dict(fields), file.tell()
                fields[key.strip()].append(value.strip())
    raise MedGPUError(f"{path} is not an MRtrix image, or its header is cut short. {AGAIN}")


def _values(
    fields: Fields, shape: list[int], length: int, allocator: voxels.Allocator, packing: voxels.Packing, path: Path
) -> Array:
    name, offset = fields["file"][-1].split()
    if name != "." or int(offset) < length:
        raise damaged(path, "it does not put the voxels after itself")
    datatype = fields["datatype"][-1].lower()
    if datatype == "bit":
        count = int(np.prod(shape, dtype=object))
        bits = voxels.stored(path, [-(-count // 8)], np.dtype("u1"), allocator, packing, skip=int(offset))[0]
        voxels.check_fits(tuple(shape), np.dtype("u1"), path)
        values = np.unpackbits(np.asarray(bits), count=count).reshape(shape)
    elif found := _TYPE.fullmatch(datatype):
        kind, width, order = found.groups()
        dtype = np.dtype(f"complex{2 * int(width)}" if kind == "cfloat" else kind + width)
        dtype = dtype.newbyteorder(">" if order == "be" else "<")
        values = voxels.stored(path, shape, dtype, allocator, packing, skip=int(offset))[0]
    else:
        raise damaged(path, "its datatype is not one of numbers")
    intercept, slope = _numbers(fields.get("scaling", ["0,1"])[-1])
    return voxels.scaled(values, allocator, slope, intercept)


def _affine(fields: Fields, sizes: tuple[int, ...], spacing: list[float]) -> np.ndarray:
    """Along the header's own axes. Without a transform, MRtrix puts the image's centre at the origin."""
    affine = np.eye(4)
    if "transform" in fields:
        affine[:3] = np.array([_numbers(row) for row in fields["transform"][:3]]).reshape(3, 4)
    else:
        affine[:3, 3] = (1 - np.array(sizes)) / 2 * spacing
    return affine * [*spacing, 1]


def _timing(fields: Fields, space: list[int], backwards: list[int]) -> dict[str, Any]:
    """The keys that MRtrix takes from BIDS, as a sidecar of the stored image would hold them."""
    timing: dict[str, Any] = {key: fields[key][-1] for key in _TIMING if key in fields}
    if "SliceTiming" in timing:
        timing["SliceTiming"] = timing["SliceTiming"].strip("[]").replace(",", " ").split()
        timing.setdefault("SliceEncodingDirection", "k")
    direction = timing.get("SliceEncodingDirection", "")
    if direction in DIRECTIONS and (axis := "ijk".index(direction[0])) in space:
        is_reversed = direction.endswith("-") != (axis in backwards)
        timing["SliceEncodingDirection"] = "ijk"[space.index(axis)] + ("-" if is_reversed else "")
    return timing


def _with_gradients(volume: Volume, fields: Fields) -> Volume:
    """Faulty ones become a note: the image still opens."""
    if "dw_scheme" not in fields:
        return volume
    try:
        with np.errstate(all="ignore"):
            rows = np.array([_numbers(row)[:4] for row in fields["dw_scheme"]]).reshape(len(fields["dw_scheme"]), 4)
            as_given = "medgpu_vector_lengths" in fields
            shapes = _numbers(fields["medgpu_b_delta"][-1]) if "medgpu_b_delta" in fields else None
            gradients = Gradients(rows[:, 3], rows[:, :3], frame="scanner", b_delta=shapes)
            gradients = gradients if as_given else from_mrtrix(rows, b_delta=shapes)
        check_length(gradients, volume)
    except (MedGPUError, ValueError):
        note = f"The gradients in the header of {volume.name} are ignored: they are damaged or do not fit its volumes."
        return replace(volume, notes=(*volume.notes, note))
    return replace(volume, gradients=gradients)


def _with_intent(volume: Volume, fields: Fields) -> Volume:
    """The intent counts only while the values are those that it was written with."""
    with suppress(KeyError, ValueError, OverflowError):
        code, first, second, third, written_with = _numbers(fields["medgpu_intent"][-1])
        if written_with == checksum(volume) and 0 < code < 2**15:
            header = replace(volume.header, intent_code=int(code), intent_parameters=(first, second, third))
            return replace(volume, header=header)
    return volume


def _numbers(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


def write(volume: Volume, path: Path, stage: Stage) -> None:
    """Write `volume` in its own voxel order, with its gradients, its timing and what is known of it in the header."""
    data = volume.data[None] if volume.ndim == 2 else volume.data
    dtype = voxels.stored_type(data).newbyteorder("<")
    spacing = np.linalg.norm(volume.affine[:3, :3], axis=0)
    lines = [
        _MAGIC,
        f"dim: {_listed(data.shape[::-1])}",
        f"vox: {_listed([*spacing, volume.tr or np.nan][: data.ndim])}",
        f"layout: {','.join(f'+{axis}' for axis in range(data.ndim))}",
        f"datatype: {dtype.name.title().replace('Uint', 'UInt')}{'LE' if dtype.itemsize > 1 else ''}",
        *(f"transform: {_listed(row)}" for row in volume.affine[:3] / [*spacing, 1]),
        *_gradient_lines(volume),
        *_own_lines(volume),
    ]
    for key, value in timing_fields(volume).items():
        lines.append(f"{key}: {_listed(value) if isinstance(value, list) else str(value).lower()}")
    if volume.header.time_offset and volume.start_time is None:
        lines.append(f"TimeOffset: {volume.header.time_offset!r}")
    if volume.slice_times and volume.header.slice_axis not in (0, 1):  # MRtrix turns the times by it
        lines.append("SliceEncodingDirection: k")
    text = "\n".join(lines)
    offset = (len(text) // _ALIGNMENT + 3) * _ALIGNMENT  # with room for the last two lines
    with voxels.created(stage(path), volume.data.nbytes, compress=image_suffix(path).endswith(".gz")) as file:
        file.write(f"{text}\nfile: . {offset}\nEND\n".encode().ljust(offset, b"\0"))
        voxels.write_values(file, data, dtype)


def _gradient_lines(volume: Volume) -> list[str]:
    if (gradients := volume.gradients) is None:
        return []
    check_length(gradients, volume)
    vectors = gradients.bvecs if gradients.frame == "scanner" else gradients.bvecs @ fsl_to_scanner(volume.affine).T
    vectors = with_directions(gradients, vectors).bvecs * gradients.lengths[:, None]
    lines = [f"dw_scheme: {_listed(row)}" for row in np.column_stack([vectors, gradients.bvals])]
    if not np.allclose(gradients.lengths[gradients.lengths > 0], 1, atol=1e-3):
        lines.append("medgpu_vector_lengths: as given")  # a fit finds out whether they scale the b-values
    if (gradients.b_delta != 1).any():
        lines.append(f"medgpu_b_delta: {_listed(gradients.b_delta)}")  # without it, a vector of 0 is a fault
    return lines


def _own_lines(volume: Volume) -> list[str]:
    # In a header, # begins a comment and spaces at a line's ends are dropped.
    record = known_text(volume).replace("#", r"\u0023").replace(" ", r"\u0020")
    lines = [f"{KEY}: {record[start : start + _LONGEST_VALUE]}" for start in range(0, len(record), _LONGEST_VALUE)]
    if code := volume.header.intent_code:
        lines.append(f"medgpu_intent: {code},{_listed(volume.header.intent_parameters)},{checksum(volume)}")
    if not volume.placed:
        lines.append("medgpu_place: none")
    elif not volume.header.has_orientation:
        lines.append("medgpu_place: guessed")
    return lines


def _listed(numbers: Any) -> str:
    return ",".join(map(repr, np.asarray(numbers).tolist()))
