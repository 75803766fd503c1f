"""Inverting many complex symmetric matrices of 2 to 4 rows side by side."""

from itertools import combinations_with_replacement
from typing import Any, TypeAlias

from napari_medgpu.compute.jit import part
from napari_medgpu.compute.numba_internals.stack import Floats, shifted
from napari_medgpu.compute.numba_internals.traced import Value, traced

LANES = 256
_IMAGINARY = 10 * LANES

_Complex: TypeAlias = tuple[Value, Value]


def _product(a: _Complex, b: _Complex) -> _Complex:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _sweep_of(n: int) -> Any:
    """What eliminates the first pivot of one matrix, and moves its row and column to the end."""
    places = {pair: slot * LANES for slot, pair in enumerate(combinations_with_replacement(range(n), 2))}

    def sweep(lane: Value) -> None:
        matrix = {pair: (lane[at], lane[at + _IMAGINARY]) for pair, at in places.items()}
        real, imaginary = matrix[0, 0]
        scale = 1 / (real * real + imaginary * imaginary)
        reciprocal = real * scale, -imaginary * scale
        factors = [_product(matrix[0, j], reciprocal) for j in range(1, n)]
        for (i, j), at in places.items():
            if j < n - 1:
                whole = matrix[i + 1, j + 1]
                taken = _product(factors[i], matrix[0, j + 1])
                value = whole[0] - taken[0], whole[1] - taken[1]
            else:
                value = factors[i] if i < n - 1 else (-reciprocal[0], -reciprocal[1])
            lane[at], lane[at + _IMAGINARY] = value

    return traced(sweep)


_sweep_2, _sweep_3, _sweep_4 = map(_sweep_of, (2, 3, 4))


@part
def invert(work: Floats, n: int) -> None:
    """Turn upper triangles into those of minus their inverses.

    `work` has rows of `LANES`: ten for the real parts, then ten for the imaginary.
    """
    for _ in range(n):
        if n == 2:
            for v in range(LANES):
                _sweep_2(shifted(work, v))
        elif n == 3:
            for v in range(LANES):
                _sweep_3(shifted(work, v))
        else:
            for v in range(LANES):
                _sweep_4(shifted(work, v))
