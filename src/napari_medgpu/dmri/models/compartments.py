"""The signals of zeppelins, spheres and cylinders. Diffusivities are in mm^2/s, times in s, and radii in um."""

from collections.abc import Sequence

import sympy
from sympy import Expr

from napari_medgpu.dmri.models.special import GaussMoment, PulseDecay

_SPHERE_ROOTS = (2.08157598, 5.94036999, 9.20584014, 12.40444502, 15.57923641, 18.74264558)
"""Of the slope of j_1."""
_CYLINDER_ROOTS = (1.84118378, 5.33144277, 8.53631637, 11.7060049, 14.86358863, 18.01552786)
"""Of the slope of J_1."""
_UM2_PER_MM2 = 1e6


def mean_over_axes(attenuation: Expr, degree: Expr | None) -> Expr:
    """The mean over the sphere of exp(-attenuation cos^2) or, where `degree` is 2, of that times -P_2(cos)."""
    mean = GaussMoment(0, attenuation)
    if degree is None:
        return mean
    return (1 - degree / 4) * mean - 3 * degree / 4 * GaussMoment(1, attenuation)


def sphere_diffusivity(radius: Expr, diffusivity: Expr, big_delta: Expr, small_delta: Expr) -> Expr:
    """The apparent diffusivity of water in a sphere (Murday and Cotts 1968)."""
    return _restricted(_SPHERE_ROOTS, 2, radius, diffusivity, big_delta, small_delta)


def cylinder_diffusivity(radius: Expr, diffusivity: Expr, big_delta: Expr, small_delta: Expr) -> Expr:
    """The apparent diffusivity across a cylinder (van Gelderen et al. 1994)."""
    return _restricted(_CYLINDER_ROOTS, 1, radius, diffusivity, big_delta, small_delta)


def _restricted(
    roots: Sequence[float], curved_axes: int, radius: Expr, diffusivity: Expr, big_delta: Expr, small_delta: Expr
) -> Expr:
    """The Gaussian phase approximation, rearranged so that no terms cancel for short pulses or large radii."""
    rate = diffusivity * _UM2_PER_MM2 / radius**2
    modes = []
    for root in roots:
        during = root**2 * rate * small_delta
        between = root**2 * rate * (big_delta - small_delta)
        decay = PulseDecay(during)
        weight = 2 / (root**2 * (root**2 - curved_axes))
        modes.append(weight * (2 * decay - sympy.exp(-between) * (1 - during * decay) ** 2))
    return sympy.Add(*modes) * radius**2 / (_UM2_PER_MM2 * (big_delta - small_delta / 3))
