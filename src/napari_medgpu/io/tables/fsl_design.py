"""Matrices in FSL's .mat, .con, .fts and .grp files, whose header lines start with a slash, or with no header."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_number
from napari_medgpu.io.tables.text import parse_numbers, read_table_text, without_comment

_HEADER_LINE = re.compile(r'[\s"]*/([A-Za-z]+\d*)(.*)')
_MATRIX_LINE = re.compile(r'^[ \t"]*/Matrix\b', re.IGNORECASE | re.MULTILINE)
_CELL = re.compile(r'[^\s,;"]+')
_STATED_SIZES = (("NumWaves", 1, "columns"), ("NumPoints", 0, "rows"), ("NumContrasts", 0, "rows"))


@dataclass(frozen=True, eq=False)
class MatrixFile:
    values: np.ndarray
    row_names: tuple[str, ...]
    """A .con file's name for each row, or an empty string."""


def has_fsl_header(path: Path) -> bool:
    return _MATRIX_LINE.search(read_table_text(path)) is not None


def read_matrix(path: Path, columns: int | None = None) -> MatrixFile:
    """The finite numbers in a file, checked against the sizes in its FSL header if it has one.

    `columns` is as in `read_numbers`.
    """
    lines = read_table_text(path).split("\n")
    header = {}
    for number, line in enumerate(lines):
        if found := _HEADER_LINE.match(line):
            header[found[1].lower()] = found[2].strip().strip('",; \t')
            lines[number] = ""
    if "numwaves" in header:
        columns = 1 if header["numwaves"] == "1" else 2
    values = parse_numbers(lines, path, columns)
    # A first row with a slip in it could pass for a heading, and the rest would then be renumbered.
    filled = [
        (number, cells) for number, line in enumerate(lines, 1) if (cells := _CELL.findall(without_comment(line)))
    ]
    for number, cells in filled[: -len(values)]:
        if len(cells) == values.shape[1] and any(map(is_number, cells)):
            raise MedGPUError(f"Line {number} of {path} mixes words and numbers. Correct it, or start it with #.")
    for key, axis, what in _STATED_SIZES:
        stated = header.get(key.lower())
        if stated is not None and stated.lstrip("0") != str(values.shape[axis]):
            raise MedGPUError(f"{path} says /{key} {stated}, but has {values.shape[axis]} {what}. Correct the file.")
    check_finite(values, str(path))
    return MatrixFile(values, tuple(header.get(f"contrastname{row + 1}", "") for row in range(len(values))))


def as_matrix(values: object, name: str) -> np.ndarray:
    """A vector or matrix that was given in memory, as finite float64 values with its own number of axes."""
    try:
        array = np.asarray(values)
        matrix = array.astype(np.float64) if array.dtype.kind in "biufO" else np.empty(0)
    except (TypeError, ValueError):
        matrix = np.empty(0)
    if matrix.ndim not in (1, 2) or matrix.size == 0:
        raise MedGPUError(f"{name} is no vector or matrix. Give numbers, in rows of equal length.")
    check_finite(matrix, name)
    return matrix


def check_finite(values: np.ndarray, name: str) -> None:
    if not np.isfinite(values).all():
        place = np.argwhere(~np.isfinite(values))[0]
        where = ", column ".join(str(index + 1) for index in place)
        raise MedGPUError(f"{name} has {values[tuple(place)]} in row {where}. Put a number there.")
