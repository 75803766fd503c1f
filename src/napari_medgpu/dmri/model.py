"""How a signal model is written down: named unknowns, and one SymPy expression."""

from dataclasses import dataclass

import sympy

B = sympy.Symbol("b")
"""A measurement's b-value, in ms/um^2."""
GRADIENT = sympy.symbols("gx gy gz")
"""A measurement's unit gradient."""


@dataclass(frozen=True)
class Parameter:
    """An unknown number between two bounds, in units that make it about 1."""

    symbol: sympy.Symbol
    lower: float
    upper: float


@dataclass(frozen=True)
class Model:
    """The signal as an expression of `B`, the parameters and the cosines."""

    signal: sympy.Expr
    parameters: tuple[Parameter, ...]
    cosines: tuple[sympy.Symbol, ...]
    """For each unknown axis, the symbol that stands for the cosine of its angle with the gradient."""
