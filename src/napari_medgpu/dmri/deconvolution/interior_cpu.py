"""The interior-point method of `SeveralShells` on the CPU. A lane whose voxel has converged takes the next one."""

from typing import Any

import numpy as np

from napari_medgpu.compute.blocks_cpu import product
from napari_medgpu.compute.jit import compiled_across_files, shared
from napari_medgpu.compute.numba_internals.lanes import (
    add,
    divide,
    load_row,
    maximum,
    multiply,
    multiply_add,
    store_row,
    subtract,
)
from napari_medgpu.dmri.deconvolution.systems_cpu import copy_column, factorise, substitute


@compiled_across_files
def minimise(
    system: tuple[np.ndarray, ...],
    matrices: tuple[np.ndarray, ...],
    start: tuple[np.ndarray, ...],
    limits: tuple[int, float, float],
    solutions: np.ndarray,
    places: np.ndarray,
    state: tuple[np.ndarray, ...],
    room: tuple[np.ndarray, ...],
) -> None:
    """`solutions` come with the sides in them. `start` has the columns that x, the slack and the duals start from."""
    ends, rounds_left = places[0], places[1]  # one past each lane's voxel
    sides, x, slack, duals, gaps = state
    rounds, least_gap, to_the_edge = limits
    taken = 0
    while True:
        is_busy = False
        for lane in range(len(ends)):
            if ends[lane] and not (rounds_left[lane] and gaps[0, lane] > least_gap):
                copy_column(x, lane, solutions, ends[lane] - 1)
                ends[lane] = 0
            if not ends[lane]:  # an idle lane starts again too, or it would run on into numbers that are slow
                copy_column(start[0], 0, x, lane)
                copy_column(start[1], 0, slack, lane)
                copy_column(start[2], 0, duals, lane)
            if not ends[lane] and taken < solutions.shape[1]:
                copy_column(solutions, taken, sides, lane)
                taken += 1
                ends[lane] = taken
                rounds_left[lane] = rounds
            rounds_left[lane] -= 1
            is_busy |= ends[lane] > 0
        if not is_busy:
            return
        _predict(system, matrices, state, room)
        _correct(system, matrices, state, room, to_the_edge)


@shared
def _predict(system: Any, matrices: Any, state: Any, room: Any) -> None:
    """Leaves the way downhill, the factors, and the `targets` of the products of slack and duals, over the slack."""
    normal, constraints, _ = matrices
    sides, x, slack, duals, _ = state
    downhill, step, inverse, change, targets = room
    zero = multiply(load_row(slack, 0), 0)
    gap = zero
    for row in range(len(slack)):
        store_row(inverse, row, divide(1, load_row(slack, row)))
        store_row(targets, row, multiply(load_row(duals, row), load_row(inverse, row)))
        gap = multiply_add(load_row(slack, row), load_row(duals, row), gap)
    product(normal, x, downhill, 0)
    for row in range(len(x)):
        store_row(downhill, row, subtract(load_row(sides, row), load_row(downhill, row)))
    factorise(system, targets, len(x))
    substitute(system[0], downhill, step)
    product(constraints, step, change, 0)

    steepest = add(zero, 1)
    total = zero
    for row in range(len(slack)):
        relative = multiply(load_row(change, row), load_row(inverse, row))
        steepest = maximum(steepest, maximum(subtract(0, relative), add(1, relative)))
        products = multiply(load_row(slack, row), load_row(duals, row))
        store_row(targets, row, multiply(multiply_add(relative, relative, relative), products))
        total = add(total, load_row(targets, row))
    share = divide(1, steepest)
    gained = multiply_add(multiply(share, share), divide(total, gap), share)
    left = maximum(subtract(1, maximum(gained, 0)), 0)
    centre = multiply(multiply(left, multiply(left, left)), divide(gap, len(slack)))
    for row in range(len(slack)):
        store_row(targets, row, multiply(add(load_row(targets, row), centre), load_row(inverse, row)))


@shared
def _correct(system: Any, matrices: Any, state: Any, room: Any, to_the_edge: float) -> None:
    _, constraints, transposed = matrices
    _, x, slack, duals, gaps = state
    downhill, step, inverse, change, targets = room
    product(transposed, targets, step, 0)
    for row in range(len(x)):
        store_row(downhill, row, add(load_row(downhill, row), load_row(step, row)))
    substitute(system[0], downhill, step)
    product(constraints, step, change, 0)

    dual_change = targets
    gap = multiply(load_row(slack, 0), 0)
    steepest = add(gap, to_the_edge)
    for row in range(len(slack)):
        relative = multiply(load_row(change, row), load_row(inverse, row))
        of_dual = subtract(subtract(divide(load_row(targets, row), load_row(duals, row)), relative), 1)
        steepest = maximum(steepest, maximum(subtract(0, relative), subtract(0, of_dual)))
        store_row(change, row, relative)
        store_row(dual_change, row, of_dual)
    share = divide(to_the_edge, steepest)
    for row in range(len(x)):
        store_row(x, row, multiply_add(share, load_row(step, row), load_row(x, row)))
    for row in range(len(slack)):
        store_row(slack, row, multiply(load_row(slack, row), multiply_add(share, load_row(change, row), 1)))
        store_row(duals, row, multiply(load_row(duals, row), multiply_add(share, load_row(dual_change, row), 1)))
        gap = multiply_add(load_row(slack, row), load_row(duals, row), gap)
    store_row(gaps, 0, gap)
