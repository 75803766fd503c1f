"""Tables with named columns, such as a study's participants, from a text file or a DataFrame."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.text import is_number, parse_number, read_text

ROW_LABELS = ""
"""The name of a first column that has none: the index that pandas and R write."""

_GAPS = frozenset({"", "n/a", "na", "nan", "#n/a", "<na>", "null", ".", "-", "?"})
_FILL_IN = "Fill it in, or leave out that row and its map."
_SEPARATORS = "\t;,| "


@dataclass(frozen=True, eq=False)
class Table:
    """Cells stay text until a column is asked for, so a fault in an unused column does no harm."""

    name: str
    columns: dict[str, list[str]]
    places: list[str]
    """Where the user finds each row, such as "line 4"."""
    categorical: frozenset[str] = frozenset()
    """Columns that hold labels even if they look like numbers."""

    def __len__(self) -> int:
        return len(self.places)

    def take(self, rows: Sequence[int]) -> "Table":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in rows])

    def labels(self, column: str, remedy: str = _FILL_IN) -> list[str]:
        """A column's text, which must have no gaps."""
        for place, cell in zip(self.places, self.columns[column], strict=True):
            if is_gap(cell):
                raise MedGPUError(
                    f"Column {column!r} of {self.name} has no value ({cell or 'empty'}) in {place}. {remedy}"
                )
        return self.columns[column]

    def is_numeric(self, column: str) -> bool:
        """Whether most cells are numbers, so that a slip among them is reported and not taken for a label."""
        cells = [cell for cell in self.columns[column] if not is_gap(cell)]
        return column not in self.categorical and 2 * sum(map(is_number, cells)) > len(cells)

    def numbers(self, column: str, remedy: str = _FILL_IN) -> np.ndarray:
        values = []
        for place, cell in zip(self.places, self.labels(column, remedy), strict=True):
            where = f"Column {column!r} of {self.name}, in {place},"
            if not is_number(cell) or not math.isfinite(value := parse_number(cell, where)):
                raise MedGPUError(f"{where} has {cell[:30]!r} among numbers. Put a number there.")
            values.append(value)
        return np.array(values)


def is_gap(cell: str) -> bool:
    return cell.lower() in _GAPS


def table_from_frame(frame: Any, name: str) -> Table:
    """A DataFrame's columns, after its index if that has a name or holds text. True and False become 1 and 0."""
    index = frame.index
    levels = [index.get_level_values(level) for level in range(index.nlevels)]
    series = [
        (ROW_LABELS if level.name is None else str(level.name), level)
        for level in levels
        if level.name not in frame.columns and (level.name is not None or level.dtype.kind == "O")
    ]
    series += [(ROW_LABELS if label == "Unnamed: 0" else str(label).strip(), cells) for label, cells in frame.items()]
    _check_distinct([label for label, _ in series], name)
    columns = {
        label: ["" if gap else _cell(value) for value, gap in zip(cells.tolist(), cells.isna(), strict=True)]
        for label, cells in series
    }
    categorical = frozenset(label for label, cells in series if cells.dtype.name == "category")
    return Table(name, columns, [f"row {row + 1}" for row in range(len(frame))], categorical)


def _cell(value: object) -> str:
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return str(value).strip()


def read_table(path: Path) -> Table | None:
    """The table in a text file, or None if the file holds numbers with no header.

    Tabs, semicolons, commas, bars or spaces part the cells. Blank lines, `#` comments and titles are passed over.
    """
    lines = {
        number: line
        for number, line in enumerate(read_text(path).splitlines(), 1)
        if line.replace('"', "").strip().strip(_SEPARATORS) and not line.lstrip(' "').startswith("# ")
    }
    if not lines:
        raise MedGPUError(f"{path} is empty. Check that it is the right file.")
    rows = _split(lines, path)
    width = max(_usual(map(len, rows.values())), 1)
    first = next((number for number, cells in rows.items() if len(cells) >= width and all(cells[1:width])), None)
    if first is None:
        raise MedGPUError(f"{path} has no line that names every column. Add a header.")
    header = rows[first]
    if any(map(is_number, header)):
        for number, cells in rows.items():
            if number < first and sum(map(bool, cells)) > 1:
                raise MedGPUError(
                    f"Line {number} of {path} has {sum(map(bool, cells))} cells filled, but line {first} has "
                    f"{len(header)}. Give every column a name and every row a value, or remove that line."
                )
    if 2 * sum(is_number(cell) or is_gap(cell) for cell in header if cell) > len(header):
        if width == 2 and first != min(lines) and all(is_number(lines[number]) for number in lines if number >= first):
            raise MedGPUError(
                f"{path} could be one column with decimal commas, or two under a title. "
                "Write decimal points, or remove the title."
            )
        return None
    _check_distinct(header, str(path))
    body = {number: cells for number, cells in rows.items() if number > first}
    if not body:
        raise MedGPUError(f"{path} has no rows under its header. Check that it is the right file.")
    for number, cells in body.items():
        if len(cells) > len(header):
            raise MedGPUError(
                f"Line {number} of {path} has {len(cells)} cells, but the header in line {first} has {len(header)}. "
                "Mend the file."
            )
    columns = {
        name: [cells[column] if column < len(cells) else "" for cells in body.values()]
        for column, name in enumerate(header)
    }
    return Table(str(path), columns, [f"line {number}" for number in body])


def _split(lines: dict[int, str], path: Path) -> dict[int, list[str]]:
    """Each line's cells, less the empty ones at its end, by the first separator that most lines have."""
    unquoted = [re.sub(r'"[^"]*"', "x", line).strip(" ") for line in lines.values()]
    separator = next((mark for mark in _SEPARATORS if 2 * sum(mark in line for line in unquoted) > len(lines)), "\t")
    numbers, rows = list(lines), {}
    reader = csv.reader((f"{line.strip(' ')}\n" for line in lines.values()), delimiter=separator, skipinitialspace=True)
    while reader.line_num < len(numbers):  # a quoted cell may span lines
        number = numbers[reader.line_num]
        try:
            rows[number] = [" ".join(cell.split()) for cell in next(reader)]
        except csv.Error as error:
            raise MedGPUError(f"Line {number} of {path} is no row of a table: {error}. Mend the file.") from error
        while rows[number] and not rows[number][-1]:
            rows[number].pop()
    # A sheet that does not start in its first column.
    margin = min(next((index for index, cell in enumerate(cells) if cell), 0) for cells in rows.values())
    return {number: cells[margin:] for number, cells in rows.items()}


def _usual(widths: Iterable[int]) -> int:
    return max(Counter(widths).items(), key=lambda item: item[::-1])[0]


def _check_distinct(names: list[str], source: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise MedGPUError(f"{source} has {count} columns named {name!r}. Give each its own name, in a header.")
