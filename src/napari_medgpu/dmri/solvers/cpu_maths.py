"""Building blocks of the Numba kernels: axes, constraints and a solver."""

import math

from numpy import float32

from napari_medgpu.compute.jit import inlined
from napari_medgpu.compute.numba_internals import traced
from napari_medgpu.compute.numba_internals.stack import Floats, packed

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_SMALLEST_PIVOT = 1e-6  # as a share of the diagonal; below this a float32 pivot is rounding error


exp = traced.traced(traced.exp)
log = traced.traced(traced.log)


@inlined
def is_allowed(hoisted: Floats, limits: int) -> bool:
    """Whether the state that `prepare_signal` was given meets the constraints."""
    allowed = True
    for i in range(limits):
        allowed &= hoisted[i] >= 0
    return allowed


@inlined
def normalise(state: Floats, at: int) -> None:
    x = state[at]
    y = state[at + 1]
    z = state[at + 2]
    scale = 1.0 / math.sqrt(x * x + y * y + z * z)
    for i in range(at, at + 3):
        state[i] *= scale


@inlined
def straighten(state: Floats, at: int, twists: int) -> None:
    """Make an axis a unit vector, and the second of a pair a perpendicular one."""
    normalise(state, at)
    if twists:
        along = state[at] * state[at + 3] + state[at + 1] * state[at + 4] + state[at + 2] * state[at + 5]
        for i in range(at, at + 3):
            state[i + 3] -= along * state[i]
        normalise(state, at + 3)


@inlined
def solve(matrix: Floats, vector: Floats, size: int) -> None:
    """Solve a symmetric system in place by LDL'. An unknown that it does not determine comes out as 0."""
    for i in range(size):
        pivot = diagonal = matrix[packed(i, i)]
        for j in range(i):
            for k in range(j):
                matrix[packed(i, j)] -= matrix[packed(i, k)] * matrix[packed(j, k)]
        for j in range(i):
            factor = matrix[packed(i, j)] * matrix[packed(j, j)]  # finished rows hold 1 / pivot on the diagonal
            pivot -= factor * matrix[packed(i, j)]
            vector[i] -= factor * vector[j]
            matrix[packed(i, j)] = factor
        sound = pivot > float32(_SMALLEST_PIVOT) * diagonal + float32(1e-30)
        matrix[packed(i, i)] = float32(1) / pivot if sound else float32(0)
    for i in range(size - 1, -1, -1):
        vector[i] *= matrix[packed(i, i)]
        for j in range(i + 1, size):
            vector[i] -= matrix[packed(j, i)] * vector[j]
