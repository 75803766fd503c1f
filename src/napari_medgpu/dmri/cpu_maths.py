"""Building blocks of the Numba kernels: stack scratch, axes, draws, a solver."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, int32, uint64

from napari_medgpu.dmri import traced

Floats: TypeAlias = Any
"""A pointer to float32 values, from `scratch`."""

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}
_OF_PARTS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_SMALLEST_PIVOT = 1e-6  # as a share of the diagonal; below this a float32 pivot is rounding error


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel."""
    return numba.njit(forceinline=True, **_OF_PARTS)(function)


def shared(function: Callable[..., Any]) -> Any:
    """Compile a large part of several kernels once."""
    return numba.njit(**_OF_PARTS)(function)


def kernel(signature: str) -> Callable[[Callable[..., None]], Any]:
    """Compile a serial kernel at once, through Numba's cache where its module has a file."""

    def compiled(function: Callable[..., None]) -> Any:
        if "__file__" in function.__globals__:
            with suppress(Exception):  # a cache that is full, read-only or damaged fails in many ways
                return numba.njit(signature, cache=True, **_OPTIONS)(function)
        return numba.njit(signature, **_OPTIONS)(function)

    return compiled


def _scratch(context: Any, count: Any) -> Any:
    """A constant number of floats on the stack. Unlike an array's, they can be kept in registers."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(types.float32), size=count.literal_value)

    return types.CPointer(types.float32)(count), emit


scratch: Any = intrinsic(prefer_literal=True)(_scratch)
exp, log = traced.traced(traced.exp), traced.traced(traced.log)


@inlined
def is_allowed(hoisted: Floats, limits: int) -> bool:
    """Whether the state that `prepare_signal` was given meets the constraints."""
    allowed = True
    for i in range(limits):
        allowed &= hoisted[i] >= 0
    return allowed


@inlined
def normalise(state: Floats, at: int) -> None:
    x, y, z = state[at], state[at + 1], state[at + 2]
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
def uniforms(first: int, second: int, third: int, seed: int) -> tuple[Any, Any, Any, Any]:
    """Philox4x32-10 (Salmon et al. 2011) of a counter of three words, as four numbers strictly between 0 and 1."""
    word, half = uint64(0xFFFFFFFF), uint64(32)
    a, b, c, d = uint64(first), uint64(second), uint64(third), uint64(0)
    low, high = uint64(seed) & word, uint64(seed) >> half
    for _ in range(10):
        one, other = uint64(0xD2511F53) * a, uint64(0xCD9E8D57) * c
        a, b, c, d = (other >> half) ^ b ^ low, other & word, (one >> half) ^ d ^ high, one & word
        low, high = (low + uint64(0x9E3779B9)) & word, (high + uint64(0xBB67AE85)) & word
    return _unit(a), _unit(b), _unit(c), _unit(d)


@inlined
def _unit(bits: Any) -> Any:
    return (float32(int32(bits >> uint64(9))) + float32(0.5)) * float32(2.0**-23)


def _packed(context: Any, row: Any, column: Any) -> Any:
    """The place of an element of a lower triangle that is stored row by row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, column = arguments
        return builder.add(builder.ashr(builder.mul(row, builder.add(row, row.type(1))), row.type(1)), column)

    return types.intp(types.intp, types.intp), emit


packed: Any = intrinsic(_packed)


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
