"""Which row of a table belongs to which map."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import TypeAlias
from unicodedata import normalize

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.layer_names import telling_names
from napari_medgpu.io.tables.cells import is_gap
from napari_medgpu.io.tables.table import ROW_LABELS, Table

Key: TypeAlias = tuple[str, ...]
"""A name's runs of letters and of digits, without case or leading zeros: sub-007 is ("sub", "7")."""

_ID_COLUMNS = ("participantid", "subjectid", "subjid", "subid", "participant", "subject", "subj", "sub", "id")
_ID_COLUMNS_TOO = ("patientid", "ptid", "personid", "caseid", "animalid", "mouseid", "patient", "animal", "mouse")
_SUBJECT_WORDS = ("sub", "subj", "subject", "participant")
_PIECE = re.compile(r"\d+|[^\W\d_]+")
_BIDS_SUBJECT = re.compile(r"(?<![^\W_])sub-([^\W_]+)", re.IGNORECASE)
_NUMBERED_SUBJECT = re.compile(rf"(?<![^\W_])(?:{'|'.join(_SUBJECT_WORDS)})[-_ ]?(\d+[a-z]?)(?![^\W_])", re.IGNORECASE)
_RUN = re.compile(r"(?:(?<![^\W\d_])(?i:run|ses|sess|session|visit)|Run|Ses|Session|Visit)[-_ ]?\d+")
_MOST_GROUPS = 3
_BY_ORDER = "or drop the ID column to pair rows and maps by order"


def map_names(images: Sequence[tuple[str, Path | None, int]]) -> list[str]:
    """A name for each map, from each image's name, file and number of frames. The frames of a 4D image have none."""
    names, files, frames = zip(*images, strict=True)
    if max(frames) > 1:
        return [""] * sum(frames)
    return telling_names(names, files)


def subject_label(name: str) -> str | None:
    """The label after `sub-` in a map's name, or the number after a word such as `subject`."""
    found = _BIDS_SUBJECT.search(name) or _NUMBERED_SUBJECT.search(name)
    return found[1] if found else None


def without_run(name: str) -> str | None:
    """A name without its numbers of runs and sessions, such as `P01__cope` for `P01_run2_cope`. None if it has none."""
    shorter, count = _RUN.subn("", name)
    return shorter if count else None


def before_subject(name: str) -> str:
    """What a name says before its subject's label, such as the group in `patient_sub01`."""
    found = _BIDS_SUBJECT.search(name) or _NUMBERED_SUBJECT.search(name)
    return without_run(start := name[: found.start()] if found else "") or start


def subject_keys(table: Table) -> list[Hashable] | None:
    """For each row, a key that is equal for the rows of one subject. None if the table has no IDs."""
    if (column := id_column(table)) is None:
        return None
    return [row if is_gap(cell) else cell for row, cell in enumerate(table.columns[column])]


def id_column(table: Table) -> str | None:
    plain = {re.sub(r"[\W_]", "", name).lower(): name for name in table.columns}
    if found := next((plain[name] for name in _ID_COLUMNS if name in plain), None):
        return found
    for column in (plain[name] for name in _ID_COLUMNS_TOO if name in plain):
        if len(set(table.columns[column])) > _MOST_GROUPS:  # `patient` may also mark a group
            return column
    return ROW_LABELS if ROW_LABELS in table.columns and not table.is_numeric(ROW_LABELS) else None


def check_paired_by_order(names: Sequence[str], rows: int, source: str, warnings: list[str]) -> None:
    if rows != len(names):
        raise MedGPUError(f"{source} has {rows} rows, but there are {len(names)} maps. Give one row for each map.")
    # A wildcard puts sub-10 before sub-2, and few tables do.
    for first, second in pairwise(names if all(names) else ()):
        differing = next(((a, b) for a, b in zip(_key(first), _key(second), strict=False) if a != b), ("", ""))
        if all(map(str.isdigit, differing)) and len(differing[0]) > len(differing[1]) and differing[0] < differing[1]:
            warnings.append(f"The map {first} comes before {second}. Check that the design's rows are in that order.")
            return


def rows_for(names: Sequence[str], table: Table, warnings: list[str]) -> Table:
    """The table with a row for each map, in the maps' order: by subject ID where the names hold it, or as it is."""
    names = [normalize("NFC", name) for name in names]  # as a file's cells are; macOS may set accents apart
    column = id_column(table)
    if column is not None and all(names):
        subjects = _subjects(names, table, column)
        if subjects is not None:
            rows = _rows(names, subjects, table, column, warnings)
            guessed = any(_id_key(subject)[0].isdigit() for subject in subjects) and not all(
                set(_key(name)) & set(_SUBJECT_WORDS) for name in names
            )
            if guessed and rows != list(range(len(table))):
                warnings.append(
                    f"The numbers in the maps' names were taken for IDs in column {column!r}: "
                    f"{names[-1]} is {subjects[-1]}, for example."
                )
            return table.take(rows)
    check_paired_by_order(names, len(table), table.name, warnings)
    if column is not None and any(names):
        warnings.append(f"The maps' names do not hold the IDs in column {column!r}, so rows were paired by order.")
    elif column is not None and not _is_sorted(list(dict.fromkeys(table.columns[column]))):
        warnings.append(f"Rows were paired with the maps by order, but the IDs in column {column!r} are not in order.")
    return table


