"""What this process may take of the computer: its cgroups' limits, its CPU affinity and its `ulimit`.

Dask reads the memory limit of the topmost cgroup alone, and the CPU quota of one level. SLURM and systemd set theirs
on a cgroup between that and the process's own, so every level is read here.
"""

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
_THREAD_BYTES = 128 << 20  # of address space: a stack, a malloc arena and a BLAS buffer
_SHARE_FOR_THREADS = 0.25  # of the address space


def usable_cores() -> int:
    """How many threads can run at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    by_address_space = [int(limit * _SHARE_FOR_THREADS / _THREAD_BYTES) for limit in _ulimits().values()]
    return max(1, min([cores, *_cpu_quotas(), *by_address_space]))


def free_memory(threads: int = 0) -> int:
    """Bytes that this process can still take, once it has started so many more `threads`."""
    import psutil

    free = free_shared_memory()
    for kind, limit in _ulimits().items():
        taken = getattr(psutil.Process().memory_info(), kind)
        free = min(free, limit - taken - threads * _THREAD_BYTES)
    return max(0, free)


def free_shared_memory() -> int:
    """Bytes that this process and those it starts can still take together. A `ulimit` holds for each by itself."""
    import psutil

    free = int(psutil.virtual_memory().available)
    for group in _groups("memory"):
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        if limits:
            free = min(free, min(limits) - _memory_taken(group))
    return max(0, free)


def _memory_taken(group: Path) -> int:
    """A cgroup's usage, less its cached files, which the kernel gives up on demand."""
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    cached = sum(int(counts.get(f"total_{name}", counts.get(name, 0))) for name in ("active_file", "inactive_file"))
    return max(0, sum(_numbers(group, "memory.current", "memory.usage_in_bytes")) - cached)


@cache
def _cpu_quotas() -> list[int]:
    """The cores' worth of time that each limited cgroup gets."""
    pairs = [_numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for group in _groups("cpu")]
    return [math.ceil(pair[0] / pair[1]) for pair in pairs if len(pair) == 2]


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in version 1 and version 2."""
    for line in _text(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        root = _CGROUPS / controllers
        parts = Path(path).parts[1:]
        while parts and not os.path.isdir(root.joinpath(*parts)):  # noqa: PTH112 - it never raises
            parts = parts[1:]  # a container sees its own cgroup as the root
        for depth in range(len(parts) + 1):
            yield root.joinpath(*parts[:depth])


def _ulimits() -> dict[str, int]:
    """`ulimit -v` and `ulimit -d` where they are set, by psutil's name for what they limit. Only Linux heeds them."""
    if sys.platform != "linux":
        return {}
    import resource

    limits = {"vms": resource.getrlimit(resource.RLIMIT_AS)[0], "data": resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return {kind: limit for kind, limit in limits.items() if limit != resource.RLIM_INFINITY}


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in those of the files that exist. No limit is written as `max` or -1."""
    return [int(word) for name in names for word in _words(group / name) if word.isdecimal()]


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
