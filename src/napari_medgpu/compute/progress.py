"""Progress reports, which are also the points at which a job can be cancelled."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeAlias, TypeVar

ProgressCallback: TypeAlias = Callable[[int, int], object]
"""`progress(done, total)`, called in the thread that called the operator. It may raise to cancel."""
Output = TypeVar("Output")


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


def cancellable(work: Callable[[], Output], progress: Progress) -> Output:
    """Wait for work that cannot report progress, such as compiling. If cancelled, it ends in the background."""
    pool = ThreadPoolExecutor(1, "medgpu")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    while not wait([future], timeout=0.1).done:
        progress.advance(0)
    return future.result()
