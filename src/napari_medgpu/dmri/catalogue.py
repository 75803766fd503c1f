"""From what a user gives as the model to its code: the built-in models' options, and the protocols that they need."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, NamedTuple

from napari_medgpu.core.gradients import HIGHEST_REFERENCE_B, Gradients
from napari_medgpu.dmri.generation.model_code import ModelCode, code_for, code_of
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.scan.protocol import UNIT, Protocol
from napari_medgpu.dmri.scan.shells import JITTER, encodings_of, listed, shells_of, split_by
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.text import as_path

TITLES = {
    "tensor": "tensor",
    "kurtosis": "kurtosis",
    "noddi": "NODDI",
    "noddi-bingham": "NODDI-Bingham",
    "ball-sticks": "ball and sticks",
    "free-water": "free-water tensor",
    "smt": "spherical mean technique",
    "sandi": "SANDI",
    "standard": "Standard Model",
}
NAMES = tuple(TITLES)
OF_SHELLS = ("smt", "sandi", "standard")
SAMPLED = ("sandi", "standard")
"""Very different tissues fit these alike, and least squares would pick one by chance."""
"""Those that are fitted to shell means or invariants, and have no axis."""


class Preset(NamedTuple):
    """NODDI's fixed diffusivities, along neurites and in free water, in mm^2/s, and whether some water is still."""

    parallel: float
    isotropic: float
    dot: bool


PRESETS = {"in-vivo": Preset(1.7e-3, 3.0e-3, False), "ex-vivo": Preset(0.6e-3, 2.0e-3, True)}
WATER = PRESETS["in-vivo"].isotropic
HIGHEST_KAPPA = 64.0
FREE_WATER = 0.95
"""From this fiso on, too little signal comes from tissue to describe it."""
ORDERS = {3300: 16, 6600: 20, 11000: 24, 22000: 32}
"""For each highest b-value in vivo, the order at which Watson's series is within 2e-5. Round ones may jitter."""
GAMMA_WARNING = "With a single shell the gamma model's d and d_std are poorly determined."

_MODULES = {"ball-sticks": "sticks_model", "noddi-bingham": "noddi_model"}  # the others are named after their models
_NODDI_TISSUE = ("ndi", "odi", "odi_p", "odi_s", "fanning", "direction", "fan_direction")
_TENSOR_TISSUE = ("fa", "md", "ad", "rd", "l2", "l3", "direction", "direction2")
_SANDI_SHELLS = 5
_SANDI_B = 3000  # s/mm^2; below, somas cannot be told from the space around them
_SANDI_TIME = 0.025  # s; in longer diffusion times, water crosses the cells' membranes


@dataclass(frozen=True)
class Entry:
    code: ModelCode
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    free_water: float | None = None
    """The fiso from which a voxel is flagged."""
    tissue: tuple[str, ...] = ()
    """The maps that such a voxel leaves undetermined."""
    shown: str | None = None
    """The map that is shown, if not the first parameter's."""
    essential: tuple[str, ...] | None = None
    """The parameters that a protocol must determine at a scan's noise. None stands for all."""
    spare: str | None = None
    """A parameter that usual protocols cannot afford. Those that are lost only by its being free are not refused."""
    warns_of_noise: bool = False
    """Whether least squares warns of the other parameters that the noise decides."""
    rests_on_priors: bool = False
    """Whether its posterior is the default, and is given even for a protocol that leaves some of it to the priors."""


def preset_of(name: str, parallel: float | None, isotropic: float | None) -> Preset:
    """With the diffusivities that the user has set."""
    preset = PRESETS[name]
    return Preset(parallel or preset.parallel, isotropic or preset.isotropic, preset.dot)


def describe(model: Any, *, sticks: int = 2, gamma: bool = False, preset: str = "in-vivo") -> Layout | None:
    """What can be fixed, bounded or given a prior, whatever the scan. Kurtosis has nothing of the kind."""
    if not (isinstance(model, str) and model in NAMES):
        return _as_model(model)._finished()[0]
    if model == "kurtosis":
        return None
    options: dict[str, Any] = {"sticks": sticks, "gamma": gamma} if model == "ball-sticks" else {}
    if model.startswith("noddi"):
        options = _noddi_options(None if model == "noddi-bingham" else min(ORDERS.values()), PRESETS[preset])
    if model in ("free-water", "sandi", "standard"):
        options = {"isotropic": WATER}
    return import_module(f"{__package__}.models.{_module_of(model)}").build(**options)._finished()[0]


