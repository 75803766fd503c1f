"""The maps, tables and figures of one contrast's permutation test, for a group and for a single subject alike."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from napari_medgpu.compute import in_threads
from napari_medgpu.core.result import Map
from napari_medgpu.core.volume import Volume
from napari_medgpu.io.names import safe_names
from napari_medgpu.stats.analysis import Analysis
from napari_medgpu.stats.glm import Model
from napari_medgpu.stats.inference import ALPHA, corrected_p, critical_value, false_discovery_rate, least_p
from napari_medgpu.stats.permutation.engine import Outcome

_Values: TypeAlias = np.ndarray | Callable[[], np.ndarray]
"""A value for each tested voxel, or what works them out."""

_SCORES = {
    "extent": "The number of voxels in the voxel's cluster",
    "mass": "The summed statistic of the voxel's cluster",
    "tfce": "Threshold-free cluster enhancement",
}
_BY = {"voxel": "the voxel statistic", "extent": "cluster extent", "mass": "cluster mass", "tfce": "TFCE"}
_LONGEST_FOLDER = 60
_NEARLY_REDUNDANT = 100


def prefixes(analyses: Sequence[Analysis]) -> list[str]:
    """What each contrast's names start with: nothing for a single one, else a folder name that is safe anywhere."""
    if len(analyses) == 1:
        return [""]
    names = [re.sub(r"^\s*-\s*", "minus_", analysis.contrast.name) for analysis in analyses]
    names = [re.sub(r"\s*([+-])\s*", r"\1", name.replace(">", " gt ").replace("<", " lt ")) for name in names]
    return [f"{folder}/" for folder in safe_names((name[:_LONGEST_FOLDER] for name in names), "contrast")]


def output_names(analyses: Sequence[Analysis], own_maps: Sequence[Sequence[str]]) -> tuple[list[str], list[str]]:
    """The names of a test's maps and tables, before it is run. `own_maps` are each contrast's further maps."""
    maps: list[str] = []
    tables = ["design"]
    for prefix, analysis, own in zip(prefixes(analyses), analyses, own_maps, strict=True):
        names = [*own, "p_fwe", "p_uncorrected", "p_fdr", "cluster_labels"]
        if analysis.extent_threshold is not None:
            names += ["extent", "extent_p_fwe", "extent_cluster_labels"]
        if analysis.mass_threshold is not None:
            names += ["mass", "mass_p_fwe", "mass_cluster_labels"]
        if analysis.tfce is not None:
            names += ["tfce", "tfce_p_fwe", "tfce_cluster_labels"]
            if analysis.tfce.uncorrected:
                names.append("tfce_p_uncorrected")
        maps += [prefix + name for name in names]
        tables += [f"{prefix}null", f"{prefix}clusters"]
    return maps, tables


def warnings_about(analysis: Analysis, model: Model, outcome: Outcome) -> list[str]:
    name = analysis.contrast.name
    warnings = []
    if model.inflation > _NEARLY_REDUNDANT:
        warnings.append(
            f"The contrast {name} can barely be estimated: the design's columns are nearly redundant, which makes its "
            f"standard error {model.inflation:,.0f} times larger. Drop a column, or centre the covariates."
        )
    if outcome.without_residual:
        warnings.append(
            f"The design fits {outcome.without_residual:,} voxels perfectly, so their statistic is 0 or huge."
        )
    return warnings


def maps_of(
    volume: Volume, tested: np.ndarray, analysis: Analysis, outcome: Outcome, letter: str, *, shown: bool
) -> dict[str, Map]:
    """The contrast's maps, with the statistic's named `letter`.

    If `shown`, the one that sums up its last kind of inference is primary.
    """
    contrast = analysis.contrast
    n = len(outcome.maxima["voxel"])
    last = list(outcome.maxima)[-1]
    threshold = float(np.nextafter(np.float32(critical_value(outcome.maxima["voxel"])), np.float32(np.inf)))
    pseudo = "pseudo-" if analysis.variance_fwhm and not contrast.is_f else ""
    flat: dict[str, tuple[_Values, dict[str, Any]]] = {}

    def add(name: str, values: _Values, kind: str, description: str, **more: Any) -> None:
        flat[name] = values, {"kind": kind, "description": description, **more}

    add(
        letter,
        outcome.statistic,
        "statistic",
        f"{pseudo}{letter} of {contrast.name}",
        threshold=threshold if least_p(outcome.maxima["voxel"]) <= ALPHA else None,
        two_sided=analysis.two_sided,
        primary=shown and last == "voxel",
    )
    if letter == "t":
        add("effect", outcome.effect, "scalar", f"The estimate of {contrast.name}, in the data's units")
    for kind, maxima in outcome.maxima.items():
        stem = "" if kind == "voxel" else f"{kind}_"
        if stem:
            add(kind, outcome.scores[kind], "scalar", _SCORES[kind])
        p = partial(corrected_p, outcome.scores[kind], maxima)
        primary = shown and kind == last != "voxel"
        add(f"{stem}p_fwe", p, "p", f"p, family-wise corrected by {_BY[kind]}", threshold=ALPHA, primary=primary)
        if kind in outcome.counts:
            p = partial(np.divide, outcome.counts[kind], n)
            add(f"{stem}p_uncorrected", p, "p", f"Uncorrected p of {_BY[kind]}", threshold=ALPHA)
    fdr = partial(false_discovery_rate, outcome.counts["voxel"], n)
    add("p_fdr", fdr, "p", "p of the voxel statistic, adjusted for the false discovery rate", threshold=ALPHA)

    def placed(name: str) -> Map:
        values, meaning = flat[name]
        values = (values() if callable(values) else values).astype(np.float32, copy=False)
        return Map(volume.scatter(values, tested, name, outside=meaning["kind"] == "p"), **meaning)

    return dict(zip(flat, in_threads(placed, flat), strict=True))


def figures_of(analysis: Analysis, outcome: Outcome) -> dict[str, Any]:
    summary = {"peak": float(outcome.statistic[outcome.scores["voxel"].argmax()])}
    for threshold in (analysis.mass_threshold, analysis.extent_threshold):
        if threshold is not None:
            summary["cluster_threshold"] = float(threshold)
    for kind, maxima in outcome.maxima.items():
        summary[f"critical_{kind}"] = critical = critical_value(maxima)
        scores = outcome.scores[kind]
        high = scores[scores >= critical]  # no other voxel can be significant
        summary[f"significant_{kind}"] = int(np.count_nonzero(corrected_p(high, maxima) <= np.float32(ALPHA)))
    return summary
