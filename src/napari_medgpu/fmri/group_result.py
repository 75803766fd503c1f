"""From a group's maps and the analyses asked for, to a `Result`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Progress, ProgressCallback, in_threads, spans
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.analysis import Analysis, Design
from napari_medgpu.fmri.cluster_table import cluster_table
from napari_medgpu.fmri.inference import ALPHA, corrected_p, critical_value, false_discovery_rate, least_p
from napari_medgpu.fmri.permutation import Outcome, run_test
from napari_medgpu.fmri.shuffles import Shuffles, shuffles_for
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume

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
    folders: list[str] = []
    for analysis in analyses:
        name = re.sub(r"^\s*-\s*", "minus_", analysis.contrast.name)
        name = re.sub(r"\s*([+-])\s*", r"\1", name.replace(">", " gt ").replace("<", " lt "))
        folder = name = re.sub(r"[^\w+-]+", "_", name).strip("_-")[:_LONGEST_FOLDER] or "contrast"
        reserved = re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", name, re.IGNORECASE)  # on Windows
        number = len(folders)
        while (reserved and folder == name) or folder.casefold() in map(str.casefold, folders):
            number += 1
            folder = f"{name}_{number}"
        folders.append(folder)
    return [f"{folder}/" for folder in folders]


def analyse(
    volume: Volume,
    mask: np.ndarray | None,
    design: Design,
    analyses: Sequence[Analysis],
    *,
    device: str,
    progress: ProgressCallback | None,
    record: Record | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Result:
    """Test each contrast on the frames of the 4D `volume`. `record` and `settings` are the calling operator's."""
    import pandas

    record = record or Record("fmri.group_test")
    record.warnings += design.warnings
    analyses = [replace(analysis, two_sided=False) if analysis.contrast.is_f else analysis for analysis in analyses]
    plans = [shuffles_for(design, analysis) for analysis in analyses]
    counter = Progress(progress, sum(map(len, plans)))
    maps: list[Map] = []
    tables = {"design": pandas.DataFrame(design.matrix, columns=list(design.columns))}

    with compute.on(device) as backend:
        values, tested = _testable(volume, mask, record)
        summary: dict[str, Any] = {"subjects": volume.n_frames, "voxels": values.shape[1]}
        for prefix, analysis, shuffles in zip(prefixes(analyses), analyses, plans, strict=True):
            outcome = run_test(backend, values, tested, volume.spacing_mm, analysis, shuffles, counter)
            record.warnings += [text for text in _doubts(analysis, shuffles, outcome) if text not in record.warnings]
            own = _maps(volume, tested, analysis, outcome, shown=not maps)
            maps += [replace(item, volume=replace(item.volume, name=prefix + name)) for name, item in own.items()]
            tables[f"{prefix}null"] = pandas.DataFrame(outcome.maxima)
            tables[f"{prefix}clusters"] = _clusters(own, analysis, list(outcome.maxima))
            summary |= {prefix + name: value for name, value in _summary(analysis, shuffles, outcome).items()}
    return record.result(
        volume, maps, tables=tables, device=backend.description, settings=settings or {}, summary=summary
    )


def _testable(volume: Volume, mask: np.ndarray | None, record: Record) -> tuple[Array, np.ndarray]:
    """The (maps, voxels) values of the voxels that are finite and not constant, and the mask of those."""
    dtype = np.result_type(volume.data.dtype, np.float32)
    values = volume.gather(mask, dtype)

    def extremes(part: slice) -> np.ndarray:
        return np.array([compute.to_host(values[:, part].min(axis=0)), compute.to_host(values[:, part].max(axis=0))])

    least, most = np.hstack(in_threads(extremes, spans(values.shape[1], 1 << 15)))
    finite = np.isfinite(least) & np.isfinite(most)
    usable = finite & (least < most)
    if not usable.any():
        raise MedGPUError(f"No voxel of {volume.name} can be tested: each is NaN or constant. Check the maps and mask.")
    tested = volume.scatter(usable, mask, "tested").data
    if usable.all():
        return values, tested
    if mask is not None:
        record.warn(f"{(~usable).sum():,} masked voxels were left out: NaN in some subject, or equal in all.")
    elif not finite.all():
        record.warn(f"{(~finite).sum():,} voxels were left out, since they are NaN in some subject.")
    return volume.gather(tested, dtype), tested


