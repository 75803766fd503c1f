"""Running dcm2niix. It reads one series through a private folder, and what it prints is never shown."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import dcm2niix
import pydicom
from pydicom.uid import ExplicitVRLittleEndian

_OPTIONS = (
    *("-g", "i"),  # ignore the user's own defaults
    *("-b", "y", "-ba", "y"),  # a sidecar, without the patient
    *("-x", "i", "-z", "n"),  # the stored voxel order, and no compression
    *("-f", "image"),
)
_LOST = b"Assuming final tag is Pixel Data"  # it then takes other bytes for the pixels, and reports success
_PATIENCE = 60  # s, and as many again for each 50 million pixels


@dataclass(frozen=True)
class Conversion:
    """A run of dcm2niix that has been started."""

    files: frozenset[Path]
    options: list[str]
    folder: Path
    process: subprocess.Popen[bytes]

    def results(self, pixels: int) -> list[Path]:
        """Wait for the NIfTI files of an input that has so many pixels. They may hold only a part of it."""
        printed, _ = self.process.communicate(timeout=_PATIENCE * (1 + pixels / 5e7))
        return [] if self.process.returncode < 0 or _LOST in printed else sorted(self.folder.glob("*.nii"))


@contextmanager
def converting(files: Sequence[Path], options: list[str], *, unpack: bool = False) -> Iterator[Conversion]:
    """Start dcm2niix in a folder that only this user can enter, and that is removed whatever happens.

    With `unpack` it gets plain copies, for the encodings that only pydicom reads.
    """
    with tempfile.TemporaryDirectory(prefix="medgpu-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (_copy_unpacked if unpack else _link)(files, folder / "in")
        with subprocess.Popen(
            [dcm2niix.bin, *_OPTIONS, *options, "-o", ".", "in"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,  # the end of a pipe is seen at once, and that of a process only by polling
            stderr=subprocess.STDOUT,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        ) as process:
            try:
                yield Conversion(frozenset(files), options, folder, process)
            finally:
                process.kill()


def _link(files: Sequence[Path], folder: Path) -> None:
    """Make `folder` hold `files`, without copying them where the system has links."""
    home = files[0].parent
    is_together = len(set(map(os.path.dirname, files))) == 1
    with suppress(OSError):  # one link is quicker than a thousand
        if is_together and len(os.listdir(home)) == len(files):  # noqa: PTH208 - it makes no Path of each
            folder.symlink_to(home.absolute(), target_is_directory=True)
            return
    folder.mkdir()
    for number, file in enumerate(files):
        name = f"{folder}{os.sep}{number}.dcm"
        for place in (os.symlink, os.link):
            with suppress(OSError):
                place(file.absolute(), name)
                break
        else:
            shutil.copyfile(file, name)


def _copy_unpacked(files: Sequence[Path], folder: Path) -> None:
    folder.mkdir()
    for number, file in enumerate(files):
        dataset = pydicom.dcmread(file, force=True)
        dataset.pop("IconImageSequence", None)  # dcm2niix loses its place in a compressed thumbnail
        if dataset.file_meta.get("TransferSyntaxUID", ExplicitVRLittleEndian).is_compressed:
            dataset.decompress(generate_instance_uid=False)
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.save_as(folder / f"{number}.dcm", enforce_file_format=True)
