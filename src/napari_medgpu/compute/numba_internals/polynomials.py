"""A homogeneous polynomial in x, y and z at one point, with its terms side by side in vector registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

BLOCK = 16

_WORD = ir.IntType(32)
_FUSED = ["contract"]


def _powers(degree: int) -> list[tuple[int, int, int]]:
    """Those of x, y and z in each term: from the highest power of x down, and within that of y."""
    return [(degree - rest, rest - k, k) for rest in range(degree + 1) for k in range(rest + 1)]


def _picked(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_WORD, len(lanes))(lanes))


def _monomials(builder: Any, known: dict[int, Any], degree: int, wanted: list[tuple[int, int, int]]) -> Any:
    """Each is the product of two of half the degree, so a few shuffles give them all. `known` has whole degrees."""
    halves = degree // 2, degree - degree // 2
    for half in halves:
        if half not in known:
            known[half] = _monomials(builder, known, half, _powers(half))
    lefts = []
    rights = []
    for powers in wanted + wanted[:1] * (-len(wanted) % BLOCK):
        left = next(own for own in _powers(halves[0]) if all(a <= b for a, b in zip(own, powers, strict=True)))
        right: Any = tuple(b - a for a, b in zip(left, powers, strict=True))
        lefts.append(_powers(halves[0]).index(left))
        rights.append(_powers(halves[1]).index(right))
    return builder.fmul(_picked(builder, known[halves[0]], lefts), _picked(builder, known[halves[1]], rights))


def _polynomial(typing: Any, terms: Any, degree: Any, x: Any, y: Any, z: Any) -> Any:
    """`terms` are `scratch`, filled up with zeros to whole blocks. The degree, 2 or more, is a tuple's length."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), BLOCK)
        point = vector([0] * BLOCK)
        for axis, value in enumerate(arguments[2:]):
            point = builder.insert_element(point, value, _WORD(axis))
        known = {1: point}
        powers = _powers(len(degree))
        total = None
        for first in range(0, len(powers), BLOCK):
            address = builder.bitcast(builder.gep(arguments[0], [_WORD(first)]), vector.as_pointer())
            monomials = _monomials(builder, known, len(degree), powers[first : first + BLOCK])
            products = builder.fmul(builder.load(address, align=1), monomials, flags=_FUSED)
            total = products if total is None else builder.fadd(total, products, flags=_FUSED)
        for half in (8, 4, 2, 1):
            total = builder.fadd(*(_picked(builder, total, [*range(start, start + half)]) for start in (0, half)))
        return builder.extract_element(total, _WORD(0))

    return types.float32(terms, degree, types.float32, types.float32, types.float32), emit


polynomial: Any = intrinsic(_polynomial)
