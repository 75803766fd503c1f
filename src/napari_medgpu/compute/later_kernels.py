"""Compiling on another core the CPU kernels that a job needs later. Importing this module imports Numba.

Numba compiles one function at a time in a process. So another process loads the module, which fills the cache.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from importlib import import_module
from types import ModuleType
from weakref import WeakSet

from numba.core import event

from napari_medgpu.compute.threads import in_background, thread_count

_HELPER = "import os, pickle, sys; pickle.load(sys.stdin.buffer)(); os._exit(0)"


class LaterKernels:
    """A module of `jit.kernel`s. It is compiled elsewhere only if this process has to compile something before it."""

    def __init__(self, name: str, load: Callable[[], ModuleType] | None = None) -> None:
        """`load` takes the place of importing the module `name`, and is pickled."""
        self._load = load or partial(import_module, name)
        self._helper: Future[None] | None = None
        if name not in sys.modules:
            with _changing:
                _expected.add(self)

    def module(self) -> ModuleType:
        """Wait for the other process, if there is one. What it has failed in is compiled here."""
        with _changing:
            _expected.discard(self)
        if self._helper is not None:
            wait([self._helper])
        return self._load()

    def start(self) -> None:
        self._helper = in_background(partial(_run_apart, self._load))


def _run_apart(work: Callable[[], object]) -> None:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", _HELPER]
    subprocess.run(command, input=pickle.dumps(work), env=environment, capture_output=True, check=False)


_expected = WeakSet[LaterKernels]()
_changing = threading.Lock()


class _CacheMisses(event.Listener):
    def on_start(self, event: object) -> None:
        with _changing:
            while _expected and thread_count() > 1:
                _expected.pop().start()

    def on_end(self, event: object) -> None:
        """Nothing."""


event.register("numba:compile", _CacheMisses())
