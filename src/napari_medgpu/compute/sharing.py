"""Choosing who does a job: this process, or a client's workers."""

from collections.abc import Iterator
from contextlib import contextmanager

from napari_medgpu.compute.devices import on
from napari_medgpu.compute.executor import Client, Executor


@contextmanager
def executor_for(device: str, client: "Client | None") -> Iterator[Executor]:
    """Run a job on a device or, with a client, on that device of each of its workers."""
    if client is None:
        with on(device) as backend:
            yield Executor(backend)
        return
    from napari_medgpu.compute.remote import Workers

    with on("cpu") as backend:
        yield Workers(backend, client, device)
