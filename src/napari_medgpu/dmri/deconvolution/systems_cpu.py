"""systems.cu for the CPU, which works on a block of voxels at once, each in a lane."""

import numpy as np

from napari_medgpu.compute.jit import compiled_across_files, inlined
from napari_medgpu.compute.numba_internals.lanes import inverse_root, load, multiply, multiply_add, store, subtract
from napari_medgpu.dmri.deconvolution.layout import LANES


@compiled_across_files
def solve(
    moments: np.ndarray,
    base: np.ndarray,
    starts: np.ndarray,
    which: np.ndarray,
    shares: np.ndarray,
    kept: np.ndarray,
    sides: np.ndarray,
    room: np.ndarray,
) -> None:
    """`moments` is (moment, voxel). It and `kept` are empty where the kernel has null.

    `room` is zeros for a block's factor, moments and unknowns.
    """
    unknowns, voxels = sides.shape
    size = len(base) * LANES
    x = room[size:]
    own = room[size + unknowns * LANES :]
    for first in range(0, voxels, LANES):
        factor = kept[first // LANES * size :] if len(kept) else room
        if len(moments):
            _gather(moments, first, own)
            for at in range(len(base)):
                total = multiply_add(load(own, 0, LANES), 0, base[at])
                for term in range(starts[at], starts[at + 1]):
                    total = multiply_add(load(own, which[term] * LANES, LANES), shares[term], total)
                store(factor, at * LANES, total)
            _factorise(factor, unknowns)
        _gather(sides, first, x)
        _substitute(factor, x, unknowns)
        for row in range(unknowns):
            for lane in range(min(LANES, voxels - first)):
                sides[row, first + lane] = x[row * LANES + lane]


@inlined
def _gather(rows: np.ndarray, first: int, block: np.ndarray) -> None:
    voxels = rows.shape[1]
    for row in range(len(rows)):
        if first + LANES <= voxels:
            store(block, row * LANES, load(rows, row * voxels + first, LANES))
        else:
            for lane in range(voxels - first):
                block[row * LANES + lane] = rows[row, first + lane]


@inlined
def _factorise(factor: np.ndarray, unknowns: int) -> None:
    """The factor holds the reciprocals of its diagonal. A pivot that rounding has used up takes its unknown out."""
    for row in range(unknowns):
        own = row * (row + 1) // 2 * LANES
        for column in range(row + 1):
            above = column * (column + 1) // 2 * LANES
            total = load(factor, own + column * LANES, LANES)
            for k in range(0, column * LANES, LANES):
                total = subtract(total, multiply(load(factor, own + k, LANES), load(factor, above + k, LANES)))
            total = (
                multiply(total, load(factor, above + column * LANES, LANES)) if column < row else inverse_root(total)
            )
            store(factor, own + column * LANES, total)


@inlined
def _substitute(factor: np.ndarray, x: np.ndarray, unknowns: int) -> None:
    for row in range(unknowns):
        own = row * (row + 1) // 2 * LANES
        total = load(x, row * LANES, LANES)
        for k in range(0, row * LANES, LANES):
            total = subtract(total, multiply(load(factor, own + k, LANES), load(x, k, LANES)))
        store(x, row * LANES, multiply(total, load(factor, own + row * LANES, LANES)))
    for row in range(unknowns - 1, -1, -1):
        own = row * (row + 1) // 2 * LANES
        known = multiply(load(x, row * LANES, LANES), load(factor, own + row * LANES, LANES))
        store(x, row * LANES, known)
        for k in range(0, row * LANES, LANES):
            store(x, k, subtract(load(x, k, LANES), multiply(load(factor, own + k, LANES), known)))
