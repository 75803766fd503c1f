"""A result's tables as TSV files, read back with the same types and digits."""

import csv
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.compute import spans
from napari_medgpu.core.tables import AnyTable, as_columns, row_count
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import escape_formula, is_gap, unescape_formula
from napari_medgpu.io.tables.table import ROW_LABELS, read_table

if TYPE_CHECKING:
    from pandas import DataFrame

_GAP = "n/a"
_AS_SAVED = "Give it as it was saved."
_CELLS_AT_ONCE, _CELLS_BETWEEN_PAUSES = 1_000_000, 1000


def write_table(table: AnyTable, path: Path, pause: Callable[[], object] | None = None) -> None:
    """Write a table as TSV. Text that a spreadsheet would run as a formula gets an apostrophe before it.

    `pause` is called every few rows, since formatting them holds up all other threads.
    """
    columns = as_columns(table)
    step = 1 + (_CELLS_BETWEEN_PAUSES if pause else _CELLS_AT_ONCE) // max(1, len(columns))
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(map(_text_of, columns))
        for rows in spans(row_count(columns), step):
            writer.writerows(zip(*(_cells_of(values[rows]) for values in columns.values()), strict=True))
            if pause:
                pause()


def _cells_of(values: np.ndarray) -> list[str]:
    if values.dtype.kind not in "biuf":
        return list(map(_text_of, values))
    texts: list[str] = values.astype(str).tolist()
    return [_GAP if text == "nan" else text for text in texts]


def _text_of(value: Any) -> str:
    if isinstance(value, str):
        # Python's csv module leaves a carriage return unquoted, where it would start a row.
        return escape_formula(value.replace("\r\n", "\n").replace("\r", "\n"))
    return _GAP if value is None or str(value) == "nan" else str(value)


def layout_of(table: AnyTable) -> dict[str, Any]:
    """What text does not say: the number of rows, and the type of each column that is not float64."""
    columns = as_columns(table)
    types = {name: values.dtype.name if values.dtype.kind in "biuf" else "text" for name, values in columns.items()}
    return {"rows": row_count(columns), "types": {name: kind for name, kind in types.items() if kind != "float64"}}


def read_saved_table(path: Path, layout: Mapping[str, Any] | None) -> "DataFrame":
    """The table as it was saved, even if a spreadsheet has since saved it in its own way."""
    try:
        table = _as_written(path, None if layout is None else layout["types"])
    except OSError as error:
        raise MedGPUError(f"{path} cannot be read: {error.strerror}. Copy the whole folder again.") from None
    except (ValueError, TypeError, KeyError, OverflowError):
        table = _as_rewritten(path)
    if layout is not None and len(table) != layout["rows"]:
        raise MedGPUError(f"{path} was changed or cut short: it has {len(table)} rows of {layout['rows']}. {_AS_SAVED}")
    return table


def _as_written(path: Path, types: Mapping[str, str] | None) -> "DataFrame":
    """It may be too large for the reader of people's tables."""
    import pandas

    cells = pandas.read_csv(path, sep="\t", dtype=str, keep_default_na=False).rename(columns=unescape_formula)
    if types is None:
        types = {name: "text" for name in cells if any(mark in name for mark in ",; |")}
        if types:
            raise ValueError("other separators")
    if not set(types) <= set(cells) or not isinstance(cells.index, pandas.RangeIndex):
        raise ValueError("other columns")

    def typed(name: str) -> Any:
        kind = types.get(name, "float64")
        if kind == "text":
            return cells[name].map(unescape_formula).astype(cells[name].dtype)
        if kind == "bool":
            return np.array([{"True": True, "False": False}[cell] for cell in cells[name]], bool)
        if np.dtype(kind).kind not in "iuf":
            raise ValueError("no number")
        text = cells[name].to_numpy(object)
        return np.where(text == _GAP, "nan", text).astype(kind)

    return pandas.DataFrame({name: typed(name) for name in cells})


def _as_rewritten(path: Path) -> "DataFrame":
    import pandas

    if (table := read_table(path)) is None:
        raise MedGPUError(f"{path} was changed or cut short: it has no header. {_AS_SAVED}")

    def typed(name: str) -> Any:
        if not table.is_numeric(name):
            return table.columns[name]
        rows = [row for row, cell in enumerate(table.columns[name]) if not is_gap(cell)]
        values = np.full(len(table), np.nan)
        values[rows] = table.take(rows).numbers(name, _AS_SAVED)
        return values

    return pandas.DataFrame({name: typed(name) for name in table.columns if name != ROW_LABELS})