def _module_of(name: str) -> str:
    return _MODULES.get(name, f"{name.replace('-', '_')}_model")


def with_axes(
    name: str | None,
    protocol: Protocol | None,
    scan: str,
    fixed: Collection[str],
    sticks: int,
    gamma: bool | None,
    tissue: Preset,
) -> Entry:
    """A built-in model that is fitted to volumes, whose code depends on the protocol."""
    assert protocol is not None
    if name == "tensor":
        return tensor()
    if name == "ball-sticks":
        return ball_sticks(protocol, fixed, sticks, gamma)
    if name == "free-water":
        return free_water(protocol, scan, fixed, tissue.isotropic)
    return noddi(protocol, scan, fixed, tissue, bingham=name == "noddi-bingham")


def tensor() -> Entry:
    return Entry(code_for("tensor_model"), shown="fa", essential=())


def free_water(protocol: Protocol, scan: str, fixed: Collection[str], isotropic: float) -> Entry:
    if protocol.is_single_shell and "fiso" not in fixed:
        raise MedGPUError(
            f"{scan} has a single shell (b = {protocol.b.max() / UNIT:g}), which cannot tell free water from faster "
            "tissue. The free-water tensor needs two, such as b = 500 and 1000. Fit the tensor to this scan instead."
        )
    code = code_for(_module_of("free-water"), isotropic=isotropic)
    settings = {"isotropic_diffusivity": isotropic}
    return Entry(code, settings, free_water=FREE_WATER, tissue=_TENSOR_TISSUE, shown="fa", essential=("fiso",))


def of_shells(name: str, isotropic: float) -> Entry:
    """One of `OF_SHELLS`, whose code does not depend on the protocol."""
    if name == "smt":
        return Entry(code_for(_module_of(name)))
    code = code_for(_module_of(name), isotropic=isotropic)
    settings = {"isotropic_diffusivity": isotropic}
    if name == "sandi":
        return Entry(code, settings, shown="fsoma", essential=(), warns_of_noise=True)
    tissue = ("da", "de_par", "de_perp", "p2", "p_plus")
    return Entry(code, settings, free_water=FREE_WATER, tissue=tissue, essential=("f",), rests_on_priors=True)


def check_shells(
    name: str, gradients: Gradients, scan: str, fixed: Collection[str] = (), *, force: bool = False
) -> None:
    """Refuse shells that are too few or too low for a model. That takes neither its code nor the scan's values."""
    if name not in NAMES or name in ("tensor", "ball-sticks"):
        return
    shells = split_by(shells_of(gradients.bvals), encodings_of(gradients))
    count = len([shell for shell in shells if gradients.bvals[shell[0]] > HIGHEST_REFERENCE_B])
    needed = (_SANDI_SHELLS if name == "sandi" else 2) - len(set(fixed) - {"s0"}) * (name != "standard")
    if count < needed:
        raise MedGPUError(
            f"{scan} has {count} shell{'s' * (count != 1)} (b = {listed(gradients.bvals)}), which cannot determine "
            f"{name}: it needs {needed}. Fit a model with fewer unknowns, or hold some with fixed= (--fix)."
        )
    if name == "sandi" and gradients.bvals.max() * JITTER < _SANDI_B and not force:
        raise MedGPUError(
            f"The highest b-value of {scan} is {gradients.bvals.max():.0f}, which cannot determine sandi: it tells "
            f"somas from the space around them only beyond {_SANDI_B}. Fit smt or, to fit all the same, give "
            "force=True (--force)."
        )


