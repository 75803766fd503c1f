"""A fixed number of floats as one value, which stays in vector registers.

Numba vectorises only loops, and keeps no sums in registers across an outer one. The arithmetic takes numbers too.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from napari_medgpu.compute.rows import ROW_BYTES

_WORD = ir.IntType(32)
_FUSED = ["contract"]


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype = dtype
        self.width = width
        super().__init__(f"Lanes({dtype}, {width})")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.dtype).get_value_type(), kind.width))


def _address(context: Any, builder: Any, kind: Any, arguments: Any, vector: Any) -> Any:
    memory, index = arguments[:2]
    data = context.make_array(kind)(context, builder, memory).data if isinstance(kind, types.Array) else memory
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _load(typing: Any, memory: Any, index: Any, width: Any) -> Any:
    """A constant number of values from a flat index of a contiguous array, or of `scratch`. Bounds are not checked."""
    if not isinstance(width, types.IntegerLiteral):
        return None
    kind = Lanes(memory.dtype, width.literal_value)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, memory, arguments, context.get_value_type(kind)), align=1)

    return kind(memory, types.intp, width), emit


def _store(typing: Any, memory: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, memory, arguments, arguments[2].type), align=1)
        return context.get_dummy_value()

    return (types.none(memory, types.intp, value), emit) if value.dtype == memory.dtype else None


def _load_row(typing: Any, block: Any, row: Any) -> Any:
    """A row of a block from `rows.blocks_of`."""
    kind = Lanes(block.dtype, 8 * ROW_BYTES // block.dtype.bitwidth)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _address(context, builder, block, (arguments[0], _WORD(0)), context.get_value_type(kind))
        return builder.load(builder.gep(first, [arguments[1]]), align=1)

    return kind(block, types.intp), emit


def _store_row(typing: Any, block: Any, row: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = _address(context, builder, block, (arguments[0], _WORD(0)), arguments[2].type)
        builder.store(arguments[2], builder.gep(first, [arguments[1]]), align=1)
        return context.get_dummy_value()

    return (types.none(block, types.intp, value), emit) if value.dtype == block.dtype else None


def _is_negative(typing: Any, value: Any) -> Any:
    """1 in the lanes that are below 0, and 0 in the others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0].type
        zero = vector([0] * value.width)
        return builder.select(builder.fcmp_ordered("<", arguments[0], zero), vector([1] * value.width), zero)

    return value(value), emit


def _inverse_root(typing: Any, value: Any) -> Any:
    """1 / sqrt in the lanes that are above 0, and 0 in the others."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = arguments[0].type
        name = f"llvm.sqrt.v{value.width}f{value.dtype.bitwidth}"
        root = cgutils.get_or_insert_function(builder.module, ir.FunctionType(vector, [vector]), name)
        zero = vector([0] * value.width)
        inverse = builder.fdiv(vector([1] * value.width), builder.call(root, arguments))
        return builder.select(builder.fcmp_ordered(">", arguments[0], zero), inverse, zero)

    return value(value), emit


def _as_lanes(context: Any, builder: Any, value: Any, given: Any, kind: Lanes) -> Any:
    if isinstance(given, Lanes):
        return value
    vector = context.get_value_type(kind)
    first = builder.insert_element(vector(ir.Undefined), context.cast(builder, value, given, kind.dtype), _WORD(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_WORD, kind.width)([0] * kind.width))


def _arithmetic(instruction: Callable[..., Any]) -> Any:
    def typed(typing: Any, left: Any, right: Any) -> Any:
        kind = left if isinstance(left, Lanes) else right

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            sides = (_as_lanes(context, builder, *pair, kind) for pair in zip(arguments, (left, right), strict=True))
            return instruction(builder, *sides, flags=_FUSED)

        return kind(left, right), emit

    return intrinsic(typed)


def _larger(builder: Any, left: Any, right: Any, flags: list[str]) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _multiply_add(typing: Any, left: Any, right: Any, start: Any) -> Any:
    """left * right + start. Any but one of them may be a number."""
    kind = next(own for own in (left, right, start) if isinstance(own, Lanes))

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, c = (_as_lanes(context, builder, *pair, kind) for pair in zip(arguments, signature.args, strict=True))
        return builder.fadd(builder.fmul(a, b, flags=_FUSED), c, flags=_FUSED)

    return kind(left, right, start), emit


load: Any = intrinsic(prefer_literal=True)(_load)
store: Any = intrinsic(_store)
load_row: Any = intrinsic(_load_row)
store_row: Any = intrinsic(_store_row)
is_negative: Any = intrinsic(_is_negative)
inverse_root: Any = intrinsic(_inverse_root)
multiply_add: Any = intrinsic(_multiply_add)
add = _arithmetic(ir.IRBuilder.fadd)
subtract = _arithmetic(ir.IRBuilder.fsub)
multiply = _arithmetic(ir.IRBuilder.fmul)
divide = _arithmetic(ir.IRBuilder.fdiv)
maximum = _arithmetic(_larger)
