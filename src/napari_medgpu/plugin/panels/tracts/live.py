"""Tracking again whenever the inputs change: a few streamlines while they keep changing, and all when they rest."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from qtpy.QtWidgets import QWidget

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.layers.streamlines import Drawn
from napari_medgpu.plugin.widgets.jobs import Job, Jobs
from napari_medgpu.plugin.widgets.latest import explained
from napari_medgpu.tracts import Tracker
from napari_medgpu.tracts.options import TRACKS

_POLL_MS = 15
_GLIMPSE_LINES = 500
_GLIMPSE_SEEDS = 1000


class Owner(Protocol):
    def live_inputs(self) -> tuple[Hashable, Hashable] | None:
        """What tells the source and the other inputs from earlier ones, or None while nothing is to be tracked."""

    def live_arguments(self) -> dict[str, Any]: ...

    def live_started(self) -> None: ...

    def live_tracked(self, result: Result, drawn: Drawn, *, is_whole: bool) -> None: ...

    def live_failed(self, message: str) -> None: ...


@dataclass(frozen=True)
class _Attempt:
    job: Job
    is_whole: bool


class Live:
    """A glimpse is never cancelled, so that the bundle keeps up with a drag. Its lines are the first of the whole."""

    def __init__(self, owner: Owner, widget: QWidget) -> None:
        self._owner = owner
        self._jobs = Jobs(widget, self._poll, _POLL_MS)
        self._inputs: tuple[Hashable, Hashable] | None = None
        self._is_touched = False
        self._is_stale = False
        self._attempt: _Attempt | None = None
        self._trackers: dict[Hashable, Tracker] = {}

    @property
    def busy(self) -> bool:
        return self._is_touched or self._attempt is not None

    def touch(self) -> None:
        """The inputs may have changed."""
        self._is_touched = True
        if not self._jobs.isActive():
            self._jobs.start()

    def stop(self) -> None:
        """Give up what runs, and the source on the device. Tracking begins again at the next change."""
        self._jobs.cancel()
        self._attempt = None
        self._is_stale = False
        self._trackers = {}

    def _poll(self) -> None:
        try:
            self._advance()
        except Exception as error:
            self._jobs.cancel()
            self._attempt = None
            self._is_stale = False
            self._owner.live_failed(explained(error))
        if not self.busy:
            self._jobs.stop()

    def _advance(self) -> None:
        if self._is_touched:
            self._is_touched = False
            self._notice_changes()
        attempt = self._attempt
        if attempt is not None and attempt.job.outcome.done():
            self._attempt = None
            found = None if self._is_stale and attempt.job.outcome.exception() else attempt.job.outcome.result()
            if not attempt.is_whole and not self._is_stale:
                self._start(is_whole=True)
            if found is not None:
                self._owner.live_tracked(*found, is_whole=attempt.is_whole)
        if self._is_stale and self._attempt is None:
            self._start(is_whole=False)

    def _notice_changes(self) -> None:
        before = self._inputs
        self._inputs = None
        try:
            self._inputs = self._owner.live_inputs()
        except MedGPUError:
            if before is not None:
                raise
        if self._inputs == before:
            return
        self._is_stale = self._inputs is not None
        if self._attempt is not None and (self._attempt.is_whole or not self._is_stale):
            self._attempt.job.cancel()
            self._attempt = None

    def _start(self, *, is_whole: bool) -> None:
        assert self._inputs is not None
        self._is_stale = False
        self._owner.live_started()
        arguments = self._owner.live_arguments()
        if not is_whole:
            arguments["select"] = min(arguments["select"] or _GLIMPSE_LINES, _GLIMPSE_LINES)
            arguments["count"] = min(arguments["count"], _GLIMPSE_SEEDS)
        self._attempt = _Attempt(self._jobs.launch(_work(self._trackers, self._inputs[0], arguments)), is_whole)


def _work(
    trackers: dict[Hashable, Tracker], source_key: Hashable, arguments: Mapping[str, Any]
) -> Callable[[ProgressCallback], tuple[Result, Drawn]]:
    """`trackers` keeps the last source on its device."""
    options = dict(arguments)
    source = options.pop("source")
    making = {name: options.pop(name) for name in ("method", "device")}
    key = source_key, *making.values()

    def work(progress: ProgressCallback) -> tuple[Result, Drawn]:
        if key not in trackers:
            trackers.clear()
            trackers[key] = Tracker(source, **making)
        result = trackers[key].track(**options, progress=progress)
        return result, Drawn.of(result.outputs[TRACKS])

    return work
