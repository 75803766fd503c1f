"""The equations of NODDI, with a Watson distribution (Zhang et al. 2012, doi:10.1016/j.neuroimage.2012.03.072) or a
Bingham distribution (Tariq et al. 2016)."""

import math

import sympy
from sympy import Expr

from napari_medgpu.dmri.models.bingham import Bingham
from napari_medgpu.dmri.models.model import Model
from napari_medgpu.dmri.models.primitives import watson_mean_square, watson_sticks

_STARTS = (
    {"fiso": 0.4, "ndi": 0.15, "odi": 0.0335, "direction": (1, 0, 0)},
    {"fiso": 0.05, "ndi": 0.9, "odi": 0.258, "direction": (0, 1, 0)},
    {"fiso": 0.8, "ndi": 0.9, "odi": 0.0335, "direction": (0, 0, 1)},
)
"""A start along each of the tensor's eigenvectors. A single fit can stick where the signal no longer depends on the
other unknowns: at fiso = 1, which unlike fractions avoid, and at kappa = 0, where the slope leads inward along at
least one of any three perpendicular axes."""

_BINGHAM_STARTS = (
    {"fiso": 0.4, "ndi": 0.15, "odi_s": 0.05, "fanning": 0.1, "direction": (1, 0, 0), "fan_direction": (0, 1, 0)},
    {"fiso": 0.05, "ndi": 0.6, "odi_s": 0.2, "fanning": 0.3, "direction": (1, 0, 0), "fan_direction": (0, 1, 0)},
    {"fiso": 0.8, "ndi": 0.9, "odi_s": 0.1, "fanning": 0.3, "direction": (1, 1, 0), "fan_direction": (0, 0, 1)},
    {"fiso": 0.2, "ndi": 0.4, "odi_s": 0.2, "fanning": 0.5, "direction": (0, 1, 0), "fan_direction": (1, 0, 0)},
    {"fiso": 0.8, "ndi": 0.9, "odi_s": 0.05, "fanning": 0.1, "direction": (0, 1, 0), "fan_direction": (0, 0, 1)},
)
"""A fit also sticks at fanning = 0 or 1, where one turn has no effect, so the axes start in several orders."""

_MEAN_AXIS = "The mean axis of the neurites"


def build(order: int | None, parallel: float, isotropic: float, highest_kappa: float, dot: bool = False) -> Model:
    """Watson's model with a Legendre series up to `order`, or Bingham's for None. Diffusivities are in mm^2/s."""
    model = Model("noddi-bingham" if order is None else "noddi")
    ndi = model.parameter(
        "ndi", 0, 1, description="Neurite density index: the neurites' share of the tissue, free water left out"
    )
    attenuation = model.b * parallel
    least_odi = 2 / math.pi * math.atan(1 / highest_kappa)
    if order is None:
        inside, alignment = _bingham(model, attenuation, least_odi)
    else:
        inside, alignment = _watson(model, attenuation, least_odi, order)
    whole = "the signal that decays" if dot else "the unweighted signal"
    fiso = model.parameter("fiso", 0, 1, description=f"Free water's share of {whole}")

    # Around the neurites it is the tensor, and not the signal, that is averaged over their directions.
    perpendicular = parallel * (1 - ndi)
    outside = sympy.exp(-model.b * (perpendicular + (parallel - perpendicular) * alignment))
    decay = (1 - fiso) * (ndi * inside + (1 - ndi) * outside) + fiso * sympy.exp(-model.b * isotropic)
    share = ndi * (1 - fiso)
    formula = "ndi times (1 - fiso)"
    if dot:
        still = model.parameter("fdot", 0, 1, start=0.1, description="The share of the signal that does not decay")
        decay = still + (1 - still) * decay
        share = share * (1 - still)
        formula = f"{formula} times (1 - fdot)"
    model.signal = model.s0 * decay
    description = f"The neurites' share of the whole voxel: {formula}"
    model.derive("neurite_fraction", share, kind="fraction", description=description)
    for start in _BINGHAM_STARTS if order is None else _STARTS:
        model.add_start(**start)  # type: ignore[arg-type]
    return model


def _concentration(odi: Expr) -> Expr:
    """The signal is far nearer to linear in the index than in this, so fits of the index take fewer steps."""
    return sympy.cot(sympy.pi / 2 * odi)


def _watson(model: Model, attenuation: Expr, least_odi: float, order: int) -> tuple[Expr, Expr]:
    """The sticks' signal, and their mean squared cosine with the gradient."""
    description = "Orientation dispersion index: (2/pi) atan(1/kappa) of the Watson distribution"
    kappa = _concentration(model.parameter("odi", least_odi, 1, description=description))
    cosine = model.axis("direction", weight="neurite_fraction", description=_MEAN_AXIS)
    tau = watson_mean_square(kappa)
    return watson_sticks(attenuation, kappa, cosine, order), (1 - tau) / 2 + (3 * tau - 1) / 2 * cosine**2


def _bingham(model: Model, attenuation: Expr, least_odi: float) -> tuple[Expr, Expr]:
    """As `_watson`. Fanning keeps kappa >= beta >= 0 with plain bounds."""
    odi_s = model.parameter("odi_s", least_odi, 1, description="Dispersion across the fan: (2/pi) atan(1/kappa)")
    fanning = model.parameter("fanning", 0, 1, description="(odi_p - odi_s) / (1 - odi_s): 0 for Watson, 1 for a disc")
    descriptions = (_MEAN_AXIS, "The axis towards which the neurites fan out most")
    along, across = model.frame("direction", "fan_direction", weight="neurite_fraction", descriptions=descriptions)
    odi_p = odi_s + fanning * (1 - odi_s)
    primary = _concentration(odi_p)
    secondary = _concentration(odi_s)
    total = 2 / sympy.pi * sympy.atan2(1, sympy.sqrt(sympy.Max(primary * secondary, 0)), evaluate=False)
    for name, value, description in (
        ("odi", total, "Total dispersion: (2/pi) atan(1/sqrt(kappa (kappa - beta)))"),
        ("odi_p", odi_p, "Dispersion within the fan: (2/pi) atan(1/(kappa - beta))"),
    ):
        model.derive(name, value, kind="fraction", description=description)
    distribution = Bingham(primary, secondary, (along**2, across**2))
    return distribution.sticks(attenuation), distribution.mean_square()
