"""From a group's maps and the analyses asked for, to a `Result`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Client, Part, Progress, ProgressCallback, in_threads, spans
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.tables import matrix_columns
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Analysis, Design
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

_VOXELS_PER_TASK = 1 << 14


def analyse(
    volume: Volume,
    mask: np.ndarray | None,
    design: Design,
    analyses: Sequence[Analysis],
    *,
    values: Array | None = None,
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

    `values` are those in `mask`, if they are at hand.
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
        values, tested = _testable(volume, mask, values_in(volume, mask) if values is None else values, record)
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


def values_in(volume: Volume, mask: np.ndarray | None) -> Array:
    """(maps, voxels), as floats that lose no digit."""
    return volume.gather(mask, np.result_type(volume.data.dtype, np.float32))


def _testable(volume: Volume, mask: np.ndarray | None, values: Array, record: Record) -> tuple[Array, np.ndarray]:
    """The (maps, voxels) values of the voxels that are finite and not constant, and the mask of those."""

    def is_plain(part: slice) -> np.ndarray:
        own = values[:, part]
        with np.errstate(all="ignore"):
            return compute.to_host((abs(own.sum(axis=0)) < np.inf) & (own[0] != own[-1]))

    usable = np.concatenate([np.empty(0, bool), *in_threads(is_plain, spans(values.shape[1], _VOXELS_PER_TASK))])
    finite = usable.copy()
    others = np.flatnonzero(~usable)

    def judge(part: slice) -> None:
        own = compute.to_host(values.take(others[part], axis=1))
        finite[others[part]] = is_finite = np.isfinite(own).all(axis=0)
        usable[others[part]] = is_finite & (own != own[0]).any(axis=0)

    in_threads(judge, spans(len(others), _VOXELS_PER_TASK))
    if not usable.any():
        raise MedGPUError(f"No voxel of {volume.name} can be tested: each is NaN or constant. Check the maps and mask.")
    if usable.all():
        return values, usable.reshape(volume.grid_shape) if mask is None else mask.copy()
    tested = volume.scatter(usable, mask, "tested").data
    if not finite.all():
        record.warn(f"{(~finite).sum():,} voxels were left out, since they are NaN in some subject.")
    if mask is not None and (constant := (finite & ~usable).sum()):
        record.warn(f"{constant:,} voxels were left out, since they are equal in all maps.")
    return values_in(volume, tested), tested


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
