import ipaddress
import os
import socket
import ssl
import sys
from contextlib import suppress

import psutil
import pytest
from distributed import Security

from napari_medgpu import MedGPUError
from napari_medgpu.pipeline import credentials, workers


def listening(processes):
    return {c.laddr for p in processes for c in p.net_connections("inet") if c.status == psutil.CONN_LISTEN}


def admits(address, context):
    """Whether a server greets a client, as Dask's do once the client's certificate is accepted."""
    with (
        suppress(ssl.SSLError, ConnectionError),
        socket.create_connection(tuple(address), timeout=30) as plain,
        context.wrap_socket(plain) as connection,
    ):
        return bool(connection.recv(1))
    return False


def without_the_key(security):
    context = security.get_connection_args("client")["ssl_context"] if security else ssl.create_default_context()
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


@pytest.fixture(autouse=True)
def key_file(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "key_file", lambda: tmp_path / "config" / "dask.pem")
    return credentials.key_file()


def test_local_workers_admit_their_owner_alone_on_loopback_and_end(monkeypatch, tmp_path):
    (tmp_path / "pickle.py").write_text("raise SystemExit('imported from the current folder')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    import_path = list(sys.path)
    monkeypatch.setenv("MEDGPU_THREADS", "6")
    me = psutil.Process()
    before, environment = listening([me]), dict(os.environ)
    with workers.connect(device="cpu", workers=2) as client:
        started = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
        addresses = listening([me, *started]) - before
        nodes = [client.scheduler.address, *client.nthreads(), *(n.address for n in client.cluster.workers.values())]
        assert {f"tls://{address.ip}:{address.port}" for address in addresses} == set(nodes)  # so none is HTTP
        for address in addresses:
            assert admits(address, client.security.get_connection_args("client")["ssl_context"])
            assert not admits(address, without_the_key(None))
            assert not admits(address, without_the_key(Security.temporary()))
        commands = " ".join(word for process in started for word in (*process.cmdline(), *process.environ().values()))
        assert "PRIVATE KEY" not in commands
        assert client._repr_html_()
        assert all(ipaddress.ip_address(address.ip).is_loopback for address in addresses)
        assert list(client.run(os.getenv, "MEDGPU_THREADS").values()) == ["3", "3"]
        assert list(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["", ""]
        with workers.connect(client.scheduler.address) as guest:
            assert guest.submit(os.getpid).result() in [process.pid for process in started]
        assert client.submit(abs, -1).result() == 1
    assert not psutil.wait_procs(started, timeout=10)[1]
    assert listening([me]) == before
    assert {key: os.environ[key] for key in environment} == environment
    assert os.environ.get("PYTHONSAFEPATH") == environment.get("PYTHONSAFEPATH")
    assert sys.path == import_path


@pytest.mark.skipif(os.name != "posix", reason="Windows has no file modes")
def test_the_key_is_made_once_for_its_owner_alone_and_is_not_used_once_exposed(key_file):
    umask = os.umask(0)
    try:
        options = workers.jobqueue_options()
    finally:
        os.umask(umask)
    assert [path.stat().st_mode & 0o777 for path in (key_file.parent, *key_file.parent.iterdir())] == [0o700, 0o600]
    assert options["security"].tls_worker_key == str(key_file)
    key = key_file.read_bytes()
    assert credentials.local_security().tls_worker_key == str(key_file) and key_file.read_bytes() == key
    key_file.chmod(0o640)
    with pytest.raises(MedGPUError, match="open to other accounts"):
        workers.jobqueue_options()
    assert "PRIVATE KEY" in credentials.local_security().tls_worker_key  # a new one, in memory


def test_without_a_folder_for_the_key_a_local_cluster_gets_one_of_its_own(key_file):
    key_file.parent.write_text("not a folder")
    assert credentials.local_security().require_encryption
    with pytest.raises(MedGPUError, match="cannot be made"):
        workers.jobqueue_options()


def test_the_default_number_of_workers_fits_the_memory(monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "64")
    for gigabytes, count in ((1, 1), (7, 3), (500, 16)):
        monkeypatch.setattr(workers, "free_shared_memory", lambda free=gigabytes << 30: free)
        assert len(workers.worker_environments("cpu", None)) == count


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
    ("cores", "gpus", "gigabytes", "limit", "expected"),
    [
        (16, 1, 60, "", 4),
        (16, 2, 60, "", 4),
        (8, 1, 60, "", 2),
        (2, 2, 60, "", 2),
        (16, 1, 9, "", 2),
        (16, 1, 60, "60GB", 1),
    ],
)
def test_workers_share_a_gpu_as_far_as_cores_and_memory_allow(monkeypatch, cores, gpus, gigabytes, limit, expected):
    monkeypatch.setenv("MEDGPU_THREADS", str(cores))
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
    monkeypatch.setattr(workers, "free_shared_memory", lambda: 1 << 40)
    monkeypatch.setattr(workers, "_in_another_process", lambda device: dict.fromkeys(range(gpus), gigabytes * 10**9))
    environments = workers.worker_environments("auto", None, per_gpu=4)
    assert len(environments) == expected
    assert sum(int(own.get("MEDGPU_MEMORY_LIMIT", 0)) for own in environments) <= gpus * gigabytes * 10**9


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
