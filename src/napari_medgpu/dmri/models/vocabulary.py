"""What a model's signal is written with besides its unknowns: a measurement's symbols, and ready compartments."""

from numbers import Integral
from typing import Any

import sympy
from sympy import Expr, Symbol

from napari_medgpu.dmri.models import compartments, expressions
from napari_medgpu.dmri.models.layout import GRADIENT_NAMES, S0, SUPPLIED, Layout
from napari_medgpu.errors import MedGPUError

_MOST_POINTS = 128


def symbol_for(name: str) -> Symbol:
    return Symbol(name, real=True)


class Vocabulary:
    """The base of `Model`."""

    __slots__ = ("_layout",)
    _layout: Layout

    @property
    def s0(self) -> Symbol:
        """The voxel's intensity scale, in the scan's units. Every model has this parameter."""
        return symbol_for(S0.name)

    @property
    def b(self) -> Symbol:
        """A measurement's b-value, in s/mm^2."""
        return symbol_for("b")

    @property
    def gradient(self) -> tuple[Symbol, ...]:
        """x, y and z of a measurement's unit gradient, in FSL's frame (in their own, for a scan with no affine)."""
        return tuple(map(symbol_for, GRADIENT_NAMES))

    @property
    def big_delta(self) -> Symbol:
        """The separation of a measurement's gradient pulses, in seconds."""
        return symbol_for(SUPPLIED["big_delta"])

    @property
    def small_delta(self) -> Symbol:
        """The duration of each of those pulses, in seconds."""
        return symbol_for(SUPPLIED["small_delta"])

    @property
    def b_delta(self) -> Symbol:
        """The shape of a measurement's b-tensor: 1 if it is linear, 0 if spherical and -0.5 if planar."""
        return symbol_for(SUPPLIED["b_delta"])

    @property
    def degree(self) -> Symbol:
        """For a model of invariants: 0 for a shell's mean, and 2 for the size of its anisotropy."""
        if self._layout.data != "invariants":
            raise MedGPUError("Only a model of invariants has degrees. Make it with Model(name, data='invariants').")
        return symbol_for(SUPPLIED["degree"])

    def ball(self, diffusivity: Any) -> Expr:
        """The signal of free, isotropic diffusion, in mm^2/s."""
        return self._isotropic(sympy.exp(-self.b * diffusivity))

    def zeppelin(self, parallel: Any, perpendicular: Any, axis: Expr | None = None) -> Expr:
        """The signal of a tensor that is symmetric about `axis`, for any b-tensor. With 0 across, it is a stick.

        Without an axis it is the mean over all axes or, in a model of invariants, that of parallel fibres.
        """
        excess = parallel - perpendicular
        alike = sympy.exp(-self.b * (perpendicular + (1 - self.b_delta) / 3 * excess))
        return alike * self._along(self.b * self.b_delta * excess, axis)

    def sphere(self, radius: Any, diffusivity: Any = 3e-3) -> Expr:
        """The signal of water in a closed sphere, whose radius is in um. It needs the pulse timings."""
        return self.ball(compartments.sphere_diffusivity(radius, diffusivity, self.big_delta, self.small_delta))

    def cylinder(self, radius: Any, diffusivity: Any, axis: Expr | None = None) -> Expr:
        """As `sphere`, for a long cylinder along `axis`. Without one it is averaged as a `zeppelin` is."""
        across = compartments.cylinder_diffusivity(radius, diffusivity, self.big_delta, self.small_delta)
        return sympy.exp(-self.b * across) * self._along(self.b * (diffusivity - across), axis)

    def integral(self, integrand: Any, limits: tuple[Symbol, Any, Any], *, points: int = expressions.POINTS) -> Expr:
        """The integral over ``(symbol, lower, upper)``, by Gauss-Legendre quadrature at so many points."""
        if not (isinstance(points, Integral) and 1 <= int(points) <= _MOST_POINTS):
            raise MedGPUError(f"points must be a whole number from 1 to {_MOST_POINTS}, not {points!r}.")
        return expressions.quadrature(sympy.sympify(integrand, strict=True), limits, int(points))

    def _isotropic(self, signal: Expr) -> Expr:
        return signal * (1 - self.degree / 2) if self._layout.data == "invariants" else signal

    def _along(self, attenuation: Expr, axis: Expr | None) -> Expr:
        if axis is not None:
            return sympy.exp(-attenuation * axis**2)
        return compartments.mean_over_axes(attenuation, self.degree if self._layout.data == "invariants" else None)
