"""Special functions for SymPy models, each with a derivative and a form that is safe in float32.

The usual closed forms of these (Dawson's integral and erf, with power series) cancel so badly that they need float64.
"""

import math
from collections.abc import Sequence

import sympy
from sympy import Expr, Rational

_DEEPEST_ORDER = 48  # where the continued fraction starts; deep enough for orders up to 34 and kappa up to 64
_SERIES_BELOW = 0.125  # where log(1 + u) / u has lost three bits to rounding

_FAR = 1e5  # a rational function of degree 6 stays within float32 up to here


class Primitive(sympy.Function):
    """A function that generated code can compute."""


class Select(Primitive):
    """The second argument where the first is above 0, and otherwise the third."""

    @classmethod
    def eval(cls, test: Expr, then: Expr, otherwise: Expr) -> Expr | None:
        if then == otherwise:
            return then
        return (then if test > 0 else otherwise) if test.is_number else None


class InverseRoot(Primitive):
    """1 / sqrt(x), which a GPU has as one instruction, in a form that SymPy does not merge with other powers."""


class Recurrence(Primitive):
    """A function that generated code computes from its definition, often by way of its neighbouring orders."""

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


class LogRatio(Recurrence):
    """log(1 + u) / u, for u of 0 or more."""

    def definition(self) -> Expr:
        (u,) = self.args
        return Select(u - _SERIES_BELOW, sympy.log(1 + u) / u, polynomial(u, [(-1) ** n / (n + 1) for n in range(6)]))

    def fdiff(self, argindex: int = 1) -> Expr:
        (u,) = self.args
        series = polynomial(u, [(-1) ** n * n / (n + 1) for n in range(1, 8)])
        return Select(u - _SERIES_BELOW, (1 / (1 + u) - self) / u, series)


class ComplexRoot(Recurrence):
    """Of (x + iy)^(-n/2), for n of 1 or 3, the real (0) or imaginary (1) part. Its arguments are n, part, x and y.

    It loses accuracy only near the negative real axis.
    """

    def definition(self) -> Expr:
        n, part, x, y = self.args
        if n == 3:
            real = ComplexRoot(1, 0, x, y)
            imaginary = ComplexRoot(1, 1, x, y)
            return imaginary * (3 * real**2 - imaginary**2) if part else real * (real**2 - 3 * imaginary**2)
        inverse_length = InverseRoot(x**2 + y**2)
        half = ((x**2 + y**2) * inverse_length + x) / 2
        return (-y / 2 if part else half) * InverseRoot(half) * inverse_length

    def fdiff(self, argindex: int = 3) -> Expr:
        _, part, x, y = self.args
        return -ComplexRoot(3, part, x, y) / 2 if argindex == 3 else (1 - 2 * part) * ComplexRoot(3, 1 - part, x, y) / 2


class StickMoment(Primitive):
    """`stick.stick_moment`. It is tabulated on the host, so its argument may depend on the measurement alone."""


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """By Horner's rule, from the constant term up."""
    return coefficients[0] + x * polynomial(x, coefficients[1:]) if coefficients else sympy.S.Zero


def log_scaled_bessel(x: Expr) -> Expr:
    """log(exp(-x) I0(x)) for x of 0 or more, to 5e-7 (Abramowitz and Stegun 9.8.1 and 9.8.2)."""
    near = polynomial((x / 3.75) ** 2, [1, 3.5156229, 3.0899424, 1.2067492, 0.2659732, 0.0360768, 0.0045813])
    far = [0.39894228, 0.01328592, 0.00225319, -0.00157565, 0.00916281, -0.02057706, 0.02635537, -0.01647633]
    scaled = polynomial(3.75 * InverseRoot(x) ** 2, [*far, 0.00392377]) * InverseRoot(x)
    return sympy.log(Select(x - 3.75, scaled, near)) - Select(x - 3.75, 0, x)


def rician_misfit(measured: Expr, signal: Expr, precision: Expr) -> Expr:
    """-log of the Rician density, without -log(measured precision). A measured value below 0 counts as 0."""
    measured = Select(measured, measured, 0)
    signal = Select(signal, signal, -signal)
    return (measured - signal) ** 2 * precision / 2 - log_scaled_bessel(measured * signal * precision)


def rician_expectation(measured: Expr, signal: Expr, precision: Expr) -> list[Expr]:
    """A magnitude's expected part in phase with the signal, y I1(z) / I0(z), and z (1 - I1(z) / I0(z)), to 2e-5.

    Here z is y times the signal and the precision. The rational function was fitted for all z from 0 up.
    """
    measured = Select(measured, measured, 0)
    signal = Select(signal, signal, -signal)
    z = measured * signal * precision
    near = Select(z - _FAR, _FAR, z)
    above = polynomial(near, [1, 0.06947316, 0.09964547, 0.03258682, 0.0008515811, 0.003194516])
    lost = above / polynomial(near, [1, 0.5689163, 0.389145, 0.1484695, 0.06495914, 8.72169e-05, 0.006389032])
    return [measured * (1 - lost * _FAR / Select(z - _FAR, z, _FAR)), near * lost]


def rician_excess(signal: Expr, sigma: Expr) -> Expr:
    """By how much the mean of a Rician magnitude exceeds its signal, to 4e-4 of itself, by a fitted ratio."""
    x = Select(signal, signal, -signal) / sigma
    x = Select(x - _FAR, _FAR, x)
    above = polynomial(x, [1, 0, 0.151621, 0, 0.05611148])
    below = polynomial(x, [1, 0.7936572, 0.5440297, 0.2777393, 0.002546218, 0.1406506])
    return math.sqrt(math.pi / 2) * sigma * above / below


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
