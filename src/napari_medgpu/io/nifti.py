"""Reading NIfTI-1, NIfTI-2 and Analyze files, and writing NIfTI.

nibabel interprets the header. The voxels are read here, so that a header's claims are checked before anything is
allocated, plain files are memory-mapped, and compressed ones go through ISA-L.
"""

import math
import uuid
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, TypeAlias

import nibabel
import numpy as np
from isal import igzip, igzip_threaded, isal_zlib

from napari_medgpu.compute import Array, thread_count, to_host
from napari_medgpu.compute.memory import format_size
from napari_medgpu.compute.tiles import pieces
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.atomic import Stage
from napari_medgpu.io.headers import check_real, header_for, volume_from
from napari_medgpu.io.names import beside, image_suffix, stem
from napari_medgpu.volume import Volume

_BEST_COMPRESSION = 1032  # deflate cannot shrink anything further
_CHUNK_BYTES = 1 << 24
_MOST_CONVERTED = 0.5  # of the free memory
_CORRUPT: tuple[Any, ...] = (EOFError, zlib.error, isal_zlib.error, igzip.BadGzipFile)
_AGAIN = "Copy or convert it again."

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype], np.ndarray]


def read(path: Path, allocate: Allocate | None = None) -> list[Volume]:
    """The image in `path`, without its sidecars. `allocate` gives room for values that must be unpacked or scaled."""
    header_path, data_path = _halves(path)
    try:
        for half in {header_path, data_path}:
            if not half.is_file():
                raise MedGPUError(f"{path} needs {half.name} beside it, which is missing. Keep the pair together.")
            if half.stat().st_size == 0:
                raise MedGPUError(f"{half} is empty. {_AGAIN}")
        image = _open(header_path, data_path)
        stored = _stored_values(image.dataobj, data_path, allocate or np.empty)
        data = _scaled(stored, image.dataobj.slope, image.dataobj.inter, allocate)
    except _CORRUPT as error:
        raise MedGPUError(f"{path} is truncated or corrupt: its compressed data cannot be read. {_AGAIN}") from error
    except OSError as error:
        raise MedGPUError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise MedGPUError(f"{path} does not fit in memory. Unpacked, it would be read as needed.") from error
    return [volume_from(image, data, stem(path))]


def _halves(path: Path) -> tuple[Path, Path]:
    """The files that hold the header and the voxels. Of a pair, either may be compressed alone."""
    suffix = image_suffix(path)
    if suffix.startswith(".nii"):
        return path, path
    ending = ".img" if suffix.startswith(".hdr") else ".hdr"
    candidates = [beside(path, ending + compression) for compression in (suffix[4:], "", ".gz")]
    other = next((candidate for candidate in candidates if candidate.exists()), candidates[0])
    return (path, other) if ending == ".img" else (other, path)


def _is_compressed(path: Path) -> bool:
    """By content, since browsers unpack a download and keep its name. A bare .img may begin with any bytes."""
    with path.open("rb") as file:
        return image_suffix(path) != ".img" and file.read(2) == b"\x1f\x8b"


def _open(header_path: Path, data_path: Path) -> Any:
    single = header_path == data_path
    kinds: tuple[Any, ...] = (nibabel.Nifti1Image, nibabel.Nifti2Image)
    if not single:
        kinds = (nibabel.Nifti1Pair, nibabel.Nifti2Pair, nibabel.Spm2AnalyzeImage)
    with (igzip.open if _is_compressed(header_path) else open)(header_path, "rb") as file:
        start = file.read(nibabel.Nifti2Header.sizeof_hdr)
        kind = next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)
        if kind is None:
            raise MedGPUError(f"{header_path} is not a NIfTI or Analyze image, or its header is cut short. {_AGAIN}")
        file.seek(0)
        holders = {"image": nibabel.FileHolder(fileobj=file), "header": nibabel.FileHolder(fileobj=file)}
        holders["mat"] = nibabel.FileHolder(str(beside(header_path, ".mat")))  # where SPM keeps an Analyze affine
        log = nibabel.imageglobals.logger
        log.addFilter(silence := lambda record: False)  # it would print each fault, beside our own message
        try:
            return kind.from_file_map(holders, mmap=False)
        except _CORRUPT:
            raise
        except Exception as error:  # nibabel reports a damaged header in many ways
            raise MedGPUError(f"The header of {header_path} is damaged ({error}). {_AGAIN}") from error
        finally:
            log.removeFilter(silence)


