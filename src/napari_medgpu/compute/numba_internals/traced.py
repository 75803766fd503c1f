"""Straight-line float32 code for the CPU's kernels, written into them as LLVM instructions.

A `traced` function is run once, while its caller is compiled, on values that record what is done to them. Numba would
take seconds to infer the types of a model's hundreds of lines, which are all float32.
"""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_FLOAT = ir.FloatType()
_INTEGER = ir.IntType(32)
_LOG_2 = math.log(2)


def _arithmetic(instruction: str, *, is_reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        operands = (self.held, self.like(other).held)
        return self.like(getattr(self.builder, instruction)(*operands[:: -1 if is_reflected else 1]))

    return operator


class Value:
    """A float32, or a pointer to some, in the function that is being compiled."""

    def __init__(self, context: Any, builder: Any, held: Any) -> None:
        self.context = context
        self.builder = builder
        self.held = held

    def like(self, other: Any) -> "Value":
        """A number or an instruction's result, in the same function."""
        if isinstance(other, Value):
            return other
        return Value(self.context, self.builder, other if isinstance(other, ir.Value) else _FLOAT(float(other)))

    __add__ = __radd__ = _arithmetic("fadd")
    __mul__ = __rmul__ = _arithmetic("fmul")
    __sub__ = _arithmetic("fsub")
    __rsub__ = _arithmetic("fsub", is_reflected=True)
    __truediv__ = _arithmetic("fdiv")
    __rtruediv__ = _arithmetic("fdiv", is_reflected=True)

    def __neg__(self) -> "Value":
        return self.like(self.builder.fneg(self.held))

    def __getitem__(self, index: int) -> "Value":
        return self.like(self.builder.load(self.builder.gep(self.held, [_INTEGER(index)])))

    def __setitem__(self, index: int, value: Any) -> None:
        self.builder.store(self.like(value).held, self.builder.gep(self.held, [_INTEGER(index)]))

    def choose(self, comparison: str, other: Any, then: Any, otherwise: Any) -> "Value":
        """`then` where this compares so with `other`, which NaN never does."""
        holds = self.builder.fcmp_ordered(comparison, self.held, self.like(other).held)
        return self.like(self.builder.select(holds, self.like(then).held, self.like(otherwise).held))


def traced(function: Callable[..., Any]) -> Any:
    """Make a function of one to three floats or pointers callable from a kernel. With a float first, it gives one."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = function(*(Value(context, builder, argument) for argument in arguments))
        return context.get_dummy_value() if result is None else result.held

    def typed(*given: Any) -> Any:
        wanted = [kind if isinstance(kind, types.CPointer) else types.float32 for kind in given]
        return (types.void if isinstance(given[0], types.CPointer) else types.float32)(*wanted), emit

    forms = [lambda _, a: typed(a), lambda _, a, b: typed(a, b), lambda _, a, b, c: typed(a, b, c)]
    return intrinsic(forms[function.__code__.co_argcount - 1])


def call(name: str, *arguments: Any) -> Value:
    """A function of Python's `math`, as Numba has it."""
    some = next(argument for argument in arguments if isinstance(argument, Value))
    typing = some.context.typing_context
    function = typing.resolve_value_type(getattr(math, name))
    signature = function.get_call_type(typing, (types.float32,) * len(arguments), {})
    held = [some.like(argument).held for argument in arguments]
    return some.like(some.context.get_function(function, signature)(some.builder, held))


def select(test: Value, then: Any, otherwise: Any) -> Value:
    return test.choose(">", 0, then, otherwise)


def exp(x: Value) -> Value:
    """e^x in a form that vectorises. At the two ends of float32's range, the power of two becomes 0 or infinity."""
    build = x.builder
    twos = x.choose("<", -88, -88, x.choose(">", 89, 89, x)) * (1 / _LOG_2)
    biased = build.fptosi(twos.choose("==", twos, twos + 127.5, 127).held, _INTEGER)
    r = (twos - build.sitofp(build.sub(biased, _INTEGER(127)), _FLOAT)) * _LOG_2
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))))
    return series * build.bitcast(build.shl(biased, _INTEGER(23)), _FLOAT)


def log(x: Value) -> Value:
    """The natural logarithm, by the series of atanh on a mantissa between 0.707 and 1.414."""
    build = x.builder
    bits = build.bitcast(x.held, _INTEGER)
    twos = build.ashr(build.sub(bits, _INTEGER(0x3F3504F3)), _INTEGER(23))
    mantissa = x.like(build.bitcast(build.sub(bits, build.shl(twos, _INTEGER(23))), _FLOAT))
    z = (mantissa - 1) / (mantissa + 1)
    s = z * z
    value = (
        z * (2 + s * (2 / 3 + s * (2 / 5 + s * (2 / 7 + s * (2 / 9))))) + x.like(build.sitofp(twos, _FLOAT)) * _LOG_2
    )
    return select(x, value, x.choose("==", 0, -math.inf, math.nan))
