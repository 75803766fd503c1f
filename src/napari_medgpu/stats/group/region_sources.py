"""The forms in which a group test takes a table of regions: a result, its folder, a file or a DataFrame."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.tables.cells import decimal_marks, unescape_formula
from napari_medgpu.io.tables.table import Table, read_table, table_from_frame
from napari_medgpu.io.tables.text import as_path

REGIONS = "regions"

_TABLES = (REGIONS, "connectome", "profile", "bundle")
_SUFFIXES = (".tsv", ".csv", ".xlsx", ".xls", ".ods")
_LARGEST_BY_HAND = 1 << 21  # bytes. A larger TSV file is a program's, and is read as it was written


def table_file(path: Path) -> Path | None:
    """The table that a path stands for, which may be the folder of a result or a batch."""
    found = list(filter(os.path.isfile, (path / f"{name}.tsv" for name in _TABLES)))
    if found[1:]:
        raise MedGPUError(f"{path} holds {' and '.join(file.name for file in found)}. Give the file to test.")
    if found:
        return found[0]
    return path if path.suffix.lower() in _SUFFIXES else None


@dataclass(frozen=True, eq=False)
class Source:
    table: Table
    name: str
    histories: dict[str, Any]
    file: Path | None = None


def source_of(item: Any) -> Source | None:
    """None for what may be an image."""
    if isinstance(item, Result):
        name = next((name for name in _TABLES if name in item.tables), None)
        if name is None or not item.operator.startswith(("regions.", "tracts.")):
            raise MedGPUError(f"A result of {item.operator} cannot be tested as a whole. Give one of its maps.")
        table = table_from_frame(item.tables[name], "the table of regions")
        return Source(table, item.source, item.settings.get("histories", {}))
    if hasattr(item, "columns") and hasattr(item, "index"):
        return Source(table_from_frame(item, "the table of regions"), REGIONS, {})
    if not isinstance(item, str | os.PathLike) or (path := table_file(as_path(item))) is None:
        return None
    if (read := _read(path)) is None:
        raise MedGPUError(f"{path} has no header. Give the table that `medgpu regions` wrote.")
    histories: dict[str, Any] = {}
    with suppress(MedGPUError):
        histories = read_result(path.parent, only=()).settings.get("histories", {}) if is_result(path.parent) else {}
    return Source(read, path.stem, histories, path.absolute())


def _read(path: Path) -> Table | None:
    import pandas

    with suppress(OSError, ValueError):  # the other reader names the cause
        if path.suffix == ".tsv" and path.stat().st_size > _LARGEST_BY_HAND:
            cells = pandas.read_csv(path, sep="\t", dtype=object, na_filter=False)
            numbers = next((name for name in ("mean", "share") if name in cells), None)
            if numbers and isinstance(cells.index, pandas.RangeIndex):
                columns = {name: cells[name].tolist() for name in cells}
                for name in columns.keys() & {"image", "name"}:
                    columns[name] = list(map(unescape_formula, columns[name]))
                places = [f"line {row + 2}" for row in range(len(cells))]
                return Table(str(path), columns, places, marks=decimal_marks(columns[numbers]))
    return read_table(path)
