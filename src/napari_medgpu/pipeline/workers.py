"""A Dask client: of a scheduler that is running, or of new worker processes that only this account can reach."""

import logging
import multiprocessing
import os
import shlex
import signal
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from napari_medgpu import compute
from napari_medgpu.compute.devices import gpu_obstacle
from napari_medgpu.compute.limits import free_shared_memory
from napari_medgpu.compute.memory import memory_limit
from napari_medgpu.errors import MedGPUError, check_count

if TYPE_CHECKING:
    from distributed import Client

_LOOPBACK = "127.0.0.1"
_CORES_PER_CPU_WORKER = 4
_BYTES_PER_CPU_WORKER = 2 << 30
_BYTES_PER_SHARING_WORKER = 4 << 30  # of a GPU
_MOST_WORKERS = 256
_CONNECT_SECONDS = 15
_OWN_TLS = ("distributed.comm.tls.ca-file", "distributed.client.security-loader")
_DASK_SETTINGS = {
    "distributed.nanny.pre-spawn-environ": {},  # Dask's would make malloc unmap every array that is freed
    "scheduler": "threads",  # a task that reads a Dask array reads it by itself
    "distributed.worker.profile.enabled": False,
    "distributed.scheduler.http.routes": [],  # they are not served, and take long to import
    "distributed.worker.http.routes": [],
}
_RESTART_SETTINGS = {
    "distributed.worker.multiprocessing-method": "spawn",  # CUDA does not survive a fork
    # Otherwise a worker is closed for good if, 15 s after it died, it is still starting or has died again.
    "distributed.deploy.lost-worker-timeout": "365d",
}


def connect(
    scheduler: str | None = None, *, device: str = "auto", workers: int | None = None
) -> AbstractContextManager["Client"]:
    """Join the Dask scheduler at an address, or start workers on this computer, and end them afterwards.

    New workers admit only those who hold this account's key, which is made on first use.

    Parameters
    ----------
    scheduler : str, optional
        An address such as ``"tls://node:8786"``. Its workers are used as they are, and left running.
    device : {"auto", "cpu", "cuda", "cuda:N"}
        Each new GPU worker sees its own GPU alone, and a CPU worker sees none, so tasks ask for ``"auto"``.
    workers : int, optional
        By default one for each GPU, or one for every four cores and 2 GB of free memory. More than there are GPUs
        take turns on them.
    """
    return client_of(scheduler, device, workers, threads=1)


def jobqueue_options() -> dict[str, Any]:
    """Options for a cluster of dask-jobqueue, such as `SLURMCluster`, that admit only this account.

    The jobs must see the account's home folder, which holds its key. `connect` and ``--scheduler`` then need only the
    cluster's address.
    """
    from napari_medgpu.pipeline import credentials, servers

    return {
        "security": credentials.account_security(),
        "scheduler_cls": servers.Scheduler,
        "worker_extra_args": ["--worker-class", f"{servers.__name__}.Worker"],
        "local_directory": '"$(mktemp -d)"',  # Dask imports from it, and its default is shared among accounts
        "python": f"env PYTHONSAFEPATH=1 {shlex.quote(sys.executable)}",
    }


@contextmanager
def client_of(
    scheduler: str | None, device: str, workers: int | None, threads: int, *, per_gpu: int = 1
) -> Iterator["Client"]:
    """`connect`, with new workers that each take `threads` tasks at once. By default a GPU gets up to `per_gpu`."""
    import dask
    from distributed import Client

    if scheduler is not None and workers is not None:
        raise MedGPUError(
            "A scheduler that is running has its own workers. Give its address or their number, not both."
        )
    with ExitStack() as stack:
        if scheduler is None:
            environments = worker_environments(device, workers, per_gpu)
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="medgpu-", ignore_cleanup_errors=True))
            stack.enter_context(dask.config.set(_RESTART_SETTINGS))
            with dask.config.set({**_DASK_SETTINGS, "temporary-directory": scratch}):
                cluster = stack.enter_context(_local_cluster(environments, threads))
            yield stack.enter_context(Client(cluster, set_as_default=False, direct_to_workers=True))
            return
        log = logging.getLogger("distributed.client")  # it tells of a lost scheduler by pages of traceback
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.CRITICAL)
        yield stack.enter_context(_join(scheduler))


