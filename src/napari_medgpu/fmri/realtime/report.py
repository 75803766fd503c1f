"""A session's state at one moment, and the `Result` that it makes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.fmri.realtime.history import LATE, MISSING, UNALIGNED, motion_so_far
from napari_medgpu.fmri.realtime.pipeline import Estimate, Pipeline
from napari_medgpu.fmri.realtime.plan import Plan
from napari_medgpu.fmri.realtime.threshold import threshold_for
from napari_medgpu.stats.analysis import Analysis
from napari_medgpu.stats.reporting.findings import prefixes

_METHODS = {  # by whether the fit is prewhitened
    True: "from a prewhitened fit; its threshold is Bonferroni's, for a look after every volume",
    False: "by ordinary least squares; its threshold is for display only",
}


@dataclass(frozen=True, eq=False)
class Snapshot:
    """Copies in the computer's memory, which are quick to take."""

    estimates: dict[str, Estimate | None]
    tested: np.ndarray
    volumes: dict[str, Any]
    motion: np.ndarray
    design: np.ndarray
    columns: tuple[str, ...]
    duplicates: int
    repaired: int

    @classmethod
    def of(cls, pipeline: Pipeline, plan: Plan) -> "Snapshot":
        history = pipeline.history
        model = pipeline.model
        estimates = {contrast.name: pipeline.estimate(contrast) for contrast in plan.design.contrasts}
        rows = np.arange(history.highest + 1)
        tables = history.columns(), history.motion[rows], model.rows(rows), model.columns
        return cls(estimates, pipeline.tested(), *tables, history.duplicates, history.repaired)


def report(record: Record, plan: Plan, snapshot: Snapshot, device: str) -> Result:
    import pandas

    record = replace(record, warnings=list(record.warnings))
    volume = plan.reference.volume
    volumes = pandas.DataFrame(snapshot.volumes)
    voxels = int(snapshot.tested.sum())
    tables = {"volumes": volumes, "design": pandas.DataFrame(snapshot.design, columns=list(snapshot.columns))}
    counts = {status: int((volumes["status"] == status).sum()) for status in (MISSING, UNALIGNED, LATE)}
    summary: dict[str, Any] = {"volumes": len(volumes) - counts[MISSING] - counts[UNALIGNED], "voxels": voxels}
    summary |= counts | {"duplicates": snapshot.duplicates}
    for status, what in (MISSING, "are missing"), (UNALIGNED, "could not be aligned with the reference"):
        if len(lost := np.flatnonzero(volumes["status"] == status)):
            listed = ", ".join(map(str, lost[:10])) + (", ..." if len(lost) > 10 else "")
            record.warn(f"{len(lost)} of {len(volumes)} volumes {what} ({listed}; counted from 0), and were left out.")
    if snapshot.repaired:
        record.warn(f"{snapshot.repaired} volumes had NaN or infinite voxels, which were given the reference's values.")
    figures = {"median_latency_ms": volumes["latency_ms"].median(), "worst_latency_ms": volumes["latency_ms"].max()}
    if plan.motion:
        tables["motion"] = motion_so_far(snapshot.motion, plan.head_radius)
        displacement = tables["motion"]["framewise_displacement"]
        figures["mean_framewise_displacement_mm"] = displacement.mean()
        figures["largest_framewise_displacement_mm"] = displacement.max()
    if plan.classes:
        known = volumes[volumes["state"].notna() & volumes["condition"].isin(plan.classes)]
        summary["classified"] = len(known)
        figures["accuracy"] = (known["state"] == known["condition"]).mean()
    summary |= {name: float(value) for name, value in figures.items() if np.isfinite(value)}

    maps: list[Map] = []
    tested = volume.scatter(snapshot.tested, plan.mask, "mask").data
    contrasts = plan.design.contrasts
    folders = prefixes([Analysis(each, n_permutations=0) for each in contrasts])
    for prefix, contrast in zip(folders, contrasts, strict=True):
        if (estimate := snapshot.estimates[contrast.name]) is None:
            record.warn(f"The volumes so far are too few to estimate {contrast.name}, so it has no map.")
            continue
        letter = "F" if contrast.is_f else "t"
        threshold = threshold_for(plan, estimate.model, voxels)
        about = f"{letter} of {contrast.name}, {_METHODS[plan.is_prewhitened]}"
        placed = volume.scatter(estimate.statistic, plan.mask, prefix + letter).knowing(covered=tested)
        two_sided = plan.is_prewhitened and not contrast.is_f
        maps.append(Map(placed, "statistic", about, threshold=threshold, two_sided=two_sided, primary=not maps))
        if not contrast.is_f:
            about = f"The estimate of {contrast.name}, in the data's units"
            effect = volume.scatter(estimate.effect, plan.mask, prefix + "effect").knowing(covered=tested)
            maps.append(Map(effect, "scalar", about))
        own = {"contrast": contrast.name, "statistic": letter, "df": estimate.model.df}
        summary |= {prefix + name: value for name, value in (own | {"peak": float(estimate.statistic.max())}).items()}
    maps.append(Map(volume.map_of(tested.astype(np.uint8), "mask"), "labels", "The voxels that were tested"))
    return record.result(
        volume, maps, tables=tables, device=device, settings=plan.settings, summary=summary, mask=tested
    )
