"""The equations of the Standard Model of white matter (Novikov et al. 2018, doi:10.1016/j.neuroimage.2018.03.006)."""

from napari_medgpu.dmri.models.model import Model

_STARTS = (
    {"f": 0.5, "da": 2.3e-3, "de_par": 1.5e-3, "de_perp": 6e-4, "fiso": 0.1},
    {"f": 0.35, "da": 8e-4, "de_par": 2.4e-3, "de_perp": 4e-4, "fiso": 0.1},
)
"""One near each of the two solutions."""


def build(isotropic: float) -> Model:
    """`isotropic` is the diffusivity of free water, in mm^2/s."""
    model = Model("standard", data="invariants")
    f = model.parameter("f", 0, 1, start=0.4, description="The axons' share of the unweighted signal")
    da, de_par, de_perp = (
        model.parameter(name, lower, upper, unit="mm^2/s", description=description)
        for name, lower, upper, description in (
            ("da", 1e-4, 3e-3, "The diffusivity along the axons, inside them"),
            ("de_par", 1e-4, 3e-3, "The diffusivity along the axons, outside them"),
            ("de_perp", 0, 1.5e-3, "The diffusivity across the axons, outside them"),
        )
    )
    p2 = model.parameter("p2", 0, 1, description="The axons' coherence: 1 if they are parallel, and 0 if isotropic")
    fiso = model.parameter("fiso", 0, 1, start=0.1, description="Free water's share of the unweighted signal")
    fibre = f * model.zeppelin(da, 0) + (1 - f - fiso) * model.zeppelin(de_par, de_perp)
    model.signal = model.s0 * ((1 + (p2 - 1) * model.degree / 2) * fibre + fiso * model.ball(isotropic))
    model.require(f + fiso <= 1)
    model.require(de_perp <= de_par)
    model.solutions(da > de_par, "plus", "minus")
    for start in _STARTS:
        model.add_start(**start)
    return model
