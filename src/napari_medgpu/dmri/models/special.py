"""The special functions of diffusion models, each with a derivative and a form that is safe in float32."""

import math

import sympy
from sympy import Expr

from napari_medgpu.dmri.models.primitives import InverseRoot, Recurrence, Select, polynomial

HIGHEST_BESSEL_ORDER = 8

_ERFC = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
"""exp(x^2) erfc(x) in powers of 1 / (1 + 0.3275911 x) (Abramowitz and Stegun 7.1.26)."""
_DAWSON_ABOVE = (0.500000479, -2.22146749, 37.5256944, 40.8783148, 904.925659, 1496.58368, 17624.3344, -52.8141294)
_DAWSON_BELOW = (1, -4.94233058, 76.6822312, 50.7512076, 1565.71983, 4519.17599, 13703.0611, 17350.1755)
"""x times Dawson's integral, from x = 1 on, as a ratio in powers of 1 / x^2. It was fitted to 1e-6."""
_ASYMPTOTIC_FROM = 20.0
_ASYMPTOTIC_TERMS = 12
_QUARTER_NODES = 12  # of a period, for Bessel's integral; exact to rounding below _ASYMPTOTIC_FROM


class _Special(Recurrence):
    @classmethod
    def eval(cls, *arguments: Expr) -> Expr | None:
        if not all(argument.is_number for argument in arguments):
            return None
        return cls(*arguments, evaluate=False).definition().replace(InverseRoot, lambda x: x**-0.5).evalf()


class GaussMoment(_Special):
    """The integral from 0 to 1 of t^2n exp(-x t^2) dt, for any real x. Its arguments are n and x."""

    def definition(self) -> Expr:
        n, x = self.args
        size = _magnitude(x)
        series = polynomial(x, [(-1) ** k / math.factorial(k) / (2 * int(n) + 2 * k + 1) for k in range(9)])
        decay = sympy.exp(-x)
        inverse_root = InverseRoot(size)
        if n > 0:
            return Select(size - 1, ((2 * n - 1) * GaussMoment(n - 1, x) - decay) / x / 2, series)
        falling = (1 - decay * polynomial(inverse_root / (inverse_root + 0.3275911), _ERFC)) * inverse_root
        inverse = inverse_root**2
        rising = decay * inverse * polynomial(inverse, _DAWSON_ABOVE) / polynomial(inverse, _DAWSON_BELOW)
        return Select(size - 1, Select(x, math.sqrt(math.pi) / 2 * falling, rising), series)

    def fdiff(self, argindex: int = 2) -> Expr:
        n, x = self.args
        return -GaussMoment(n + 1, x)


class PulseDecay(_Special):
    """(exp(-u) - 1 + u) / u^2, for u of 0 or more."""

    def definition(self) -> Expr:
        (u,) = self.args
        series = polynomial(u, [(-1) ** k / math.factorial(k + 2) for k in range(6)])
        return Select(u - 0.5, (sympy.exp(-u) - 1 + u) / u**2, series)

    def fdiff(self, argindex: int = 1) -> Expr:
        (u,) = self.args
        series = polynomial(u, [(-1) ** k * k / math.factorial(k + 2) for k in range(1, 7)])
        return Select(u - 0.5, (1 - (u + 2) * self) / u, series)


class BesselJ(_Special):
    """J_n(x) for a whole n: by its series, then by Bessel's integral, and then by Hankel's expansion."""

    def definition(self) -> Expr:
        order, x = self.args
        n = int(order)
        size = _magnitude(x)
        angles = [(node + 0.5) * math.pi / 2 / _QUARTER_NODES for node in range(_QUARTER_NODES)]
        wave, weight = (sympy.sin, math.sin) if n % 2 else (sympy.cos, math.cos)
        middle = sympy.Add(*(weight(n * angle) / _QUARTER_NODES * wave(x * math.sin(angle)) for angle in angles))
        terms = _hankel_terms(n)
        phase = size - (2 * n + 1) * math.pi / 4
        in_phase = polynomial(-1 / size**2, terms[::2]) * sympy.cos(phase)
        in_quadrature = polynomial(-1 / size**2, terms[1::2]) * sympy.sin(phase) / size
        far = math.sqrt(2 / math.pi) * InverseRoot(size) * (in_phase - in_quadrature)
        near = _ascending(n, x, -1, 12)
        return Select(size - _ASYMPTOTIC_FROM, _with_parity(n, x, far), Select(size - max(3, 0.7 * n), middle, near))

    def fdiff(self, argindex: int = 2) -> Expr:
        n, x = self.args
        return -BesselJ(1, x) if n == 0 else (BesselJ(n - 1, x) - BesselJ(n + 1, x)) / 2


class BesselI(_Special):
    """I_n(x) for a whole n. It overflows float32 from 88 on."""

    def definition(self) -> Expr:
        order, x = self.args
        n = int(order)
        size = _magnitude(x)
        far = sympy.exp(size) * InverseRoot(2 * math.pi * size) * polynomial(-1 / size, _hankel_terms(n))
        return Select(size - _ASYMPTOTIC_FROM, _with_parity(n, x, far), _ascending(n, x, 1, 26))

    def fdiff(self, argindex: int = 2) -> Expr:
        n, x = self.args
        return BesselI(1, x) if n == 0 else (BesselI(n - 1, x) + BesselI(n + 1, x)) / 2


class SphericalJ(_Special):
    """j_n(x): by its series up to about n, and beyond by the recurrence, which is stable there."""

    def definition(self) -> Expr:
        order, x = self.args
        n = int(order)
        terms = [(-8) ** k / math.factorial(k) / math.prod(range(1, 2 * (n + k) + 2, 2)) for k in range(16)]
        if n == 0:
            far = sympy.sin(x) / x
        else:
            far = (2 * n - 1) * SphericalJ(n - 1, x) / x - (SphericalJ(n - 2, x) if n > 1 else sympy.cos(x) / x)
        return Select(_magnitude(x) - (1 + 0.8 * n), far, x**n * polynomial(x**2 / 16, terms))

    def fdiff(self, argindex: int = 2) -> Expr:
        n, x = self.args
        return ((n * SphericalJ(n - 1, x) if n > 0 else 0) - (n + 1) * SphericalJ(n + 1, x)) / (2 * n + 1)


def erfi(x: Expr) -> Expr:
    return 2 / math.sqrt(math.pi) * x * GaussMoment(0, -(x**2))


def _magnitude(x: Expr) -> Expr:
    return Select(x, x, -x)


def _with_parity(n: int, x: Expr, at_magnitude: Expr) -> Expr:
    return Select(x, at_magnitude, -at_magnitude) if n % 2 else at_magnitude


def _ascending(n: int, x: Expr, sign: int, count: int) -> Expr:
    """The series of J_n (-1) or I_n (1), in powers of (x / 16)^2 so that its coefficients fit float32."""
    terms = [(64.0 * sign) ** k / math.factorial(k) / math.factorial(k + n) for k in range(count)]
    return (x / 2) ** n * polynomial(x**2 / 256, terms)


def _hankel_terms(n: int) -> list[float]:
    terms = [1.0]
    for k in range(1, _ASYMPTOTIC_TERMS):
        terms.append(terms[-1] * (4 * n * n - (2 * k - 1) ** 2) / (8 * k))
    return terms