def _join(address: str) -> "Client":
    """Connect with the TLS keys in Dask's own configuration if it has any, and then with the account's key."""
    import dask
    from distributed import Client

    from napari_medgpu.pipeline.credentials import account_security, key_file

    join = partial(Client, address, timeout=_CONNECT_SECONDS, set_as_default=False)
    is_tls = str(address).startswith("tls://")
    if is_tls and any(dask.config.get(key, None) for key in _OWN_TLS):
        with suppress(OSError, ValueError, TypeError):
            return join()
    security = account_security() if is_tls else None
    try:
        return join(security=security)
    except (OSError, ValueError, TypeError) as error:
        remedy = "Give the address that it printed when it started, with its tls:// or tcp://."
        if is_tls:
            remedy += f" It must have been started with the key {key_file()}, or one in Dask's configuration."
        raise MedGPUError(f"No Dask scheduler answers at {address} ({error}). {remedy}") from error


def can_get_workers(client: "Client") -> bool:
    """Another's cluster may always grow. In our own, a worker that could not be restarted is gone."""
    return client.cluster is None or any(nanny.status.name != "closed" for nanny in client.cluster.workers.values())


def worker_environments(device: str, workers: int | None, per_gpu: int = 1) -> list[dict[str, str]]:
    """For each new worker, the variables that give it its GPU and its share of the cores and the memory."""
    if workers is not None:
        check_count("workers", workers, most=_MOST_WORKERS)
    cores = compute.thread_count()
    budgets = {} if device == "cpu" else _in_another_process(device)
    if budgets:
        listed = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
        places = [(listed[index] if listed else str(index), budget) for index, budget in budgets.items()]
    else:
        places = [("", compute.choose("cpu").backend.budget)]
    on_the_cpu = min(cores // _CORES_PER_CPU_WORKER, free_shared_memory() // _BYTES_PER_CPU_WORKER)
    count = workers or max(1, on_the_cpu)
    if budgets and not workers:
        room = 1 if memory_limit() else min(budgets.values()) // _BYTES_PER_SHARING_WORKER
        count = len(budgets) * max(1, min(per_gpu, room, on_the_cpu // len(budgets)))
    chosen = [places[number % len(places)] for number in range(count)]
    environments = []
    for visible, budget in chosen:
        environment = {"CUDA_VISIBLE_DEVICES": visible, "MEDGPU_THREADS": str(max(1, cores // count))}
        if (sharing := chosen.count((visible, budget))) > 1 and not memory_limit():
            environment["MEDGPU_MEMORY_LIMIT"] = str(budget // sharing)
        environments.append(environment)
    return environments


def gpu_budgets(device: str) -> dict[int, int]:
    """The memory budget of each usable GPU that `device` stands for, by its number."""
    if device not in ("auto", "cuda"):
        budget = compute.choose(device).backend.budget
        return {int(device.partition(":")[2]): budget}
    try:
        import cupy

        present = cupy.cuda.runtime.getDeviceCount()
    except Exception:  # `choose` says why
        present = 0
    usable = [index for index in range(present) if gpu_obstacle(index) is None]
    if not usable:
        compute.choose(device)
    return {index: compute.choose(f"cuda:{index}").backend.budget for index in usable}


def _in_another_process(device: str) -> dict[int, int]:
    """Trying a GPU takes some of its memory until the process ends."""
    from napari_medgpu.pipeline.servers import safe_path

    with safe_path(), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(gpu_budgets, device).result()


def dask_setup(worker: object) -> None:
    """Dask calls this in each new worker. Ctrl-C reaches them too, but is for the process that then ends them."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _local_cluster(environments: list[dict[str, str]], threads: int) -> Any:
    from distributed import SpecCluster

    from napari_medgpu.pipeline.credentials import local_security
    from napari_medgpu.pipeline.servers import Nanny, Scheduler

    security = local_security()
    local = {"host": _LOOPBACK, "port": 0, "protocol": "tls", "security": security}
    worker = {**local, "nthreads": threads, "memory_limit": 0, "silence_logs": logging.CRITICAL, "preload": __name__}
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": local},
        workers={n: {"cls": Nanny, "options": {**worker, "env": env}} for n, env in enumerate(environments)},
        security=security,
        silence_logs=logging.CRITICAL,
    )
