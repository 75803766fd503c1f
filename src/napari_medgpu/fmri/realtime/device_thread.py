"""A device that stays open between calls."""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias, TypeVar

from napari_medgpu import compute
from napari_medgpu.compute import Backend
from napari_medgpu.compute.memory import shortage

Value = TypeVar("Value")
IdleTasks: TypeAlias = deque[Callable[[], object]]

_SECONDS_BEFORE_CHORES = 0.01  # in which the caller has Python to itself, to pass its answer on


class DeviceThread:
    """Does all work on a device in one thread of its own, in the order of the calls.

    The current GPU, its memory pool and its BLAS handle belong to a thread, so they stay warm whichever thread calls.
    """

    def __init__(self, device: str) -> None:
        self.backend = compute.choose(device).backend
        self.idle_tasks: IdleTasks = deque()
        """What a job has left for later. It is done in a pause, or else before the next job.

        A chore that fails must have changed nothing. It is tried again before each job, which then gets its error.
        """
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        arguments = self.backend, self._jobs, self.idle_tasks
        self._thread = threading.Thread(target=_serve, args=arguments, name="medgpu", daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)
        self._stop.atexit = False

    def run(self, work: Callable[..., Value], *arguments: Any) -> Value:
        answer: Future[Value] = Future()
        self._jobs.put((answer, work, arguments))
        try:
            return answer.result()
        except MemoryError as error:
            raise shortage("the memory ran out", is_gpu=self.backend.is_gpu) from error

    def close(self) -> None:
        self._stop()
        self._thread.join()


def _serve(backend: Backend, jobs: SimpleQueue[Any], idle_tasks: IdleTasks) -> None:
    with ExitStack() as stack:
        try:
            stack.enter_context(backend.active())
        except Exception as error:  # or the callers would wait for ever
            for answer, *_ in iter(jobs.get, None):
                answer.set_exception(error)
            return
        while _do(_next(jobs, idle_tasks), idle_tasks):
            pass
        idle_tasks.clear()


def _next(jobs: SimpleQueue[Any], idle_tasks: IdleTasks) -> Any:
    if idle_tasks:
        with suppress(Empty):
            return jobs.get(timeout=_SECONDS_BEFORE_CHORES)
        with suppress(Exception):
            _catch_up(idle_tasks)
    return jobs.get()


def _catch_up(idle_tasks: IdleTasks) -> None:
    while idle_tasks:
        idle_tasks[0]()
        idle_tasks.popleft()


def _do(job: Any, idle_tasks: IdleTasks) -> bool:
    """A function of its own, so that the waiting thread keeps nothing of the job alive."""
    if job is None:
        return False
    answer, work, arguments = job
    try:
        _catch_up(idle_tasks)
        answer.set_result(work(*arguments))
    except BaseException as error:
        answer.set_exception(error)
    return True
