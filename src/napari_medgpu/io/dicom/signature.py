"""Telling DICOM files by their first bytes."""

import os
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

MARK_END = 132
"""A file says "DICM" in the four bytes before this one."""

_LAST_FIRST_ELEMENT = 0x18  # a file without a preamble begins no later than its own UID
_LONGEST_FIRST_VALUE = 66
_FIRST_TYPES = (b"UL", b"CS", b"UI", b"OB", b"DA", b"SH")


def is_dicom_file(path: Path) -> bool:
    try:
        start = start_of(path) if path.is_file() else b""
    except (OSError, ValueError):
        return False
    if len(start) < MARK_END:
        return False
    if start.endswith(b"DICM"):
        return True
    group, element, length = struct.unpack_from("<HHI", start)
    if group not in (2, 8) or element > _LAST_FIRST_ELEMENT:
        return False
    if start[4:6] in _FIRST_TYPES:
        return True
    return 0 < length < _LONGEST_FIRST_VALUE and start[8 + length : 10 + length] == start[:2]


def files_under(folder: Path, *, deep: bool = True) -> Iterator[Path]:
    """Every file that is not hidden, in the order of names. Links are followed, but no folder is entered twice."""
    entered = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if deep and not name.startswith("."))
        own = Path(parent)
        yield from (own / name for name in sorted(files) if not name.startswith("."))


def sift(files: Iterable[Path]) -> tuple[list[Path], int]:
    """The DICOM files, and how many others are numbered like them but blank, as a broken copy leaves them."""
    found: list[Path] = []
    others: list[Path] = []
    for file in files:
        (found if is_dicom_file(file) else others).append(file)
    patterns = set(map(_pattern, found)) if others else set()
    return found, sum(_pattern(file) in patterns and _is_blank(file) for file in others)


def _pattern(file: Path) -> tuple[Path, str]:
    return file.parent, file.suffix if file.suffix[1:].isalpha() else re.sub(r"\d+", "0", file.name)


def _is_blank(file: Path) -> bool:
    try:
        return file.is_file() and (len(start := start_of(file)) < MARK_END or not any(start))
    except OSError:
        return True


def start_of(file: Path) -> bytes:
    with file.open("rb", buffering=0) as stream:
        return stream.read(MARK_END)
