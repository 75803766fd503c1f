"""Writing files so that a failure leaves no half-written one, and harms none that was there."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

from napari_medgpu.errors import MedGPUError

Stage: TypeAlias = Callable[[Path], Path]
"""Given the final name of a file, returns the temporary name to write it under."""


@contextmanager
def writing(destination: Path) -> Iterator[Stage]:
    """Write any number of files under temporary names; all get their final names once the last is complete."""
    staged: dict[Path, Path] = {}

    def stage(path: Path) -> Path:
        path = path.resolve()  # write through a link rather than replace it
        if path.is_dir():
            raise MedGPUError(f"Cannot write {path}: it is a folder. Choose another name.")
        if path.exists() and not path.stat().st_mode & 0o222:  # renaming would replace it all the same
            raise MedGPUError(f"Cannot write {path}: it is marked read-only. Choose another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        return staged.setdefault(path, path.with_name(f".medgpu-{secrets.token_hex(6)}.part"))

    try:
        yield stage
        for path, temporary in staged.items():
            with suppress(OSError):  # a private file stays private
                shutil.copymode(path, temporary)
            temporary.replace(path)
    except OSError as error:
        cause = "a file stands where its folder should be" if isinstance(error, FileExistsError) else error.strerror
        raise MedGPUError(f"Cannot write {destination}: {cause or error}. Choose another place.") from error
    finally:
        for temporary in staged.values():
            with suppress(OSError):
                temporary.unlink(missing_ok=True)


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