def for_protocol(entry: Entry, gradients: Gradients, scan: str, fixed: Collection[str], *, force: bool) -> Entry:
    """Refuse the shells that cannot determine one of `OF_SHELLS`, and warn of those that suit it badly."""
    name = entry.code.layout.name
    check_shells(name, gradients, scan, fixed, force=force)
    if name != "sandi":
        return entry
    if gradients.big_delta is None or gradients.small_delta is None:
        return entry  # the fit names what is missing
    longest = (gradients.big_delta - gradients.small_delta / 3).max()
    warning = (
        f"The diffusion time reaches {1000 * longest:.0f} ms. Beyond about {1000 * _SANDI_TIME:.0f} ms water crosses "
        "the cells' membranes, which SANDI leaves out, so its shares and radii are only apparent ones."
    )
    return replace(entry, warnings=[warning]) if longest > _SANDI_TIME else entry


def _noddi_options(order: int | None, preset: Preset) -> dict[str, Any]:
    return {"order": order, "highest_kappa": HIGHEST_KAPPA, **preset._asdict()}


def noddi_code(order: int | None, preset: str | Preset = "in-vivo") -> ModelCode:
    return code_for("noddi_model", **_noddi_options(order, PRESETS[preset] if isinstance(preset, str) else preset))


def highest_noddi_b(parallel: float) -> float:
    """How far Watson's series is computed, in s/mm^2."""
    return max(ORDERS) * PRESETS["in-vivo"].parallel / parallel


def noddi(protocol: Protocol, scan: str, fixed: Collection[str], preset: Preset, *, bingham: bool) -> Entry:
    highest = protocol.b.max() / UNIT
    parallel, isotropic, dot = preset
    if protocol.is_single_shell and not (needed := {"fiso", "fdot"} if dot else {"fiso"}) <= set(fixed):
        raise MedGPUError(
            f"{scan} has a single shell (b = {highest:g}), which cannot tell neurite density from free water. "
            "NODDI needs two or more, such as b = 1000 and 2000; fit the tensor to this scan instead, or fix "
            f"{' and '.join(sorted(needed))} at an assumed value, such as 0."
        )
    reach = PRESETS["in-vivo"].parallel / parallel
    order = next((order for limit, order in ORDERS.items() if highest <= limit * reach), None)
    if order is None and not bingham:
        raise MedGPUError(
            f"{scan} has b-values up to {highest:g}, but with its diffusivity of {parallel:g} NODDI is computed only "
            f"up to {highest_noddi_b(parallel):.0f} s/mm^2. Leave the higher shells out, with shells."
        )
    held = {"parallel_diffusivity": parallel, "isotropic_diffusivity": isotropic, "highest_kappa": HIGHEST_KAPPA}
    warning = (
        "With a single shell, ndi rests on the fiso that was assumed: it is too low where there is more free water."
    )
    code = noddi_code(None if bingham else order, preset)
    warnings = [warning] if protocol.is_single_shell else []
    essential = ("ndi", "fiso", "fdot")
    return Entry(code, held, warnings, FREE_WATER, _NODDI_TISSUE, essential=essential, spare="fdot" if dot else None)


def ball_sticks(protocol: Protocol, fixed: Collection[str], sticks: int, gamma: bool | None) -> Entry:
    if gamma is None:  # one diffusivity cannot follow several shells, and false sticks would make up for that
        gamma = not protocol.is_single_shell
    options = {"sticks": sticks, "gamma": bool(gamma)}
    is_doubtful = options["gamma"] and protocol.is_single_shell and "d_std" not in fixed
    warnings = [f"{GAMMA_WARNING} Prefer gamma=False."] if is_doubtful else []
    return Entry(code_for("sticks_model", **options), options, warnings, essential=())


def users(model: Any) -> Entry:
    """A `Model`, or the one in a Python file."""
    loaded = _as_model(model)
    settings = {} if loaded is model else {"file": str(as_path(model))}
    return Entry(code_of(loaded), settings | {"signal": str(loaded.signal)})


def _as_model(model: Any) -> Any:
    if isinstance(model, str | os.PathLike) and str(model).lower().endswith(".py"):
        model = import_module(f"{__package__}.models.model_file").load_model(as_path(model))
    if isinstance(model, str) or not isinstance(model, import_module(f"{__package__}.models.model").Model):
        raise MedGPUError(
            f"model must be one of {', '.join(map(repr, NAMES))}, a Model or the name of a .py file, not {model!r}."
        )
    return model
