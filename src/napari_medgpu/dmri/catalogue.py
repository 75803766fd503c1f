"""From what a user gives as the model to its code: the built-in models' options, and the protocols that they need."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, NamedTuple

from napari_medgpu.dmri.generation.model_code import ModelCode, code_for, code_of
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.scan.protocol import UNIT, Protocol
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.text import as_path

NAMES = ("tensor", "kurtosis", "noddi", "noddi-bingham", "ball-sticks")


class Preset(NamedTuple):
    """NODDI's fixed diffusivities, along neurites and in free water, in mm^2/s, and whether some water is still."""

    parallel: float
    isotropic: float
    dot: bool


PRESETS = {"in-vivo": Preset(1.7e-3, 3.0e-3, False), "ex-vivo": Preset(0.6e-3, 2.0e-3, True)}
HIGHEST_KAPPA = 64.0
FREE_WATER = 0.95
"""From this fiso on, too little signal comes from tissue to describe it."""
ORDERS = {3300: 16, 6600: 20, 11000: 24, 22000: 32}
"""For each highest b-value in vivo, the order at which Watson's series is within 2e-5. Round ones may jitter."""
GAMMA_WARNING = "With a single shell the gamma model's d and d_std are poorly determined."


@dataclass(frozen=True)
class Entry:
    code: ModelCode
    settings: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    free_water: float | None = None
    """The fiso from which a voxel is flagged."""
    shown: str | None = None
    """The map that is shown, if not the first parameter's."""
    essential: tuple[str, ...] | None = None
    """The parameters that a protocol must determine at a scan's noise. None stands for all."""
    spare: str | None = None
    """A parameter that usual protocols cannot afford. Those that are lost only by its being free are not refused."""


def describe(model: Any, *, sticks: int = 2, gamma: bool = False, preset: str = "in-vivo") -> Layout | None:
    """What can be fixed, bounded or given a prior, whatever the scan. Kurtosis has nothing of the kind."""
    if not (isinstance(model, str) and model in NAMES):
        return _as_model(model)._finished()[0]
    if model == "kurtosis":
        return None
    options: dict[str, Any] = {"sticks": sticks, "gamma": gamma} if model == "ball-sticks" else {}
    if model.startswith("noddi"):
        options = _noddi_options(None if model == "noddi-bingham" else min(ORDERS.values()), preset)
    module = {"tensor": "tensor_model", "ball-sticks": "sticks_model"}.get(model, "noddi_model")
    return import_module(f"{__package__}.models.{module}").build(**options)._finished()[0]


def tensor() -> Entry:
    return Entry(code_for("tensor_model"), shown="fa", essential=())


def _noddi_options(order: int | None, preset: str) -> dict[str, Any]:
    return {"order": order, "highest_kappa": HIGHEST_KAPPA, **PRESETS[preset]._asdict()}


def noddi_code(order: int | None, preset: str = "in-vivo") -> ModelCode:
    return code_for("noddi_model", **_noddi_options(order, preset))


def highest_noddi_b(preset: str) -> float:
    """How far Watson's series is computed, in s/mm^2."""
    return max(ORDERS) * PRESETS["in-vivo"].parallel / PRESETS[preset].parallel


def noddi(protocol: Protocol, scan: str, fixed: Collection[str], preset: str, *, bingham: bool) -> Entry:
    highest = protocol.b.max() / UNIT
    parallel, isotropic, dot = PRESETS[preset]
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
            f"{scan} has b-values up to {highest:g}, but NODDI's {preset} model is computed only up to "
            f"{highest_noddi_b(preset):.0f} s/mm^2. Leave the higher shells out, with shells."
        )
    held = {"parallel_diffusivity": parallel, "isotropic_diffusivity": isotropic, "highest_kappa": HIGHEST_KAPPA}
    warning = (
        "With a single shell, ndi rests on the fiso that was assumed: it is too low where there is more free water."
    )
    code = noddi_code(None if bingham else order, preset)
    warnings = [warning] if protocol.is_single_shell else []
    settings = {"preset": preset, **held}
    return Entry(code, settings, warnings, FREE_WATER, essential=("ndi", "fiso", "fdot"), spare="fdot" if dot else None)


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
