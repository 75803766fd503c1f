"""systems.cu for the CPU, which works on a block of voxels at once, each in a lane (see `compute.blocks_cpu`)."""

import numpy as np

from napari_medgpu.compute.blocks_cpu import product
from napari_medgpu.compute.jit import shared
from napari_medgpu.compute.numba_internals.lanes import (
    inverse_root,
    load_row,
    multiply,
    multiply_add,
    store_row,
    subtract,
)


@shared
def factorise(system: tuple[np.ndarray, ...], weights: np.ndarray, unknowns: int) -> None:
    """Make the matrices of these weights, and factorise them. `system` is from `Systems.for_lanes`.

    The factor holds the reciprocals of its diagonal. A pivot that rounding has used up takes its unknown out.
    """
    factor, moments, to_moments, base, starts, which, shares = system
    product(to_moments, weights, moments, 0)
    for at in range(len(base)):
        total = multiply_add(load_row(moments, 0), 0, base[at])
        for term in range(starts[at], starts[at + 1]):
            total = multiply_add(load_row(moments, which[term]), shares[term], total)
        store_row(factor, at, total)
    for row in range(unknowns):
        own = row * (row + 1) // 2
        for column in range(row + 1):
            above = column * (column + 1) // 2
            total = load_row(factor, own + column)
            for k in range(column):
                total = subtract(total, multiply(load_row(factor, own + k), load_row(factor, above + k)))
            total = multiply(total, load_row(factor, above + column)) if column < row else inverse_root(total)
            store_row(factor, own + column, total)


@shared
def substitute(factor: np.ndarray, sides: np.ndarray, x: np.ndarray) -> None:
    for row in range(len(x)):
        own = row * (row + 1) // 2
        total = load_row(sides, row)
        for k in range(row):
            total = subtract(total, multiply(load_row(factor, own + k), load_row(x, k)))
        store_row(x, row, multiply(total, load_row(factor, own + row)))
    for row in range(len(x) - 1, -1, -1):
        own = row * (row + 1) // 2
        known = multiply(load_row(x, row), load_row(factor, own + row))
        store_row(x, row, known)
        for k in range(row):
            store_row(x, k, subtract(load_row(x, k), multiply(load_row(factor, own + k), known)))


@shared
def copy_column(source: np.ndarray, own: int, target: np.ndarray, other: int) -> None:
    for row in range(len(source)):
        target[row, other] = source[row, own]
