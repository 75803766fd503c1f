"""What can be wrong with an image's file, in the same words for every format."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip, isal_zlib

from napari_medgpu.compute.memory import format_size
from napari_medgpu.errors import MedGPUError

AGAIN = "Copy or convert it again."
_CORRUPT: tuple[Any, ...] = (EOFError, zlib.error, isal_zlib.error, igzip.BadGzipFile)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the faults of a disk, of compressed data and of memory into messages."""
    try:
        yield
    except _CORRUPT as error:
        raise MedGPUError(f"{path} is truncated or corrupt: its compressed data cannot be read. {AGAIN}") from error
    except OSError as error:
        if error.errno is None:  # from a library that reads the file, rather than from the system
            raise MedGPUError(f"{path} is truncated or corrupt. {AGAIN}") from None
        raise MedGPUError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise MedGPUError(f"{path} does not fit in memory. Unpacked, it would be read as needed.") from error


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Libraries report a damaged header in many ways, and may quote it. It may name a patient, so we never do."""
    try:
        with np.errstate(all="ignore"):
            yield
    except _CORRUPT:
        raise
    except (MedGPUError, OSError, MemoryError):
        raise
    except Exception:
        raise MedGPUError(f"The header of {path} is damaged or cut short, or it is no {kind} file. {AGAIN}") from None


def damaged(path: Path, cause: str) -> MedGPUError:
    return MedGPUError(f"The header of {path} is damaged: {cause}. {AGAIN}")


def claim(shape: Sequence[int], dtype: np.dtype) -> str:
    size = format_size(math.prod(shape) * dtype.itemsize)
    return f"its header claims {'x'.join(map(str, shape[::-1]))} voxels ({size})"


def too_short(path: Path, shape: Sequence[int], dtype: np.dtype) -> MedGPUError:
    return MedGPUError(f"{path} is truncated or damaged: {claim(shape, dtype)}, more than the file holds. {AGAIN}")


def check_present(path: Path, *files: Path) -> None:
    """Refuse the image `path` if one of its files is missing or empty."""
    for file in files:
        if not file.is_file():
            raise MedGPUError(f"{path} needs {file.name} beside it, which is missing. Keep its files together.")
        if file.stat().st_size == 0:
            raise MedGPUError(f"{file} is empty. {AGAIN}")
