"""Keeping pydicom's own messages, which quote paths and malformed values, out of the logs."""

import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def silenced() -> Iterator[None]:
    def drop(record: logging.LogRecord) -> bool:
        return False

    log = logging.getLogger("pydicom")
    with _lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pydicom")
        log.addFilter(drop)
        try:
            yield
        finally:
            log.removeFilter(drop)
