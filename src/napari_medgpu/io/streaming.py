"""Filtering from file to file with neither in memory.

The scan and its output are ordinary arrays to an operator, but large ones are mapped onto files: a plain NIfTI file
itself, and otherwise a nameless file beside the output, since the system's temporary folder may be small or in memory.
Where a mapped file cannot be renamed, as on Windows, the output is a nameless file too, and is copied at the end.
"""

import errno
import math
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from napari_medgpu.compute.memory import format_size
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import can_rename_mapped, writing
from napari_medgpu.io.files import load
from napari_medgpu.io.formats.headers import header_for
from napari_medgpu.io.formats.nifti_extension import extension_bytes
from napari_medgpu.io.images import check_image_name, write_volume
from napari_medgpu.io.names import image_suffix
from napari_medgpu.io.tables.text import as_path

_MOST_IN_MEMORY = 1 << 27  # bytes of one array
_FLOAT = np.dtype(np.float32)
_RELEASE_SECONDS = 0.05
_ROOM_FOR_A_STEP = 1 << 16  # bytes by which the history may grow after the voxels have their place in the file


@dataclass(frozen=True)
class Stream:
    volume: Volume
    out: np.ndarray
    """A float32 array of the volume's shape, to be filled."""
    save: Callable[[Volume], None]
    """Takes the volume whose data are `out`. Its file and sidecars get their names when the stream ends."""


@contextmanager
def streamed(source: Path, destination: Path) -> Iterator[Stream]:
    """Open `source`, and make room for an output of its shape. A failure leaves `destination` as it was."""
    destination = as_path(destination)
    check_image_name(destination)
    with writing(destination) as stage, _Mappings(destination) as mappings:
        volume = load(source, mappings.allocate)
        mappings.watch(volume.data)
        is_large_nifti = image_suffix(destination) == ".nii" and _is_large(volume.shape, _FLOAT)
        if is_large_nifti and can_rename_mapped(stage(destination)):
            with stage(destination).open("w+b") as file:
                offset = header_for(volume, _FLOAT).sizeof_hdr + len(extension_bytes(volume)) + _ROOM_FOR_A_STEP
                out = mappings.map(file, volume.shape, _FLOAT, offset)
        else:
            out = mappings.allocate(volume.shape, _FLOAT)
        yield Stream(volume, out, lambda filtered: write_volume(filtered, destination, stage))
        if isinstance(out, np.memmap) and out.filename:
            out.flush()  # so that a fault of the disk shows before the file gets its name


def _is_large(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    return math.prod(shape) * dtype.itemsize > _MOST_IN_MEMORY


class _Mappings:
    """Arrays in files. Every page that is touched would count as this process's memory until the system ran short, so
    a thread keeps handing them back to the system's file cache. That changes no value."""

    def __init__(self, destination: Path) -> None:
        self._destination = destination
        self._folder = next(parent for parent in destination.resolve().parents if parent.is_dir())
        self._watched: list[weakref.ref[mmap.mmap]] = []
        self._ended = threading.Event()

    def __enter__(self) -> "_Mappings":
        if hasattr(mmap, "MADV_DONTNEED"):
            threading.Thread(target=self._keep_releasing, name="medgpu-release", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        if not _is_large(shape, dtype):
            return np.empty(shape, dtype)
        with tempfile.TemporaryFile(prefix=".medgpu-", dir=self._folder) as file:
            return self.map(file, shape, dtype, 0)

    def map(self, file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, offset: int) -> np.ndarray:
        """The room is claimed first, since a mapped write to a full disk ends the process."""
        size = offset + math.prod(shape) * dtype.itemsize
        full = MedGPUError(
            f"The disk of {self._destination} has no room for {format_size(size)} more. Free some, or choose another."
        )
        if size > shutil.disk_usage(self._folder).free:
            raise full
        if hasattr(os, "posix_fallocate"):
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):  # which only say that it cannot be claimed
                    raise full from error
        array = np.memmap(file, dtype, "r+", offset, shape)
        self.watch(array)
        return array

    def watch(self, array: Any) -> None:
        """`array` must not be a copy-on-write map that is written to."""
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap):
            self._watched.append(weakref.ref(array))

    def _keep_releasing(self) -> None:
        while not self._ended.wait(_RELEASE_SECONDS):
            for watched in self._watched:
                with suppress(OSError):
                    if (mapping := watched()) is not None:
                        mapping.madvise(mmap.MADV_DONTNEED)
