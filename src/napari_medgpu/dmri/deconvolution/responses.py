"""The tissues' responses: as a result's table holds them, and as MRtrix's files do."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu.core import kinds
from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B
from napari_medgpu.core.result import Result
from napari_medgpu.core.tables import Columns, row_columns
from napari_medgpu.dmri.deconvolution.shelled import Shells
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.results.folder import is_result, read_result
from napari_medgpu.io.tables.table import Table, read_table, table_from_frame
from napari_medgpu.io.tables.text import as_path, read_numbers, read_table_text

RESPONSES = "responses"
"""The table's name."""
HIGHEST_ORDER = 8

_COLUMNS = [f"l{degree}" for degree in range(0, HIGHEST_ORDER + 1, 2)]
_SHELLS_LINE = re.compile(r"(?im)^\W*#\s*shells:([ \t\d.,;]+)")
_SAME_SHELL = 0.1  # of the b-value
_HOW = "Give MRtrix's response files, or the folder or responses.tsv of a deconvolution."


@dataclass(frozen=True, eq=False)
class ResponseFiles(kinds.TableFile):
    takes: str = "files, arrays, or a deconvolution"
    repeats = True
    is_for_all_scans = True


@dataclass(frozen=True, eq=False)
class Responses:
    shells: list[int]
    """The scan's shells that they are for: one for one tissue, and otherwise all."""
    tissues: dict[str, np.ndarray]
    """For wm, and perhaps gm and csf: (shells, coefficients) of the harmonics of m = 0."""

    def table(self, shells: Shells) -> Columns:
        rows = [
            {"tissue": tissue, "b": round(float(shells.bvals[shell])), **dict(zip(_COLUMNS, row, strict=True))}
            for tissue, response in self.tissues.items()
            for shell, row in zip(self.shells, response, strict=True)
        ]
        return row_columns(rows)


@dataclass(frozen=True, eq=False)
class _Given:
    name: str
    rows: np.ndarray
    bvals: np.ndarray | None = None


def given_responses(given: Any, shells: Shells, scan: str) -> Responses:
    """Tissues are told by their responses, so these may come in any order."""
    given = list(given.values()) if isinstance(given, dict) else given
    items = list(given) if isinstance(given, list | tuple) else [given]
    if items and all(isinstance(item, Real) for item in items):
        items = [items]
    found = [_checked(one) for number, item in enumerate(items) for one in _read(item, f"responses[{number}]")]
    fibres = [one for one in found if one.rows[:, 1:].any()]
    if len(fibres) != 1 or len(found) > 3:
        raise MedGPUError(
            f"Of the {len(found)} responses, {len(fibres)} have more than one column. Give one such, for the fibres, "
            "and up to two of one column, for grey matter and CSF."
        )
    if len(found) > len(shells.members):
        raise MedGPUError(
            f"{len(found)} tissues need as many b-values, counting b = 0, and {scan} has {len(shells.members)}. "
            "Give fewer responses."
        )
    used = [_shell_for(fibres[0], shells)] if len(found) == 1 else list(range(len(shells.members)))
    fibre = _rows_for(fibres[0], shells, used, scan)
    if not fibre[used.index(shells.main) if shells.main in used else 0, 1] < 0:
        raise MedGPUError(f"{fibres[0].name} is no fibre's response: its second column must be below 0. {_HOW}")
    others = [_rows_for(one, shells, used, scan) for one in found if one is not fibres[0]]
    others.sort(key=lambda rows: rows[0, 0] / rows[1, 0])  # CSF decays fastest
    is_grey = len(others) == 1 and others[0][0, 0] / others[0][1, 0] < (fibre[0, 0] / fibre[1, 0]) ** 1.8
    names = ["gm"] if is_grey else ["gm", "csf"][2 - len(others) :]
    return Responses(used, {"wm": fibre, **dict(zip(names, others, strict=True))})


