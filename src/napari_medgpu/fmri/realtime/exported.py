"""One file in an export folder: which volume it is, and whether all of it has been written.

Folders, and DICOM files, are often named after the patient, so nothing here gives their names away.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.naming import series_and_number
from napari_medgpu.io import load
from napari_medgpu.io.dicom.live import Foreign, read_exported
from napari_medgpu.io.dicom.signature import is_dicom_file
from napari_medgpu.io.formats.headers import LONGEST_TR
from napari_medgpu.io.metadata.sidecars import sidecar_fields, with_sidecar
from napari_medgpu.io.names import beside, files_of, image_suffix, stem

_PASSING = (".part", ".partial", ".filepart", ".tmp", ".temp", ".crdownload", "~")
_COMPANIONS = (".json", ".mat", ".img", ".img.gz")
_NIFTI = (".nii", ".nii.gz", ".hdr", ".hdr.gz")
_SECONDS = {"sec": 1.0, "unknown": 1.0, "msec": 1e-3, "usec": 1e-6}
_LARGEST_BYTES = 1 << 29


@dataclass(frozen=True)
class Label:
    series: str
    """The same for all the files of a run, and for no other."""
    title: str
    """What the user knows the series by."""
    number: int
    is_dicom: bool = False
    echo_time: float = 0.0


def is_of_interest(name: str) -> bool:
    """Sidecars and the voxels of a pair are read with their header. A file with a passing name will be renamed."""
    return not name.startswith(".") and not name.lower().endswith(_PASSING + _COMPANIONS)


class ExportedFile:
    def __init__(self, path: Path, root: Path, *, is_old: bool) -> None:
        self.path = path
        self._root = root
        self.is_old = is_old
        self.label: Label | None = None
        self.fault = ""
        """Why it could not be used as it was when last looked at."""
        self.is_noted = False
        self.written = 0
        self.changed = self.looked = time.perf_counter()
        self.unpacked: Volume | None = None
        """What was read along with a DICOM file's label."""
        self._state: object = None

    @property
    def name(self) -> str:
        if self.label is not None and self.label.is_dicom:
            return f"Image {self.label.number} of series {self.label.title}"
        is_plain = image_suffix(self.path) in _NIFTI or re.fullmatch(
            r"\.(?!dcm|ima)[a-z]{2,4}", self.path.suffix.lower()
        )
        return self.path.name if is_plain and not is_dicom_file(self.path) else "A file"

    def is_rewritten(self) -> bool:
        """Whether there is another file under its name than when it was last looked at."""
        return self._sizes_and_times() not in ([], self._state)

    def _sizes_and_times(self) -> list[tuple[int, int]]:
        try:
            found = [file.stat() for file in sorted(files_of(self.path))]
        except OSError:
            return []
        return [(item.st_size, item.st_mtime_ns) for item in found]

    def has_changed(self) -> bool:
        self.looked = time.perf_counter()
        state = self._sizes_and_times()
        if state == self._state:
            return False
        self.is_old &= self._state is None
        self._state = state
        self.changed = self.looked
        self.fault = ""
        self.is_noted = False
        self.unpacked = None
        self.written = max((written for _, written in state), default=0)
        return True

    def identify(self, pattern: re.Pattern[str] | None) -> Label:
        """Raises `Foreign` if no waiting will make it a volume, and any other error if it may be unfinished."""
        if image_suffix(self.path) not in _NIFTI:
            return self._read_dicom()[0]
        if pattern is not None and pattern.groups and (match := pattern.fullmatch(self.path.name)):
            named: tuple[str, int] | None = "#", int(match[1])
        else:
            named = series_and_number(stem(self.path))
        if named is None:
            raise Foreign("Its name has no number.")
        return Label(_key(self.path.parent.relative_to(self._root).as_posix(), named[0]), *named)

    def read(self) -> Volume:
        """With the run's timing, and no tie to the file."""
        if image_suffix(self.path) not in _NIFTI:
            volume = self.unpacked or self._read_dicom()[1]
            self.unpacked = None
            return volume
        self._check_size()
        volume = load(self.path)
        if volume.n_frames > 1:
            raise Foreign("It holds several volumes.")
        return _timed(volume.with_data(np.array(volume.data).reshape((1, *volume.grid_shape)[-3:])), self.path)

    def blank_share(self) -> float:
        """How much of the file is zeros at its end. On a network share, a file may get its size before its content."""
        self._check_size()
        content = max(files_of(self.path), key=os.path.getsize, default=self.path).read_bytes()
        return 1 - len(content.rstrip(b"\0")) / max(len(content), 1)

    def _check_size(self) -> None:
        if any(file.stat().st_size > _LARGEST_BYTES for file in files_of(self.path)):
            raise Foreign("It is too large for one volume.")

    def _read_dicom(self) -> tuple[Label, Volume]:
        if not self.path.is_file():
            raise Foreign("It is gone, or is no ordinary file.")
        self._check_size()
        found = read_exported(self.path)
        echo_time, component = found.kind
        number = found.instance or found.acquisition
        if component or not number:
            raise Foreign(f"It is a {component} image." if component else "The DICOM file has no number.")
        # With several echoes, each has an instance of its own. Some scanners leave the acquisition at 1 throughout.
        if found.acquisition and 1 < found.acquisition < number:
            number = found.acquisition
        series = _key(found.series, found.series_number, echo_time)
        self.unpacked = None if self.is_old else found.volume
        return Label(series, str(found.series_number), number, True, echo_time or 0), found.volume


def label_of(file: ExportedFile) -> Label:
    assert file.label is not None
    return file.label


def number_of(file: ExportedFile) -> int:
    return label_of(file).number


def _key(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def _timed(volume: Volume, path: Path) -> Volume:
    """A single volume has no TR of its own, but its header or sidecar often has the run's."""
    step = volume.header.frame_step
    seconds = float(f"{step * _SECONDS.get(volume.header.frame_unit, 0):.7g}")
    tr = seconds if step != 1 and 0 < seconds <= LONGEST_TR else None  # 1 is what writers leave when they know nothing
    if not beside(path, ".json").exists():
        with suppress(MedGPUError):
            if sidecar_fields(path.with_name("bold.json")):
                path = path.with_name("bold.nii")
    timed = with_sidecar(replace(volume, data=volume.data[None], tr=tr), path)
    return replace(timed, data=volume.data, notes=tuple(dict.fromkeys(timed.notes)))
