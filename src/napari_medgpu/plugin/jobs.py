"""Work in a background thread that can be watched and abandoned. It knows nothing of Qt."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from napari_medgpu.compute import ProgressCallback

# Each job budgets for the whole device, so jobs take turns. That includes a cancelled one that has yet to notice.
_turn = threading.Lock()

WAITING = "Waiting for an earlier run to end…"


class _Cancelled(BaseException):
    """No `Exception`, so that nothing on the way out mistakes it for a failure and carries on."""


class Job:
    """Calls `work(progress)` in a thread of its own. The owner polls it, so the thread never touches a widget."""

    def __init__(self, work: Callable[[ProgressCallback], Any]) -> None:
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
            with _turn:
                self(0, 1)
                self.started = True
                self.outcome.set_result(work(self))
        except _Cancelled:
            self.outcome.cancel()
        except BaseException as error:
            self.outcome.set_exception(error)


def cancel_all(jobs: Iterable[Job]) -> None:
    for job in jobs:
        job.cancel()