def _read(item: Any, name: str) -> list[_Given]:
    if isinstance(item, str | os.PathLike):
        path = as_path(item)
        if not is_result(path):
            return _read_file(path)
        item = read_result(path, only=[RESPONSES])
    if isinstance(item, Result):
        if RESPONSES not in item.tables:
            raise MedGPUError(f"A result of {item.operator} has no responses. {_HOW}")
        item = item.tables[RESPONSES]
    if hasattr(item, "columns"):
        return _of_table(table_from_frame(item, name))
    try:
        rows = np.array(item, np.float64)
    except (TypeError, ValueError):
        rows = np.empty(0)
    if rows.ndim not in (1, 2) or not rows.size:
        raise MedGPUError(f"{name} is no array of numbers with a row for each shell. {_HOW}")
    is_isotropic = rows.ndim == 1 and (rows > 0).all()
    return [_Given(name, rows[:, None] if is_isotropic else np.atleast_2d(rows))]


def _read_file(path: Path) -> list[_Given]:
    text = read_table_text(path)
    if re.search(r"(?im)^[^#\n]*\btissue\b", text) and (table := read_table(path)) is not None:
        return _of_table(table)
    rows = read_numbers(path)
    listed = _SHELLS_LINE.search(text)
    bvals = np.array(re.findall(r"\d+(?:\.\d+)?", listed[1]) if listed else [], np.float64)
    return [_Given(str(path), rows, bvals if len(bvals) == len(rows) else None)]


def _of_table(table: Table) -> list[_Given]:
    headings: Mapping[str, str] = {heading.lower(): heading for heading in table.columns}
    if missing := [heading for heading in ("tissue", "b", *_COLUMNS) if heading not in headings]:
        raise MedGPUError(f"{table.name} has no column {missing[0]}. {_HOW}")
    tissues = np.char.lower(table.labels(headings["tissue"], "Give every row its tissue."))
    if odd := [tissue for tissue in tissues.tolist() if tissue not in ("wm", "gm", "csf")]:
        raise MedGPUError(f"{table.name} has the tissue {odd[0]!r}. Call each wm, gm or csf.")
    rows = np.column_stack([table.numbers(headings[heading]) for heading in _COLUMNS])
    bvals = table.numbers(headings["b"])
    return [
        _Given(f"{tissue} in {table.name}", rows[tissues == tissue], bvals[tissues == tissue])
        for tissue in dict.fromkeys(tissues.tolist())
    ]


def _checked(given: _Given) -> _Given:
    if not (np.isfinite(given.rows).all() and (given.rows[:, 0] > 0).all()):
        raise MedGPUError(f"{given.name} is no response: each row must be finite, and begin above 0. {_HOW}")
    rows = np.zeros((len(given.rows), len(_COLUMNS)))
    rows[:, : given.rows.shape[1]] = given.rows[:, : len(_COLUMNS)]
    return _Given(given.name, rows, given.bvals)


def _shell_for(given: _Given, shells: Shells) -> int:
    """The shell on which one tissue is fitted: the main one, unless the response is for just one other."""
    if given.bvals is None or len(given.bvals) > 1:
        return shells.main
    nearest = int(np.abs(shells.bvals - given.bvals[0]).argmin())
    return nearest if shells.bvals[nearest] > HIGHEST_REFERENCE_B else shells.main


def _rows_for(given: _Given, shells: Shells, used: list[int], scan: str) -> np.ndarray:
    listed = ", ".join(f"{b:.0f}" for b in shells.bvals)
    if given.bvals is None:
        if len(given.rows) == len(shells.bvals):
            return given.rows[used]
        if len(given.rows) == len(used):
            return given.rows
        raise MedGPUError(
            f"{given.name} has {len(given.rows)} rows, and {scan} has the shells {listed}. Give a row for each."
        )
    gaps = np.abs(given.bvals - shells.bvals[used, None])
    if (gaps.min(axis=1) > np.maximum(_SAME_SHELL * shells.bvals[used], HIGHEST_REFERENCE_B)).any():
        raise MedGPUError(
            f"{given.name} is for b = {', '.join(f'{b:.0f}' for b in given.bvals)}, and {scan} has the shells "
            f"{listed}. Give the responses of this protocol, or leave them out to have them estimated."
        )
    return np.asarray(given.rows[gaps.argmin(axis=1)])
