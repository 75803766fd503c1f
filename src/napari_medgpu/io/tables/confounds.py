"""Confounds of a run: a motion table, fMRIPrep's table, or a plain matrix."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_gap
from napari_medgpu.io.tables.fsl_design import as_matrix
from napari_medgpu.io.tables.table import ROW_LABELS, Table, read_table, table_from_frame
from napari_medgpu.io.tables.text import as_path, read_numbers

MOTION = ("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z")
_OLDER_MOTION = ("x", "y", "z", "rotx", "roty", "rotz")
_DIFFERENCES = re.compile(r"derivative|framewise[_ ]?displacement|dvars|rmsd", re.IGNORECASE)


def read_confounds(
    given: Any, wanted: Sequence[str] | str | None, run: str, volumes: int, warnings: list[str]
) -> dict[str, np.ndarray]:
    """The columns whose names match `wanted`, which may hold `*`.

    By default those are the six motion parameters if the table has them under fMRIPrep's names, and otherwise all.
    """
    table = _as_table(given)
    if len(table) != volumes:
        raise MedGPUError(f"{table.name} has {len(table)} rows, but {run} has {volumes} volumes. Give a row for each.")
    if isinstance(wanted, str) and wanted not in table.columns:
        wanted = [name.strip() for name in wanted.split(",")]
    names = _chosen(table, None if wanted is None else np.ravel(wanted).tolist(), warnings)
    undefined = [name for name in names if _DIFFERENCES.search(name) and is_gap(table.columns[name][0])]
    if undefined:
        table = replace(table, columns=table.columns | {name: ["0", *table.columns[name][1:]] for name in undefined})
        warnings.append(f"The first row of {table.name} has no value for {', '.join(undefined)}, so 0 was used.")
    return {name: table.numbers(name, remedy="Fill it in, or leave out that column.") for name in names}


def _as_table(given: Any) -> Table:
    import pandas

    name = "the confounds table"
    if isinstance(given, str | os.PathLike):
        if (table := read_table(as_path(given))) is not None:
            return table
        name = str(given)
        given = read_numbers(as_path(given))
    if hasattr(given, "to_frame"):
        given = given.to_frame()
    if not hasattr(given, "columns"):
        matrix = as_matrix(given, name[0].upper() + name[1:] if name.startswith("the ") else name)
        given = pandas.DataFrame(matrix.reshape(len(matrix), -1)).rename(columns=lambda n: f"confound_{n + 1}")
    return table_from_frame(given, name)


def _chosen(table: Table, wanted: Sequence[str] | None, warnings: list[str]) -> list[str]:
    names = [name for name in table.columns if name != ROW_LABELS]
    if wanted is None:
        motion = [name for name in names if name.lower() in MOTION + _OLDER_MOTION]
        if len(motion) < len(MOTION):
            return names
        if len(names) > len(MOTION) + 1:
            warnings.append(
                f"Of the {len(names)} columns of {table.name}, the six of motion were used. Name any others."
            )
        return motion
    chosen: dict[str, None] = {}
    for pattern in map(str, wanted):
        matches = (
            [pattern] if pattern in names else [name for name in names if fnmatchcase(name.lower(), pattern.lower())]
        )
        if not matches:
            shown = ", ".join(names[:24]) + (f" and {len(names) - 24} more" if len(names) > 24 else "")
            raise MedGPUError(f"{table.name} has no column {pattern!r}. Choose from {shown}.")
        chosen |= dict.fromkeys(matches)
    return list(chosen)
