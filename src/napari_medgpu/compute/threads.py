"""CPU parallelism: serial, GIL-free work on parts, in a thread pool.

Numba's own `parallel=True` is never used: on its fallback threading layer the process aborts when napari runs a
Numba function of its own during a job.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from napari_medgpu.compute.limits import usable_cores
from napari_medgpu.errors import MedGPUError

Part = TypeVar("Part")
Output = TypeVar("Output")

_WORKER = "medgpu part"
_MOST_IDLE_POOLS = 2

# Starting threads takes as long as a small step, so pools are kept. A forked process has none of its parent's threads.
_idle: dict[tuple[int, int], list[ThreadPoolExecutor]] = {}


def thread_count() -> int:
    """`MEDGPU_THREADS`, or else the number of cores that this process may use."""
    setting = os.environ.get("MEDGPU_THREADS", "").strip()
    if not setting:
        return usable_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise MedGPUError(f"MEDGPU_THREADS is {setting!r}; set it to a whole number of at least 1, or unset it.")
    return int(setting)


def in_threads(
    work: Callable[[Part], Output], parts: Iterable[Part], done: Callable[[Part], object] | None = None
) -> list[Output]:
    """Return `work(part)` for each part, in order.

    `done(part)` is called in the caller's thread. If it or `work` raises, the parts not yet begun are dropped.
    """
    parts = list(parts)
    threads = thread_count()
    outputs = []
    with _started(work, parts, threads) if min(threads, len(parts)) > 1 else nullcontext(map(work, parts)) as found:
        for part, output in zip(parts, found, strict=True):
            outputs.append(output)
            if done is not None:
                done(part)
    return outputs


def is_worker() -> bool:
    """Whether this thread works on a part for `in_threads`, so that the other cores are busy too."""
    return threading.current_thread().name.startswith(_WORKER)


@contextmanager
def _started(work: Callable[[Part], Output], parts: list[Part], threads: int) -> Iterator[Iterator[Output]]:
    """The outputs as they come, from a pool that nothing else uses meanwhile, so calls may nest."""
    idle = _idle.setdefault((os.getpid(), threads), [])
    try:
        pool = idle.pop()
    except IndexError:
        pool = ThreadPoolExecutor(threads, _WORKER)
    futures: list[Future[Output]] = []
    try:
        futures.extend(pool.submit(work, part) for part in parts)
        yield (future.result() for future in futures)
    finally:
        wait([future for future in futures if not future.cancel()])
        if len(idle) < _MOST_IDLE_POOLS:
            idle.append(pool)
        else:
            pool.shutdown()
