"""What importing loads, the layering, and the examples in docstrings and docs."""

import dataclasses
import doctest
import graphlib
import importlib
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import napari_medgpu as mg

ROOT = Path(__file__).parents[1]


def test_the_operators_import_neither_qt_nor_cupy_nor_a_compiler():
    script = "import sys, napari_medgpu as mg; mg.load, mg.cluster, mg.denoise, mg.dmri, mg.fmri; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "nibabel" in loaded and not {"cupy", "napari", "qtpy", "PyQt6", "numba", "sympy"} & set(loaded)


def test_imports_point_only_downward(monkeypatch):
    linter = pytest.importorskip("importlinter.cli", reason="import-linter is not installed")
    monkeypatch.chdir(ROOT)
    assert linter.lint_imports(no_cache=True) == 0


def test_no_modules_import_each_other_in_a_circle():
    graph = pytest.importorskip("grimp", reason="import-linter is not installed").build_graph(
        "napari_medgpu", cache_dir=None
    )
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 500


@pytest.mark.parametrize(
    ("script", "unwanted"),
    [
        (
            "import napari_medgpu as mg; mg.fmri.group_test",
            {"napari_medgpu.io.dicom.images", "napari_medgpu.fmri.realtime"},
        ),
        ("from napari_medgpu.cli import app_with; app_with(['group'])", {"pydicom", "nilearn"}),
        ("from napari_medgpu.cli import app_with; app_with([])", {"numpy", "napari_medgpu.core.operator"}),
    ],
)
def test_a_group_test_and_the_list_of_commands_import_only_what_they_need(script, unwanted):
    command = [sys.executable, "-c", f"import sys; {script}; print(*sys.modules)"]
    assert not unwanted & set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


@pytest.mark.parametrize(
    "operator", ["denoise.adaptive", "fmri.group_test", "cluster.kmeans", "cluster.predict", "fmri.RealTimeSession"]
)
def test_the_example_in_a_docstring_runs(operator):
    package, name = operator.split(".")
    outcome = doctest.testmod(importlib.import_module(getattr(getattr(mg, package), name).__module__))
    assert outcome.attempted and not outcome.failed


def test_the_script_in_the_readme_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    maps = np.random.default_rng(0).normal(1, 1, (10, 6, 7, 8))
    for name, values in (("heart", maps), ("contrasts", maps), ("mask", maps[0] > 0)):
        mg.save(values, f"{name}.nii.gz")
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], {})
    assert mg.load("heart_clean.nii.gz").shape == maps.shape and mg.load("group/p_fwe.nii.gz").data.min() < 0.05


def test_a_result_is_frozen_can_be_pickled_and_lists_its_names():
    result = mg.cluster.kmeans(np.eye(3), 2, device="cpu")
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.seconds = 0
    with pytest.raises(TypeError):
        result.settings["k"] = 3
    with pytest.raises(KeyError, match="not among labels"):
        result["label"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result))["labels"], np.eye(3) + 1)
