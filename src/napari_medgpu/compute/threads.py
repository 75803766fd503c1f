"""CPU parallelism: serial, GIL-free work on parts, in a team of threads.

Numba's own `parallel=True` is never used: on its fallback threading layer the process aborts when napari runs a
Numba function of its own during a job.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TypeVar

from napari_medgpu.compute.limits import usable_cores
from napari_medgpu.compute.team import MEMBER, hired
from napari_medgpu.errors import MedGPUError

Part = TypeVar("Part")
Output = TypeVar("Output")

_LOOK_IN_SECONDS = 0.02


def thread_count() -> int:
    """`MEDGPU_THREADS`, or else the number of cores that this process may use."""
    setting = os.environ.get("MEDGPU_THREADS", "").strip()
    if not setting:
        return usable_cores()
    if not setting.isdecimal() or int(setting) < 1:
        raise MedGPUError(f"MEDGPU_THREADS is {setting!r}; set it to a whole number of at least 1, or unset it.")
    return int(setting)


def spans(count: int, most: int) -> list[slice]:
    """`range(count)` as slices of `most` items; the last may be shorter."""
    return [slice(start, min(start + most, count)) for start in range(0, count, most)]


def in_threads(
    work: Callable[[Part], Output],
    parts: Iterable[Part],
    done: Callable[[Part], object] | None = None,
    *,
    most: int | None = None,
) -> list[Output]:
    """Return `work(part)` for each part, in order, working on at `most` so many at once.

    `done(part)` is called in the caller's thread. If it or `work` raises, the parts not yet begun are dropped.
    """
    parts = list(parts)
    threads = min(thread_count(), len(parts), most or len(parts))
    outputs = []
    with _started(work, parts, threads) if threads > 1 else nullcontext(map(work, parts)) as found:
        for part, output in zip(parts, found, strict=True):
            outputs.append(output)
            if done is not None:
                done(part)
    return outputs


def in_background(work: Callable[[], Output]) -> Future[Output]:
    """Start work in a thread of its own, which ends with it whether or not anyone waits."""
    pool = ThreadPoolExecutor(1, "medgpu")
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


def made_ahead(items: Iterator[Output], most: int) -> Iterator[Output]:
    """The same items, none of which may be None. From now on another thread keeps up to `most` of them ready."""
    pool = ThreadPoolExecutor(1, "medgpu")
    coming = deque(pool.submit(next, items, None) for _ in range(most))

    def take() -> Output | None:
        coming.append(pool.submit(next, items, None))
        return coming.popleft().result()

    return iter(take, None)  # the thread ends when this is dropped


def is_worker() -> bool:
    """Whether this thread works on a part for `in_threads`, so that the other cores are busy too."""
    return threading.current_thread().name.startswith(MEMBER)


@contextmanager
def _started(work: Callable[[Part], Output], parts: list[Part], threads: int) -> Iterator[Iterator[Output]]:
    """The outputs in order, from a team that nothing else uses meanwhile, so calls may nest.

    Each thread takes part after part, and the caller looks in only now and then.
    Waking it for every part would pass the GIL twice as often, which is what limits many cores.
    """
    waiting = deque(enumerate(partial(work, part) for part in parts))
    outputs: dict[int, Output] = {}
    errors: dict[int, BaseException] = {}

    def serve() -> None:
        with suppress(IndexError):  # none is left
            while not errors:
                number, task = waiting.popleft()
                try:
                    outputs[number] = task()
                except BaseException as error:
                    errors[number] = error

    def output_of(number: int) -> Output:
        while number not in outputs:
            if number in errors:
                raise errors[number]
            team.wait(_LOOK_IN_SECONDS)
        return outputs.pop(number)

    with hired() as team:
        try:
            team.start(serve, threads)
            yield map(output_of, range(len(parts)))
        finally:
            waiting.clear()
            team.join()
            outputs.clear()  # or a thread that begins late would keep the job's arrays
            errors.clear()
