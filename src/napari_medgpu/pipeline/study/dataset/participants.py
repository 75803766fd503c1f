"""The group's design from participants.tsv and the subjects' sessions.tsv."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.cells import is_gap
from napari_medgpu.io.tables.table import Table, read_table
from napari_medgpu.stats.designs.formula import columns_in
from napari_medgpu.stats.designs.subjects import id_column

if TYPE_CHECKING:
    from pandas import DataFrame

SESSION = "session"
_SESSION_ID = "session_id"

Visit: TypeAlias = tuple[str, str]
"""The labels of a subject and of a session, which may be empty."""


class Participants:
    def __init__(self, raw: Path, file: Path | None) -> None:
        self._raw = raw
        self._file = file or raw / "participants.tsv"
        self._table = _read(self._file) if file or self._file.exists() else None
        self._rows: dict[str, list[int]] = {}
        if self._table is not None:
            if (column := id_column(self._table)) is None:
                raise MedGPUError(f"{self._file} has no column participant_id. Add one, with cells such as sub-01.")
            for row, cell in enumerate(self._table.columns[column]):
                self._rows.setdefault(_plain(cell, "sub-"), []).append(row)

    def without_scans(self, labels: Sequence[str]) -> list[str]:
        """The IDs in the table that are none of these subjects'."""
        keys = {*labels, *(label.lstrip("0") for label in labels)}
        return [label for label in self._rows if label not in keys and not is_gap(label)]

    def design(self, visits: Sequence[Visit], formula: str) -> tuple["DataFrame", dict[Visit, str]]:
        """The formula's columns, with a row for each of the visits that has all its values; and why others have not."""
        import pandas

        found = [self._cells_of(*visit) for visit in visits]
        names = dict.fromkeys([*(self._table.columns if self._table else ()), *(key for own in found for key in own)])
        if self._table is None and not names.keys() - {SESSION} and formula.strip() not in (SESSION, "1"):
            raise MedGPUError(f"The formula needs {self._file}, which does not exist. Add it, or give participants.")
        columns = {name: [cells.get(name, "") for cells in found] for name in names}
        table = Table(self._file.name, columns, [f"the row of sub-{subject}" for subject, _ in visits])
        if self._table is not None:
            table = replace(table, marks=self._table.marks, has_semicolons=self._table.has_semicolons)
        used = [name for name in names if name in columns_in(formula, table)]
        causes = {}
        for row, visit in enumerate(visits):
            if gaps := [name for name in used if is_gap(columns[name][row])]:
                causes[visit] = self._cause(visit, gaps)
        table = table.take([row for row, visit in enumerate(visits) if visit not in causes])
        values: dict[str, Any] = {
            name: table.numbers(name, "Correct it.") if table.is_numeric(name) else table.columns[name] for name in used
        }
        return pandas.DataFrame(values, index=range(len(table))), causes

    def _cause(self, visit: Visit, gaps: list[str]) -> str:
        if self._table is not None and gaps[0] in self._table.columns and len(rows := self._rows_of(*visit)) != 1:
            return f"It has {len(rows) or 'no'} row{'s' * bool(rows)} in {self._file.name}."
        return f"It has no value for {', '.join(gaps)}."

    def _rows_of(self, subject: str, session: str) -> list[int]:
        """A spreadsheet drops the zeros before a number."""
        rows = self._rows.get(subject) or []
        if not rows and subject.isdigit() and not (self._raw / f"sub-{subject.lstrip('0')}").exists():
            rows = self._rows.get(subject.lstrip("0"), [])
        columns = self._table.columns if self._table else {}
        sessions = columns.get(_SESSION_ID) or columns.get(SESSION)
        return [row for row in rows if len(rows) == 1 or not sessions or _plain(sessions[row], "ses-") == session]

    def _cells_of(self, subject: str, session: str) -> dict[str, str]:
        cells: dict[str, str] = {}
        if self._table is not None and len(rows := self._rows_of(subject, session)) == 1:
            cells |= {name: column[rows[0]] for name, column in self._table.columns.items()}
        if not session:
            return cells
        if (path := self._raw / f"sub-{subject}" / f"sub-{subject}_sessions.tsv").exists():
            own = _read(path).columns
            for row, cell in enumerate(own.get(_SESSION_ID, [])):
                if _plain(cell, "ses-") == session:
                    cells |= {name: column[row] for name, column in own.items()}
        return cells | {SESSION: session if session[0].isalpha() else f"ses{session}"}  # a number would be a covariate


def _read(path: Path) -> Table:
    if (table := read_table(path)) is None:
        raise MedGPUError(f"{path} has no header. Name its columns in its first line.")
    return table


def _plain(cell: str, prefix: str) -> str:
    return cell[len(prefix) :] if cell.lower().startswith(prefix) else cell
