"""Which SymPy expressions can become code, the plainer form in which they do, and their derivatives."""

from functools import reduce
from typing import Any

import numpy as np
import sympy
from sympy import Expr, Symbol

from napari_medgpu.dmri.models import special
from napari_medgpu.dmri.models.primitives import Primitive, Select
from napari_medgpu.errors import MedGPUError

FUNCTIONS = (
    *("exp", "log", "sin", "cos", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
    *("erf", "erfc", "gamma", "loggamma"),
)
"""Those that each device has."""
SUPPORTED = (
    f"real arithmetic, powers, tan, cot, {', '.join(FUNCTIONS)}, erfi, besselj, besseli and jn of a whole order from "
    f"0 to {special.HIGHEST_BESSEL_ORDER}, Integral, Abs, Min, Max and Piecewise with a last case"
)
POINTS = 24
"""Of a quadrature, unless the user says otherwise."""

_COMPUTED = (sympy.Add, sympy.Mul, sympy.Pow, Symbol, Primitive, *(getattr(sympy, name) for name in FUNCTIONS))
_CONDITIONS = (sympy.Rel, sympy.And, sympy.Or, sympy.logic.boolalg.BooleanTrue, sympy.Tuple)
_BESSEL = {sympy.besselj: special.BesselJ, sympy.besseli: special.BesselI, sympy.jn: special.SphericalJ}
_REWRITTEN = (
    sympy.tan,
    sympy.cot,
    sympy.erfi,
    sympy.Abs,
    sympy.Min,
    sympy.Max,
    sympy.Piecewise,
    *_BESSEL,
    *_CONDITIONS,
)


def without_integrals(expr: Expr) -> Expr:
    """`expr` with a sum in the place of each `Integral`."""

    def summed(integral: sympy.Integral) -> Expr:
        return reduce(lambda inner, limits: quadrature(inner, limits, POINTS), integral.limits, integral.function)

    return expr.replace(lambda part: isinstance(part, sympy.Integral), summed) if expr.has(sympy.Integral) else expr


def quadrature(integrand: Expr, limits: Any, points: int) -> Expr:
    """Gauss-Legendre's sum for the integral over (symbol, lower, upper)."""
    parts = [sympy.sympify(part, strict=True) for part in limits] if isinstance(limits, tuple | sympy.Tuple) else []
    if len(parts) != 3 or not isinstance(parts[0], Symbol) or any(part.has(sympy.oo, -sympy.oo) for part in parts):
        raise MedGPUError(f"An integral needs a symbol and two finite limits, as in (t, 0, 1), not {limits}.")
    variable, lower, upper = parts
    nodes, weights = np.polynomial.legendre.leggauss(points)
    places = (lower + (upper - lower) * (1 + node) / 2 for node in nodes.tolist())
    terms = (weight * integrand.xreplace({variable: x}) for weight, x in zip(weights.tolist(), places, strict=True))
    return (upper - lower) / 2 * sympy.Add(*terms)


def unsupported_part(expr: Expr) -> str | None:
    """The name of something in `expr` that no code can be made for."""
    seen = set()
    waiting = [expr]
    while waiting:
        if (part := waiting.pop()) in seen:
            continue
        seen.add(part)
        if isinstance(part, Expr) and part.is_number:
            if not part.is_real:
                return str(part)
        elif not isinstance(part, _COMPUTED + _REWRITTEN):
            return type(part).__name__
        elif type(part) in _BESSEL and part.args[0] not in range(special.HIGHEST_BESSEL_ORDER + 1):
            return f"{type(part).__name__} of the order {part.args[0]}"
        elif isinstance(part, sympy.Piecewise) and part.args[-1].cond is not sympy.true:
            return "a Piecewise whose last condition is not True"
        else:
            waiting += part.args
    return None


def plain(expr: Any, done: dict[Any, Expr]) -> Expr:
    """`expr` with every branch as a `Select`. `done` begins as what replaces each symbol, and gains every part."""
    if expr not in done:
        done[expr] = expr if expr.is_number else _plain(expr, done)
    return done[expr]


def _plain(expr: Any, done: dict[Any, Expr]) -> Expr:
    if isinstance(expr, sympy.Piecewise):
        result = plain(expr.args[-1].expr, done)
        for value, condition in expr.args[-2::-1]:
            result = _either(condition, plain(value, done), result, done)
        return result
    parts = [plain(part, done) for part in expr.args]
    first = parts[0]
    if type(expr) in _BESSEL:
        return _BESSEL[type(expr)](*parts)
    match expr:
        case sympy.erfi():
            return special.erfi(first)
        case sympy.tan():
            return sympy.sin(first) / sympy.cos(first)
        case sympy.cot():
            return sympy.cos(first) / sympy.sin(first)
        case sympy.Abs():
            return Select(first, first, -first)
        case sympy.Max():
            return reduce(lambda a, b: Select(a - b, a, b), parts)
        case sympy.Min():
            return reduce(lambda a, b: Select(a - b, b, a), parts)
        case sympy.Pow() if not (parts[1].is_number and (parts[1] < 0 or float(parts[1]).is_integer())):
            # At b = 0 the slopes of (b d)^alpha and sqrt(b d) are 0, but their formulas give NaN.
            power = first ** parts[1] if parts[1].is_number else sympy.exp(parts[1] * sympy.log(first))
            return Select(first, power, Select(-first, power, 0))
    return expr.func(*parts)


def _either(condition: Any, then: Expr, otherwise: Expr, done: dict[Any, Expr]) -> Expr:
    if isinstance(condition, sympy.And):
        return reduce(lambda inner, part: _either(part, inner, otherwise, done), condition.args, then)
    if isinstance(condition, sympy.Or):
        return reduce(lambda inner, part: _either(part, then, inner, done), condition.args, otherwise)
    excess = plain(condition.lhs, done) - plain(condition.rhs, done)
    below, equal, above = (then if condition.func(sign, 0) else otherwise for sign in (-1, 0, 1))
    if equal == above:
        return Select(-excess, below, above)
    return Select(excess, above, Select(-excess, below, equal))


def derivative(expr: Expr, unknown: Symbol) -> Expr:
    """As SymPy's `diff`, but each shared part is visited once, and a branch not taken cannot bring in NaN."""
    done: dict[Expr, Expr] = {unknown: sympy.S.One}

    def of(part: Expr) -> Expr:
        if part not in done:
            moving = {index: slope for index, inner in enumerate(part.args) if (slope := of(inner)) != 0}
            done[part] = _chain_rule(part, moving) if moving else sympy.S.Zero
        return done[part]

    return of(expr)


def _chain_rule(expr: Expr, slopes: dict[int, Expr]) -> Expr:
    parts = expr.args
    if expr.is_Add:
        return sympy.Add(*slopes.values())
    if expr.is_Mul:
        return sympy.Add(*(sympy.Mul(*parts[:index], slope, *parts[index + 1 :]) for index, slope in slopes.items()))
    if expr.is_Pow:  # `plain` leaves only numbers as exponents
        return sympy.Mul(parts[1], parts[0] ** (parts[1] - 1), slopes[0])
    if isinstance(expr, Select):
        return Select(parts[0], slopes.get(1, 0), slopes.get(2, 0))
    return sympy.Add(*(expr.fdiff(index + 1) * slope for index, slope in slopes.items()))


def difference_quotient(expr: Expr, unknown: Symbol, lower: float, upper: float) -> Expr:
    """A central difference that stays within the bounds, for an unknown that is about 1."""
    step = (Select(unknown, unknown, -unknown) + 1 / 16) / 256  # balances truncation against float32's rounding
    above = unknown + step
    below = unknown - step
    if upper < sympy.oo:
        above = Select(above - upper, upper, above)
    if lower > -sympy.oo:
        below = Select(lower - below, lower, below)
    return (expr.xreplace({unknown: above}) - expr.xreplace({unknown: below})) / (above - below)
