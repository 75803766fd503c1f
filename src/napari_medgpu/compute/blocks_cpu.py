"""Matrix products within a compiled loop, where BLAS would need the GIL. Blocks come from `rows.blocks_of`."""

import numpy as np

from napari_medgpu.compute.jit import shared
from napari_medgpu.compute.numba_internals.lanes import load_row, multiply, multiply_add, store


@shared
def product(matrix: np.ndarray, block: np.ndarray, out: np.ndarray, column: int) -> None:
    """`matrix @ block`, into `out` from a column on. The sums of three rows fill AVX2's registers."""
    last = len(matrix) - 1
    for first in range(0, len(matrix), 3):
        second = min(first + 1, last)
        third = min(first + 2, last)
        values = load_row(block, 0)
        upper = multiply(values, matrix[first, 0])
        middle = multiply(values, matrix[second, 0])
        lower = multiply(values, matrix[third, 0])
        for k in range(1, matrix.shape[1]):
            values = load_row(block, k)
            upper = multiply_add(values, matrix[first, k], upper)
            middle = multiply_add(values, matrix[second, k], middle)
            lower = multiply_add(values, matrix[third, k], lower)
        store(out, first * out.shape[1] + column, upper)
        store(out, second * out.shape[1] + column, middle)
        store(out, third * out.shape[1] + column, lower)
