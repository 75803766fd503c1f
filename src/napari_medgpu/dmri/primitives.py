"""Special functions for SymPy models, each with a derivative and a form that is safe in float32.

The usual closed forms of these (Dawson's integral and erf, with power series) cancel so badly that they need float64.
"""

import sympy
from sympy import Expr, Rational

_DEEPEST_ORDER = 48  # where the continued fraction starts; deep enough for orders up to 34 and kappa up to 64


class Recurrence(sympy.Function):
    """A function of an order and a number that generated code computes from its neighbouring orders."""

    def definition(self) -> Expr:
        raise NotImplementedError


class Legendre(Recurrence):
    """The Legendre polynomial P_n(x)."""

    def definition(self) -> Expr:
        n, x = self.args
        return x**n if n < 2 else ((2 * n - 1) / n) * x * Legendre(n - 1, x) - ((n - 1) / n) * Legendre(n - 2, x)

    def fdiff(self, argindex: int = 2) -> Expr:
        return LegendreSlope(*self.args)


class LegendreSlope(Recurrence):
    """The derivative of P_n(x)."""

    def definition(self) -> Expr:
        n, x = self.args
        return n if n < 2 else LegendreSlope(n - 2, x) + (2 * n - 1) * Legendre(n - 1, x)


class WatsonMoment(Recurrence):
    """The mean of P_n(cos angle), for even n, under a Watson distribution of concentration kappa."""

    def definition(self) -> Expr:
        n, kappa = self.args
        return sympy.S.One if n == 0 else WatsonRatio(n, kappa) * WatsonMoment(n - 2, kappa)

    def fdiff(self, argindex: int = 2) -> Expr:
        """The covariance of P_n with the squared cosine."""
        n, kappa = self.args
        return _mean_with_square(n, kappa) - watson_mean_square(kappa) * self


class WatsonRatio(Recurrence):
    """Moment n over moment n - 2, as a continued fraction: it has no branch, and is exact at kappa = 0."""

    def definition(self) -> Expr:
        n, kappa = self.args
        deeper = WatsonRatio(n + 2, kappa) if n < _DEEPEST_ORDER else 0
        below = 2 * (n + 2) / ((2 * n + 1) * (2 * n + 3)) * deeper - 2 / ((2 * n - 1) * (2 * n + 3))
        return 2 * (n - 1) / ((2 * n - 1) * (2 * n + 1)) * (kappa / (1 + kappa * below))


class StickMoment(sympy.Function):
    """`stick.stick_moment`. It is tabulated on the host, so its argument may depend on the measurement alone."""


def watson_mean_square(kappa: Expr) -> Expr:
    """The mean squared cosine under a Watson distribution."""
    return (1 + 2 * WatsonMoment(2, kappa)) / 3


def watson_sticks(attenuation: Expr, kappa: Expr, cosine: Expr, order: int) -> Expr:
    """The signal of sticks with a Watson distribution, as a Legendre series. `attenuation` is b times diffusivity."""
    terms = (
        (2 * n + 1) * StickMoment(n, attenuation) * WatsonMoment(n, kappa) * Legendre(n, cosine)
        for n in range(2, order + 1, 2)
    )
    return StickMoment(0, attenuation) + sympy.Add(*terms)


def _mean_with_square(n: int, kappa: Expr) -> Expr:
    """The mean of x^2 P_n(x), from that product's expansion in P_(n+2), P_n and P_(n-2)."""
    return (
        Rational((n + 1) * (n + 2), (2 * n + 1) * (2 * n + 3)) * WatsonMoment(n + 2, kappa)
        + Rational(2 * n * n + 2 * n - 1, (2 * n - 1) * (2 * n + 3)) * WatsonMoment(n, kappa)
        + Rational(n * (n - 1), (2 * n - 1) * (2 * n + 1)) * WatsonMoment(n - 2, kappa)
    )
