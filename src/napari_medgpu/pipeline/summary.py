"""summary.tsv: a row for each scan, in the order of the inputs. Rows wait on disk, to keep the memory flat."""

import csv
import json
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import writing
from napari_medgpu.io.tables.cells import escape_formula
from napari_medgpu.pipeline.bids import Name

_FIRST = ("subject", "scan", "status", "seconds", "read_seconds", "compute_seconds", "write_seconds", "device")
_LAST = ("finished", "warnings", "error", "input")
_SHARE_OF_TIME = 0.02  # for rewriting the table while the batch runs
_LEAST_PAUSE = 1.0  # s


@dataclass(frozen=True)
class Outcome:
    row: Mapping[str, Any]
    is_reused: bool = False
    """Whether the result was there already."""


def failure(error: Exception, *, seconds: float = 0.0, has_older: bool = False) -> Outcome:
    text = str(error) if isinstance(error, MedGPUError) else f"{type(error).__name__}: {error}"
    older = " The files of an earlier batch were left as they are." if has_older else ""
    return Outcome({"status": "failed", "seconds": seconds, "error": " ".join(text.split()) + older})


class Entry(Protocol):
    """What a row is about, such as a scan."""

    @property
    def name(self) -> Name: ...
    @property
    def file(self) -> str: ...


class Summary:
    def __init__(self, path: Path, scans: Sequence[Entry]) -> None:
        self.path = path
        self._scans = scans
        self.counts = Counter[str]()
        """Of the scans that are "ok" or "failed", and of the former those "reused" and those "warned" of."""
        self._rows = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        self._places = array("q", [-1]) * len(scans)
        self._figures: dict[str, None] = {}
        self._due = time.monotonic() + _LEAST_PAUSE

    def add(self, index: int, outcome: Outcome) -> None:
        scan = self._scans[index]
        row = outcome.row
        self._places[index] = self._rows.seek(0, 2)
        own = {"subject": (name := scan.name).subject, "scan": name.prefix, "input": scan.file}
        self._rows.write(json.dumps({**row, **own}).encode() + b"\n")
        self._figures |= dict.fromkeys(column for column in row if column not in _FIRST + _LAST)
        self.counts.update(
            {row["status"]: 1, "reused": int(outcome.is_reused), "warned": int(bool(row.get("warnings")))}
        )
        if (started := time.monotonic()) > self._due:
            self._write()
            self._due = time.monotonic() + max(_LEAST_PAUSE, (time.monotonic() - started) / _SHARE_OF_TIME)

    def close(self) -> None:
        with self._rows:
            if self.counts:
                self._write()

    def _write(self) -> None:
        columns = [*_FIRST, *self._figures, *_LAST]
        with (
            writing(self.path) as stage,
            stage(self.path).open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
        ):
            table = csv.writer(file, delimiter="\t", lineterminator="\n")
            table.writerow(map(_cell, columns))
            for place in self._places:
                if place >= 0:
                    self._rows.seek(place)
                    row = json.loads(self._rows.readline())
                    table.writerow([_cell(row.get(column)) for column in columns])


def _cell(value: object) -> str:
    if value is None or value == "":
        return "n/a"
    if isinstance(value, int | float):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    return escape_formula(" ".join(str(value).splitlines()).replace("\t", " "))
