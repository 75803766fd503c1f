"""From a group's maps and the analyses asked for, to a `Result`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from napari_medgpu import compute
from napari_medgpu.compute import Array, Client, Part, Progress, ProgressCallback, in_threads, spans
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.analysis import Analysis, Design
from napari_medgpu.fmri.findings import clusters_of, doubts_about, figures_of, maps_of, prefixes
from napari_medgpu.fmri.inference import ALPHA, least_p
from napari_medgpu.fmri.permutation import Outcome, joined, run_test
from napari_medgpu.fmri.shuffles import Shuffles, shuffles_for
from napari_medgpu.result import Map, Record, Result
from napari_medgpu.volume import Volume


def analyse(
    volume: Volume,
    mask: np.ndarray | None,
    design: Design,
    analyses: Sequence[Analysis],
    *,
    device: str,
    progress: ProgressCallback | None,
    client: "Client | None" = None,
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

    with compute.team(device, client) as team:
        values, tested = _testable(volume, mask, record)
        summary: dict[str, Any] = {"subjects": volume.n_frames, "voxels": values.shape[1]}
        for prefix, analysis, shuffles in zip(prefixes(analyses), analyses, plans, strict=True):
            test, shares = partial(run_test, tested, volume.spacing_mm, analysis, shuffles), team.split(len(shuffles))
            parts = [Part(partial(test, share), [values], share.stop - share.start) for share in shares]
            outcome = joined(team.run(parts, counter))
            record.warnings += [text for text in _doubts(analysis, shuffles, outcome) if text not in record.warnings]
            letter = "F" if analysis.contrast.is_f else "t"
            own = maps_of(volume, tested, analysis, outcome, letter, shown=not maps)
            maps += [replace(item, volume=replace(item.volume, name=prefix + name)) for name, item in own.items()]
            tables[f"{prefix}null"] = pandas.DataFrame(outcome.maxima)
            tables[f"{prefix}clusters"] = clusters_of(own, letter, analysis, list(outcome.maxima))
            summary |= {prefix + name: value for name, value in _summary(analysis, shuffles, outcome).items()}
    return record.result(volume, maps, tables=tables, device=team.description, settings=settings or {}, summary=summary)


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
    name, doubts = analysis.contrast.name, [*shuffles.doubts, *doubts_about(analysis, shuffles.model, outcome)]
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


def _summary(analysis: Analysis, shuffles: Shuffles, outcome: Outcome) -> dict[str, Any]:
    summary = {
        "contrast": analysis.contrast.name,
        "statistic": "F" if analysis.contrast.is_f else "t",
        "df": shuffles.model.df,
        "shuffling": "sign flips" if shuffles.flips else "permutations",
        "shuffles": len(shuffles),
        "exhaustive": shuffles.exhaustive,
    }
    if shuffles.restoration is not None:
        summary["residuals_rescaled"] = True
    return summary | figures_of(analysis, outcome)
