"""From the outcomes of a single-subject test to its `Result`, which is named like a group test's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu.compute import to_host
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.tables import matrix_columns
from napari_medgpu.core.volume import Volume
from napari_medgpu.fmri.subject.parametric import METHODS, as_z, corrections, resels
from napari_medgpu.fmri.subject.permutation import Tested
from napari_medgpu.fmri.subject.spatial_filters import Box
from napari_medgpu.stats.analysis import Analysis, Design
from napari_medgpu.stats.glm import Model
from napari_medgpu.stats.inference import ALPHA
from napari_medgpu.stats.reporting.findings import (
    figures_of,
    maps_of,
    output_names,
    prefixes,
    warnings_about,
)
from napari_medgpu.stats.reporting.listings import ATLAS

_ANATOMY_FRAMES = 8
_NOTABLE_EXCESS = 1.2


def expected_names(
    tests: Sequence[tuple[Analysis, Model]], is_rcca: bool, has_atlas: bool
) -> tuple[list[str], list[str]]:
    """The names of the maps and tables of a test's result."""
    parametric = ["z", *(f"p_parametric_{method}" for method in METHODS)]
    own = [["F", *parametric] if model.is_f else ["t", "effect", "variance", *parametric] for _, model in tests]
    if not tests[0][0].n_permutations:
        starts = prefixes([analysis for analysis, _ in tests])
        fitted = [start + name for start, names in zip(starts, own, strict=True) for name in names]
        return [*fitted, "anatomy", "mask"], ["design"]
    maps, tables = output_names([analysis for analysis, _ in tests], [["correlation"]] * len(tests) if is_rcca else own)
    if has_atlas:
        maps.append(ATLAS)
    return [*maps, "anatomy", "mask"], tables


def report(
    record: Record,
    volume: Volume,
    tested: np.ndarray,
    box: Box,
    design: Design,
    tests: Sequence[tuple[Analysis, Model]],
    found: Tested,
    in_percent: bool,
    settings: Mapping[str, Any],
    device: str,
) -> Result:
    is_rcca = settings["statistic"] == "rcca"
    count = settings["n_permutations"]
    maps: list[Map] = []
    tables = {"design": matrix_columns(design.matrix, design.columns)}
    summary: dict[str, Any] = {
        "runs": len(settings["volumes"]),
        "volumes": len(design.matrix),
        "voxels": int(tested.sum()),
    }
    if 0 < count < 1 / ALPHA:
        record.warn(
            f"With {count} permutations no p can be below {1 / count:.3g}. Raise n_permutations to reach {ALPHA}."
        )
    if not is_rcca:
        counts = resels(box.mask, found.fwhm_voxels)
        extended = np.array(box.mask.shape) > 1
        widths = (found.fwhm_voxels * box.spacing_mm)[extended]
        summary["smoothness_mm"] = float(np.exp(np.log(widths).mean())) if len(widths) else 0.0
        summary["effect_unit"] = "%" if in_percent else "the data's"
    for number, prefix in enumerate(prefixes([test[0] for test in tests])):
        analysis, model = tests[number]
        outcome = found.outcomes[number]
        name = "correlation" if is_rcca else "F" if model.is_f else "t"
        record.warnings += [text for text in warnings_about(analysis, model, outcome) if text not in record.warnings]
        figures: dict[str, Any] = {"contrast": analysis.contrast.name, "statistic": name, "df": model.df}
        if (excess := found.excesses[number].factor) > 1:
            figures["excess_variance"] = excess
        if excess > _NOTABLE_EXCESS:
            record.warn(
                f"Most tested voxels vary at the pace of {analysis.contrast.name} but out of step with it, as "
                f"breathing can at this TR. The p values allow for {excess:.1f} times the modelled variance. "
                "Check the onsets. Confounds for breathing and motion would give more power."
            )
        if count:
            own = maps_of(volume, tested, analysis, outcome, name, shown=not maps)
            figures |= {"shuffling": "permutations", "shuffles": count, "exhaustive": False}
            figures |= figures_of(analysis, outcome)
            tables[f"{prefix}null"] = outcome.maxima
        else:
            statistic = volume.scatter(outcome.statistic.astype(np.float32), tested, name)
            about = f"{name} of {analysis.contrast.name}"
            own = {name: Map(statistic, "statistic", about, two_sided=analysis.two_sided, primary=not maps)}
            figures["peak"] = float(outcome.statistic[outcome.scores["voxel"].argmax()])
        if not is_rcca:
            fit = found.whitened[number]
            contrast = analysis.contrast.name
            if not model.is_f:
                variance = fit.plain_variance if record.shared_settings["noise_model"] == "ols" else fit.variance
                baseline = found.baseline if in_percent else None
                own |= _effect_maps(volume, tested, contrast, outcome.effect, variance, baseline)
            z = volume.scatter(as_z(fit.statistic, model, fit.df).astype(np.float32), tested, "z")
            limit = ", and no larger than by least squares" * (found.excesses[number].runs > 1 and not model.is_f)
            own["z"] = Map(
                z, "statistic", f"z of {contrast}, from the prewhitened fit{limit}", two_sided=analysis.two_sided
            )
            figures["effective_df"] = fit.df
            for method, p in corrections(fit.statistic, model, analysis.two_sided, counts, fit.df).items():
                placed = volume.scatter(p.astype(np.float32), tested, "p", outside=1)
                about = f"Parametric p of the prewhitened fit, by {METHODS[method]}; for comparison only"
                own[f"p_parametric_{method}"] = Map(placed, "p", about, threshold=ALPHA)
                figures[f"significant_parametric_{method}"] = int((p <= ALPHA).sum())
        maps += [replace(item, volume=replace(item.volume, name=prefix + title)) for title, item in own.items()]
        summary |= {prefix + title: value for title, value in figures.items()}
    maps.append(_anatomy(volume, tested))
    maps.append(Map(volume.map_of(tested.astype(np.uint8), "mask"), "labels", "The voxels that were tested"))
    return record.result(volume, maps, tables=tables, device=device, settings=settings, summary=summary, mask=tested)


