"""Whose turn it is on the device. Each job budgets for most of its memory, so the jobs of a process take turns."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

_POLL_SECONDS = 0.1

_changed = threading.Condition()
_queues: dict[str, deque[int]] = {"job": deque(), "frame": deque()}


@contextmanager
def turn(size: Literal["job", "frame"] = "job", waiting: Callable[[], object] | None = None) -> Iterator[None]:
    """Wait for those who asked earlier. `waiting` is called meanwhile, and may raise to give up.

    A frame of a lazy array waits only for other frames, since a job or the window may be waiting for it.
    """
    queue = _queues[size]
    thread = threading.get_ident()
    with _changed:
        is_nested = thread in queue
        if not is_nested:
            queue.append(thread)
    try:
        while True:
            with _changed:
                if _changed.wait_for(lambda: queue[0] == thread, _POLL_SECONDS):
                    break
            if waiting is not None:
                waiting()
        yield
    finally:
        if not is_nested:
            with _changed:
                queue.remove(thread)
                _changed.notify_all()
