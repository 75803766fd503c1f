"""Work in a background thread that can be watched and abandoned."""

import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

from qtpy.QtCore import QTimer
from qtpy.QtWidgets import QWidget

from napari_medgpu.compute import ProgressCallback, turn
from napari_medgpu.plugin.layers.pacing import is_paced
from napari_medgpu.plugin.widgets.controls import when_destroyed

WAITING = "Waiting for an earlier run to end…"

_all_jobs: weakref.WeakSet["Job"] = weakref.WeakSet()


class _Cancelled(BaseException):
    """No `Exception`, so that nothing on the way out mistakes it for a failure and carries on."""


class Job:
    """Calls `work(progress)` in a thread of its own. The owner polls it, so the thread never touches a widget.

    One that `gives_way` takes no place in the queue of jobs, and is cancelled by the next job that is made.
    """

    def __init__(self, work: Callable[[ProgressCallback], Any], *, gives_way: bool = False) -> None:
        _cancel_all(job for job in _all_jobs if job.gives_way)
        _all_jobs.add(self)
        self.gives_way: bool = gives_way
        self.outcome: Future[Any] = Future()
        self.started = False
        self.fraction = 0.0
        self.remark = ""
        """What the work says that it is doing while it cannot count, such as compiling."""
        self._cancelled = False
        self._thread = threading.Thread(target=self._run, args=(work,), name="medgpu job")
        self._thread.start()

    def cancel(self) -> None:
        """Returns at once. The work ends at its next report of progress."""
        self._cancelled = True

    def note(self, text: str) -> None:
        self.remark = text

    def __call__(self, done: int, total: int) -> None:
        """The job is the work's `progress`."""
        if self._cancelled or not threading.main_thread().is_alive():  # Python waits for this thread when it exits
            raise _Cancelled
        self.fraction = done / max(total, 1)

    def _run(self, work: Callable[[ProgressCallback], Any]) -> None:
        try:
            with nullcontext() if self.gives_way else turn(waiting=lambda: self(0, 1)):
                self(0, 1)
                self.started = True
                self.outcome.set_result(work(self))
        except _Cancelled:
            self.outcome.cancel()
        except BaseException as error:
            self.outcome.set_exception(error)


class Jobs(QTimer):
    """A widget's jobs, which end with it. Once started, this timer calls `poll`."""

    def __init__(self, owner: QWidget, poll: Callable[[], None], interval_ms: int = 50) -> None:
        super().__init__(owner)
        self.setInterval(interval_ms)
        self.timeout.connect(self._tick)
        self._poll = weakref.WeakMethod(poll)
        self._jobs = weakref.WeakSet[Job]()
        when_destroyed(owner, _cancel_all, self._jobs)

    def launch(self, work: Callable[[ProgressCallback], Any], *, gives_way: bool = False) -> Job:
        self._jobs.add(job := Job(work, gives_way=gives_way))
        self.start()
        return job

    def cancel(self) -> None:
        _cancel_all(self._jobs)

    def _tick(self) -> None:
        if not is_paced() and (poll := self._poll()) is not None:
            poll()


def any_job_runs() -> bool:
    return any(not job.outcome.done() for job in _all_jobs)


def _cancel_all(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.cancel()
