"""BLAS gets one thread, since jobs run in threads of our own.

Its idle threads also spin for a tenth of a second after each call, which slows ours threefold.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_users: list[Any] = []


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The setting is the whole process's, so the first of overlapping jobs makes it and the last takes it back."""
    with _lock:
        _users.append(_users[0] if _users else _apart(_limited))
    try:
        yield
    finally:
        with _lock:
            limiter = _users.pop()
            if not _users:
                _apart(limiter.restore_original_limits)


def _limited() -> Any:
    return _libraries(has_scipys="scipy.linalg" in sys.modules).limit(limits=1, user_api="blas")


def _apart(work: Callable[[], Any]) -> Any:
    """In a thread that then ends: threadpoolctl ignores all other threads while one that has set a limit lives."""
    with ThreadPoolExecutor(1, "medgpu") as pool:
        return pool.submit(work).result()


@cache
def _libraries(*, has_scipys: bool) -> Any:
    """Looking for them is slow, so it is done again only once SciPy has brought a BLAS of its own."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
