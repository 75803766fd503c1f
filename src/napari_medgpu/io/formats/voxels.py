"""The voxels of a file, whatever its header.

A header's claims are checked before anything is allocated, plain files are memory-mapped, and compressed ones go
through ISA-L.
"""

import bz2
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, TypeAlias

import numpy as np
from isal import igzip, igzip_threaded, isal_zlib
from numpy.typing import ArrayLike

from napari_medgpu.compute import Array, free_memory, is_dask, thread_count, to_host
from napari_medgpu.compute.tiles import pieces
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.formats.faults import claim, damaged, too_short
from napari_medgpu.io.formats.mapping import mapped

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]
Packing: TypeAlias = Literal["gzip", "zlib", "bzip2", None]
Part: TypeAlias = tuple[int | slice, ...]

CHUNK_BYTES = 1 << 24
BEST_COMPRESSION = {None: 1, "gzip": 1032, "zlib": 1032, "bzip2": 46_000_000}
_BYTES_PER_COMPRESSOR = 1 << 21
_MOST_CONVERTED = 0.5  # of the free memory
_MOST_CONVERTED_TO_LOOK = 1 << 28  # bytes


@dataclass(frozen=True)
class Allocator:
    """Where values go that must be unpacked or converted."""

    allocate: Allocate | None = None
    """Gives an empty array. Without it, they go in memory."""
    to_look: bool = False
    """Whether only a few slices will be read at first, so that converting a large file should wait."""

    def take(self, shape: tuple[int, ...], dtype: np.dtype, path: Path) -> np.ndarray:
        if self.allocate is not None:
            return self.allocate(shape, dtype)
        check_fits(shape, dtype, path)
        return np.empty(shape, dtype)


def check_fits(shape: tuple[int, ...], dtype: np.dtype, path: Path) -> None:
    if math.prod(shape) * dtype.itemsize > free_memory():
        raise MedGPUError(
            f"{path} does not fit in memory: {claim(shape, dtype)}. "
            "If that is right, unpack it or convert it to .nii, which is read as needed."
        )


def packing_of(path: Path) -> Packing:
    """By content, since browsers unpack a download and keep its name. Bare voxels may begin with any bytes."""
    if path.suffix.lower() in (".img", ".brik", ".rec"):
        return None
    with path.open("rb") as file:
        start = file.read(3)
    return "gzip" if start[:2] == b"\x1f\x8b" else "bzip2" if start == b"BZh" else None


@contextmanager
def opened(path: Path, packing: Packing, start: int = 0) -> Iterator[Any]:
    """The file from byte `start` on, unpacked as it is read."""
    with path.open("rb") as file:
        file.seek(start)
        if packing in ("gzip", "bzip2"):
            with igzip.IGzipFile(fileobj=file) if packing == "gzip" else bz2.BZ2File(file) as unpacked:
                yield unpacked
        else:
            yield _Inflated(file) if packing else file


