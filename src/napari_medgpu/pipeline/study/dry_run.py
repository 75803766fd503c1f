"""What a study has found and would do, in words."""

import math
from collections.abc import Collection, Mapping

from napari_medgpu.dmri.catalogue import check_shells
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.metadata.encoding import encoding_beside
from napari_medgpu.io.metadata.gradient_files import gradient_files_of, read_gradients
from napari_medgpu.io.metadata.sidecars import seconds
from napari_medgpu.io.tables.events import read_events
from napari_medgpu.pipeline.study.dataset.participants import Participants
from napari_medgpu.pipeline.study.dataset.scans import Scan, fields_of
from napari_medgpu.pipeline.study.group import GroupOptions, analyses_of
from napari_medgpu.pipeline.study.plan import Plan
from napari_medgpu.pipeline.study.stages.diffusion import DiffusionFit
from napari_medgpu.pipeline.study.stages.model import Model
from napari_medgpu.pipeline.study.stages.placing import EchoPlanar
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.pipeline.study.stages.timing import check_overrun
from napari_medgpu.pipeline.summary import Outcome


def overview(plan: Plan) -> list[str]:
    """The dataset, and each task's conditions and contrasts."""
    dataset = plan.dataset
    runs = sum(len(subject.runs) for subject in dataset.subjects)
    diffusion = sum(len(subject.diffusion) for subject in dataset.subjects)
    counts = {"subject": len(dataset.subjects), "run": runs, "diffusion scan": diffusion}
    kind = f"fMRIPrep's derivatives in the space {dataset.space}" if dataset.space else "A raw BIDS dataset"
    lines = [f"{kind}: {', '.join(counted(count, what) for what, count in counts.items() if count)}."]
    for name, task in plan.tasks.items():
        if task.conditions:
            contrasts = "; ".join(contrast.name for contrast in task.contrasts) or "none"
            lines.append(f"Task {name}. Conditions: {', '.join(task.conditions)}. Contrasts: {contrasts}.")
    return lines


def described(plan: Plan, outcomes: Mapping[str, Outcome], chosen: Collection[str], group: GroupOptions | None) -> str:
    lines = [*overview(plan), *plan.notes]
    for subject in (subject for subject in plan.dataset.subjects if subject.label in chosen):
        lines.append(f"sub-{subject.label}" + ("" if plan.stages[subject.label] else ": no scan for this study"))
        scans = {scan.path: scan for scan in (*subject.runs, *subject.diffusion)}
        for stage in plan.stages[subject.label]:
            row = outcomes[stage.key].row
            state = {"ok": "done before", "failed": f"failed: {row.get('error')}"}.get(row["status"], "to do")
            details = "; ".join(_details(stage, scans.get(stage.scan)))
            lines.append(f"  {stage.kind} of {stage.title} ({state}){details and ': '}{details}")
    if group is not None:
        model = "the mean" if group.formula is None else f"{group.group_contrast} in {group.formula}"
        lines += [f"Group test of {own.title}: {model}" for own in analyses_of(plan, outcomes, group.measures)]
        lines += _without_values(plan, chosen, group)
    return "\n".join([*lines, f"The results would go to {plan.output}."])


def counted(count: int, what: str) -> str:
    return f"{count:,} {what}{'s' * (count != 1)}"


def _details(stage: Stage, scan: Scan | None) -> list[str]:
    if isinstance(stage, Model):
        lacking = [f"{run.name.prefix} has no events" for own, run in stage.runs if own.events is None]
        overruns = {run.name.prefix: _overrun(own) for own, run in stage.runs if stage.chosen.check_timing}
        late = [f"{name} would be left out. {cause}" for name, cause in overruns.items() if cause]
        return [counted(len(stage.runs), "run"), *lacking, *late]
    if isinstance(stage, DiffusionFit):
        return _unfit_protocol(stage)
    if scan is None or stage.is_from_results:
        return []
    details = [counted(scan.volumes, "volume") if scan.volumes else "its header cannot be read"]
    if isinstance(stage, EchoPlanar):
        details.append(f"distortion by a {stage.distortion.kind}" if stage.distortion else "no distortion correction")
        details.append("to its T1 and the template" if stage.anatomy else "no T1, so straight to the template")
        details.append(f"{stage.space.voxel_mm:g} mm")
    return [*details, *scan.notes]


def _unfit_protocol(fit: DiffusionFit) -> list[str]:
    """Why the scan's b-values rule out the model, if they do."""
    path = fit.preprocessing.scan
    try:
        gradients = read_gradients(*gradient_files_of(path), b_delta=encoding_beside(path).get("b_delta"))
    except MedGPUError:  # its preprocessing names the fault
        return []
    try:
        check_shells(fit.model, gradients, path.name)
    except MedGPUError as error:
        return [f"it would be left out. {str(error).partition('. ')[0]}."]
    return []


def _overrun(scan: Scan) -> str:
    """What is wrong if its events start after its end, going by the sidecar's TR."""
    tr = seconds(fields_of(scan.path).get("RepetitionTime"))
    if scan.events is None or not scan.volumes or not tr:
        return ""
    try:
        return check_overrun(read_events(scan.events, scan.path.name, math.inf, []), scan.volumes, tr)
    except MedGPUError:  # its model names the fault
        return ""


def _without_values(plan: Plan, chosen: Collection[str], group: GroupOptions) -> list[str]:
    if group.formula is None:
        return []
    subjects = (subject for subject in plan.dataset.subjects if subject.label in chosen)
    visits = {(own.label, scan.session): None for own in subjects for scan in (*own.runs, *own.diffusion)}
    try:
        _, causes = Participants(plan.dataset.raw, group.participants).design(list(visits), group.formula)
    except MedGPUError as error:
        return [str(error)]
    return [f"  sub-{subject} would be left out. {cause}" for (subject, _), cause in causes.items()]
