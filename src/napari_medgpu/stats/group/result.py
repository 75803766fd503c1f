"""From a group's maps and the analyses asked for, to a `Result`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Client, Part, Progress, ProgressCallback
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.tables import matrix_columns
from napari_medgpu.core.volume import Volume
from napari_medgpu.stats.analysis import Analysis, Design
from napari_medgpu.stats.group.voxels import Voxels
from napari_medgpu.stats.inference import ALPHA, least_p
from napari_medgpu.stats.permutation.engine import Outcome, joined, run_test, stricter
from napari_medgpu.stats.permutation.nulls import nulls_for
from napari_medgpu.stats.permutation.shuffles import Shuffles, shuffles_for
from napari_medgpu.stats.reporting.findings import (
    figures_of,
    maps_of,
    prefixes,
    warnings_about,
)


def analyse(
    volume: Volume,
    voxels: Voxels,
    design: Design,
    analyses: Sequence[Analysis],
    *,
    fitted: Sequence[Design] | None = None,
    figures: Mapping[str, Any] | None = None,
    unit: str = "",
    device: str,
    progress: ProgressCallback | None,
    client: "Client | None" = None,
    record: Record | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Test each contrast on the frames of the 4D `volume`.

    `fitted` is the design of each analysis, where that is not the user's `design` itself.
    `figures` for the summary, the maps' `unit`, `record` and `settings` are the calling operator's.
    """
    record = record or Record("fmri.group_test")
    record.warnings += design.warnings
    analyses = [replace(analysis, two_sided=False) if analysis.contrast.is_f else analysis for analysis in analyses]
    fitted = fitted or [design] * len(analyses)
    firsts = [shuffles_for(*each) for each in zip(fitted, analyses, strict=True)]
    maps: list[Map] = []
    tables = {"design": matrix_columns(design.matrix, design.columns)}

    with compute.executor_for(device, client) as executor:
        values, tested = voxels.testable(volume, record)
        summary: dict[str, Any] = {"subjects": volume.n_frames, "voxels": values.shape[1], **(figures or {})}
        plans = [
            nulls_for(own_design, analysis, first, _averaged(values, own_design.averaging))
            for own_design, analysis, first in zip(fitted, analyses, firsts, strict=True)
        ]
        counter = Progress(progress, sum(len(shuffles) for nulls in plans for shuffles in nulls))
        for prefix, own_design, analysis, nulls in zip(prefixes(analyses), fitted, analyses, plans, strict=True):
            rows = _averaged(values, own_design.averaging)
            outcomes = []
            for shuffles in nulls:
                test = partial(run_test, tested, volume.spacing_mm, analysis, shuffles)
                shares = executor.split(len(shuffles))
                parts = [Part(partial(test, share), [rows], share.stop - share.start) for share in shares]
                outcomes.append(joined(executor.run(parts, counter)))
            outcome = reduce(stricter, outcomes)
            record.warnings += _warnings(analysis, min(nulls, key=len), outcome)
            letter = "F" if analysis.contrast.is_f else "t"
            own = maps_of(volume, tested, analysis, outcome, letter, shown=not maps)
            if "effect" in own:
                own["effect"] = replace(own["effect"], unit=unit)
            maps += [replace(item, volume=replace(item.volume, name=prefix + name)) for name, item in own.items()]
            tables[f"{prefix}null"] = outcome.maxima
            own_figures = _summary(own_design, analysis, nulls, outcome)
            summary |= {prefix + name: value for name, value in own_figures.items()}
    return record.result(
        volume, maps, tables=tables, device=executor.description, settings=settings or {}, summary=summary, mask=tested
    )


def _averaged(values: Array, averaging: np.ndarray | None) -> Array:
    if averaging is None or averaging.shape[0] == averaging.shape[1]:
        return values
    return compute.array_module(values).asarray(averaging, values.dtype) @ values


def _warnings(analysis: Analysis, shuffles: Shuffles, outcome: Outcome) -> list[str]:
    name = analysis.contrast.name
    warnings = [*shuffles.warnings, *warnings_about(analysis, shuffles.model, outcome)]
    if (least := max(least_p(outcome.maxima["voxel"]), 1 / len(shuffles))) > ALPHA:
        few = shuffles.wanted < 1 / ALPHA and not shuffles.exhaustive
        cause = "the design allows" if shuffles.exhaustive else "there are"
        ties = round(least * len(shuffles))
        warnings.append(
            f"For {name}, {cause} only {len(shuffles)} shuffles{f', of which {ties} tie' * (ties > 1)}, so no "
            f"voxel's corrected p can be below {least:.3g}. "
            f"{'Raise n_permutations' if few else 'More subjects are needed'} to reach {ALPHA}."
        )
    return warnings


def _summary(design: Design, analysis: Analysis, nulls: Sequence[Shuffles], outcome: Outcome) -> dict[str, Any]:
    shuffles = nulls[0]
    summary = {
        "contrast": analysis.contrast.name,
        "statistic": "F" if analysis.contrast.is_f else "t",
        "df": shuffles.model.df,
        "shuffling": " and ".join("sign flips" if each.flips else "permutations" for each in nulls),
        "shuffles": max(map(len, nulls)),
        "exhaustive": all(each.exhaustive for each in nulls),
    }
    if shuffles.welch is not None:
        summary["variance_groups"] = ", ".join(f"{size:.0f}" for size in shuffles.welch.sizes)
    if design.averaging is not None and len(design.averaging) < design.averaging.shape[1]:
        summary["averaged_into"] = len(design.averaging)
    if analysis.whole_blocks and design.blocks is not None and design.blocks is design.subjects:
        summary["shuffled_by_subject"] = True
    if shuffles.restoration is not None:
        summary["residuals_rescaled"] = True
    return summary | figures_of(analysis, outcome)