def _stored_values(proxy: Any, path: Path, allocate: Allocate) -> np.ndarray:
    shape, dtype, offset = tuple(map(int, proxy.shape[::-1])), proxy.dtype, int(proxy.offset)
    check_real(dtype, path)
    if min(shape, default=0) < 1 or offset < 0:
        raise MedGPUError(f"The header of {path} is damaged: it gives the shape {shape[::-1]}. {_AGAIN}")
    needed, stored, compressed = math.prod(shape) * dtype.itemsize, path.stat().st_size, _is_compressed(path)
    claim = f"its header claims {'x'.join(map(str, shape[::-1]))} voxels ({format_size(needed)})"
    short = MedGPUError(f"{path} is truncated or damaged: {claim}, more than the file holds. {_AGAIN}")
    if offset + needed > stored * (_BEST_COMPRESSION if compressed else 1):
        raise short
    if not compressed:
        try:
            return np.memmap(path, dtype, "c", offset, shape)  # copy on write: painting on it never reaches the file
        except OSError:  # the system will not promise memory for a copy of all of it
            return np.memmap(path, dtype, "r", offset, shape)
    values = allocate((needed,), np.dtype(np.uint8))
    with igzip.open(path, "rb") as file:
        file.seek(offset)
        for start in range(0, needed, _CHUNK_BYTES):
            chunk = values[start : start + _CHUNK_BYTES]
            if file.readinto(chunk.data) < len(chunk):
                raise short
        file.read(_CHUNK_BYTES)  # reaching the end checks the checksum
    return values.view(dtype).reshape(shape)


def _scaled(values: np.ndarray, slope: float, intercept: float, allocate: Allocate | None) -> Array:
    """Values in their real units and this machine's byte order. Unscaled integers stay integers.

    If they would crowd the memory and there is no `allocate`, they are a Dask array that converts what is read of it.
    """
    import psutil

    plain = slope == 1 and intercept == 0
    if plain and values.dtype.isnative:
        return values
    dtype = values.dtype.newbyteorder("=") if plain else np.result_type(values.dtype, np.float32)

    def converted(part: tuple[int | slice, ...]) -> np.ndarray:
        return np.asarray(values[part] if plain else values[part] * np.float64(slope) + intercept, dtype)

    if allocate is None and values.size * dtype.itemsize > _MOST_CONVERTED * psutil.virtual_memory().available:
        import dask.array

        def block(block_info: Any) -> np.ndarray:
            return converted(tuple(slice(*ends) for ends in block_info[None]["array-location"]))

        sizes = (1, "auto", -1, -1)[-values.ndim :] if values.ndim <= 4 else "auto"
        chunks = dask.array.core.normalize_chunks(sizes, values.shape, _CHUNK_BYTES, dtype)
        name, meta = f"medgpu-read-{uuid.uuid4().hex}", np.empty((0,) * values.ndim, dtype)
        return dask.array.map_blocks(block, chunks=chunks, dtype=dtype, name=name, meta=meta)
    scaled = (allocate or np.empty)(values.shape, dtype)
    for part in pieces(values.shape, _CHUNK_BYTES // 8):
        scaled[part] = converted(part)
    return scaled


def write(volume: Volume, path: Path, stage: Stage) -> None:
    """Write `volume` as the NIfTI file or pair that the suffix of `path` asks for."""
    suffix = image_suffix(path)
    pair, compress = not suffix.startswith(".nii"), suffix.endswith(".gz")
    dtype = _stored_type(volume)
    header = header_for(volume, dtype, pair=pair)

    def create(name: Path) -> IO[bytes]:
        if compress:
            return igzip_threaded.open(stage(name), "wb", compresslevel=1, threads=min(8, thread_count()))
        return stage(name).open("wb")

    if pair:
        halves = {
            half: path if suffix.startswith(half) else beside(path, half + suffix[4:]) for half in (".hdr", ".img")
        }
        with create(halves[".hdr"]) as file:
            file.write(header.binaryblock)
    else:
        header.set_data_offset(header.single_vox_offset)
        if str(getattr(volume.data, "filename", "")) == str(stage(path)):  # the voxels are mapped onto it already
            with stage(path).open("r+b") as file:
                file.write(header.binaryblock)
            return
    with create(halves[".img"] if pair else path) as file:
        if not pair:
            file.write(header.binaryblock + bytes(4))
        for part in pieces(volume.shape, _CHUNK_BYTES // dtype.itemsize):
            file.write(np.ascontiguousarray(to_host(volume.data[part]), dtype).tobytes())


def _stored_type(volume: Volume) -> np.dtype:
    """The data's own type, or the nearest that other tools read without changing a value."""
    dtype = volume.data.dtype.newbyteorder("=")
    if dtype.kind == "b":
        return np.dtype(np.uint8)
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    if dtype.itemsize == 8 and -(2**31) <= int(volume.data.min()) <= int(volume.data.max()) < 2**31:
        return np.dtype(np.int32)
    return dtype
