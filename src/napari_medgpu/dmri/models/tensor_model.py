"""The tensor's equations, for the fits that weighted least squares cannot do: bounded, Rician or sampled."""

import sympy

from napari_medgpu.dmri.models.model import Model

_HIGHEST_DIFFUSIVITY = 1e-2  # mm^2/s; over three times that of free water


def build() -> Model:
    model = Model("tensor")
    first, second, third = (
        model.parameter(name, 0, _HIGHEST_DIFFUSIVITY, start=start, unit="mm^2/s", description=description)
        for name, start, description in (
            ("ad", 1.2e-3, "Axial diffusivity: the largest eigenvalue"),
            ("l2", 8e-4, "The middle eigenvalue"),
            ("l3", 5e-4, "The smallest eigenvalue"),
        )
    )
    descriptions = ("The eigenvector of the largest eigenvalue", "The eigenvector of the middle eigenvalue")
    along, across = model.frame("direction", "direction2", weight="fa", descriptions=descriptions)
    model.signal = model.s0 * sympy.exp(-model.b * (third + (first - third) * along**2 + (second - third) * across**2))
    model.require(first >= second)
    model.require(second >= third)
    differences = (first - second) ** 2 + (second - third) ** 2 + (third - first) ** 2
    fa = sympy.sqrt(differences / (2 * (first**2 + second**2 + third**2) + 1e-30))
    model.derive("fa", fa, kind="fraction", description="Fractional anisotropy")
    for name, value, description in (
        ("md", (first + second + third) / 3, "Mean diffusivity: the mean of the three eigenvalues"),
        ("rd", (second + third) / 2, "Radial diffusivity: the mean of the two smaller eigenvalues"),
    ):
        model.derive(name, value, unit="mm^2/s", description=description)
    return model
