"""`medgpu compile`."""

import os
import subprocess
import sys

import numpy as np
import pytest

import napari_medgpu as mg
from napari_medgpu.core import catalogue
from napari_medgpu.core.operator import operator_named


def test_a_first_run_compiles_nothing_after_it(tmp_path):
    cache = tmp_path / "cache"
    mg.save(mg.Volume(np.random.default_rng(0).normal(size=(5, 6, 7)), np.eye(4)), tmp_path / "scan.nii")

    def medgpu(line):
        command = [sys.executable, "-m", "napari_medgpu.cli", *line.split(), "--device", "cpu"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": str(cache)}, check=True)
        return set(cache.rglob("*.nbc"))

    compiled = medgpu("compile resample")
    assert compiled and medgpu("resample scan.nii fine.nii --target 0.5") == compiled


@pytest.mark.parametrize("name", [name for _, names in catalogue.COMMANDS.values() for name in names])
def test_every_rehearsal_is_a_call_that_its_operator_accepts(name):
    operator = operator_named(name)
    for arguments in operator.rehearsals():
        checked = operator.checked(**arguments, **operator.computing("cpu", print))
        assert checked.get("device") == ("cpu" if "device" in operator.options else None)


def test_an_operator_without_progress_compiles_too(medgpu):
    code, printed, _ = medgpu("compile jacobian --device cpu")
    assert code == 0 and printed.startswith("Compiled for cpu")


def test_an_unknown_command_is_refused(medgpu):
    code, _, error = medgpu("compile smoothen")
    assert code == 2 and "'smoothen'" in error
