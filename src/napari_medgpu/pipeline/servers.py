"""Dask's scheduler, nanny and worker, without the ways in that TLS does not cover.

Dask opens an HTTP port even without a dashboard, which asks for no key. It also imports from its scratch folder, which
by default lies in a folder that all accounts share.
"""

import os
import shutil
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
import distributed

_SAFE_PATH = "PYTHONSAFEPATH"
_lock = threading.Lock()
_earlier_values: list[str | None] = []


class Scheduler(distributed.Scheduler):
    def __init__(self, **options: Any) -> None:
        options["dashboard"] = False
        scratch = tempfile.mkdtemp(prefix="medgpu-", dir=dask.config.get("temporary-directory", None))
        weakref.finalize(self, shutil.rmtree, scratch, ignore_errors=True)
        with dask.config.set({"temporary-directory": scratch}):
            super().__init__(**options)
        _stop_importing_from(self.local_directory)

    def start_http_server(self, *_: Any, **__: Any) -> None:
        """Open no port."""


class Worker(distributed.Worker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["dashboard"] = False
        super().__init__(*arguments, **options)

    def start_http_server(self, *_: Any, **__: Any) -> None:
        """Open no port."""


class Nanny(distributed.Nanny):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options["worker_class"] = Worker
        super().__init__(*arguments, **options)
        _stop_importing_from(self.local_directory)

    async def instantiate(self) -> Any:
        with safe_path():
            return await super().instantiate()


@contextmanager
def safe_path() -> Iterator[None]:
    """Keep the Python processes that start meanwhile from importing from the current folder.

    multiprocessing starts them with `python -c`, which would run a `pickle.py` that another account left among the
    scans. The variable is the whole process's, so the last of overlapping uses restores it.
    """
    with _lock:
        _earlier_values.append(os.environ.get(_SAFE_PATH))
        os.environ[_SAFE_PATH] = "1"
    try:
        yield
    finally:
        with _lock:
            if (earlier := _earlier_values.pop()) is None:
                os.environ.pop(_SAFE_PATH, None)
            else:
                os.environ[_SAFE_PATH] = earlier


def _stop_importing_from(folder: str) -> None:
    """Dask may leave it in `sys.path` for good, and once it is deleted any account can make it anew."""
    if folder in sys.path:
        sys.path.remove(folder)
