"""Keeps Python's garbage collector from holding up a volume.

Now and then it walks every object of the process, and no thread runs meanwhile. With the scientific libraries loaded,
that takes longer than a volume may.
"""

import gc
import weakref
from collections.abc import Callable

_holders: set[object] = set()


def shorten_collections(owner: object) -> Callable[[], object]:
    """Spare the collector the objects that exist now, until the returned function is called or `owner` is gone."""
    if _holders:  # one may have been dropped within a cycle, which only the collector can find
        gc.unfreeze()
        gc.collect()
    _holders.add(holder := object())
    gc.freeze()
    return weakref.finalize(owner, _release, holder)


def _release(holder: object) -> None:
    _holders.discard(holder)
    if not _holders:
        gc.unfreeze()
