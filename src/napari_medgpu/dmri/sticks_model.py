"""The equations of a ball and sticks (Behrens et al. 2007), and of their gamma form (Jbabdi et al. 2012)."""

import sympy
from sympy import Expr

from napari_medgpu.dmri.model import Model
from napari_medgpu.dmri.primitives import LogRatio

_HIGHEST_DIFFUSIVITY = 1e-2  # mm^2/s; over three times that of free water
_LEAST_SPREAD = 1e-5  # mm^2/s; the signal is that of one diffusivity there, and at 0 it has no slope to leave by

_STARTS = (
    ((0.4, (1, 0, 0)), (0.1, (0, 1, 0)), (0.05, (0, 0, 1))),
    ((0.25, (1, 0.6, 0)), (0.25, (1, -0.6, 0)), (0.1, (0, 1, 0.3))),
    ((0.2, (1, 0.6, 0.6)), (0.2, (0.6, -1, 0.6)), (0.2, (0.6, 0.3, -1))),
)
"""Each stick's fraction and axis: along the tensor's axes, on either side of the main one, and out of their plane."""


def build(sticks: int, gamma: bool) -> Model:
    model = Model("ball-sticks")
    groups = [(f"f{n}", "direction" if n == 1 else f"direction{n}") for n in range(1, sticks + 1)]
    fractions, cosines = [], []
    for n, (fraction, axis) in enumerate(groups, 1):
        description = f"The share of stick {n} in the unweighted signal"
        fractions.append(model.parameter(fraction, 0, 1, prior="ard" if n > 1 else "uniform", description=description))
        cosines.append(model.axis(axis, weight=fraction, description=f"The axis of stick {n}"))
    description = "The mean diffusivity of the ball, and along the sticks"
    d = model.parameter("d", 1e-6, _HIGHEST_DIFFUSIVITY, start=1.2e-3, unit="mm^2/s", description=description)
    if gamma:
        description = "The standard deviation of the gamma distribution of diffusivities"
        spread = model.parameter(
            "d_std",
            _LEAST_SPREAD,
            _HIGHEST_DIFFUSIVITY,
            start=6e-4,
            prior="ard",
            unit="mm^2/s",
            description=description,
        )

    def decay(weighting: Expr) -> Expr:
        """For gamma it is (1 + weighting spread^2 / d)^(-d^2 / spread^2), in a form that holds as the spread falls."""
        return sympy.exp(-weighting * d * (LogRatio(weighting * spread**2 / d) if gamma else 1))

    total = sympy.Add(*fractions)
    along = (fraction * decay(model.b * cosine**2) for fraction, cosine in zip(fractions, cosines, strict=True))
    model.signal = model.s0 * ((1 - total) * decay(model.b) + sympy.Add(*along))
    if sticks > 1:
        model.require(total <= 1)
        model.derive("f_sum", total, kind="fraction", description="The share of all sticks together")
        model.rank(*groups)
    for start in _STARTS[: sticks + 1]:
        pairs = zip(groups, start[:sticks], strict=True)
        model.add_start(**{name: value for names, values in pairs for name, value in zip(names, values, strict=True)})  # type: ignore[arg-type]
    return model
