"""The equations of a ball and sticks (Behrens et al. 2007), and of their gamma form (Jbabdi et al. 2012)."""

import sympy
from sympy import Expr

from napari_medgpu.dmri.models.model import Model
from napari_medgpu.dmri.models.primitives import LogRatio

_HIGHEST_DIFFUSIVITY = 1e-2  # mm^2/s; over three times that of free water
_LEAST_SPREAD = 1e-5  # mm^2/s; the signal is that of one diffusivity there, and at 0 it has no slope to leave by

_STARTS = (
    ((0.4, (1, 0, 0)), (0.1, (0, 1, 0)), (0.05, (0, 0, 1))),
    ((0.25, (1, 0.6, 0)), (0.25, (1, -0.6, 0)), (0.1, (0, 1, 0.3))),
    ((0.2, (1, 0.6, 0.6)), (0.2, (0.6, -1, 0.6)), (0.2, (0.6, 0.3, -1))),
)
"""Each stick's fraction and axis: along the tensor's axes, on either side of the main one, and out of their plane."""


DEVIATIONS = [f"deviation_{row}{column}" for column in "xyz" for row in "xyz"]
"""The constants that hold L, in the order of FSL's grad_dev. A voxel's gradient is (I + L) times the nominal one."""
RATIO_PRIOR = ("gaussian", 0.13, 0.03)


def build(sticks: int, gamma: bool, *, floor: bool = False, zeppelins: bool = False, deviations: bool = False) -> Model:
    """The last three are bedpostx's: a share that does not decay, zeppelins for sticks, and gradient non-linearity."""
    model = Model("ball-sticks")
    groups = [(f"f{n}", "direction" if n == 1 else f"direction{n}") for n in range(1, sticks + 1)]
    fractions = []
    cosines = []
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

    still = sympy.S.Zero
    strength = sympy.S.One
    if floor:
        still = model.parameter("f0", 0, 1, start=0.02, description="The share of the signal that does not decay")
    if zeppelins:
        description = "A zeppelin's diffusivity across its axis, over that along it"
        ratio = model.parameter("ratio", 0, 1, start=RATIO_PRIOR[1], prior=RATIO_PRIOR, description=description)
    if deviations:
        matrix = sympy.eye(3) + sympy.Matrix(3, 3, [model.per_voxel(name) for name in DEVIATIONS]).T
        gradient = sympy.Matrix(model.gradient)
        cosines = [(matrix.T * sympy.Matrix(model.vector(cosine))).dot(gradient) for cosine in cosines]
        strength = sum(part**2 for part in matrix * gradient)

    def fibre(cosine: Expr) -> Expr:
        if not zeppelins:
            return decay(model.b * cosine**2)
        return sympy.exp(-3 * model.b * d * ((1 - ratio) * cosine**2 + ratio * strength) / (2 * ratio + 1))

    total = sympy.Add(*fractions)
    along = (fraction * fibre(cosine) for fraction, cosine in zip(fractions, cosines, strict=True))
    model.signal = model.s0 * (still + (1 - total - still) * decay(model.b * strength) + sympy.Add(*along))
    if sticks > 1 or floor:
        model.require(total + still <= 1)
    if sticks > 1:
        model.derive("f_sum", total, kind="fraction", description="The share of all sticks together")
        model.rank(*groups)
    for start in _STARTS[: sticks + 1]:
        pairs = zip(groups, start[:sticks], strict=True)
        model.add_start(**{name: value for names, values in pairs for name, value in zip(names, values, strict=True)})  # type: ignore[arg-type]
    return model
