"""Telling DICOM files by their first bytes."""

import os
import struct
from collections.abc import Iterator
from pathlib import Path

MARK_END = 132
"""A file says "DICM" in the four bytes before this one."""

_LAST_FIRST_ELEMENT = 0x18  # a file without a preamble begins no later than its own UID
_LONGEST_FIRST_VALUE = 66
_FIRST_TYPES = (b"UL", b"CS", b"UI", b"OB", b"DA", b"SH")


def is_dicom_file(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(MARK_END)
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


def files_under(folder: Path) -> Iterator[Path]:
    """Every file that is not hidden, in the order of names. Links are followed, but no folder is entered twice."""
    entered = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(files) if not name.startswith("."))


def dicom_files(folder: Path) -> Iterator[Path]:
    return filter(is_dicom_file, files_under(folder))
