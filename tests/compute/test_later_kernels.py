"""Kernels that another process compiles while a job compiles its first."""

import os
import subprocess
import sys

import numba
import pytest

from napari_medgpu.compute.later_kernels import LaterKernels

SOURCE = """
import os
from napari_medgpu.compute.jit import kernel
if {fails_elsewhere} and os.getpid() != {pid}:
    raise RuntimeError
@kernel("int64(int64)")
def twice(x): return 2 * x
"""


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    def write(fails_elsewhere=False):
        (tmp_path / "later_loops.py").write_text(SOURCE.format(fails_elsewhere=fails_elsewhere, pid=os.getpid()))
        monkeypatch.syspath_prepend(tmp_path)
        return LaterKernels("later_loops")

    monkeypatch.setenv("MEDGPU_THREADS", "2")
    yield write
    sys.modules.pop("later_loops", None)


def compile_something():
    numba.njit(lambda: None)()


@pytest.mark.parametrize("fails_elsewhere", [False, True])
def test_they_come_from_the_cache_unless_the_other_process_failed(write_module, fails_elsewhere):
    later = write_module(fails_elsewhere)
    compile_something()
    twice = later.module().twice
    assert twice(21) == 42
    assert bool(twice.stats.cache_hits) != fails_elsewhere


def test_the_other_process_imports_nothing_from_the_working_folder(write_module, tmp_path, monkeypatch):
    (folder := tmp_path / "scans").mkdir()
    (folder / "pickle.py").write_text("raise RuntimeError")
    monkeypatch.chdir(folder)
    later = write_module()
    compile_something()
    assert later.module().twice.stats.cache_hits


@pytest.mark.parametrize(("threads", "compiles"), [("2", False), ("1", True)])
def test_no_process_starts_with_full_caches_or_on_one_core(write_module, monkeypatch, threads, compiles):
    commands = []
    monkeypatch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
    monkeypatch.setenv("MEDGPU_THREADS", threads)
    later = write_module()
    if compiles:
        compile_something()
    assert later.module().twice(21) == 42
    assert not commands
