"""The loop of a live session: from a source, through the analysis, to the feedback and the disk."""

import hashlib
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu.compute import ProgressCallback, to_host
from napari_medgpu.core.result import Result
from napari_medgpu.core.types import Image
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters import resample
from napari_medgpu.filters.head_size import HUMAN_RADIUS_MM, motion_limit_for
from napari_medgpu.fmri.preprocessing.history import missing_fwhm
from napari_medgpu.fmri.realtime.folder import WatchedFolder
from napari_medgpu.fmri.realtime.journal import LOG_FORMAT, Journal
from napari_medgpu.fmri.realtime.listing import Listing
from napari_medgpu.fmri.realtime.old_runs import EarlierSession
from napari_medgpu.fmri.realtime.session import RealTimeSession, warm_up
from napari_medgpu.fmri.realtime.sources import Arrival, Replay, Source
from napari_medgpu.fmri.subject.runs import as_runs, timings_of
from napari_medgpu.io import as_volume
from napari_medgpu.io.tables.text import as_path

_PAUSE = 0.25  # seconds; saving between volumes that come faster would hold up their feedback
_SAVE_EVERY = 2.0  # seconds, while volumes come without a pause
_SAME_START = 0.02  # of a TR; the slice times of one protocol vary a little
_MOST_NOTES = 200  # in a result; the log has them all


