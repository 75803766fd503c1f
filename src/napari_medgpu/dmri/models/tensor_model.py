"""The tensor's equations, for the fits that weighted least squares cannot do: bounded, Rician or sampled."""

from collections.abc import Sequence

import sympy
from sympy import Expr

from napari_medgpu.dmri.models.model import Model

_HIGHEST_DIFFUSIVITY = 1e-2  # mm^2/s; over three times that of free water
_EIGENVALUES = {
    "ad": "Axial diffusivity{}: the largest eigenvalue",
    "l2": "The middle eigenvalue{}",
    "l3": "The smallest eigenvalue{}",
}


def build() -> Model:
    model = Model("tensor")
    model.signal = model.s0 * add_tensor(model, _HIGHEST_DIFFUSIVITY, (1.2e-3, 8e-4, 5e-4))[0]
    return model


def add_tensor(model: Model, highest: float, starts: Sequence[float], whose: str = "") -> tuple[Expr, Expr]:
    """Declare a tensor's unknowns and maps. Returns its signal and its mean diffusivity."""
    first, second, third = (
        model.parameter(name, 0, highest, start=start, unit="mm^2/s", description=description.format(whose))
        for (name, description), start in zip(_EIGENVALUES.items(), starts, strict=True)
    )
    descriptions = ("The eigenvector of the largest eigenvalue", "The eigenvector of the middle eigenvalue")
    along, across = model.frame("direction", "direction2", weight="fa", descriptions=descriptions)
    model.require(first >= second)
    model.require(second >= third)
    differences = (first - second) ** 2 + (second - third) ** 2 + (third - first) ** 2
    fa = sympy.sqrt(differences / (2 * (first**2 + second**2 + third**2) + 1e-30))
    model.derive("fa", fa, kind="fraction", description=f"Fractional anisotropy{whose}")
    mean = (first + second + third) / 3
    for name, value, description in (
        ("md", mean, f"Mean diffusivity{whose}: the mean of the three eigenvalues"),
        ("rd", (second + third) / 2, f"Radial diffusivity{whose}: the mean of the two smaller eigenvalues"),
    ):
        model.derive(name, value, unit="mm^2/s", description=description)
    return sympy.exp(-model.b * (third + (first - third) * along**2 + (second - third) * across**2)), mean
