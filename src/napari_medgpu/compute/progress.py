"""Progress reports, which are also the points at which a job can be cancelled."""

from collections.abc import Callable
from typing import TypeAlias

ProgressCallback: TypeAlias = Callable[[int, int], object]
"""`progress(done, total)`, called in the thread that called the operator. It may raise to cancel."""


class Progress:
    """Counts a job's work and tells the user's callback, starting with `(0, total)`."""

    def __init__(self, callback: ProgressCallback | None, total: int) -> None:
        self._callback = callback
        self.total = max(1, int(total))
        self.done = 0
        self.advance(0)

    def advance(self, amount: int = 1) -> None:
        """Count `amount` more as done. With 0, only offer the chance to cancel."""
        self.done = min(self.total, self.done + int(amount))
        if self._callback is not None:
            self._callback(self.done, self.total)

    def finish(self) -> None:
        self.advance(self.total)
