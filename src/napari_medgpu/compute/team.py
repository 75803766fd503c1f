"""Threads that all run one function at a time.

An executor's futures are too slow for this: an iterative job makes thousands of calls of about a millisecond.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

MEMBER = "medgpu part"
"""The name of the threads."""

_MOST_IDLE = 2


class Team:
    """A thread counts itself as at work before it begins, so no interruption of the caller can upset the count."""

    def __init__(self) -> None:
        self._size = 0
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._at_work: set[int] = set()
        self._pauses: SimpleQueue[None] = SimpleQueue()

    def start(self, work: Callable[[], None], threads: int) -> None:
        """`work` must not raise. A thread may begin it late, even after `join`, and must then find nothing to do."""
        while self._size < threads:
            threading.Thread(target=self._serve, name=MEMBER, daemon=True).start()
            self._size += 1
        self._pauses = SimpleQueue()
        for _ in range(threads):
            self._tasks.put(work)

    def wait(self, seconds: float | None = None) -> None:
        """Until the last thread at work has stopped, or for so long."""
        with suppress(Empty):
            self._pauses.get(timeout=seconds)

    def join(self) -> None:
        while self._at_work:
            self.wait()

    def dismiss(self) -> None:
        for _ in range(self._size):
            self._tasks.put(None)

    def _serve(self) -> None:
        own = threading.get_ident()
        while (work := self._tasks.get()) is not None:
            self._at_work.add(own)
            work()
            del work  # it holds the job's arrays
            self._at_work.remove(own)
            if not self._at_work:
                self._pauses.put(None)


# Starting threads takes as long as a small step, so teams are kept. A forked process has none of its parent's threads.
_idle: dict[int, list[Team]] = {}


@contextmanager
def hired() -> Iterator[Team]:
    """A team that nothing else uses meanwhile."""
    idle = _idle.setdefault(os.getpid(), [])
    try:
        team = idle.pop()
    except IndexError:
        team = Team()
    try:
        yield team
    finally:
        if len(idle) < _MOST_IDLE:
            idle.append(team)
        else:
            team.dismiss()
