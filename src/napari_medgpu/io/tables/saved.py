"""A result's tables as TSV files, read back with the same types and digits."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import escape_formula, is_gap, unescape_formula
from napari_medgpu.io.tables.table import ROW_LABELS, read_table

if TYPE_CHECKING:
    from pandas import DataFrame

_GAP = "n/a"
_AS_SAVED = "Give it as it was saved."
_CELLS_AT_ONCE = 1000


def write_table(table: "DataFrame", path: Path, pause: Callable[[], object] | None = None) -> None:
    """Write a table as TSV. Text that a spreadsheet would run as a formula gets an apostrophe before it.

    `pause` is called every few rows, since formatting them holds up all other threads.
    """
    table = _escaped(table)
    rows = 1 + (_CELLS_AT_ONCE // max(1, table.shape[1]) if pause else len(table))
    with path.open("w", encoding="utf-8", newline="") as file:
        for start in range(0, max(1, len(table)), rows):
            piece = table.iloc[start : start + rows]
            piece.to_csv(file, sep="\t", header=not start, index=False, na_rep=_GAP, lineterminator="\n")
            if pause:
                pause()


def _escaped(table: "DataFrame") -> "DataFrame":
    def escape(value: Any) -> Any:
        # Python's csv module leaves a carriage return unquoted, where it would start a row.
        return escape_formula(value.replace("\r\n", "\n").replace("\r", "\n")) if isinstance(value, str) else value

    table = table.rename(columns=escape)
    for index, dtype in enumerate(table.dtypes):
        if dtype.kind not in "biuf":
            table.isetitem(index, table.iloc[:, index].astype(object).map(escape))
    return table


def layout_of(table: "DataFrame") -> dict[str, Any]:
    """What text does not say: the number of rows, and the type of each column that is not float64."""
    types = {str(name): dtype.name if dtype.kind in "biuf" else "text" for name, dtype in table.dtypes.items()}
    return {"rows": len(table), "types": {name: kind for name, kind in types.items() if kind != "float64"}}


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
