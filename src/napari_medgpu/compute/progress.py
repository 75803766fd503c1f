"""Progress reports, which are also the points at which a job can be cancelled."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeAlias, TypeVar

from napari_medgpu.compute.threads import in_background

ProgressCallback: TypeAlias = Callable[[int, int], object]
"""`progress(done, total)`, called in the thread that called the operator. It may raise to cancel."""
Output = TypeVar("Output")

_awaited = threading.local()


class Progress:
    """Counts a job's work and tells the user's callback, starting with `(0, total)`."""

    def __init__(self, callback: ProgressCallback | None, total: int) -> None:
        self._callback = callback
        self._note = ""
        self.total = max(1, int(total))
        self.done = 0
        self.advance(0)

    def advance(self, amount: int = 1) -> None:
        """Count `amount` more as done. With 0, only offer the chance to cancel."""
        self.done = min(self.total, self.done + int(amount))
        if amount:
            self.note("")
        if self._callback is not None:
            self._callback(self.done, self.total)

    def note(self, text: str) -> None:
        """Say why the count stands still, until it moves. Panels and commands have a `note`; scripts get a log line."""
        if text == self._note:
            return
        self._note = text
        if show := getattr(self._callback, "note", None):
            show(text)
        elif text:
            logging.getLogger("napari_medgpu").warning(text)

    def finish(self) -> None:
        self.advance(self.total)


def cancellable(work: Callable[[], Output], progress: Progress) -> Output:
    """Wait for work that cannot report progress, such as compiling. If cancelled, it ends in the background."""
    notes: list[str] = []

    def awaited() -> Output:
        _awaited.notes = notes
        return work()

    future = in_background(awaited)
    while True:
        is_done = bool(wait([future], timeout=0.1).done)
        if notes:
            progress.note(notes[-1])
        if is_done:
            return future.result()
        progress.advance(0)


def announce(text: str) -> None:
    """From within `cancellable` work, tell the user what the wait is for."""
    getattr(_awaited, "notes", []).append(text)
