"""`Systems.penalised` on the CPU. A lane whose voxel has settled takes the next one, so none waits for another."""

import numpy as np

from napari_medgpu.compute.blocks_cpu import product
from napari_medgpu.compute.jit import compiled_across_files
from napari_medgpu.compute.numba_internals.lanes import is_negative, load_row, multiply_add, store_row, subtract
from napari_medgpu.dmri.deconvolution.systems_cpu import copy_column, factorise, substitute


@compiled_across_files
def penalise(
    system: tuple[np.ndarray, ...],
    first: np.ndarray,
    amplitudes: np.ndarray,
    rounds: int,
    solutions: np.ndarray,
    places: np.ndarray,
    room: tuple[np.ndarray, ...],
) -> None:
    """`solutions` come with the sides in them. `places` and `room` are zeros, and are named below."""
    ends, rounds_left = places[0], places[1]  # one past each lane's voxel
    sides, x, weights, heights, changes = room
    taken = 0
    while True:
        is_busy = False
        for lane in range(len(ends)):
            if ends[lane] and not (rounds_left[lane] and changes[0, lane]):
                copy_column(x, lane, solutions, ends[lane] - 1)
                ends[lane] = 0
            if not ends[lane] and taken < len(first):
                copy_column(solutions, taken, sides, lane)
                for axis in range(len(weights)):
                    weights[axis, lane] = first[taken, axis] < 0
                taken += 1
                ends[lane] = taken
                rounds_left[lane] = rounds
            rounds_left[lane] -= 1
            is_busy |= ends[lane] > 0
        if not is_busy:
            return
        factorise(system, weights, len(x))
        substitute(system[0], sides, x)
        product(amplitudes, x, heights, 0)
        changed = subtract(load_row(weights, 0), load_row(weights, 0))
        for axis in range(len(weights)):
            weight = is_negative(load_row(heights, axis))
            change = subtract(weight, load_row(weights, axis))
            changed = multiply_add(change, change, changed)
            store_row(weights, axis, weight)
        store_row(changes, 0, changed)
