"""A folder that a scanner writes volumes to, as a source."""

import time
from collections.abc import Sequence

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.realtime.exported import ExportedFile, label_of, number_of
from napari_medgpu.fmri.realtime.listing import PATIENCE, Listing, is_worth_a_look
from napari_medgpu.fmri.realtime.old_runs import EarlierSession, OldRuns
from napari_medgpu.fmri.realtime.sources import Arrival
from napari_medgpu.io.dicom.live import Foreign

NEXT = "next"
NEWEST = "newest"

_POLL = 0.005
_LONGEST_LEAP = 10  # volumes; a file that is further ahead is not believed until its neighbour is there
_SHORTEST_RUN = 10  # volumes; fewer may be a field map, or copies of some of the run's files
_SUSPECT, _UNFINISHED = 0.02, 0.25  # shares of a file that are zeros at its end, beyond the usual
_PERHAPS_BLANK = "its end may still be blank"


class WatchedFolder:
    """Gives each volume of one series as soon as it is whole, and holds none back for the sake of an earlier one."""

    def __init__(
        self,
        listing: Listing,
        *,
        series: str | None,
        first: int | None,
        n_volumes: int | None,
        timeout: float,
        wait: bool,
        earlier: EarlierSession,
    ) -> None:
        self.name = "the export folder"
        self.n_volumes = n_volumes
        self.ended = False
        self.notes = listing.notes
        self.series: str | None = None
        self.duplicates = 0
        self._listing = listing
        self._timeout = timeout
        self._wait = wait
        self._wanted = series
        self._earlier = earlier.series
        self._given_first = first
        self._rank = {index: place for place, index in enumerate(earlier.order)}
        self._waiting: list[ExportedFile] = []
        self._taken: set[int] = set()
        self._first = 0
        self._highest = -1
        self._blank = 0.0
        self._last_arrival = 0.0
        self._last: Volume | None = None
        listing.look(is_start=True)
        listing.identify()
        self._passed_over: set[str] = set()
        self._fresh = 0  # how many of the volumes that were taken came after the start
        self._old: OldRuns | None = None
        if wait and series in (None, NEXT):
            self._old = OldRuns(listing, earlier, timeout, n_volumes)
            self._resume_or_wait(self._old, earlier)
        elif series == NEXT:
            self._passed_over = set(listing.series) - {earlier.series}

    def _resume_or_wait(self, old: OldRuns, earlier: EarlierSession) -> None:
        if files := old.earlier_run():
            first = self._first_of(files)
            indices = {number_of(file) - first for file in files}
            unread = {index for index in indices - set(earlier.order) if 0 <= index < (self.n_volumes or index + 1)}
            if earlier.files & {file.name for file in files} and (unread or not earlier.is_saved):
                old.take_up(label_of(files[0]).series)
                return
        if old.newest_title is not None:
            self.notes.append(
                f"Series {old.newest_title} was in the folder already, so a new run is awaited. "
                f"To follow what is there, give the series {NEWEST!r}."
            )

    def resume(self, indices: Sequence[int]) -> None:
        """All the files are read again in any case."""

    def poll(self) -> Arrival | None:
        began = time.perf_counter()
        if self._wait:
            self._listing.look()
        for file in self._listing.identify():
            self._check_if_old_run_goes_on(file)
            if label_of(file).series == self.series:
                self._waiting.append(file)
            elif len(self._taken) > 1:
                file.unpacked = None
        self._choose()
        if (arrival := self._next()) is not None:
            self._last_arrival = time.perf_counter()
            return arrival
        now = time.perf_counter()
        unfinished = [file for file in (*self._listing.unknown, *self._waiting) if not file.is_noted]
        for file in unfinished:
            if file.fault and now - file.changed > PATIENCE:
                self._listing.note(file, f"is skipped unless it changes: {file.fault}.")
        quiet = now - self._last_arrival if self._taken else 0
        is_full = self._highest + 1 == self.n_volumes and (len(self._taken) == self.n_volumes or quiet > PATIENCE)
        self.ended = is_full or quiet > self._timeout if self._wait else not unfinished
        time.sleep(max(_POLL, min(now - began, 4 * _POLL)))  # a slow share is not kept busy
        return None

    def _check_if_old_run_goes_on(self, file: ExportedFile) -> None:
        """A run that began just before the start is followed from its first volume, unless the next is wanted."""
        series = label_of(file).series
        if self._old is None or not self._old.is_continued_by(file):
            return
        if self._wanted == NEXT and series != self._earlier:
            self._passed_over.add(series)
        else:
            self._old.take_up(series)

    def _successor(self, listed: dict[str, list[ExportedFile]]) -> str | None:
        """A run that began after the last file of an old one, which has been read to its end."""
        if not (own := listed.get(self.series or "")) or any(not file.fault for file in self._waiting):
            return None
        ended = max(file.written for file in own)
        title = label_of(own[0]).title
        later = [
            key
            for key, files in listed.items()
            if len(files) > 1 and label_of(files[0]).title != title and min(file.written for file in files) > ended
        ]
        return min(later, key=lambda key: label_of(listed[key][0]).echo_time, default=None)

    def _choose(self) -> None:
        """Follow the newest series of those that look most like a run. A lone volume, for one, gives way to several."""
        listed = {key: files for key, files in self._listing.series.items() if files and key not in self._passed_over}
        is_any = self._wanted in (None, NEXT, NEWEST)
        open_to = [key for key, files in listed.items() if is_any or self._wanted == label_of(files[0]).title]

        def merit(key: str) -> tuple[float, ...]:
            label = label_of(listed[key][0])
            numbers = set(map(number_of, listed[key]))
            is_long = len(numbers) >= _SHORTEST_RUN
            has_start = min(numbers) <= 1
            likeness = len(numbers) > 1, is_long and not self._wait, len(numbers) > 1 and (is_long or has_start)
            echoes = [files for files in listed.values() if label_of(files[0]).title == label.title]
            written = max(file.written for files in (echoes if label.is_dicom else [listed[key]]) for file in files)
            is_held = key == self.series and bool(self._taken)
            return key == self._earlier, *likeness, is_held, written, -label.echo_time

        if len(self._taken) < 2 and open_to and (best := max(open_to, key=merit)) != self.series:
            self._follow(best)
        may_be_over = self._old is not None and self._fresh < 2
        if may_be_over and len(self._taken) > 1 and (successor := self._successor(listed)):
            self._passed_over.add(str(self.series))
            self._follow(successor)
        if (len(self._taken) > 1 and not may_be_over) or not self._wait:
            for key in [key for key in listed if key != self.series]:
                self._passed_over.add(key)
                self._listing.note(listed[key][0], "is of another series, which is skipped.")
        if self.series and self._waiting and self._given_first is None and self._first_of(self._waiting) < self._first:
            self._follow(self.series)

    def _follow(self, series: str) -> None:
        files = self._listing.series[series]
        was_begun = bool(self._taken)
        self.series = series
        self._waiting = list(files)
        self._taken = set()
        self._highest = -1
        self._last = None
        self._first = self._first_of(files)
        self._fresh = 0
        self.name = f"series {label_of(files[0]).title}"
        how = "Starting again, with" if was_begun else "Following"
        old = sum(file.is_old for file in files)
        held = f" {old} of its files were there already." if old and self._wait else ""
        self.notes.append(f"{how} {self.name}, in which number {self._first} is at time 0.{held}")
        age = time.time() - max(file.written for file in files) / 1e9
        if held and age > self._timeout and self._wanted == NEWEST and series != self._earlier:
            self.notes.append(
                f"The newest file of {self.name} is {age:,.0f} s old. If you are waiting for another run, stop, and "
                "start again without naming a series."
            )

    def _first_of(self, files: list[ExportedFile]) -> int:
        """DICOM counts from 1, and names from 0 or 1, unless they count on from an earlier run."""
        if self._given_first is not None:
            return self._given_first
        lowest = min(map(number_of, files))
        return lowest if lowest > _LONGEST_LEAP and not label_of(files[0]).is_dicom else min(lowest, 1)

    def _next(self) -> Arrival | None:
        numbers = set(map(number_of, self._waiting))

        def turn(file: ExportedFile) -> tuple[int, int, int]:
            return self._rank.get(number_of(file) - self._first, len(self._rank)), number_of(file), file.written

        for file in sorted(self._waiting, key=turn):
            number = number_of(file)
            index = number - self._first
            is_alone = not {number - 1, number + 1} & numbers
            if self._taken and index > self._highest + _LONGEST_LEAP and is_alone and index not in self._rank:
                if not file.is_noted:
                    self._listing.note(file, "is far ahead of the others, and is skipped unless they reach it.")
                continue
            try:
                volume = self._read(file, index)
            except Foreign as error:
                self._waiting.remove(file)
                self._listing.series[label_of(file).series].remove(file)
                self._listing.note(file, f"is skipped. {error}")
                continue
            if volume is not None:
                return self._arrival(file, index, volume)
        return None

    def _arrival(self, file: ExportedFile, index: int, volume: Volume) -> Arrival:
        self._waiting.remove(file)
        newer = (other for other in self._waiting if number_of(other) > number_of(file))
        stale = file.is_old or index < self._highest or any(not (other.fault or other.is_noted) for other in newer)
        arrival = Arrival(index, volume, file.name, file.changed, stale, opens=not self._taken)
        self._taken.add(index)
        self._fresh += not file.is_old
        self._highest = max(self._highest, index)
        self._last = volume
        return arrival

    def _read(self, file: ExportedFile, index: int) -> Volume | None:
        """None while the file is unfinished."""
        if index < 0 or index >= (self.n_volumes or index + 1):
            raise Foreign(f"It comes {'before the first' if index < 0 else 'after the last'} volume.")
        if index in self._taken:
            self.duplicates += 1
            raise Foreign(f"It is a duplicate of volume {index}.")
        if file.fault == _PERHAPS_BLANK and _is_settled(file):
            file.fault = ""
        if not is_worth_a_look(file):
            return None
        try:
            blank = file.blank_share()
            volume = file.read()
        except Foreign:
            raise
        except (MedGPUError, OSError):
            file.fault = "it is unfinished or damaged"
            return None
        if file.has_changed():
            return None
        if self._last is not None:
            volume = _on_grid(volume, self._last)
        excess = blank - (self._blank if self._taken else _UNFINISHED)
        if not volume.data.any() or (self._taken and excess > _UNFINISHED):
            file.fault = "its end is blank"
        elif excess > _SUSPECT and not _is_settled(file):
            file.fault = _PERHAPS_BLANK
        elif self._last is not None and np.array_equal(volume.data, self._last.data):
            self.duplicates += 1
            raise Foreign("It is a duplicate of the volume before it.")
        else:
            self._blank = blank
            return volume
        return None


def _is_settled(file: ExportedFile) -> bool:
    return time.perf_counter() - file.changed > PATIENCE / 2


def _on_grid(volume: Volume, earlier: Volume) -> Volume:
    """A scanner that follows the head gives each volume a slightly different place, for the same voxels of it."""
    moved = np.abs(volume.affine - earlier.affine)[:3]
    voxel_mm = earlier.spacing_mm.min()
    if volume.shape == earlier.shape and moved[:, :3].max() < 0.1 * voxel_mm and moved[:, 3].max() < 3 * voxel_mm:
        return earlier.with_data(volume.data, name=volume.name, notes=())
    try:
        return earlier.with_data(volume.data_on_grid_of(earlier), name=volume.name, notes=())
    except MedGPUError:
        raise Foreign("It is not on the run's grid.") from None
