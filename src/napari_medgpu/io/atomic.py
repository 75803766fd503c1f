"""Writing files so that a failure leaves no half-written one, and harms none that was there."""

import gc
import mmap
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.names import files_of
from napari_medgpu.io.unfinished import remove_abandoned, temporary_beside

Stage: TypeAlias = Callable[[Path], Path]
"""Given the final name of a file, returns the temporary name to write it under. Threads may share it."""


@contextmanager
def writing(destination: Path, *, stale: Collection[Path] = ()) -> Iterator[Stage]:
    """Write any number of files under temporary names; all get their final names once the last is complete.

    The `stale` files are deleted before any file is replaced, but after new ones appear, which may be their copies.
    """
    staged: dict[Path, Path] = {}
    staging = threading.Lock()

    def stage(path: Path) -> Path:
        path = path.resolve()  # write through a link rather than replace it
        if path.is_dir():
            raise MedGPUError(f"Cannot write {path}: it is a folder. Choose another name.")
        if path.exists() and not path.stat().st_mode & 0o222:  # renaming would replace it all the same
            raise MedGPUError(f"Cannot write {path}: it is marked read-only. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with staging:
            if all(path.parent != other.parent for other in staged):
                remove_abandoned(path.parent)
            return staged.setdefault(path, temporary_beside(path))

    try:
        yield stage
        _check_distinct(staged)
        for path in (*stale, *staged):
            _check_not_in_use(path)
        first = dict.fromkeys(path for path in staged if stale and not path.exists())
        for path in first:
            staged[path].replace(path)
        for path in stale:
            path.unlink(missing_ok=True)
        for path in (path for path in staged if path not in first):
            with suppress(OSError):  # a private file stays private
                shutil.copymode(path, staged[path])
            staged[path].replace(path)
    except OSError as error:
        cause = "a file stands where its folder should be" if isinstance(error, FileExistsError) else error.strerror
        raise MedGPUError(f"Cannot write {destination}: {cause or error}. Choose another place.") from error
    finally:
        for temporary in staged.values():
            with suppress(OSError):
                temporary.unlink(missing_ok=True)


def _check_distinct(staged: dict[Path, Path]) -> None:
    """Refuse two names that differ only in case, where the file system takes them for one."""
    seen: dict[str, Path] = {}
    for path, temporary in staged.items():
        other = seen.setdefault(str(path).casefold(), path)
        if str(other) != str(path) and temporary.with_name(temporary.name.upper()).exists():
            raise MedGPUError(f"{other} and {path} would be one file, since that disk ignores case. Rename one.")


def _check_not_in_use(path: Path) -> None:
    """Refuse a file that Windows holds for being open or mapped, before any other file has been replaced."""
    if not _can_rename(path):
        gc.collect()  # an image that is no longer used may still map it
        if not _can_rename(path):
            raise MedGPUError(
                f"Cannot replace {path}: it is open in this or another program, or it is protected. "
                "Close it, or choose another name."
            )


def _can_rename(path: Path) -> bool:
    """Tried by giving the file its own name, which changes nothing."""
    try:
        if path.exists():
            path.replace(path)
    except PermissionError:
        return False
    except OSError:  # it says nothing about the file's use
        pass
    return True


def can_rename_mapped(path: Path) -> bool:
    """Whether a file beside `path` can be renamed while it is mapped. On Windows and some of its shares it cannot."""
    trial = temporary_beside(path)
    renamed = temporary_beside(path)
    try:
        with trial.open("w+b", buffering=0) as file:
            file.write(b"\0")
            with mmap.mmap(file.fileno(), 1):
                trial.replace(renamed)
    except OSError:
        return False
    finally:
        trial.unlink(missing_ok=True)
        renamed.unlink(missing_ok=True)
    return True


def check_not_inputs(inputs: Iterable[Path | None], outputs: Iterable[Path]) -> None:
    """Refuse to write a file over one that was read, under whatever name."""
    existing = [file for output in outputs for file in files_of(output)]
    sources = [file for path in inputs if existing and path is not None for file in files_of(path)]
    for file in existing:
        if any(map(file.samefile, sources)):
            raise MedGPUError(f"{file} is an input, and would be overwritten. Choose another name for the output.")


def check_writable(destination: Path, *, is_folder: bool) -> None:
    """Refuse a file or folder that plainly cannot be written, without creating anything."""
    try:
        nearest = next(path for path in (destination, *destination.absolute().parents) if path.exists())
    except OSError as error:
        raise MedGPUError(f"Cannot write {destination}: {error.strerror}. Choose another place.") from error
    if nearest.is_dir() != (is_folder or nearest != destination):
        what = "a folder" if nearest.is_dir() else "a file"
        raise MedGPUError(f"Cannot write {destination}: {nearest} is {what}. Choose another name.")
    if not os.access(nearest if nearest.is_dir() else nearest.parent, os.W_OK):
        raise MedGPUError(f"Cannot write {destination}: its place is read-only. Choose another.")
