"""A job's parts on the workers of a Dask client. Importing this module imports dask.distributed."""

import pickle
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import distributed
import numpy as np

from napari_medgpu.compute.arrays import to_host
from napari_medgpu.compute.backend import Backend
from napari_medgpu.compute.devices import on
from napari_medgpu.compute.executor import Executor, Output, Part
from napari_medgpu.compute.progress import Progress, cancellable
from napari_medgpu.compute.scheduler import turn
from napari_medgpu.errors import MedGPUError
from napari_medgpu.version import __version__

_POLL_SECONDS = 0.1
_REPORT_SECONDS = 0.25
_PATIENCE_SECONDS = 60  # for a worker that is being restarted
_MOST_TRIES = 3


class Workers(Executor):
    is_remote = True

    def __init__(self, backend: Backend, client: distributed.Client, device: str) -> None:
        super().__init__(backend)
        if not isinstance(client, distributed.Client):
            raise MedGPUError(f"client must be a Dask client, as `connect` gives, not {type(client).__name__}.")
        if client.asynchronous or client.status != "running":
            raise MedGPUError("The Dask client is closed or asynchronous. Give an ordinary one that is connected.")
        if device not in ("auto", "cpu", "cuda"):
            raise MedGPUError(
                f"With a client, each worker uses the first GPU that it sees, so the device cannot be {device!r}. "
                "Give 'auto', 'cpu' or 'cuda'."
            )
        self._client = client
        self._device = device
        self._used: dict[str, str] = {}
        self.size = len(client.nthreads())
        if not self.size:
            raise MedGPUError("The Dask client has no workers yet. Wait for them with client.wait_for_workers(n).")

    @property
    def description(self) -> str:
        return ", ".join(f"{count} x {name}" for name, count in sorted(Counter(self._used.values()).items()))

    def run(
        self, parts: Sequence[Part[Output]], progress: Progress, keep: Callable[[int, Output], Any] | None = None
    ) -> list[Any]:
        line = _Line(self._client, f"medgpu-{uuid.uuid4().hex}")
        waiting = list(range(len(parts)))
        tries = [0] * len(parts)
        counted = [0] * len(parts)
        running: dict[int, tuple[str, distributed.Future]] = {}
        outputs: list[Any] = [None] * len(parts)
        ended = threading.Event()

        def count(index: int, done: int) -> None:
            more = max(0, done - counted[index])
            counted[index] += more
            progress.advance(more)

        def send(index: int, worker: str) -> distributed.Future | None:
            arrays = [np.ascontiguousarray(to_host(array)) for array in parts[index].arrays]
            order = _Order(pickle.dumps(parts[index].work), index, parts[index].amount, self._device, line.name)
            try:
                sent = self._client.scatter(arrays, workers=[worker], hash=False, timeout=_REPORT_SECONDS)
            except (OSError, TimeoutError):  # the worker has just gone
                return None
            return self._client.submit(_work, order, *sent, workers=[worker], allow_other_workers=True, pure=False)

        def lost(index: int) -> None:
            if tries[index] == _MOST_TRIES:
                raise MedGPUError(
                    f"A Dask worker died {_MOST_TRIES} times on one part of this job, perhaps for lack of memory. "
                    "Use fewer workers, or lower their MEDGPU_MEMORY_LIMIT."
                )
            waiting.insert(0, index)

        try:
            last_busy = time.monotonic()
            while waiting or running:
                busy = {worker for worker, _ in running.values()}
                for worker in sorted(self._client.nthreads().keys() - busy)[: len(waiting)] if waiting else ():
                    index = waiting.pop(0)
                    tries[index] += 1
                    if (future := cancellable(lambda: send(index, worker), progress)) is None:  # noqa: B023
                        lost(index)
                    else:
                        running[index] = worker, future
                        future.add_done_callback(lambda _: ended.set())
                if running:
                    last_busy = time.monotonic()
                elif time.monotonic() - last_busy > _PATIENCE_SECONDS:
                    raise MedGPUError("Every Dask worker has gone, and none has come back. Check the cluster's logs.")
                ended.wait(_POLL_SECONDS)
                ended.clear()
                for index, done in line.reports():
                    count(index, done)
                for index in [index for index, (_, future) in running.items() if future.done()]:
                    try:
                        worker, device, output = running.pop(index)[1].result()
                    except (CancelledError, distributed.KilledWorker):  # its input went with its worker
                        lost(index)
                        continue
                    self._used[worker] = device
                    outputs[index] = keep(index, output) if keep else output
                    count(index, parts[index].amount)
                progress.advance(0)
        finally:
            line.close()
            running.clear()
        return outputs


class _Line:
    """The scheduler's queue that carries progress from the workers, and its flag that is set while they may go on."""

    def __init__(self, client: distributed.Client, name: str) -> None:
        self.name = name
        self._queue = distributed.Queue(name, client)
        self._wanted = distributed.Event(name, client)
        self._wanted.set()

    def reports(self) -> list[tuple[int, int]]:
        return list(self._queue.get(batch=True))

    def close(self) -> None:
        with suppress(OSError):  # the scheduler has gone, which another error tells
            self._wanted.clear()
            self._queue.close()


@dataclass(frozen=True)
class _Order:
    work: bytes
    """Pickled apart, so that the versions are compared first."""
    index: int
    amount: int
    device: str
    line: str
    version: str = __version__


def _work(order: _Order, *arrays: np.ndarray) -> tuple[str, str, Any]:
    """On a worker."""
    if order.version != _Order.version:
        raise MedGPUError(
            f"A Dask worker has napari-medgpu {_Order.version}, and this program {order.version}. Install one version."
        )
    worker = distributed.get_worker()
    client = distributed.get_client()
    queue = distributed.Queue(order.line, client)
    wanted = distributed.Event(order.line, client)
    reported = -_REPORT_SECONDS

    def report(done: int, total: int) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _REPORT_SECONDS:
            if not wanted.is_set():
                raise MedGPUError("The job was cancelled.")
            queue.put((order.index, done))
            reported = time.monotonic()

    try:
        with turn(), on(order.device) as backend:
            aligned = [np.require(array, requirements="A") for array in arrays]  # they lie anywhere in a message
            output = pickle.loads(order.work)(backend, Progress(report, order.amount), *aligned)
    finally:
        queue.close()
    return worker.address, backend.description, output
