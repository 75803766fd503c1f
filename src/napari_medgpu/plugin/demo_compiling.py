"""Compiling for the first demo in a second process, while the window opens. Numba compiles on one core in each."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from napari_medgpu import __version__, compute
from napari_medgpu.io.cache import cache_folder

_SCRIPT = """
import json, sys
from napari_medgpu.core.operator import operator_named

for name, options in json.loads(sys.argv[2]):
    operator = operator_named(name)
    fitting = (job for job in operator.rehearsals() if job.get("model") == options.get("model"))
    operator.call(**{**next(fitting), **options}, device=sys.argv[1])
"""


@contextmanager
def compiling_ahead(jobs: Sequence[tuple[str, Mapping[str, Any]]], device: str) -> Iterator[None]:
    """Rehearse these operators, each with its options, unless an earlier demo has filled the caches.

    The demo waits for nothing here: what it does not find in the caches, it compiles itself.
    So the first of several is left to it, or both would compile that at the same time.
    """
    kind = "cuda" if compute.choose(device).backend.is_gpu else "cpu"
    folder = cache_folder() / "demo"
    marks = {name: folder / f"{name}-{kind}-{__version__}" for name, _ in jobs}
    wanted = [job for job in jobs[1:] or jobs if not marks[job[0]].exists()]
    if not wanted or compute.thread_count() < 2:
        yield
        return
    command = [sys.executable, "-P", "-c", _SCRIPT, device, json.dumps(wanted)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for mark in marks.values():
            mark.touch()
