"""A result's tables. An operator may give plain columns, which spares its command the import of pandas."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import numpy as np

from napari_medgpu.core.read_only import ReadOnly

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Columns: TypeAlias = dict[str, np.ndarray]
"""Arrays of one length, by name."""
AnyTable: TypeAlias = Union[Columns, "DataFrame"]


def named_columns(pairs: Iterable[tuple[Any, np.ndarray]]) -> Columns:
    """None is lost: a name that is taken gets an underscore."""
    columns: Columns = {}
    for name, values in pairs:
        while str(name) in columns:
            name = f"{name}_"
        columns[str(name)] = values
    return columns


def matrix_columns(matrix: np.ndarray, names: Iterable[str]) -> Columns:
    return named_columns(zip(names, matrix.T, strict=True))


def row_columns(rows: list[dict[str, Any]]) -> Columns:
    """The rows have the same names, and there is at least one."""
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def as_columns(table: AnyTable) -> Columns:
    if isinstance(table, dict):
        return dict(table)
    return named_columns((name, _values_of(cells)) for name, cells in table.items())


def _values_of(cells: "Series") -> np.ndarray:
    """Gaps become NaN, also among pandas' own whole numbers and booleans."""
    if cells.dtype.kind not in "biuf":
        return np.asarray(cells.to_numpy(object, na_value=np.nan))
    has_gaps = not isinstance(cells.dtype, np.dtype) and cells.hasnans
    return np.asarray(cells.to_numpy(np.float64, na_value=np.nan) if has_gaps else cells)


def as_frame(table: AnyTable) -> "DataFrame":
    import pandas

    return pandas.DataFrame(table) if isinstance(table, dict) else table


def row_count(columns: Columns) -> int:
    return max(map(len, columns.values()), default=0)


class Tables(ReadOnly["DataFrame"]):
    """Each table becomes a DataFrame when it is first asked for, and then stays that one."""

    def __init__(self, tables: Mapping[str, AnyTable]) -> None:
        super().__init__(tables.as_held() if isinstance(tables, Tables) else tables)

    def __getitem__(self, name: str) -> "DataFrame":
        self._items[name] = as_frame(super().__getitem__(name))
        return self._items[name]

    def columns(self, name: str) -> Columns:
        return as_columns(super().__getitem__(name))

    def as_held(self) -> dict[str, AnyTable]:
        """To make other `Tables` of."""
        return dict(self._items)
