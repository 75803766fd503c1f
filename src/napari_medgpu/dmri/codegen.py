"""Turns a SymPy model into code for both devices: its signal and its Jacobian, in float32.

Each part of the expression is computed as seldom as it can be:

- what depends on the measurement alone becomes a column of a table, which `tabulate` makes once, in float64;
- what depends on the unknowns alone is hoisted into `prepare(state, hoisted)`, which runs once a step;
- the rest is `evaluate(hoisted, row, out)`, which gives the signal and then its derivatives for one row of the table.

A state holds the parameters and then, for each axis, its unit vector and two tangents. An axis's two derivatives are
along those tangents, so that no direction is a pole.
"""

from collections.abc import Iterable
from typing import Any

import sympy
from sympy import Expr, Symbol
from sympy.printing.numpy import NumPyPrinter
from sympy.printing.precedence import precedence
from sympy.printing.str import StrPrinter
from sympy.utilities.misc import as_int

from napari_medgpu.dmri.model import GRADIENT, B, Model
from napari_medgpu.dmri.model_code import ModelCode
from napari_medgpu.dmri.primitives import Recurrence

_MEASUREMENT = (B, *GRADIENT)

_CUDA = """\
{constants}

__device__ __forceinline__ void prepare(const float* state, float* hoisted) {{
{prepare}
}}

__device__ __forceinline__ void evaluate(const float* hoisted, const float* row, float* out) {{
{evaluate}
}}
"""

_NUMBA = """\
from numpy import float32

from napari_medgpu.dmri.cpu_maths import exp, inlined

{constants}


@inlined
def prepare(state, hoisted):
{prepare}


@inlined
def evaluate(hoisted, row, out):
{evaluate}
"""

_TABLE = """\
import numpy

from napari_medgpu.dmri.stick import stick_moment


def tabulate({arguments}):
    return numpy.stack([{columns}])
"""


def generate(model: Model) -> ModelCode:
    """Differentiate `model` and print it."""
    program = _Program(model)
    constants = {
        "N_PARAMETERS": len(model.parameters),
        "N_AXES": len(model.cosines),
        "N_COLUMNS": len(program.columns),
        "N_HOISTED": len(program.hoisted),
    }

    def printed(template: str, printer: _Float32Printer) -> str:
        return template.format(
            constants="\n".join(printer.constant.format(*item) for item in constants.items()),
            prepare=printer.body(program.per_step, "hoisted", program.hoisted),
            evaluate=printer.body(program.per_measurement, "out", program.outputs),
        )

    return ModelCode(
        names=[str(parameter.symbol) for parameter in model.parameters],
        lower=[parameter.lower for parameter in model.parameters],
        upper=[parameter.upper for parameter in model.parameters],
        cuda=printed(_CUDA, _CudaPrinter()),
        numba=printed(_NUMBA, _NumbaPrinter()),
        table=_TABLE.format(
            arguments=", ".join(map(str, _MEASUREMENT)),
            columns=", ".join(map(_TablePrinter().doprint, program.columns)),
        ),
    )


