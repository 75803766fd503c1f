"""Sending the finished parts of a mapped output to the disk while the rest is computed."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from napari_medgpu.compute.arrays import Array
from napari_medgpu.compute.threads import spans

_PIECE = 1 << 24  # bytes; the system writes megabytes at a time, so the ends of shorter runs would be written twice


@contextmanager
def writing_behind(array: Array) -> Iterator[Callable[[tuple[slice, ...]], None]]:
    """Gives a function that takes each finished box. That is only a hint, and only for a named file's array."""
    if not (isinstance(array, np.memmap) and array.filename and hasattr(os, "posix_fadvise")):
        yield lambda box: None
        return
    path = Path(array.filename)
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    origin = whole.ctypes.data - whole.offset
    pool = ThreadPoolExecutor(1, "medgpu-flush")

    def send(start: int, length: int) -> None:
        with suppress(OSError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_DONTNEED)

    def finished(box: tuple[slice, ...]) -> None:
        for run in _runs(array[box]):
            for piece in spans(run.nbytes, _PIECE):
                pool.submit(send, run.ctypes.data - origin + piece.start, piece.stop - piece.start)

    try:
        yield finished
    finally:
        pool.shutdown(cancel_futures=True)


def _runs(view: np.ndarray) -> Iterator[np.ndarray]:
    """Its long stretches of unbroken memory."""
    if view.nbytes < _PIECE:
        return
    if view.flags.c_contiguous:
        yield view
    elif view.ndim > 1:
        for part in view:
            yield from _runs(part)
