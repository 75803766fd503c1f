"""Fills the report's template. Pictures are read as it is written, so its memory does not grow with the cohort."""

import base64
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from napari_medgpu.core.result import Result
from napari_medgpu.errors import MedGPUError
from napari_medgpu.fmri.methods_text import methods_text
from napari_medgpu.io.atomic import writing
from napari_medgpu.pipeline.study.dry_run import overview
from napari_medgpu.pipeline.study.folder import FIGURE, folder_of
from napari_medgpu.pipeline.study.group import Analysis
from napari_medgpu.pipeline.study.outcome import Study
from napari_medgpu.pipeline.study.report import pictures
from napari_medgpu.pipeline.study.report.measures import MEASURES, flagged, for_diffusion
from napari_medgpu.pipeline.study.report.methods import subjects_methods
from napari_medgpu.pipeline.study.schedule import NOT_RUN
from napari_medgpu.pipeline.study.stages.anatomy import Anatomy
from napari_medgpu.pipeline.study.stages.diffusion import DiffusionPreprocessing
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.stats.reporting.cluster_table import blank_at_subpeaks
from napari_medgpu.version import __version__

_CAPTIONS = {
    "mask": "The brain mask. It should follow the brain's surface.",
    "template": "In the template's space, under the template's edges. They should follow its ventricles and surface.",
    "anatomy": "The EPI image under the T1's white matter, which should lie within the cortex all round.",
    "distorted": "Before the distortion was corrected.",
    "corrected": "After it was corrected.",
    "tsnr": "The temporal signal-to-noise ratio.",
    "motion": "Head motion and the signal's changes. Any dummy volumes are grey, and spikes red.",
    "design": "The design.",
    "activity": "The subject's z beyond 3.1, uncorrected.",
    "map": "The model's first map, in the template's space.",
}
_MOST_ROWS = 100


def write_report(study: Study) -> None:
    from jinja2 import Environment, StrictUndefined

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    measures, scans = _quality_table(study)
    page = template.stream(
        study=study,
        title=study.plan.dataset.root.name,
        version=__version__,
        overview=overview(study.plan),
        measures=measures,
        scans=scans,
        subjects=((label, _sections(study, stages)) for label, stages in study.plan.stages.items()),
        groups=(_group(study, analysis) for analysis in study.analyses),
        methods=subjects_methods(study),
    )
    with writing(study.report) as stage, stage(study.report).open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(page)


def _quality_table(study: Study) -> tuple[list[Any], list[dict[str, Any]]]:
    """The measures that some scan has, and a row for each run and diffusion scan."""
    scans: list[dict[str, Any]] = []
    for label, stages in study.plan.stages.items():
        for stage in (stage for stage in stages if not stage.is_from_results and not isinstance(stage, Anatomy)):
            later = [other for other in stages if stage in other.needs]
            rows = [study.outcomes[own.key].row for own in (*stage.needs, *later, stage)]
            values = {key: value for row in rows for key, value in row.items()}
            state = values["status"]
            told = " ".join(str(row.get(key) or "") for row in rows for key in ("left_out", "error"))
            is_unused = any(row["status"] == "failed" for row in rows) or f"{stage.name.prefix} is left out" in told
            state = "left out" if state == "ok" and is_unused else state
            scans.append(
                {"subject": label, "name": stage.name.prefix, "kind": stage.kind, "state": state, "values": values}
            )
    measures = [measure for measure in MEASURES if any(measure.key in scan["values"] for scan in scans)]
    for scan in scans:
        scan["cells"] = []
    for kind in {scan["kind"] for scan in scans}:
        alike = [scan for scan in scans if scan["kind"] == kind]
        for measure in measures:
            applied = for_diffusion(measure) if kind == DiffusionPreprocessing.kind else measure
            for scan, is_flagged in zip(alike, flagged([scan["values"] for scan in alike], applied), strict=True):
                value = scan["values"].get(measure.key)
                scan["cells"].append((value, "" if value is None else measure.pattern.format(value), is_flagged))
    return measures, scans


def _sections(study: Study, stages: Sequence[Stage]) -> list[dict[str, Any]]:
    """Of the stages that have not been run, the first speaks for all."""
    waiting = [stage for stage in stages if study.outcomes[stage.key].row["status"] == NOT_RUN]
    return [_section(study, stage) for stage in stages if stage not in waiting[1:]]


def _section(study: Study, stage: Stage) -> dict[str, Any]:
    row = study.outcomes[stage.key].row

    def figures() -> Iterator[tuple[str, str, str]]:
        files = stage.record()["files"] if row["status"] == "ok" else {}  # an older result's would mislead
        for word, caption in _CAPTIONS.items():
            if (path := stage.path(pictures.named(word))).name in files:
                yield word, _embedded(path, "jpeg"), caption

    return {"title": f"{stage.kind.capitalize()} of {stage.title}", "row": row, "figures": figures()}


def _group(study: Study, analysis: Analysis) -> dict[str, Any]:
    folder = study.plan.output / folder_of(analysis, study.analyses)
    parts = []
    for result, place, name in (
        (analysis.result, folder, "clusters"),
        (analysis.region_test, folder / "by_region", "regions"),
    ):
        if result is not None:
            figure = _embedded(place / FIGURE, "png") if (place / FIGURE).exists() else ""
            parts.append({"figure": figure, "what": name, "contrasts": list(_contrasts(result, name))})
    regions = None
    if analysis.regions is not None and analysis.region_test is None:
        regions = _table(analysis.regions.tables["regions"][["image", "name", "volume_mm3", "mean", "sd"]])
    place = folder.relative_to(study.plan.output)
    return {"analysis": analysis, "folder": place.as_posix(), "parts": parts, "regions": regions}


def _contrasts(result: Result, table: str) -> Iterator[Mapping[str, Any]]:
    for prefix in (name.removesuffix("null") for name in result.tables if name.rpartition("/")[2] == "null"):
        methods = ""
        with suppress(MedGPUError):  # too few subjects allow no p of 0.05, which the result warns of
            methods = methods_text(result, prefix, list(result.tables[f"{prefix}null"].columns)[-1])
        rows = result.tables[prefix + table]
        if "subpeak" in rows:
            rows = blank_at_subpeaks(rows, "voxels", "volume_mm3")
        yield {"name": result.summary[f"{prefix}contrast"], "table": _table(rows), "methods": methods}


def _table(table: Any) -> dict[str, Any]:
    def cell(value: Any) -> tuple[Any, str]:
        if isinstance(value, float):
            return (
                (None, "") if math.isnan(value) else (value, f"{value:.0f}" if abs(value) >= 1000 else f"{value:.3g}")
            )
        return (value if isinstance(value, int) else None), str(value)

    rows = [list(map(cell, row)) for row in table.head(_MOST_ROWS).itertuples(index=False)]
    return {"columns": [str(name).replace("_", " ") for name in table.columns], "rows": rows, "count": len(table)}


def _embedded(path: Path, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"
