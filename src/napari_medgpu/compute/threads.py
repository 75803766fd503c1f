"""CPU parallelism: serial, GIL-free work on parts, in a thread pool.

Numba's own `parallel=True` is never used: on its fallback threading layer the process aborts when napari runs a
Numba function of its own during a job.
"""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from napari_medgpu.compute.limits import usable_cores
from napari_medgpu.errors import MedGPUError

Part = TypeVar("Part")
Output = TypeVar("Output")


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
    threads = min(thread_count(), len(parts))
    outputs = []
    pool = ThreadPoolExecutor(max(1, threads), "medgpu")
    try:
        for part, output in zip(parts, (pool.map if threads > 1 else map)(work, parts), strict=True):
            outputs.append(output)
            if done is not None:
                done(part)
    finally:
        pool.shutdown(cancel_futures=True)
    return outputs
