"""The memory budget and the thread count under cgroups, whose files are laid out as the kernel does, and `ulimit`."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from napari_medgpu import compute
from napari_medgpu.compute import limits

GB = 10**9
V2_JOB = {
    "memory.max": 8 * GB,
    "memory.high": "max",
    "memory.current": 5 * GB,
    "memory.stat": f"anon {2 * GB}\nactive_file {GB}\ninactive_file {2 * GB}",
    "cpu.max": "250000 100000",
}
V2_FREE = {"memory.max": "max", "memory.current": GB, "cpu.max": "max 100000"}
V1_MEMORY = {
    "memory.limit_in_bytes": 8 * GB,
    "memory.usage_in_bytes": 5 * GB,
    "memory.stat": f"inactive_file 0\ntotal_active_file {GB}\ntotal_inactive_file {2 * GB}",
}
V1_CPU = {"cpu.cfs_quota_us": 250000, "cpu.cfs_period_us": 100000}
V1_FREE = {"memory.limit_in_bytes": 2**63 - 4096, "cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}
LAYOUTS = {
    "docker v2": ("0::/", {"": V2_JOB}),
    "slurm v2": ("0::/slurm/job_7/step_0", {"slurm": V2_FREE, "slurm/job_7": V2_JOB, "slurm/job_7/step_0": V2_FREE}),
    "docker v1": ("4:memory:/docker/ab\n2:cpu,cpuacct:/docker/ab\n0::/", {"memory": V1_MEMORY, "cpu,cpuacct": V1_CPU}),
    "slurm v1": (
        "4:memory:/job_7/step_0\n2:cpu:/job_7/step_0\n1:name=systemd:/",
        {"memory/job_7": V1_MEMORY, "cpu/job_7": V1_CPU, "memory/job_7/step_0": V1_FREE, "cpu/job_7/step_0": V1_FREE},
    ),
}


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Puts the process in cgroups, on a computer with 64 cores and 100 GB free."""
    monkeypatch.delenv("MEDGPU_THREADS", raising=False)
    monkeypatch.delenv("MEDGPU_MEMORY_LIMIT", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=100 * GB))
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_ulimits", dict)

    def lay_out(membership, groups):
        (tmp_path / "cgroup").write_text(membership + "\n")
        for group, files in groups.items():
            (tmp_path / group).mkdir(parents=True, exist_ok=True)
            for name, content in files.items():
                (tmp_path / group / name).write_text(f"{content}\n")
        limits._cpu_quotas.cache_clear()

    yield lay_out
    limits._cpu_quotas.cache_clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_budget_is_half_of_what_a_cgroup_has_left_and_the_threads_match_its_quota(join, layout):
    join(*LAYOUTS[layout])
    assert compute.Backend().budget == (8 - 2) * GB // 2
    assert compute.thread_count() == 3


def test_without_limits_the_whole_computer_is_used(join):
    join("0::/user", {"user": V2_FREE, "other": V2_JOB})
    assert (compute.Backend().budget, compute.thread_count()) == (50 * GB, 64)


UNDER_ULIMIT = """
import os, resource, threading
resource.setrlimit(resource.RLIMIT_AS, (1536 << 20, resource.getrlimit(resource.RLIMIT_AS)[1]))
os.sched_getaffinity = lambda _: range(64)
import numpy as np
from napari_medgpu import compute
budget, threads = compute.Backend().budget, compute.thread_count()
together = threading.Barrier(threads, timeout=30)
held = compute.in_threads(lambda _: (np.empty(budget // threads, np.uint8), together.wait()), range(threads))
print(budget, threads)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux heeds ulimit -v")
def test_under_ulimit_all_threads_start_and_get_the_whole_budget():
    environment = {key: value for key, value in os.environ.items() if not key.startswith("MEDGPU_")}
    output = subprocess.check_output(
        [sys.executable, "-c", UNDER_ULIMIT], env=environment | {"OPENBLAS_NUM_THREADS": "1"}
    )
    budget, threads = map(int, output.split())
    assert 100 << 20 < budget < 768 << 20 and threads == 3
