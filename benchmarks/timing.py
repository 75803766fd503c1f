"""What the benchmarks share."""

import importlib
import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from napari_medgpu.compute import in_threads, thread_count

Row: TypeAlias = dict[str, object]


def seconds(job: Callable[[], object]) -> float:
    """The wall time of a job that has finished when it returns. Freeing its result is not counted."""
    start = time.perf_counter()
    result = job()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def measure(job: Callable[[], object], repeats: int = 5) -> Row:
    """The first call, which loads and may compile, and the median of the calls after it."""
    return {"first_call_seconds": seconds(job), "seconds": statistics.median(seconds(job) for _ in range(repeats))}


def side_by_side(job: Callable[[], object]) -> float:
    """The time for each part of a peer's job, while every core runs one in a process of its own."""
    import joblib

    def part() -> float:
        with threadpool_limits(1):
            job()  # loads what it needs
            return seconds(job)

    cores = thread_count()
    return float(statistics.mean(joblib.Parallel(cores)(joblib.delayed(part)() for _ in range(cores))) / cores)


def on_all_cores(name: str) -> str:
    return f"{name}, {thread_count()} cores" if thread_count() > 1 else f"{name}, one core"


def peer(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def noise(shape: tuple[int, ...]) -> np.ndarray:
    """Seeded standard normal float32 values."""
    values = np.empty(shape, np.float32)
    in_threads(lambda i: np.random.default_rng(i).standard_normal(dtype=np.float32, out=values[i]), range(shape[0]))
    return values


def brain_mask(voxels: int) -> np.ndarray:
    """An ellipsoid of exactly that many voxels on the 2 mm MNI grid."""
    z, y, x = np.ogrid[-45:46, -54:55, -45:46]
    depth = (z / 35) ** 2 + (y / 45) ** 2 + (x / 35) ** 2
    mask = np.zeros(depth.shape, bool)
    mask.flat[np.argsort(depth, axis=None, kind="stable")[:voxels]] = True
    return mask
