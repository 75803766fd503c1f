"""A finished fit, and what follows from it: one voxel's signal, and a comparison with another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from napari.layers import Layer
from numpy.typing import DTypeLike

from napari_medgpu import dmri
from napari_medgpu.compute import to_host
from napari_medgpu.core.read_only import ReadOnly
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.dmri import catalogue
from napari_medgpu.dmri.rows import is_fitted
from napari_medgpu.errors import MedGPUError
from napari_medgpu.plugin.forms.script import Code
from napari_medgpu.plugin.layers.placement import Placement

MODELS = catalogue.TITLES
STRONG = 6.0
"""A difference in BIC from which the evidence counts as strong (Kass and Raftery 1995)."""


@dataclass(frozen=True, eq=False)
class Fit:
    number: int
    scan: Layer | None
    """None for a fit that was opened from its folder, which has no arguments either."""
    placement: Placement
    arguments: Mapping[str, Any]
    codes: Mapping[str, Code]
    result: Result

    @property
    def title(self) -> str:
        if self.scan is None:
            model = self.result.settings["model"]
            return f"from a folder: {MODELS.get(model) or model}"
        given = self.arguments
        model = self.arguments["model"]
        settings = self.result.settings
        parts = [MODELS.get(model) or Path(model).name]
        if model == "ball-sticks":
            parts = [f"ball and {given['sticks']} stick{'s' * (given['sticks'] > 1)}", "gamma" * settings["gamma"]]
        parts += [
            ("ex vivo" if given.get("preset") == "ex-vivo" else ""),
            ("Rician" if settings["noise"] == "rician" else ""),
        ]
        parts += [("MCMC" if settings["sampler"] else ""), *(f"{name} fixed" for name in given.get("fixed") or ())]
        return f"{self.number}: {', '.join(filter(None, parts))}"

    @property
    def fitted(self) -> np.ndarray:
        return is_fitted(to_host(self.result["status"].data))

    def at(self, voxel: tuple[int, ...]) -> dict[str, np.ndarray] | None:
        """Every map's values in one voxel, with the predicted signal and any samples. None if it was not fitted.

        The voxel is fitted again by itself, which gives the same values, so that no large map has to be kept.
        """
        if not is_fitted(self.result["status"].data[voxel]):
            return None
        scan = self.arguments["dwi"]
        alone = np.zeros(scan.grid_shape, bool)
        alone[voxel] = True
        is_sampled = any(name.endswith("_ess") for name in self.result)  # as some models are, unasked
        keep = ("samples", "predicted") if is_sampled else ("predicted",)
        changes = {"dwi": _OneVoxel(**vars(scan)), "mask": scan.map_of(alone, "voxel"), "keep": keep}
        return {name: item.data[..., 0, 0, 0] for name, item in dmri.fit(**{**self.arguments, **changes}).items()}


class _OneVoxel(Volume):
    """A scan whose mask has one voxel, and whose maps hold that alone: a whole grid of samples takes gigabytes.

    Cropping the scan would not do, since the sampler's draws depend on the voxel's place in the grid.
    """

    def gather(self, mask: np.ndarray | None, dtype: DTypeLike = np.float32) -> np.ndarray:
        assert mask is not None
        voxel = map(int, np.unravel_index(mask.argmax(), mask.shape))
        return to_host(self.data[(slice(None), *voxel)]).astype(dtype)[:, None]

    def scatter(self, values: np.ndarray, mask: np.ndarray | None, name: str, *, outside: float = 0) -> Volume:
        return Volume(values[..., None, None], name=name)


def only(result: Result, names: list[str]) -> Result:
    return replace(result, maps=ReadOnly({name: result.maps[name] for name in names}))


def main_maps(result: Result) -> list[str]:
    """The model's parameters and what is derived from them, which `fit` lists before s0. The primary is first."""
    names = list(result)[: list(result).index("s0") or 1]
    return sorted(names, key=lambda name: not result.maps[name].primary)


def fibre_axes(result: Result) -> list[str]:
    """The axes of separate fibres. One that shares its weight with an earlier one is that fibre's second axis."""
    axes: dict[str, str] = {}
    for name, item in result.maps.items():
        if item.kind == "direction":
            axes.setdefault(item.weight or name, name)
    return list(axes.values())


def compare(first: Fit, second: Fit) -> tuple[Result, str]:
    """The second's BIC minus the first's, which is above 0 where the first is better, and what that says in words."""
    record = Record("dmri.compare")
    _check_comparable(first, second)
    both = first.fitted & second.fitted
    if not both.any():
        raise MedGPUError("These fits have no voxel in common. Run both with the same mask.")
    gain = to_host(second.result["bic"].data)[both] - to_host(first.result["bic"].data)[both]
    if (first.fitted != second.fitted).any():
        record.warn("The fits cover different voxels. Only those in both are compared.")
    if first.result.settings["noise"] != second.result.settings["noise"]:
        record.warn(
            "One fit has Rician noise and the other Gaussian, so the difference is not that of the models alone."
        )
    for fit in (first, second):
        if maps := [name for name, value in (fit.arguments.get("fixed") or {}).items() if isinstance(value, Volume)]:
            record.warn(
                f"Fit {fit.number} takes {', '.join(maps)} from a layer. BIC does not count that as an unknown, "
                "so it flatters this fit if the layer was fitted to the same scan."
            )
    for_first = np.mean(gain > STRONG)
    for_second = np.mean(gain < -STRONG)
    median = float(np.median(gain))
    typical = f"favours fit {(first if median > 0 else second).number} by {abs(median):.3g}" if median else "is even"
    words = (
        f"Of {len(gain):,} voxels, fit {first.number} is clearly better in {for_first:.0%} (red to yellow), and fit "
        f"{second.number} in {for_second:.0%} (blue). In the other {1 - for_first - for_second:.0%} their BIC differs "
        f"by {STRONG:g} or less, which is no strong evidence. The median voxel {typical}."
    )
    about = f"The BIC of fit {second.title}, minus that of fit {first.title}. Above 0, fit {first.number} is better."
    scan = first.arguments["dwi"]
    difference = Map(scan.scatter(gain, both, "BIC difference"), "statistic", about, "", STRONG, two_sided=True)
    return record.result(scan, [difference], device="cpu", settings={}, summary={}), words


def _check_comparable(first: Fit, second: Fit) -> None:
    if first is second:
        raise MedGPUError("That is the same fit twice. Choose two different ones.")
    one = first.arguments["dwi"]
    other = second.arguments["dwi"]
    is_alike = one.shape == other.shape and np.allclose(one.affine, other.affine)
    frames = zip(one.data, other.data, strict=False)
    if not (is_alike and all(np.array_equal(to_host(a), to_host(b), equal_nan=True) for a, b in frames)):
        raise MedGPUError(
            f"Fit {first.number} is of {one.name} and fit {second.number} of other data, in {other.name}. "
            "BIC compares only fits of the same measurements, so fit both models to one scan."
        )
    if first.result.settings.get("data") != second.result.settings.get("data"):
        raise MedGPUError(
            f"Fit {first.number} is of {first.result.settings.get('data', 'volumes')}, and fit {second.number} of "
            f"{second.result.settings.get('data', 'volumes')}. BIC compares only fits of the same measurements."
        )
    if any(
        first.result.settings.get(name) != second.result.settings.get(name) for name in ("volumes_left_out", "gains")
    ):
        raise MedGPUError(
            f"Fits {first.number} and {second.number} are of different volumes, or gains. BIC compares only fits of "
            "the same measurements, so give both the same Shells, such as all, and the same Drop and Match gains."
        )
