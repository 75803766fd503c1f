"""What the formats with a header of text share."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats import intents, voxels
from napari_medgpu.io.formats.faults import AGAIN, check_present, damaged, too_short
from napari_medgpu.io.tables.text import decode

LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])

_LONGEST_HEADER = 1 << 26  # bytes. A PAR file has a line for every slice
_LONGEST_LINE = 1 << 20
_NUMBERED = re.compile(r"([^%]*%0?\d?[di][^%]*?)\s+(-?\d+)\s+(-?\d+)\s+(-?\d+)(?:\s+\d+)?")
_MOST_FILES = 100_000


def whole_text(path: Path) -> str:
    if path.stat().st_size > _LONGEST_HEADER:
        raise MedGPUError(f"{path} is too long to be a header. {AGAIN}")
    return "\n".join(re.split("\r\n|\r|\n", decode(path.read_bytes())))


def lines_of(file: IO[bytes], path: Path) -> Iterator[str]:
    """Stripped lines. The file stays at the end of the last one, where the voxels may begin."""
    while line := file.readline(_LONGEST_LINE):
        if len(line) == _LONGEST_LINE or file.tell() > _LONGEST_HEADER or b"\0" in line:
            raise damaged(path, "it is not text")
        yield decode(line).strip()


def numbers(text: str, count: int) -> np.ndarray:
    """Exactly `count` numbers, parted by spaces, or in brackets by commas."""
    values = np.array((re.sub("[(),]", " ", text) if "(" in text else text).split(), np.float64)
    if len(values) != count:
        raise ValueError
    return values


def intent_in(fields: dict[str, str]) -> tuple[int, tuple[float, float, float]]:
    """ITK carries NIfTI's intent into other formats under its NIfTI names."""
    try:
        code = int(fields.get("intent_code", 0))
        first, second, third = (float(fields.get(f"intent_p{number}", 0)) for number in (1, 2, 3))
    except ValueError:
        return 0, (0.0, 0.0, 0.0)
    return code if 0 <= code < intents.SURFACES.start else 0, (first, second, third)


def data_files(value: str, later_lines: Iterator[str], path: Path) -> list[Path]:
    """The files that a header names: one, a list in the lines that follow, or a numbered series."""
    if re.fullmatch(r"LIST(\s+\d+D?)?", value, re.IGNORECASE):
        names = [line for line in later_lines if line]
    elif match := _NUMBERED.fullmatch(value):
        first, last, step = map(int, match.groups()[1:])
        names = [match[1] % number for number in range(first, last + (1 if step > 0 else -1), step)[:_MOST_FILES]]
    else:
        names = [value]
    files = [path.parent / name.replace("\\", "/") for name in names]
    # A header that has moved may still name its old folder.
    files = [file if file.is_file() else path.parent / file.name for file in files]
    if not files or not all(file.is_file() for file in files):  # their names, once a patient's perhaps, stay unsaid
        raise MedGPUError(f"{path} needs the data file that its header names, which is missing. Keep them together.")
    check_present(path, *files)
    return files


def values_in(
    files: Sequence[Path],
    shape: tuple[int, ...],
    dtype: np.dtype,
    allocator: voxels.Allocator,
    packing: voxels.Packing,
    *,
    starts: Sequence[int],
    skip: int = 0,
    is_text: bool = False,
) -> np.ndarray:
    """An array of which each file holds an equal share from its start on. With a `skip` of -1, a file ends with it."""

    def share(file: Path, start: int, shape: tuple[int, ...]) -> np.ndarray:
        count = np.prod(shape, dtype=object)
        if is_text:
            with file.open("rb") as text:
                text.seek(start + max(skip, 0))
                words = text.read().replace(b",", b" ").split()
            if len(words) != count:
                raise MedGPUError(f"{file} has {len(words):,} values, but its header claims {count:,}. {AGAIN}")
            return np.array(words).astype(dtype.newbyteorder("=")).reshape(shape)
        if skip == -1 and packing is None:
            start = max(start, file.stat().st_size - count * dtype.itemsize)
        return voxels.stored(file, shape, dtype, allocator, packing, start=start, skip=max(skip, 0))[0]

    if len(files) == 1:
        return share(files[0], starts[0], shape)
    each, left = divmod(np.prod(shape, dtype=object), len(files))
    if left:
        raise too_short(files[-1], shape, dtype)
    first = share(files[0], starts[0], (each,))
    values = allocator.take(shape, first.dtype, files[0])
    for row, file, start in zip(values.reshape(len(files), each), files, starts, strict=True):
        row[:] = share(file, start, (each,))
    return values


def completed(columns: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """The affine of an image with these two or three axes. A lone slice is 1 mm thick."""
    affine = np.eye(4)
    affine[: len(columns), : columns.shape[1]] = columns
    affine[: len(origin), 3] = origin
    if columns.shape[1] == 2:
        normal = np.cross(affine[:3, 0], affine[:3, 1])
        affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    return affine
