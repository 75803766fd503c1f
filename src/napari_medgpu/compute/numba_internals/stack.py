"""Scratch floats on the stack, pointers to those of an array, and places in a packed triangle."""

from typing import Any, TypeAlias

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Floats: TypeAlias = Any
"""A pointer to float32 values, from `scratch` or `flat`."""


def _scratch(context: Any, count: Any) -> Any:
    """A constant number of floats on the stack. Unlike an array's, they can be kept in registers."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_data_type(types.float32), size=count.literal_value)

    return types.CPointer(types.float32)(count), emit


scratch: Any = intrinsic(prefer_literal=True)(_scratch)


def _flat(context: Any, array: Any) -> Any:
    """A pointer to the values of a contiguous array, which compiles to far less code than `ravel` and its indexing.

    Negative indices do not wrap around. The array must be an argument of the kernel, so that it stays alive.
    """
    if array.layout != "C":
        return None

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.make_array(array)(context, builder, arguments[0]).data

    return types.CPointer(array.dtype)(array), emit


flat: Any = intrinsic(_flat)


def _shifted(context: Any, pointer: Any, count: Any) -> Any:
    """A pointer to so many values further on."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.intp), emit


shifted: Any = intrinsic(_shifted)


def _packed(context: Any, row: Any, column: Any) -> Any:
    """The place of an element of a lower triangle that is stored row by row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        row, column = arguments
        return builder.add(builder.ashr(builder.mul(row, builder.add(row, row.type(1))), row.type(1)), column)

    return types.intp(types.intp, types.intp), emit


packed: Any = intrinsic(_packed)
