"""The equations of the multi-compartment spherical mean technique (Kaden et al. 2016)."""

from napari_medgpu.dmri.models.model import Model

_HIGHEST_DIFFUSIVITY = 3.05e-3  # mm^2/s; that of free water at 37 degrees


def build() -> Model:
    model = Model("smt", data="shell means")
    intra = model.parameter("intra", 0, 1, start=0.4, description="The neurites' share of the unweighted signal")
    description = "The intrinsic diffusivity, along the neurites"
    d = model.parameter("d", 1e-5, _HIGHEST_DIFFUSIVITY, start=1.7e-3, unit="mm^2/s", description=description)
    across = (1 - intra) * d
    model.signal = model.s0 * (intra * model.zeppelin(d, 0) + (1 - intra) * model.zeppelin(d, across))
    model.derive("extra_rd", across, unit="mm^2/s", description="The diffusivity outside the neurites, across them")
    model.derive("extra_md", (d + 2 * across) / 3, unit="mm^2/s", description="The mean diffusivity outside them")
    return model