def _doubts(analysis: Analysis, shuffles: Shuffles, outcome: Outcome) -> list[str]:
    name, doubts = analysis.contrast.name, list(shuffles.doubts)
    if shuffles.model.inflation > _NEARLY_REDUNDANT:
        doubts.append(
            f"The contrast {name} can barely be estimated: the design's columns are nearly redundant, which makes its "
            f"standard error {shuffles.model.inflation:,.0f} times larger. Drop a column, or centre the covariates."
        )
    if outcome.without_residual:
        doubts.append(
            f"The design fits {outcome.without_residual:,} voxels perfectly, so their statistic is 0 or huge."
        )
    if (least := least_p(outcome.maxima["voxel"])) > ALPHA:
        few = shuffles.wanted < 1 / ALPHA and not shuffles.exhaustive
        cause = "the design allows" if shuffles.exhaustive else "there are"
        ties = round(least * len(shuffles))
        doubts.append(
            f"For {name}, {cause} only {len(shuffles)} shuffles{f', of which {ties} tie' * (ties > 1)}, so no "
            f"voxel's corrected p can be below {least:.3g}. "
            f"{'Raise n_permutations' if few else 'More subjects are needed'} to reach {ALPHA}."
        )
    return doubts


def _maps(volume: Volume, tested: np.ndarray, analysis: Analysis, outcome: Outcome, *, shown: bool) -> dict[str, Map]:
    """The contrast's maps. If `shown`, the one that sums up its last kind of inference is primary."""
    contrast, n, last = analysis.contrast, len(outcome.maxima["voxel"]), list(outcome.maxima)[-1]
    letter = "F" if contrast.is_f else "t"
    threshold = float(np.nextafter(np.float32(critical_value(outcome.maxima["voxel"])), np.float32(np.inf)))
    pseudo = "pseudo-" if analysis.variance_fwhm and not contrast.is_f else ""
    flat: dict[str, tuple[np.ndarray, dict[str, Any]]] = {}

    def add(name: str, values: np.ndarray, kind: str, description: str, **more: Any) -> None:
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
    if not contrast.is_f:
        add("effect", outcome.effect, "scalar", f"The estimate of {contrast.name}, in the maps' units")
    for kind, maxima in outcome.maxima.items():
        stem = "" if kind == "voxel" else f"{kind}_"
        if stem:
            add(kind, outcome.scores[kind], "scalar", _SCORES[kind])
        p, primary = corrected_p(outcome.scores[kind], maxima), shown and kind == last != "voxel"
        add(f"{stem}p_fwe", p, "p", f"p, family-wise corrected by {_BY[kind]}", threshold=ALPHA, primary=primary)
        if kind in outcome.counts:
            add(f"{stem}p_uncorrected", outcome.counts[kind] / n, "p", f"Uncorrected p of {_BY[kind]}", threshold=ALPHA)
    fdr = false_discovery_rate(outcome.counts["voxel"], n)
    add("p_fdr", fdr, "p", "p of the voxel statistic, adjusted for the false discovery rate", threshold=ALPHA)

    def placed(name: str) -> Map:
        values, meaning = flat[name]
        return Map(volume.scatter(values.astype(np.float32), tested, name, outside=meaning["kind"] == "p"), **meaning)

    return dict(zip(flat, in_threads(placed, flat), strict=True))


def _clusters(maps: dict[str, Map], analysis: Analysis, kinds: list[str]) -> Any:
    import pandas

    statistic = maps["F" if analysis.contrast.is_f else "t"].volume
    tables = []
    for kind in kinds:
        p = maps["p_fwe" if kind == "voxel" else f"{kind}_p_fwe"].volume
        tables.append(cluster_table(statistic, p, ALPHA, analysis.cluster_connectivity))
        tables[-1].insert(0, "inference", kind)
    return pandas.concat(tables, ignore_index=True)


def _summary(analysis: Analysis, shuffles: Shuffles, outcome: Outcome) -> dict[str, Any]:
    summary = {
        "contrast": analysis.contrast.name,
        "statistic": "F" if analysis.contrast.is_f else "t",
        "df": shuffles.model.df,
        "shuffling": "sign flips" if shuffles.flips else "permutations",
        "shuffles": len(shuffles),
        "exhaustive": shuffles.exhaustive,
        "peak": float(outcome.statistic[outcome.scores["voxel"].argmax()]),
    }
    if shuffles.restoration is not None:
        summary["residuals_rescaled"] = True
    for threshold in (analysis.mass_threshold, analysis.extent_threshold):
        if threshold is not None:
            summary["cluster_threshold"] = float(threshold)
    for kind, maxima in outcome.maxima.items():
        summary[f"critical_{kind}"] = critical_value(maxima)
        summary[f"significant_{kind}"] = int((corrected_p(outcome.scores[kind], maxima) <= np.float32(ALPHA)).sum())
    return summary
