"""Building blocks of the Numba kernels: stack scratch, an exp and a log that vectorise, axes, draws, a solver."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numba
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, int32, uint64

Floats: TypeAlias = Any
"""A pointer to float32 values, from `scratch`."""

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "nsz", "arcp"},
    "error_model": "numpy",
    "nogil": True,
    "no_cfunc_wrapper": True,
}
_LOG_2 = math.log(2)
_SMALLEST_PIVOT = 1e-6  # as a share of the diagonal; below this a float32 pivot is rounding error


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a part of a kernel."""
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def shared(function: Callable[..., Any]) -> Any:
    """Compile a large part of several kernels once."""
    return numba.njit(**_OPTIONS)(function)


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


@inlined
def exp(x: Any) -> Any:
    """e^x in float32, held between e^-40 and e^40 so that no square of it is denormal, which is slow."""
    twos = min(max(x, float32(-40)), float32(40)) * float32(1 / _LOG_2)
    biased = int32(twos + float32(127.5))
    r = (twos - float32(int32(biased - 127))) * float32(_LOG_2)
    tail = float32(1 / 24) + r * (float32(1 / 120) + r * (float32(1 / 720) + r * float32(1 / 5040)))
    series = float32(1) + r * (float32(1) + r * (float32(1 / 2) + r * (float32(1 / 6) + r * tail)))
    return series * int32(biased << 23).view(float32)


@inlined
def log(x: Any) -> Any:
    """The natural logarithm of a positive float32, by the series of atanh on a mantissa between 0.707 and 1.414."""
    bits = float32(x).view(int32)
    twos = int32(int32(bits - 0x3F3504F3) >> 23)
    mantissa = int32(bits - (twos << 23)).view(float32)
    z = (mantissa - float32(1)) / (mantissa + float32(1))
    s = z * z
    series = float32(2) + s * (float32(2 / 3) + s * (float32(2 / 5) + s * (float32(2 / 7) + s * float32(2 / 9))))
    return z * series + float32(twos) * float32(_LOG_2)


@inlined
def any_log(x: Any) -> Any:
    return select(x, log(x), float32(-math.inf) if x == 0 else float32(math.nan))


@inlined
def select(test: Any, then: Any, otherwise: Any) -> Any:
    return then if test > 0 else otherwise


@inlined
def is_allowed(hoisted: Floats, limits: int) -> bool:
    """Whether the state that `prepare_signal` was given meets the constraints."""
    allowed = True
    for i in range(limits):
        allowed &= hoisted[i] >= 0
    return allowed


@inlined
def normalise(state: Floats, at: int) -> None:
    scale = 1.0 / math.sqrt(state[at] ** 2 + state[at + 1] ** 2 + state[at + 2] ** 2)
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


@inlined
def packed(row: int, column: int) -> int:
    """The place of an element of a lower triangle that is stored row by row."""
    return row * (row + 1) // 2 + column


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
