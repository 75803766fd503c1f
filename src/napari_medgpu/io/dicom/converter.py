"""Running dcm2niix. It sees only numbered files in a private folder, and what it prints is thrown away."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import dcm2niix

_OPTIONS = (
    *("-g", "i"),  # ignore the user's own defaults
    *("-b", "y", "-ba", "y"),  # a sidecar, without the patient
    *("-x", "i", "-p", "n", "-z", "n"),  # the stored voxel order, the standard's scaling, and no compression
    *("-f", "image"),
)
_PATIENCE = 60  # s, and as many again for each 100 MB


@contextmanager
def workspace() -> Iterator[Path]:
    """A folder that only this user can enter, and that is removed whatever happens."""
    with tempfile.TemporaryDirectory(prefix="medgpu-", ignore_cleanup_errors=True) as folder:
        Path(folder, "in").mkdir()
        yield Path(folder)


def offer(files: Sequence[Path], folder: Path) -> None:
    """Make `files` the input in a workspace, without copying them where the system has links."""
    for number, file in enumerate(files):
        name = folder / "in" / f"{number}.dcm"
        for place in (os.symlink, os.link):
            with suppress(OSError):
                place(file.resolve(), name)
                break
        else:
            shutil.copyfile(file, name)


def convert(folder: Path) -> list[Path]:
    """The NIfTI files that dcm2niix makes of a workspace's input, or none if it fails."""
    size = sum(file.stat().st_size for file in (folder / "in").iterdir())
    try:
        subprocess.run(
            [dcm2niix.bin, *_OPTIONS, "-o", ".", "in"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_PATIENCE * (1 + size / 1e8),
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return sorted(folder.glob("*.nii"))
