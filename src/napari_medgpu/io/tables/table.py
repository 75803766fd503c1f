"""Tables with named columns, such as a study's participants, from a text file, a workbook or a DataFrame."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import (
    decimal_marks,
    is_compound,
    is_formatted_number,
    is_gap,
    is_number,
    number_within,
    parse_column,
)
from napari_medgpu.io.tables.rows import most_common, split_rows
from napari_medgpu.io.tables.text import read_table_text
from napari_medgpu.io.tables.workbooks import is_workbook

ROW_LABELS = ""
"""The name of a first column that has none: the index that pandas and R write."""

_FILL_IN = "Fill it in, or leave out that row and its map."
_EITHER_MARK = frozenset(".,")
_MOST_COMPOUND_LEVELS = 6  # as the genotypes of three alleles, such as 3/4


@dataclass(frozen=True, eq=False)
class Table:
    """Cells stay text until a column is asked for, so a fault in an unused column does no harm."""

    name: str
    columns: dict[str, list[str]]
    places: list[str]
    """Where the user finds each row, such as "line 4"."""
    categorical: frozenset[str] = frozenset()
    """Columns that hold labels even if they look like numbers."""
    marks: frozenset[str] = _EITHER_MARK
    """The decimal marks that the file's numbers show. Both, where its numbers were not stored as text."""
    has_semicolons: bool = False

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
        return column not in self.categorical and 2 * sum(map(is_formatted_number, cells)) > len(cells)

    def check_no_units(self, column: str, remedy: str = "") -> None:
        """Refuse a column of quantities such as `85%` or `034Y`, which would otherwise pass for labels.

        Two values, as in `1.5T` and `3T`, fit the same model either way. `remedy` is added to the message.
        """
        cells = {row: cell for row, cell in enumerate(self.columns[column]) if not is_gap(cell)}
        numbers = {row: number for row, cell in cells.items() if (number := number_within(cell))}
        compounds = {row: cell for row, cell in cells.items() if is_compound(cell)}
        if compounds and len({*compounds.values(), *numbers.values()}) > _MOST_COMPOUND_LEVELS:
            numbers |= compounds
        if column in self.categorical or 2 * len(numbers) <= len(cells):
            return
        row = next((row for row in numbers if not is_formatted_number(cells[row])), None)
        if row is not None and (len(set(numbers.values())) > 2 or "%" in cells[row]):
            raise MedGPUError(
                f"{self._where(column, row)} has {cells[row][:30]!r}. "
                f"Write the column's numbers alone, in one unit.{remedy}"
            )

    def numbers(self, column: str, remedy: str = _FILL_IN) -> np.ndarray:
        """A column's finite numbers, which must have no gaps."""
        cells = self.labels(column, remedy)
        for row, cell in enumerate(cells):
            if not is_formatted_number(cell):
                raise self._no_number(column, row)
        values = parse_column(cells, lambda row: self._where(column, row), self.marks, self.has_semicolons)
        if not np.isfinite(values).all():
            raise self._no_number(column, int(np.isfinite(values).argmin()))
        return values

    def _where(self, column: str, row: int) -> str:
        return f"Column {column!r} of {self.name}, in {self.places[row]},"

    def _no_number(self, column: str, row: int) -> MedGPUError:
        cell = self.columns[column][row]
        return MedGPUError(f"{self._where(column, row)} has {cell[:30]!r} among numbers. Put a number there.")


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
    """The table in a text file or workbook, or None if the file holds numbers with no header.

    Tabs, semicolons, commas, bars or spaces part the cells. Blank lines, `#` comments and titles are passed over.
    """
    rows, separator = split_rows(read_table_text(path), path)
    width = most_common(map(len, rows.values()))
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
        are_decimals = all(is_number(",".join(cells)) for number, cells in rows.items() if number >= first)
        if separator == "," and width == 2 and first != min(rows) and are_decimals:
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
                "Correct the file."
            )
    columns = {
        name: [cells[column] if column < len(cells) else "" for cells in body.values()]
        for column, name in enumerate(header)
    }
    table = Table(str(path), columns, [f"line {number}" for number in body], has_semicolons=separator == ";")
    if is_workbook(path):
        return table
    marks = frozenset[str]()
    for name, cells in columns.items():
        if not (own := decimal_marks(cells)) <= marks and table.is_numeric(name):
            marks |= own
    return replace(table, marks=marks)


def _check_distinct(names: list[str], source: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise MedGPUError(f"{source} has {count} columns named {name!r}. Give each its own name, in a header.")
