"""Single operations as CUDA C++, Numba or array code.

SymPy's own code printers write double literals and `pow`, either of which makes a float32 loop many times slower.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import sympy
from sympy import Expr, Symbol
from sympy.printing.precedence import precedence
from sympy.printing.str import StrPrinter

_LONGEST_PRODUCT = 32


class Printer(StrPrinter):
    printmethod = "_medgpu_code"  # no function prints itself
    literal = "{!r}"
    define = "    {} = {}"
    store = "    {}[{}] = {}"
    call: str
    """How a function is called, unless `calls` has it."""
    calls: ClassVar[dict[str, str]]

    def body(self, steps: list[tuple[Symbol, Expr]], array: str, results: Sequence[Expr]) -> str:
        lines = [self.define.format(name, self.doprint(value)) for name, value in steps]
        lines += [self.store.format(array, index, self.doprint(value)) for index, value in enumerate(results)]
        return "\n".join(lines)

    def _called(self, name: str, *arguments: str) -> str:
        return (
            self.calls[name].format(*arguments) if name in self.calls else self.call.format(name, ", ".join(arguments))
        )

    def _print(self, expr: Any, **settings: Any) -> str:
        if expr.is_number:
            return self.literal.format(float(expr))
        if isinstance(expr, sympy.Function):
            return self._called(type(expr).__name__, *map(self._print, expr.args))
        return super()._print(expr, **settings)

    def _print_Mul(self, expr: Expr) -> str:
        return " * ".join(self.parenthesize(factor, precedence(expr), strict=True) for factor in expr.args)

    def _print_Pow(self, expr: Expr, rational: bool = False) -> str:
        base = self.parenthesize(expr.base, precedence(expr))
        power = float(expr.exp)
        if not power.is_integer():
            if not (2 * power).is_integer():
                return self._called("exp", f"{self.literal.format(power)} * {self._called('log', base)}")
            base = self._called("sqrt", base)
            power = 2 * power
        if abs(power) > _LONGEST_PRODUCT:
            return self._called("pow", base, self.literal.format(power))
        product = f"({' * '.join([base] * abs(int(power)))})"
        return product if power > 0 else self._called("reciprocal", product)


class CudaPrinter(Printer):
    literal = "{!r}f"
    define = "  const float {} = {};"
    store = "  {}[{}] = {};"
    call = "{}f({})"
    calls: ClassVar[dict[str, str]] = {
        "Select": "({} > 0.0f ? {} : {})",
        "InverseRoot": "rsqrtf({})",
        "reciprocal": "(1.0f / {})",
        # sinf and cosf keep a path for huge angles that needs float64 and local memory.
        "sin": f"sinpif({1 / math.pi}f * ({{}}))",
        "cos": f"cospif({1 / math.pi}f * ({{}}))",
        "gamma": "tgammaf({})",
        "loggamma": "lgammaf({})",
    }


class FastCudaPrinter(CudaPrinter):
    """The card's own approximations, which are good to a few parts in 10^7, for the loop in which a sampler lives."""

    calls: ClassVar[dict[str, str]] = CudaPrinter.calls | {
        "exp": "__expf({})",
        "log": "__logf({})",
        "reciprocal": "__fdividef(1.0f, {})",
    }


class NumbaPrinter(Printer):
    """For the values of `traced`."""

    call = "traced.call({!r}, {})"
    calls: ClassVar[dict[str, str]] = {
        "Select": "traced.select({}, {}, {})",
        "InverseRoot": "(1 / traced.call('sqrt', {}))",
        "reciprocal": "(1 / {})",
        "exp": "traced.exp({})",
        "log": "traced.log({})",
        "loggamma": "traced.call('lgamma', {})",
    }


class ArrayPrinter(Printer):
    """For NumPy or CuPy as `xp`, in the precision of the arrays that it is given."""

    call = "xp.{}({})"
    calls: ClassVar[dict[str, str]] = {
        "Select": "xp.where({} > 0, {}, {})",
        "InverseRoot": "(1 / xp.sqrt({}))",
        "StickMoment": "stick_moment(int({}), {})",
        "reciprocal": "(1 / {})",
        "pow": "xp.power({}, {})",
        "atan2": "xp.arctan2({}, {})",
        "loggamma": "special(xp).gammaln({})",
        **{f"a{name}": f"xp.arc{name}({{}})" for name in ("sin", "cos", "tan")},
        **{name: f"special(xp).{name}({{}})" for name in ("erf", "erfc", "gamma")},
    }
