"""The runs that lie in an export folder at the start. They are passed over unless they go on, or were interrupted.

The computer's clock plays no part, since that of a scanner or a file server may differ from it. Files' times are
compared only with one another.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from napari_medgpu.fmri.realtime.exported import ExportedFile, label_of, number_of
from napari_medgpu.fmri.realtime.listing import Listing


@dataclass(frozen=True)
class EarlierSession:
    """What the output folder tells of the session that wrote to it."""

    series: str | None = None
    order: Sequence[int] = ()
    """The indices of its volumes, as they came."""
    files: frozenset[str] = frozenset()
    is_saved: bool = True
    """Whether its maps hold all the volumes in its log."""


class OldRuns:
    """Takes the listing's files out of it. `pause` is the seconds of silence that end a run."""

    def __init__(self, listing: Listing, earlier: EarlierSession, pause: float, n_volumes: int | None) -> None:
        self._listing = listing
        self._earlier = earlier
        self._pause = pause * 1e9
        self._n_volumes = n_volumes
        self._runs = {key: self._latest_run(key, files) for key, files in listing.series.items()}
        listing.set_aside()

    @property
    def newest_title(self) -> str | None:
        runs = sorted(self._runs.values(), key=lambda files: files[-1].written)
        return label_of(runs[-1][0]).title if runs else None

    def earlier_run(self) -> list[ExportedFile]:
        """The files of the run that the earlier session followed."""
        return self._runs.get(self._earlier.series or "", [])

    def take_up(self, series: str) -> None:
        """Put a run's files back into the listing, with those of its other echoes."""
        label = label_of(self._runs[series][0])
        for key, files in list(self._runs.items()):
            if key == series or (label.is_dicom and label_of(files[0]).title == label.title):
                self._listing.take_back(self._runs.pop(key))

    def is_continued_by(self, file: ExportedFile) -> bool:
        """Whether a new file belongs to an old run. Exporters also use a run's names again, or count on from them."""
        label = label_of(file)
        if not (run := self._runs.get(label.series)):
            return False
        if label.is_dicom:
            return True
        numbers = set(map(number_of, run))
        is_rewritten = label.number in numbers and label.number < max(numbers)
        is_resumed = label.series == self._earlier.series and not self._is_full(self._earlier.order)
        if is_rewritten or not (is_resumed or file.written - run[-1].written <= self._pause):
            del self._runs[label.series]
            return False
        return True

    def _is_full(self, indices: Sequence[int]) -> bool:
        return max(indices, default=-1) + 1 == self._n_volumes

    def _latest_run(self, series: str, files: list[ExportedFile]) -> list[ExportedFile]:
        """The files since the last pause, oldest first. A pause does not end a DICOM series, or an interrupted run."""
        in_time = sorted(files, key=lambda file: (file.written, number_of(file)))
        if label_of(files[0]).is_dicom:
            return in_time
        last = len(in_time) - 1
        logged = [file for file in in_time if file.name in self._earlier.files]
        if series == self._earlier.series and logged and not self._is_full(self._earlier.order):
            last = in_time.index(min(logged, key=number_of))
        while last and in_time[last].written - in_time[last - 1].written <= self._pause:
            last -= 1
        return in_time[last:]
