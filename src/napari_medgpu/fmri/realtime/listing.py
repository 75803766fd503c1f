"""The files in an export folder, by series. It is polled, since network shares send no word of changes."""

import itertools
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.exported import ExportedFile, is_of_interest, label_of, number_of
from napari_medgpu.fmri.realtime.naming import compile_pattern
from napari_medgpu.io.dicom.live import Foreign

PATIENCE = 1.0
"""Seconds for which a file may stand unfinished without a note."""

_DEEPEST = 2  # scanners make a folder for each subject, and some one for each series
_REST = 0.1  # seconds between looks at a file that has been given up
_MOST_UNPACKED = 4
_CHECKED_IN_TURN = 8  # of the files that were set aside, in each look


class Listing:
    def __init__(self, folder: Path, pattern: str | None, ignored: Path | None) -> None:
        self.series: dict[str, list[ExportedFile]] = defaultdict(list)
        self.unknown: list[ExportedFile] = []
        """Those that do not yet say what they are."""
        self.notes: list[str] = []
        self._root = folder
        self._ignored = ignored and ignored.resolve()
        self._pattern = None if pattern is None else compile_pattern(pattern)
        self._names: dict[Path, set[str]] = {folder: set()}
        self._is_lost = False
        self._last_note = ""
        self._aside: dict[str, deque[ExportedFile]] = {}
        """By series, in the order of their numbers."""
        self._in_turn: deque[ExportedFile] = deque()

    def look(self, *, is_start: bool = False) -> None:
        for path in self._new_files():
            if self._pattern is None or self._pattern.fullmatch(path.name):
                self.unknown.append(ExportedFile(path, self._root, is_old=is_start))
        for file in self._rewritten():
            self.unknown.append(ExportedFile(file.path, self._root, is_old=False))

    def set_aside(self) -> None:
        """Forget the files so far. One that is overwritten counts as new."""
        self._aside = {key: deque(sorted(files, key=number_of)) for key, files in self.series.items()}
        self._in_turn = deque(file for files in self._aside.values() for file in files)
        self.series.clear()

    def take_back(self, files: list[ExportedFile]) -> None:
        """Undo `set_aside` for some files of one series."""
        series = label_of(files[0]).series
        wanted = set(files) & set(self._aside[series])
        self.series[series] += [file for file in files if file in wanted]
        self._aside[series] = deque(file for file in self._aside[series] if file not in wanted)
        self._in_turn = deque(file for file in self._in_turn if file not in wanted)

    def _rewritten(self) -> Iterator[ExportedFile]:
        """Checking all files would take too long. The next of each series is the likeliest, and the rest take turns."""
        self._in_turn.rotate(-_CHECKED_IN_TURN)
        suspects = [files[0] for files in self._aside.values() if files]
        for file in dict.fromkeys([*suspects, *itertools.islice(self._in_turn, _CHECKED_IN_TURN)]):
            if file.is_rewritten():
                self._aside[label_of(file).series].remove(file)
                self._in_turn.remove(file)
                yield file

    def identify(self) -> list[ExportedFile]:
        """Return the files that have just got their label."""
        unknown = self.unknown
        self.unknown = []
        known = list[ExportedFile]()
        for file in unknown:
            try:
                if is_worth_a_look(file):
                    file.label = file.identify(self._pattern)
            except Foreign as error:
                self.note(file, f"is skipped. {error}")
                continue
            except (MedGPUError, OSError):
                file.fault = "it is unfinished or damaged"
            if file.label is None:
                self.unknown.append(file)
                continue
            if len(known) >= _MOST_UNPACKED:
                file.unpacked = None
            self.series[file.label.series].append(file)
            known.append(file)
        return known

    def note(self, file: ExportedFile, text: str) -> None:
        file.is_noted = True
        file.unpacked = None
        if (note := f"{file.name} {text}") != self._last_note:  # an anatomy may have hundreds of files
            self.notes.append(note)
        self._last_note = note

    def _new_files(self) -> Iterator[Path]:
        folders = list(self._names)
        for folder in folders:
            try:
                names = set(os.listdir(folder))  # noqa: PTH208 - a Path for each file would take most of the time
            except OSError as error:
                if folder == self._root and not self._is_lost:
                    self.notes.append(f"The export folder cannot be read ({error.strerror}). It is tried again.")
                self._is_lost |= folder == self._root
                continue
            self._is_lost &= folder != self._root
            fresh = names - self._names[folder]
            self._names[folder] |= fresh  # a share that drops out may show an empty folder for a while
            for path in (folder / name for name in sorted(fresh) if is_of_interest(name)):
                if not os.path.isdir(path):  # noqa: PTH112 - unlike Path.is_dir, it never raises
                    yield path
                elif len(path.relative_to(self._root).parts) <= _DEEPEST and path.resolve() != self._ignored:
                    self._names[path] = set()
                    folders.append(path)


def is_worth_a_look(file: ExportedFile) -> bool:
    """Whether it has changed since it was last found wanting."""
    if file.is_noted and time.perf_counter() - file.looked < _REST:
        return False
    file.has_changed()
    return not file.fault