class _Inflated:
    """A zlib stream, or a gzip stream that is passed off as one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._stream = isal_zlib.decompressobj(32 + isal_zlib.MAX_WBITS)

    def read(self, size: int) -> bytes:
        parts = []
        while size and not self._stream.eof:
            packed = self._stream.unconsumed_tail or self._file.read(1 << 20)
            parts.append(self._stream.decompress(packed, size))
            size -= len(parts[-1])
            if not (packed or parts[-1] or self._stream.eof):
                raise EOFError
        return b"".join(parts)

    def readinto(self, buffer: memoryview) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


def checked_shape(shape: Sequence[int], path: Path) -> tuple[int, ...]:
    lengths = tuple(map(int, shape))
    if not 1 <= len(lengths) <= 16 or min(lengths) < 1 or max(lengths) >= 2**63:
        raise damaged(path, "it gives an impossible shape")
    return lengths


def stored(
    path: Path,
    shape: Sequence[int],
    dtype: np.dtype,
    allocator: Allocator,
    packing: Packing,
    *,
    start: int = 0,
    skip: int = 0,
) -> tuple[np.ndarray, bytes]:
    """The array that lies `skip` bytes into the stream that begins at byte `start`, and a little of what follows it."""
    shape = checked_shape(shape, path)
    if min(start, skip) < 0:
        raise damaged(path, "it puts the voxels before the file's start")
    needed = math.prod(shape) * dtype.itemsize
    if skip + needed > (path.stat().st_size - start) * BEST_COMPRESSION[packing]:
        raise too_short(path, shape, dtype)
    if packing is None:
        with opened(path, None, start + skip + needed) as file:
            return mapped(path, shape, dtype, start + skip), file.read(256)
    values = allocator.take(shape, dtype, path)
    content = values.reshape(-1).view(np.uint8)
    with opened(path, packing, start) as file:
        for passed in range(0, skip, CHUNK_BYTES):
            if not file.read(min(CHUNK_BYTES, skip - passed)):
                raise too_short(path, shape, dtype)
        for first in range(0, needed, step := 1 << 20):  # small enough to be copied from the processor's cache
            chunk = content[first : first + step]
            if file.readinto(chunk.data) < len(chunk):
                raise too_short(path, shape, dtype)
        rest = file.read(CHUNK_BYTES)  # reaching the end checks the checksum
    if not dtype.isnative:
        values = values.byteswap(inplace=True).view(dtype.newbyteorder("="))
    return values, rest[:256]


def scaled(values: np.ndarray, allocator: Allocator, slope: ArrayLike = 1, intercept: ArrayLike = 0) -> Array:
    """Values in their real units and this machine's byte order, aligned. Unscaled integers stay integers."""
    if np.all(np.equal(slope, 1)) and not np.any(intercept):
        if values.dtype.isnative and values.flags.aligned:  # a header of text may be of any length
            return values
        return converted(values.shape, values.dtype.newbyteorder("="), values.__getitem__, allocator)
    slopes, intercepts = (np.broadcast_to(np.asarray(term, np.float64), values.shape) for term in (slope, intercept))
    dtype = np.result_type(values.dtype, np.float32)
    return converted(values.shape, dtype, lambda part: values[part] * slopes[part] + intercepts[part], allocator)


def converted(
    shape: tuple[int, ...], dtype: np.dtype, values_in: Callable[[Part], Array], allocator: Allocator
) -> Array:
    """An array that is made piece by piece. If it would crowd the memory, it is a Dask array, made as it is read."""

    def piece(part: Part) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.array(values_in(part), dtype, copy=None, order="C")

    most = min(_MOST_CONVERTED * free_memory(), _MOST_CONVERTED_TO_LOOK if allocator.to_look else math.inf)
    if allocator.allocate is None and math.prod(shape) * dtype.itemsize > most:
        import dask.array

        def block(block_info: Any) -> np.ndarray:
            return piece(tuple(slice(*ends) for ends in block_info[None]["array-location"]))

        sizes = (*[1] * len(shape), "auto", -1, -1)[-len(shape) :]
        chunks = dask.array.core.normalize_chunks(sizes, shape, CHUNK_BYTES, dtype)
        name = f"medgpu-read-{uuid.uuid4().hex}"
        meta = np.empty((0,) * len(shape), dtype)
        return dask.array.map_blocks(block, chunks=chunks, dtype=dtype, name=name, meta=meta)
    made = (allocator.allocate or np.empty)(shape, dtype)
    for part in pieces(shape, CHUNK_BYTES // 64):
        made[part] = piece(part)
    return made


def created(path: Path, size: int, *, compress: bool, mode: str = "wb") -> IO[bytes]:
    """For about `size` bytes."""
    if compress:
        threads = min(8, thread_count(), 1 + size // _BYTES_PER_COMPRESSOR)
        return igzip_threaded.open(path, mode, compresslevel=1, threads=threads)
    return path.open(mode)


def in_pieces(data: Array) -> Iterator[np.ndarray]:
    """All the values, in order, on the host."""
    most = (8 if is_dask(data) else 1) * CHUNK_BYTES // data.dtype.itemsize
    return (to_host(data[part]) for part in pieces(tuple(data.shape), most))


def write_values(file: IO[bytes], data: Array, dtype: np.dtype) -> None:
    for values in in_pieces(data):
        file.write(np.ascontiguousarray(values, dtype).reshape(-1).view(np.uint8).data)


def stored_type(data: Array) -> np.dtype:
    """The data's own type, or the nearest that other tools read without changing a value."""
    dtype = data.dtype.newbyteorder("=")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    if dtype.itemsize == 8 and -(2**31) <= int(data.min()) <= int(data.max()) < 2**31:
        return np.dtype(np.int32)
    return dtype
