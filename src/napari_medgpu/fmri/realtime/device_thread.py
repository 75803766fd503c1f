"""A device that stays open between calls."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

from napari_medgpu import compute
from napari_medgpu.compute import Backend
from napari_medgpu.compute.memory import shortage

Value = TypeVar("Value")


class DeviceThread:
    """Does all work on a device in one thread of its own, in the order of the calls.

    The current GPU, its memory pool and its BLAS handle belong to a thread, so they stay warm whichever thread calls.
    """

    def __init__(self, device: str) -> None:
        self.backend = compute.choose(device).backend
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=(self.backend, self._jobs), name="medgpu", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False
        self._started: list[Future[Any]] = []

    def run(self, work: Callable[..., Value], *arguments: Any) -> Value:
        try:
            while self._started:
                self._started.pop(0).result()
            return self._submit(work, arguments).result()
        except MemoryError as error:
            raise shortage("the memory ran out", is_gpu=self.backend.is_gpu) from error

    def start(self, work: Callable[[], object]) -> None:
        """Without waiting. The next `run` waits for it, and raises its error."""
        self._started.append(self._submit(work, ()))

    def _submit(self, work: Callable[..., Value], arguments: tuple[Any, ...]) -> Future[Value]:
        answer: Future[Value] = Future()
        self._jobs.put((answer, work, arguments))
        return answer

    def close(self) -> None:
        self._stop()
        self._thread.join()


def _serve(backend: Backend, jobs: SimpleQueue[Any]) -> None:
    with backend.active():
        while _do(jobs.get()):
            pass


def _do(job: Any) -> bool:
    """A function of its own, so that the waiting thread keeps nothing of the job alive."""
    if job is None:
        return False
    answer, work, arguments = job
    try:
        answer.set_result(work(*arguments))
    except BaseException as error:
        answer.set_exception(error)
    return True