class _Program:
    """A model's signal and Jacobian as single operations, each done once and in the stage that it belongs to."""

    def __init__(self, model: Model) -> None:
        state = [parameter.symbol for parameter in model.parameters]
        outputs = [model.signal, *map(model.signal.diff, state)]
        # Cosines stay symbols. Written out, SymPy would multiply each constant into the three terms of their sums.
        self._cosines: dict[Symbol, Expr] = {}
        for cosine in model.cosines:
            frame = sympy.Matrix(3, 3, lambda *_: sympy.Dummy())
            state += list(frame)
            self._cosines[cosine], *along_tangents = frame * sympy.Matrix(GRADIENT)
            outputs += [model.signal.diff(cosine) * along for along in along_tangents]

        self.columns: list[Expr] = []
        self.hoisted: list[Expr] = []
        self.per_step: list[tuple[Symbol, Expr]] = []
        self.per_measurement: list[tuple[Symbol, Expr]] = []
        self._unknowns = set(state)
        self._names = {symbol: Symbol(f"state[{index}]") for index, symbol in enumerate(state)}
        self.outputs = [self._in_loop(output) for output in outputs]

    def _is_per_step(self, expr: Expr) -> bool:
        return expr.free_symbols <= self._unknowns

    def _is_column(self, expr: Expr) -> bool:
        return expr.free_symbols <= set(_MEASUREMENT)

    def _in_loop(self, expr: Expr) -> Expr:
        """What stands for `expr` inside `evaluate`."""
        if expr.is_number:
            return expr
        if expr in self._cosines:
            return self._in_loop(self._cosines[expr])
        if self._is_column(expr):
            return _slot("row", self.columns, expr)
        if self._is_per_step(expr):
            value = self._before_loop(expr)
            return value if value.is_number else _slot("hoisted", self.hoisted, value)
        if expr not in self._names:
            if isinstance(expr, Recurrence):
                self._names[expr] = self._in_loop(expr.definition())
            else:
                self._assign(expr, expr.func(*map(self._in_loop, self._operands(expr))), self.per_measurement)
        return self._names[expr]

    def _before_loop(self, expr: Expr) -> Expr:
        """What stands for `expr` inside `prepare`."""
        if expr.is_number:
            return expr
        if expr not in self._names:
            if isinstance(expr, Recurrence):
                self._names[expr] = self._before_loop(expr.definition())
            else:
                self._assign(expr, expr.func(*map(self._before_loop, expr.args)), self.per_step)
        return self._names[expr]

    def _operands(self, expr: Expr) -> Iterable[Expr]:
        """Those of a sum or product are grouped by stage, so that each group can leave the loop as a whole."""
        if not (expr.is_Add or expr.is_Mul):
            return expr.args
        per_step, rest = sympy.sift(expr.args, self._is_per_step, binary=True)
        columns, mixed = sympy.sift(rest, self._is_column, binary=True)
        return [expr.func(*per_step), expr.func(*columns), *mixed]

    def _assign(self, expr: Expr, value: Expr, stage: list[tuple[Symbol, Expr]]) -> None:
        self._names[expr] = Symbol(f"v{len(self.per_step) + len(self.per_measurement)}")
        stage.append((self._names[expr], value))


def _slot(array: str, slots: list[Expr], expr: Expr) -> Symbol:
    if expr not in slots:
        slots.append(expr)
    return Symbol(f"{array}[{slots.index(expr)}]")


class _Float32Printer(StrPrinter):
    """SymPy's own code printers write double literals and `pow`, either of which makes a loop many times slower."""

    constant: str
    literal: str
    define: str
    store: str

    def body(self, steps: list[tuple[Symbol, Expr]], array: str, results: list[Expr]) -> str:
        lines = [self.define.format(name, self.doprint(value)) for name, value in steps]
        lines += [self.store.format(array, index, self.doprint(value)) for index, value in enumerate(results)]
        return "\n".join(lines)

    def _print(self, expr: Any, **settings: Any) -> str:
        return self.literal.format(float(expr)) if expr.is_number else super()._print(expr, **settings)

    def _print_Mul(self, expr: Expr) -> str:
        return " * ".join(self.parenthesize(factor, precedence(expr), strict=True) for factor in expr.args)

    def _print_Pow(self, expr: Expr, rational: bool = False) -> str:
        product = " * ".join([self.parenthesize(expr.base, precedence(expr))] * abs(as_int(expr.exp)))
        return f"({product})" if expr.exp > 0 else f"({self._print(sympy.S.One)} / ({product}))"


class _CudaPrinter(_Float32Printer):
    constant = "constexpr int {} = {};"
    literal = "{!r}f"
    define = "  const float {} = {};"
    store = "  {}[{}] = {};"

    def _print_exp(self, expr: Expr) -> str:
        return f"expf({self._print(expr.args[0])})"


class _NumbaPrinter(_Float32Printer):
    constant = "{} = {}"
    literal = "float32({!r})"
    define = "    {} = {}"
    store = "    {}[{}] = {}"


class _TablePrinter(NumPyPrinter):
    def _print_StickMoment(self, expr: Expr) -> str:
        return f"stick_moment({', '.join(map(self._print, expr.args))})"
