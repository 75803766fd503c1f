"""Vector lanes in Numba loops, and the cache of loops that call parts in other files."""

import importlib
import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_medgpu.compute.blocks_cpu import product
from napari_medgpu.compute.numba_internals.lanes import (
    add,
    divide,
    inverse_root,
    is_negative,
    load,
    load_row,
    maximum,
    multiply,
    multiply_add,
    store,
    store_row,
    subtract,
)
from napari_medgpu.compute.rows import ROW_BYTES, blocks_of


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


@numba.njit
def _combine_rows(block):
    first, second = load_row(block, 0), load_row(block, 1)
    store_row(block, 2, add(divide(maximum(first, second), second), is_negative(first)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_block_s_rows_compute_as_numpy_does(dtype):
    before, block, after = blocks_of(dtype, 1, 3, 2)
    block[:2] = first, second = np.random.default_rng(0).normal(size=block[:2].shape)
    _combine_rows(block)
    np.testing.assert_allclose(block[2], np.maximum(first, second) / second + (first < 0), rtol=1e-5)
    assert block.ctypes.data % ROW_BYTES == 0 and not before.any() and not after.any()


@numba.njit
def _product(matrix, block, out, column):
    product(matrix, block, out, column)


@given(st.integers(1, 8), st.integers(1, 9), st.integers(0, 5), st.integers(0, 99))
def test_a_block_s_product_is_right_and_stays_in_its_columns(rows, depth, column, seed):
    rng = np.random.default_rng(seed)
    matrix = rng.normal(size=(rows, depth))
    (block,) = blocks_of(np.float64, depth)
    block[:] = rng.normal(size=block.shape)
    out, expected = np.zeros((2, rows, block.shape[1] + 5))
    expected[:, column : column + block.shape[1]] = matrix @ block
    _product(matrix, block, out, column)
    np.testing.assert_allclose(out, expected, atol=1e-12)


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
