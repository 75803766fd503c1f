"""The equations of a tensor in free water (Hoy et al. 2014, doi:10.1016/j.neuroimage.2014.09.053)."""

from napari_medgpu.dmri.models.model import Model
from napari_medgpu.dmri.models.tensor_model import add_tensor

_HIGHEST_MD = 2 / 3  # of free water's diffusivity; faster tissue could stand in for the water itself


def build(isotropic: float) -> Model:
    """`isotropic` is the diffusivity of free water, in mm^2/s."""
    model = Model("free-water")
    fiso = model.parameter("fiso", 0, 1, start=0.15, description="Free water's share of the unweighted signal")
    tissue, mean = add_tensor(model, isotropic, [share * isotropic for share in (0.35, 0.2, 0.12)], " of the tissue")
    model.require(mean <= _HIGHEST_MD * isotropic)
    model.signal = model.s0 * ((1 - fiso) * tissue + fiso * model.ball(isotropic))
    return model
