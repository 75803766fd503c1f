"""Filling the compilers' caches ahead. Numba compiles one function at a time in a process, so this takes several."""

from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context

from napari_medgpu import compute
from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.core.operator import operator_named

_BYTES_PER_PROCESS = 1 << 30
_MOST_ON_A_GPU = 8  # each has a context of its own there


def rehearse_all(names: Sequence[str], *, device: str, progress: ProgressCallback | None = None) -> str:
    """Run every rehearsal of these operators, and return the device's description."""
    backend = compute.choose(device).backend
    jobs = sorted((number, name) for name in names for number, _ in enumerate(operator_named(name).rehearsals()))
    most = min(len(jobs), _MOST_ON_A_GPU if backend.is_gpu else len(jobs), compute.thread_count())
    processes = max(1, min(most, backend.budget // _BYTES_PER_PROCESS))
    counter = Progress(progress, len(jobs))
    pool = ProcessPoolExecutor(processes, get_context("spawn"))
    try:
        for future in as_completed([pool.submit(_rehearse, name, number, device) for number, name in jobs]):
            future.result()
            counter.advance()
    finally:
        pool.shutdown(cancel_futures=True)
    return backend.description


def _rehearse(name: str, number: int, device: str) -> None:
    operator_named(name).rehearse(device, _Silent(), only=number)


class _Silent:
    def __call__(self, done: int, total: int) -> None:
        """Only whole rehearsals are counted."""

    def note(self, text: str) -> None:
        """That a model is being compiled is no news here."""