class Runner:
    """Takes `follow_scan`'s arguments. Those that it does not name are the session's."""

    def __init__(
        self,
        source: Image,
        *,
        output: str | os.PathLike[str] | None,
        reference: Image | None,
        motion_limit: float | None,
        series: str | int | None,
        pattern: str | None,
        first: int | None,
        timeout: float,
        wait: bool,
        speed: float,
        callback: Callable[[dict[str, Any]], object] | None,
        stop: threading.Event | None,
        device: str,
        progress: ProgressCallback | None,
        **options: Any,
    ) -> None:
        self.session: RealTimeSession | None = None
        self.when_idle: Callable[[], object] = lambda: None
        """Called after a volume's feedback, if no other is waiting."""
        self.when_opened: Callable[[list[dict[str, Any]]], object] = lambda lines: None
        """Called at a run's first volume, with the lines that an earlier session has logged for it."""
        self.latest: Volume | None = None
        self._given = source
        self._output = None if output is None else as_path(output)
        self._given_limit = motion_limit
        self._speed = speed
        self._wait = wait
        self._pattern = pattern
        series = None if series is None else str(series)
        self._watching: dict[str, Any] = {"series": series, "first": first, "timeout": timeout}
        self._callback = callback
        self._stop = stop or threading.Event()
        self._progress = progress
        self._device = device
        self._options = options
        self._reference = None if reference is None else as_volume(reference, "reference")
        for name in ("mask", "region"):
            is_auto = name == "mask" and isinstance(options[name], str) and options[name] == "auto"
            if options[name] is not None and not is_auto:
                options[name] = as_volume(options[name], name)
        self._journal: Journal | None = None
        self._logged: set[int] = set()
        self._notes: list[str] = []
        self._unsent: list[str] = []
        self._start = 0.0
        self._refusal: MedGPUError | None = None
        self._count = 0
        self._is_adding = False

    @property
    def name(self) -> str:
        return self._source.name

    @property
    def motion_limit(self) -> float:
        assert self.session is not None
        return self._given_limit or motion_limit_for(self.session.head_radius)

    def run(self) -> Result:
        with ExitStack() as cleanup:
            if self._output is not None:
                self._journal = Journal(self._output)
                cleanup.callback(self._close_journal)
            self._source = source = self._open_source()
            if self._journal is not None:
                self._journal.check_folder()
            cleanup.callback(self._close_session)
            self._prepare()
            self._loop(source)
            if not self._count:
                raise self._refusal or MedGPUError(" ".join([f"No volume came from {source.name}.", *self._notes[-3:]]))
            self.when_idle()
            if self._journal is not None and source.ended and self._is_replay:
                self._journal.finish_run()
            return self._result()

    def _open_source(self) -> Source:
        n_volumes = self._options["n_volumes"]
        journal = self._journal
        if isinstance(self._given, str | os.PathLike) and os.path.isdir(folder := as_path(self._given)):  # noqa: PTH112
            if self._output is not None and self._output.resolve() == folder.resolve():
                raise MedGPUError(f"{folder} is both watched and written to. Choose another folder for the output.")
            return WatchedFolder(
                Listing(folder, self._pattern, self._output),
                **self._watching,
                n_volumes=n_volumes,
                wait=self._wait,
                earlier=journal.earlier_session() if journal else EarlierSession(),
            )
        given = self._watching | {"pattern": self._pattern}
        if unused := [name for name in ("series", "pattern", "first") if given[name] is not None]:
            raise MedGPUError(f"The option {unused[0]} is for a watched folder. Leave it out of a replay.")
        run = as_volume(self._given, "run")
        self._allow_for_history(run)
        return Replay(run, self._options["tr"], self._speed if self._wait else None, n_volumes)

    def _allow_for_history(self, run: Volume) -> None:
        """A run that is replayed may have been processed."""
        options = self._options
        if options["fwhm"] is None and run.known.steps("smoothed"):
            options["fwhm"] = missing_fwhm(run)
        is_tested = options["events"] is not None and options["noise_model"] == "ar"
        if is_tested and (filtered := run.known.steps("band-passed", "cleaned", "denoised")):
            raise MedGPUError(
                f"{run.name} has been {filtered[0].action}, so the live map's threshold would not hold. "
                "Replay the raw run, or give the noise model 'ols' for a map that is only a guide."
            )

    def _prepare(self) -> None:
        """Do before the scan all that can be done, and above all find what is wrong with the options."""
        self._say("Getting ready…")
        options = self._options
        reference = self._reference
        if isinstance(self._source, Replay):
            self._open_session(self._source.frame(0))
        elif reference is not None and (options["tr"] or reference.tr):
            self._open_session(reference)
        else:
            warm_up(self._device)
            self._check_on_a_stand_in()
            if options["train_runs"] is not None:
                self._note("Without a reference and a TR, the classifier is trained only when the first volume comes.")
        self._say(f"Waiting for volumes in {self._source.name}…" if self._wait and not self._is_replay else "")

    def _check_on_a_stand_in(self) -> None:
        """Try the options, as far as they depend neither on the scan's grid nor on a TR that is still to come."""
        options: dict[str, Any] = self._options | {"mask": None, "motion": False}
        runs = options["train_runs"]
        scan = Volume(np.random.default_rng(0).uniform(1, 2, (8, 8, 8))) if runs is None else as_runs(runs)[0]
        if options["region"] is not None:
            options["region"] = np.ones(scan.grid_shape)
        if options["tr"] is None:
            options["tr"] = scan.tr or 1.0
            if options["n_volumes"] is not None:  # for how long they last is not known
                options |= {"n_volumes": None, "drift": "cubic" if options["drift"] == "cosine" else options["drift"]}
            if runs is not None and scan.tr is None:
                options |= dict.fromkeys(("classify", "train_seconds", "train_runs", "train_events"))
        RealTimeSession(scan, **options, device=self._device).close()

    @property
    def _is_replay(self) -> bool:
        return isinstance(self._source, Replay)

    def _open_session(self, first: Volume) -> None:
        """One that was made ahead is kept, unless the scan's timing turns out to be another."""
        reference = self._reference or first
        tr = self._options["tr"] or first.tr
        if not (tr := tr or reference.tr):
            raise MedGPUError(f"The TR is not in {first.name}. Give it in seconds, as tr or --tr, and start again.")
        if first.slice_times or first.start_time is not None:
            reference = replace(reference, slice_times=first.slice_times, start_time=first.start_time)
        reference = replace(reference, tr=tr, known=first.known)  # a reference may be of another run
        start = timings_of([reference], tr, [])[0].start
        if self.session is not None and not self._count:
            if math.isclose(tr, self.session.tr) and abs(start - self._start) < _SAME_START * tr:
                return
            if self._reference is not None:
                self._note("The scan's TR or slice times are not the reference's, so the session is prepared again.")
        self._close_session()
        self.session = None
        self._count = 0
        self._start = start
        if self._reference is None:
            reference = replace(reference, name=self._source.name)
        options = dict(self._options)
        planned = self._source.length if isinstance(self._source, Replay) else self._source.n_volumes
        options.update(tr=tr, n_volumes=planned, region=self._region_on(reference))
        self.session = RealTimeSession(reference, **options, device=self._device, progress=self._progress)

    def _region_on(self, scan: Volume) -> Volume | None:
        """People paint on the anatomy too."""
        if (region := self._options["region"]) is not None and region.placed and scan.placed:
            try:
                region.data_on_grid_of(scan)
            except MedGPUError:
                self._note(
                    f"The region {region.name} is on another grid, and is resampled by its place in the scanner."
                )
                return resample(region, scan, interpolation="nearest", device="cpu")
        return region

    def _loop(self, source: Source) -> None:
        is_saved = is_shown = True
        saved_at = time.perf_counter()
        taken_at = -math.inf
        gap = math.inf
        while not source.ended and not self._stop.is_set():
            arrival = source.poll()
            for notes in (source.notes, self._journal.notes if self._journal else []):
                while notes:
                    self._note(notes.pop(0))
                    is_saved = False
            if arrival is not None:
                self._take(arrival)
                is_saved = is_shown = False
                gap = time.perf_counter() - taken_at
                taken_at = time.perf_counter()
            now = time.perf_counter()
            is_overdue = now - saved_at > _SAVE_EVERY
            is_calm = arrival is None and max(gap, now - taken_at) > _PAUSE
            if self._count and not is_shown and (arrival is None or is_overdue):
                self.when_idle()
                is_shown = True
            if self._count and not is_saved and (is_calm or is_overdue):
                if self._journal is not None and (is_calm or not self._logged):
                    self._journal.save(self._result())
                is_saved = True
                saved_at = now
            if self._progress is not None:
                self._progress(self._count, source.n_volumes or 0)

    def _take(self, arrival: Arrival) -> None:
        if self._refusal is not None and not arrival.opens:  # it was no stray volume, but the run itself
            raise self._refusal
        self._refusal = None
        try:
            if arrival.opens:
                self._open_run(arrival)
            assert self.session is not None
            self._is_adding = True
            values = self.session.add(arrival.volume, arrival.index)
        except MedGPUError as error:
            self._is_adding = False
            self._refusal = error if arrival.opens else None
            self._note(f"{arrival.file or f'Volume {arrival.index}'} is skipped: {error}")
            return
        self._is_adding = False
        self.latest = arrival.volume
        self._count += 1
        if arrival.index in self._logged:
            self._logged.remove(arrival.index)
            return
        notes = self._unsent
        self._unsent = []
        seconds = time.perf_counter() - arrival.seen
        line = {
            "format": LOG_FORMAT,
            **values,
            "notes": [*notes, *values["notes"]],
            "motion_alert": values["status"] == "unaligned"
            or (values["framewise_displacement"] or 0) > self.motion_limit,
            "motion_limit": self.motion_limit,
            "stale": arrival.stale or seconds > self.session.tr,
            "file": arrival.file,
            "latency_ms": round(1000 * seconds, 3),
            "sent": time.time(),
        }
        try:
            if self._callback is not None:
                self._callback(line)
        finally:
            if self._journal is not None:
                self._journal.write(line)
        for text in values["notes"]:
            self._say(text)

    def _open_run(self, arrival: Arrival) -> None:
        self._open_session(arrival.volume)
        if self._reference is not None:  # before an earlier session's files are moved for it
            arrival.volume.data_on_grid_of(self._reference)
        for text in arrival.volume.notes:
            self._note(text)
        if self._journal is None:
            self.when_opened([])
            return
        settings = [self._options_of_log(), self._reference, self.motion_limit, self._watching["first"]]
        identity = {"series": self._source.series, "first_volume": _digest([arrival.index, arrival.volume])}
        lines = self._journal.open_run({"format": LOG_FORMAT, **identity, "settings": _digest(settings)})
        self._logged = {line["index"] for line in lines}
        self._source.resume(sorted(self._logged))
        self.when_opened(lines)
        if lines:
            self._note(f"Catching up on the {len(lines)} volumes in the log, which are not sent again.")

    def _options_of_log(self) -> dict[str, Any]:
        """The options that decide the log's values, as they are in effect. The maps are made anew in any case."""
        assert self.session is not None
        options = self._options | {"fwhm": self.session.fwhm, "head_radius": self.session.head_radius}
        del options["noise_model"]
        if options["head_radius"] == HUMAN_RADIUS_MM:
            del options["head_radius"]
        return options

    def _result(self) -> Result:
        assert self.session is not None
        result = self.session.result()
        summary = {**result.summary, "duplicates": self._source.duplicates}
        return replace(result, source=self._source.name, summary=summary, warnings=(*self._notes, *result.warnings))

    def _close_session(self) -> None:
        if self.session is not None:
            self.session.close()

    def _close_journal(self) -> None:
        """What is on disk stays if the session was cut off within a volume, or before it had caught up."""
        assert self._journal is not None
        is_sound = self._count and not self._is_adding and (not self._logged or self._source.ended)
        self._journal.close(self._result() if is_sound else None)

    def _note(self, text: str) -> None:
        self._unsent.append(text)
        if len(self._notes) < _MOST_NOTES:
            self._notes.append(text)
        self._say(text)

    def _say(self, text: str) -> None:
        getattr(self._progress, "note", lambda _: None)(text)


def _digest(value: Any) -> str:
    """Of an option's content, wherever that is kept."""
    content: Any = repr(value)
    if isinstance(value, Mapping):
        content = _digest(list(value.items()))
    elif isinstance(value, list | tuple):
        content = " ".join(map(_digest, value))
    elif isinstance(value, str | os.PathLike) and os.path.isfile(path := as_path(value)):  # noqa: PTH113
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    elif hasattr(value, "to_csv"):
        content = value.to_csv()
    elif hasattr(value, "shape"):
        content = hashlib.sha256(np.ascontiguousarray(to_host(as_volume(value).data), np.float32).data).hexdigest()
    elif isinstance(value, int) and not isinstance(value, bool):
        content = repr(float(value))
    return hashlib.sha256(content.encode(errors="replace")).hexdigest()[:16]
