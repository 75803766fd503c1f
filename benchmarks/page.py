"""The tables of docs/benchmarks.md: a part for each machine, and in it a table for each benchmark."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.timing import Row

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
_COLUMNS = {
    "job": "Job",
    "seconds": "Time",
    "first_call_seconds": "First call",
    "peer": "Peer",
    "peer_seconds": "Peer's time",
    "note": "Note",
}


def duration(seconds: float) -> str:
    rounded = float(f"{seconds:.2g}")
    return f"{1000 * rounded:g} ms" if rounded < 0.1 else f"{rounded:,g} s"


def table(rows: Sequence[Row]) -> str:
    """Without the columns that no row fills."""
    keys = [key for key in _COLUMNS if any(row.get(key) for row in rows)]
    lines = [[_COLUMNS[key] for key in keys], *([_cell(row.get(key)) for key in keys] for row in rows)]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(keys) + "|", *body])


def _cell(value: object) -> str:
    return duration(value) if isinstance(value, float) else str(value or "")


def with_table(page: str, machine: str, title: str, table: str, order: Iterable[str]) -> str:
    """The page with this table in its machine's part, where the tables stand in `order`. All else is kept."""
    opening, parts = _split(page, "##")
    lead, tables = _split(parts.get(machine, ""), "###")
    tables[title] = table
    parts[machine] = _join(lead, {name: tables[name] for name in order if name in tables}, "###")
    return _join(opening, parts, "##") + "\n"


def _split(text: str, level: str) -> tuple[str, dict[str, str]]:
    lead, *rest = (piece.strip() for piece in re.split(rf"(?m)^{level} (.*)$", text))
    return lead, dict(zip(rest[::2], rest[1::2], strict=True))


def _join(lead: str, sections: dict[str, str], level: str) -> str:
    return "\n\n".join([lead, *(f"{level} {title}\n\n{text}" for title, text in sections.items())]).strip()
