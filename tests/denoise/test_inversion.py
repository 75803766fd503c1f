"""The CPU's inversion of many small complex matrices."""

import numba
import numpy as np
import pytest

from napari_medgpu.compute.numba_internals.stack import flat
from napari_medgpu.denoise.inversion_cpu import LANES, invert


@numba.njit
def inverted(work, n):
    invert(flat(work), n)


@pytest.mark.parametrize("n", [2, 3, 4])
def test_it_gives_minus_numpys_inverse(n):
    roots = np.random.default_rng(n).normal(size=(LANES, n, n))
    matrices = np.eye(n) + 1j * roots @ roots.transpose(0, 2, 1)
    rows, columns = np.triu_indices(n)
    work = np.zeros((2, 10, LANES), np.float32)
    work[:, : len(rows)] = matrices.real[:, rows, columns].T, matrices.imag[:, rows, columns].T
    inverted(work, n)
    found = (work[0] + 1j * work[1])[: len(rows)].T
    np.testing.assert_allclose(found, -np.linalg.inv(matrices)[:, rows, columns], atol=1e-5)


def test_an_array_with_gaps_gives_no_pointer():
    with pytest.raises(numba.TypingError):
        inverted(np.zeros((20, 2 * LANES), np.float32)[:, ::2], 2)