def _is_sorted(ids: list[str]) -> bool:
    return ids in (sorted(ids), sorted(ids, key=lambda text: [piece.zfill(20) for piece in _key(text)]))


def _subjects(names: Sequence[str], table: Table, column: str) -> list[str] | None:
    """Each map's ID as the table spells it, or None if the names hold no IDs."""
    spellings = defaultdict(set)
    for cell in table.columns[column]:
        if not is_gap(cell) and _key(cell):
            spellings[_id_key(cell)].add(cell)
    # A number that every name has in the same place, as in cope1_07, tells no subject from another.
    keys = [_key(name) for name in names]
    shared_start = _shared_length(keys)
    shared_end = _shared_length([key[::-1] for key in keys])
    found = []
    for name, whole in zip(names, keys, strict=True):
        label = _BIDS_SUBJECT.search(name)
        start = len(_key(name[: label.start(1)])) if label else None
        hits = [
            (first, last)
            for first, last in _spans(name)
            if whole[first:last] in spellings
            and (first == start if label else last > shared_start and first < len(whole) - shared_end)
        ]
        hits = [hit for hit in hits if hit[0] and whole[hit[0] - 1] in _SUBJECT_WORDS] or hits
        widest = [a for a in hits if not any(b != a and b[0] <= a[0] and a[1] <= b[1] for b in hits)]
        found.append(sorted({cell for first, last in widest for cell in spellings[whole[first:last]]}))
    if not any(found) and not all(map(_BIDS_SUBJECT.search, names)):
        return None
    for name, ids in zip(names, found, strict=True):
        if not ids:
            raise MedGPUError(
                f"The map {name} has no ID in column {column!r} of {table.name} ({len(table)} rows, {len(names)} "
                f"maps). Add its row, leave the map out, {_BY_ORDER}."
            )
        if len(ids) > 1:
            raise MedGPUError(
                f"The map {name} could be {' or '.join(ids)} in column {column!r} of {table.name}. "
                f"Make the names or IDs distinct, {_BY_ORDER}."
            )
    return [ids[0] for ids in found]


def _rows(names: Sequence[str], subjects: list[str], table: Table, column: str, warnings: list[str]) -> list[int]:
    rows_of = defaultdict(list)
    maps_of = defaultdict(list)
    for row, subject in enumerate(table.columns[column]):
        rows_of[subject].append(row)
    for index, subject in enumerate(subjects):
        maps_of[subject].append(index)
    chosen: dict[int, int] = {}
    by_order = False
    for subject, maps in maps_of.items():
        rows = rows_of[subject]
        named = [_rows_named(names[index], rows, table) for index in maps]
        if all(len(fitting) == 1 for fitting in named):  # a row may serve several maps, such as a session's runs
            chosen.update(zip(maps, (fitting[0] for fitting in named), strict=True))
            continue
        # Maps that their names cannot tell apart take the rows that fit them in turn.
        sharing = Counter(named)
        taken = [
            fitting[named[:turn].count(fitting)]
            for turn, fitting in enumerate(named)
            if sharing[fitting] == len(fitting)
        ]
        if len(set(taken)) != len(maps):
            raise MedGPUError(
                f"Cannot pair the {len(maps)} maps of {subject} ({', '.join(names[index] for index in maps)}) with "
                f"the {len(rows)} rows in {table.name}. Give a row for each map, with a column, such as the session, "
                "whose values are in the maps' names."
            )
        by_order |= max(sharing.values()) > 1
        chosen.update(zip(maps, taken, strict=True))
    if by_order:
        warnings.append("No column's values are in the maps' names, so each subject's rows were paired by order.")
    return [chosen[index] for index in range(len(names))]


def _rows_named(name: str, rows: list[int], table: Table) -> tuple[int, ...]:
    """Those of one subject's rows that agree best with a map's name. A number counts after its column's name: ses-2."""
    if len(rows) == 1:
        return tuple(rows)
    whole = _key(name)
    phrases = [(whole[first - 1] if first else "", whole[first:last]) for first, last in _spans(name)]

    def agreement(row: int) -> int:
        return sum(
            len(phrase)
            for column, cells in table.columns.items()
            for before, phrase in phrases
            if phrase == _key(cells[row])
            and (not phrase[0].isdigit() or (before != "" and column.lower().startswith(before)))
        )

    scores = [agreement(row) for row in rows]
    return tuple(row for row, score in zip(rows, scores, strict=True) if score == max(scores))


def _key(text: str) -> Key:
    return tuple(piece.lstrip("0") or "0" if piece.isdigit() else piece.casefold() for piece in _PIECE.findall(text))


def _shared_length(keys: Sequence[Key]) -> int:
    return len(list(takewhile(lambda pieces: len(set(pieces)) == 1, zip(*keys, strict=False))))


def _id_key(cell: str) -> Key:
    key = _key(normalize("NFC", cell))
    return key[1:] if len(key) > 1 and key[0] in _SUBJECT_WORDS else key


def _spans(name: str) -> list[tuple[int, int]]:
    """The runs of a name's pieces that could be an ID. They end with a word, so sub-1b is not sub-1."""
    ends = [not name[piece.end() : piece.end() + 1].isalnum() for piece in _PIECE.finditer(name)]
    return [(first, last + 1) for last, is_end in enumerate(ends) if is_end for first in range(last + 1)]
