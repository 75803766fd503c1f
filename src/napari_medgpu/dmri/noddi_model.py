"""The equations of NODDI with a Watson distribution (Zhang et al. 2012, doi:10.1016/j.neuroimage.2012.03.072)."""

import sympy

from napari_medgpu.dmri.model import B, Model, Parameter
from napari_medgpu.dmri.primitives import watson_mean_square, watson_sticks


def build(order: int, parallel: float, isotropic: float, highest_kappa: float) -> Model:
    """The model with a Legendre series up to `order`, and the two fixed diffusivities in um^2/ms."""
    s0, fiso, ndi, spread, cosine = sympy.symbols("s0 fiso ndi spread cosine")
    kappa = 1 / spread - 1  # the signal is far nearer to linear in this than in kappa, so fits take fewer steps

    inside = watson_sticks(B * parallel, kappa, cosine, order)

    # Around the neurites it is the tensor, and not the signal, that is averaged over their directions.
    perpendicular = parallel * (1 - ndi)
    tau = watson_mean_square(kappa)
    alignment = (1 - tau) / 2 + (3 * tau - 1) / 2 * cosine**2
    outside = sympy.exp(-B * (perpendicular + (parallel - perpendicular) * alignment))

    tissue = ndi * inside + (1 - ndi) * outside
    return Model(
        signal=s0 * ((1 - fiso) * tissue + fiso * sympy.exp(-B * isotropic)),
        parameters=(
            Parameter(s0, 0, 1000),  # in units of the voxel's largest value
            Parameter(fiso, 0, 1),
            Parameter(ndi, 0, 1),
            Parameter(spread, 1 / (1 + highest_kappa), 1),
        ),
        cosines=(cosine,),
    )
