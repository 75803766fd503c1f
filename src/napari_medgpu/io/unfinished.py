"""The temporary names of files that are being written, and removing those that killed processes have left.

A name says which process writes it, and where that runs. Locks would not do: some shared file systems grant one lock
to two machines at once.
"""

import hashlib
import os
import platform
import re
import secrets
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_NAME = re.compile(r"\.medgpu-(?:(?P<host>[0-9a-f]{12})-(?P<pid>\d{1,9})-)?[0-9a-f]{12}\.part")
_ABANDONED_SECONDS = 7 * 24 * 3600
_SHARE_OF_TIME = 0.02  # for listing a large folder that many files are saved to
_QUICK_LISTING_SECONDS = 0.005

_next_listing: dict[Path, float] = {}


def temporary_beside(path: Path) -> Path:
    """A new name in the folder of `path`, marked as this process's."""
    return path.with_name(f".medgpu-{_host()}-{os.getpid()}-{secrets.token_hex(6)}.part")


def remove_abandoned(folder: Path) -> None:
    """Delete the temporary files in `folder` whose writer has ended."""
    started = time.monotonic()
    if started < _next_listing.get(folder, 0):
        return
    with suppress(OSError):
        for name in filter(None, map(_NAME.fullmatch, os.listdir(folder))):  # noqa: PTH208 - no Path for each file
            with suppress(OSError):
                if _is_abandoned(folder / name[0], name["host"], name["pid"]):
                    (folder / name[0]).unlink()
    seconds = time.monotonic() - started
    if seconds > _QUICK_LISTING_SECONDS:
        _next_listing[folder] = started + seconds / _SHARE_OF_TIME


def _is_abandoned(file: Path, host: str | None, pid: str) -> bool:
    """A process elsewhere cannot be asked, so its file must have lain unchanged for a week."""
    if host != _host():
        return time.time() - file.stat().st_mtime > _ABANDONED_SECONDS
    import psutil

    try:
        return bool(psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return True
    except psutil.AccessDenied:
        return False


@cache
def _host() -> str:
    """A digest that two processes share only if each can look up the other's ID.

    Machines may share a name, containers number their processes apart, and other accounts' processes may be hidden.
    """
    parts: list[object] = [platform.node()]
    with suppress(OSError):  # only Linux has these
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_bytes())
        parts.append(Path("/proc/self/ns/pid").readlink())
        parts.append(Path("/proc/self").stat().st_uid)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
