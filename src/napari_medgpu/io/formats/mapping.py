"""Memory maps that keep no file open, since a group may have more maps than a process may have open files."""

import ctypes
import mmap
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs
_MOST_READ_ON_WINDOWS = 256_000_000  # bytes. There, a file that is mapped cannot be saved over


def mapped(path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
    """The array at byte `offset` of a file. It is copied on write, so painting on it never reaches the file."""
    try:
        return _mapped(path, shape, dtype, offset, writable=True)
    except OSError:  # the system will not promise memory for a copy of all of it
        return _mapped(path, shape, dtype, offset, writable=False)


def _mapped(path: Path, shape: tuple[int, ...], dtype: np.dtype, offset: int, *, writable: bool) -> np.ndarray:
    if sys.platform == "win32":  # its handles have no low limit
        if (count := int(np.prod(shape, dtype=object))) * dtype.itemsize <= _MOST_READ_ON_WINDOWS:
            return np.fromfile(path, dtype, count, offset=offset).reshape(shape)
        return np.memmap(path, dtype, "c" if writable else "r", offset, shape)
    # Python's map of a file holds a descriptor, which the system does not need.
    # So Python owns and frees an anonymous map, and the file is mapped in its place.
    lead = offset % mmap.ALLOCATIONGRANULARITY
    size = lead + int(np.prod(shape, dtype=object)) * dtype.itemsize
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE, protection)
    address = np.frombuffer(pages, np.uint8).ctypes.data
    with path.open("rb") as file:
        placed = _system_mmap()(address, size, protection, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno(), offset - lead)
    if placed != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    values: Any = np.ndarray.__new__(np.memmap, shape, dtype, pages, lead)
    values.__dict__.update(_mmap=pages, filename=path.resolve(), offset=offset, mode="c" if writable else "r")
    return values


@cache
def _system_mmap() -> Any:
    function = ctypes.CDLL(None, use_errno=True).mmap
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    function.restype = ctypes.c_void_p
    return function
