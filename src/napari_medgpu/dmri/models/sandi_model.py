"""The equations of soma and neurite density imaging (Palombo et al. 2020, doi:10.1016/j.neuroimage.2020.116835)."""

from napari_medgpu.dmri.models.model import Model

_DIFFUSIVITIES = (1e-4, 3e-3)  # mm^2/s
_RADII = (1, 12)  # um; the signal of larger somas is that of free water
_STARTS = (
    {"fextra": 0.4, "neurite_share": 0.5, "radius": 6, "d_neurite": 2e-3, "d_extra": 1.5e-3},
    {"fextra": 0.5, "neurite_share": 0.5, "radius": 11, "d_neurite": 1e-3, "d_extra": 5e-4},
    {"fextra": 0.15, "neurite_share": 0.4, "radius": 9, "d_neurite": 2.5e-3, "d_extra": 2.7e-3},
)
"""Somas and the space outside can trade places, so the somas start both slower and faster than it."""


def build(isotropic: float) -> Model:
    """`isotropic` is the diffusivity within a soma, in mm^2/s."""
    model = Model("sandi", data="shell means")
    fextra = model.parameter("fextra", 0, 1, description="The share of the signal that comes from outside the cells")
    share = model.parameter("neurite_share", 0, 1, description="The neurites' share of the cells' signal")
    radius = model.parameter("radius", *_RADII, start=8, unit="um", description="The somas' apparent radius")
    d_neurite, d_extra = (
        model.parameter(name, *_DIFFUSIVITIES, unit="mm^2/s", description=description)
        for name, description in (
            ("d_neurite", "The diffusivity along the neurites"),
            ("d_extra", "The diffusivity outside the cells"),
        )
    )
    cells = share * model.zeppelin(d_neurite, 0) + (1 - share) * model.sphere(radius, isotropic)
    model.signal = model.s0 * ((1 - fextra) * cells + fextra * model.ball(d_extra))
    model.derive("fneurite", (1 - fextra) * share, kind="fraction", description="The neurites' share of the signal")
    model.derive("fsoma", (1 - fextra) * (1 - share), kind="fraction", description="The somas' share of the signal")
    for start in _STARTS:
        model.add_start(**start)
    return model
