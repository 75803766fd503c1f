"""Expressions as single operations, each done once and as seldom as it can be.

- What depends on the measurement alone becomes a column of a table, which is made once, in float64.
- What depends on the unknowns alone is hoisted, and computed once a step.
- The rest is computed for each measurement.
"""

from collections.abc import Iterable, Sequence

import sympy
from sympy import Expr, Symbol

from napari_medgpu.dmri.models.primitives import Recurrence


class Program:
    """Reads its unknowns from the array `state`, what was hoisted from `hoisted`, and the columns from `row`.

    Cosines stay symbols until they are needed. Written out, SymPy would multiply each constant into their sums.
    """

    def __init__(
        self, state: Sequence[Symbol], measurement: Iterable[Symbol] = (), cosines: dict[Symbol, Expr] | None = None
    ) -> None:
        self.columns: list[Expr] = []
        self.hoisted: list[Expr] = []
        self.per_step: list[tuple[Symbol, Expr]] = []
        self.per_measurement: list[tuple[Symbol, Expr]] = []
        self._unknowns = set(state)
        self._measurement = set(measurement)
        self._meanings = dict(cosines or {})
        self._aliases = dict[Expr, Symbol]()
        self._names = {symbol: Symbol(f"state[{index}]") for index, symbol in enumerate(state)}
        self._symbols: dict[Expr, frozenset[Symbol]] = {}

    def _symbols_in(self, expr: Expr) -> frozenset[Symbol]:
        """SymPy's `free_symbols` would walk each shared part again."""
        if expr not in self._symbols:
            self._symbols[expr] = frozenset([expr] if expr.is_Symbol else ()).union(*map(self._symbols_in, expr.args))
        return self._symbols[expr]

    def _is_per_step(self, expr: Expr) -> bool:
        return self._symbols_in(expr) <= self._unknowns

    def _is_column(self, expr: Expr) -> bool:
        return self._symbols_in(expr) <= self._measurement

    def in_loop(self, expr: Expr) -> Expr:
        """What stands for `expr` in the loop over measurements."""
        if not self._symbols_in(expr):
            return expr
        if expr in self._meanings:
            return self.in_loop(self._meanings[expr])
        if self._is_column(expr):
            return _slot("row", self.columns, expr)
        if self._is_per_step(expr):
            value = self.before_loop(expr)
            return value if value.is_number else _slot("hoisted", self.hoisted, value)
        if expr not in self._names:
            if isinstance(expr, Recurrence):
                aliased = expr.func(*map(self._alias, expr.args))
                self._names[expr] = self.in_loop(expr.definition() if aliased == expr else aliased)
            else:
                self._assign(expr, expr.func(*map(self.in_loop, self._operands(expr))), self.per_measurement)
        return self._names[expr]

    def before_loop(self, expr: Expr) -> Expr:
        """What stands for `expr` before that loop."""
        if not self._symbols_in(expr):
            return expr
        if expr not in self._names:
            if isinstance(expr, Recurrence):
                self._names[expr] = self.before_loop(expr.definition())
            else:
                self._assign(expr, expr.func(*map(self.before_loop, expr.args)), self.per_step)
        return self._names[expr]

    def _alias(self, expr: Expr) -> Expr:
        """A symbol for an argument, lest SymPy spread its factors through a definition and each be multiplied anew."""
        if expr.is_Symbol or self._is_column(expr) or self._is_per_step(expr):
            return expr
        if expr not in self._aliases:
            self._aliases[expr] = Symbol(f"u{len(self._aliases)}")
            self._meanings[self._aliases[expr]] = expr
        return self._aliases[expr]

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
