import ipaddress
import os
import socket

import psutil
import pytest

from napari_medgpu import MedGPUError
from napari_medgpu.batch import workers


def listening(processes):
    return {c.laddr for p in processes for c in p.net_connections("inet") if c.status == psutil.CONN_LISTEN}


def test_local_workers_are_processes_that_listen_on_loopback_alone_and_end(monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "6")
    me = psutil.Process()
    before, environment = listening([me]), dict(os.environ)
    with workers.connect(device="cpu", workers=2) as client:
        started = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        addresses = listening([me, *started]) - before
        assert len(addresses) >= 8  # the scheduler and each worker have two ports, and each nanny has one
        assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses)
        assert list(client.run(os.getenv, "MEDGPU_THREADS").values()) == ["3", "3"]
        assert list(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["", ""]
        with workers.connect(client.scheduler.address) as guest:
            assert guest.submit(os.getpid).result() in [process.pid for process in started]
        assert client.submit(abs, -1).result() == 1
    assert not psutil.wait_procs(started, timeout=10)[1]
    assert listening([me]) == before
    assert {key: os.environ[key] for key in environment} == environment


@pytest.mark.parametrize(
    ("visible", "usable", "count", "expected"),
    [
        (None, [0, 1], None, ["0", "1"]),
        (None, [1], None, ["1"]),
        ("3, GPU-ab12", [0, 1], None, ["3", "GPU-ab12"]),
        ("5,2", [0, 1], 3, ["5", "2", "5"]),
        (None, [], None, ["", ""]),
    ],
)
def test_each_worker_sees_its_own_gpu(monkeypatch, visible, usable, count, expected):
    monkeypatch.setenv("MEDGPU_THREADS", "8")
    monkeypatch.delenv("MEDGPU_MEMORY_LIMIT", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(workers, "_in_another_process", lambda device: dict.fromkeys(usable, 1000))
    environments = workers.worker_environments("auto", count)
    assert [environment["CUDA_VISIBLE_DEVICES"] for environment in environments] == expected
    if count:
        assert [environment.get("MEDGPU_MEMORY_LIMIT") for environment in environments] == ["500", None, "500"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "Cannot use cuda:99"),
        ({"workers": 0}, "workers must be"),
        ({"scheduler": "tcp://127.0.0.1:1", "workers": 2}, "not both"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(MedGPUError, match=message), workers.connect(**options):
        pass


def test_an_address_without_a_scheduler_is_named(monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(MedGPUError, match=f"No Dask scheduler answers at {address}"), workers.connect(address):
            pass