def _anatomy(run: Volume, tested: np.ndarray) -> Map:
    """What a figure shows the maps on, when the run is no longer at hand."""
    frames = run.with_data(run.data[:: math.ceil(run.n_frames / _ANATOMY_FRAMES)]).gather(tested)
    mean = to_host(frames).mean(axis=0, dtype=np.float64).astype(np.float32)
    about = f"The mean of {len(frames)} volumes of the run, in the voxels that were tested"
    return Map(run.scatter(mean, tested, "anatomy"), "scalar", about)


def _effect_maps(
    volume: Volume,
    tested: np.ndarray,
    contrast: str,
    effect: np.ndarray,
    variance: np.ndarray,
    baseline: np.ndarray | None,
) -> dict[str, Map]:
    """In percent of the `baseline`, if one is given. Voxels that have none are then not covered."""
    covered = tested
    scale = "the data's units"
    unit = ""
    squared_unit = ""
    if baseline is not None:
        has_baseline = np.isfinite(baseline)
        covered = volume.scatter(has_baseline, tested, "covered").data
        percent = 100 / baseline[has_baseline].astype(np.float64)
        effect = effect[has_baseline] * percent
        variance = variance[has_baseline] * percent**2
        scale = "percent of the voxel's mean"
        unit = "%"
        squared_unit = "%²"
    variance = np.minimum(variance, np.finfo(np.float32).max)
    return {
        name: Map(volume.scatter(values.astype(np.float32), covered, name), "scalar", description, own_unit)
        for name, values, description, own_unit in (
            ("effect", effect, f"The estimate of {contrast}, in {scale}", unit),
            (
                "variance",
                variance,
                f"The variance of the estimate of {contrast}, in autocorrelated noise",
                squared_unit,
            ),
        )
    }
