"""Vector lanes in Numba loops, and the cache of loops that call parts in other files."""

import importlib
import sys

import numba
import numpy as np
import pytest

from napari_medgpu.compute.numba_internals.lanes import inverse_root, load, multiply, multiply_add, store, subtract


@numba.njit
def _combine(values, out):
    first = load(values, 1, 8)
    store(out, 2, subtract(multiply_add(first, 3, inverse_root(load(values, 9, 8))), multiply(first, first)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_lanes_compute_as_numpy_does(dtype):
    values = np.random.default_rng(0).normal(size=17).astype(dtype)
    out = np.zeros(11, dtype)
    _combine(values, out)
    roots = np.where(values[9:] > 0, np.abs(values[9:]) ** -0.5, 0)
    np.testing.assert_allclose(out, np.r_[0, 0, 3 * values[1:9] + roots - values[1:9] ** 2, 0], rtol=1e-5)


def test_a_loop_is_compiled_again_when_a_part_in_another_file_changes(tmp_path, monkeypatch):
    package = importlib.import_module("napari_medgpu")
    monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path)])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    start = "from napari_medgpu.compute.jit import compiled_across_files, inlined\n"
    loop = "from napari_medgpu.toy_part import part\n@compiled_across_files\ndef loop():\n    return part()\n"
    (tmp_path / "toy_loop.py").write_text(start + loop)
    for value in 1, 2:
        (tmp_path / "toy_part.py").write_text(f"{start}@inlined\ndef part():\n    return {value}\n")
        importlib.invalidate_caches()
        assert importlib.import_module("napari_medgpu.toy_loop").loop() == value
        for name in "toy_loop", "toy_part":
            del sys.modules[f"napari_medgpu.{name}"]
            delattr(package, name)
