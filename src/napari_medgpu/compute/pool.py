"""A job's GPU memory, held to a limit. Importing this module imports CuPy."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cupy

from napari_medgpu.compute.memory import SHARED_PART

_SMALL = 1 << 16
_CLASSES_PER_DOUBLING = 16
_SPARE = 1 << 20  # pools round each array up, and the small ones that no job counts need room too


class JobPool:
    """Caches freed memory, and gives it back when it would otherwise pass its limit.

    A CuPy pool cuts small arrays out of large free blocks, which it then cannot give back. One pool would so run out
    with half of the limit in use. Only a small part of the limit is therefore shared between sizes; beyond it, arrays
    come from a pool for their size.
    """

    def __init__(self) -> None:
        self._limit = _SPARE
        self._pools: defaultdict[int, Any] = defaultdict(cupy.cuda.MemoryPool)

    @property
    def cached_bytes(self) -> int:
        return sum(pool.free_bytes() for pool in self._pools.values())

    @contextmanager
    def granting(self, budget: int) -> Iterator[None]:
        """Allow a job so many bytes beside those that are in use."""
        earlier = self._limit
        self._limit = budget + _SPARE + sum(pool.used_bytes() for pool in self._pools.values())
        try:
            yield
        finally:
            self._limit = earlier

    def malloc(self, size: int) -> Any:
        shared = self._pools[0]
        if size < _SMALL:
            return shared.malloc(size)
        fits_in_shared = shared.total_bytes() + size <= self._limit // SHARED_PART
        if fits_in_shared and len(self._pools) == 1:  # the usual case, in which the limit is far away
            return shared.malloc(size)
        pool = shared if fits_in_shared else self._pools[int(math.log2(size) * _CLASSES_PER_DOUBLING)]
        if pool.free_bytes() < size and sum(own.total_bytes() for own in self._pools.values()) + size > self._limit:
            self.release()  # a pool that meets its limit would first run Python's garbage collector, which is slow
        try:
            return self._within_limit(pool, size)
        except cupy.cuda.memory.OutOfMemoryError:
            self.release()
            return self._within_limit(pool, size)

    def release(self) -> None:
        for pool in self._pools.values():
            pool.free_all_blocks()

    def _within_limit(self, pool: Any, size: int) -> Any:
        elsewhere = sum(other.total_bytes() for other in self._pools.values() if other is not pool)
        pool.set_limit(size=max(1, self._limit - elsewhere))
        try:
            return pool.malloc(size)
        finally:
            pool.set_limit(size=0)  # none
