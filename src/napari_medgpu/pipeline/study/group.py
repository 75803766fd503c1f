"""The group's tests: one for each contrast of each task, and for each diffusion measure."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import compute, filters, fmri, regions
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.head_size import HUMAN_FWHM
from napari_medgpu.io import load
from napari_medgpu.pipeline.bids import label
from napari_medgpu.pipeline.study.dataset.participants import Participants, Visit
from napari_medgpu.pipeline.study.plan import Plan
from napari_medgpu.pipeline.study.protocols import protocols_of
from napari_medgpu.pipeline.study.space import Space
from napari_medgpu.pipeline.study.stages.diffusion import DiffusionFit
from napari_medgpu.pipeline.study.stages.model import Model
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.pipeline.summary import Outcome
from napari_medgpu.stats.designs.design import build_design

EXCLUDED = "It was excluded on request."
NOT_CHOSEN = "It is not among the participants that were chosen."

_USUAL_MEASURES = ("fa", "md")
_WITH_USUAL_MEASURES = ("tensor", "kurtosis", "free-water")


@dataclass(frozen=True)
class GroupOptions:
    """They are described with `study`."""

    formula: str | None
    group_contrast: Any
    participants: Path | None
    measures: Sequence[str]
    atlas: Any
    inference: Sequence[str]
    n_permutations: int
    two_sided: bool
    set_aside: Mapping[str, str]
    """The labels of the subjects that the user has left out, with the words for that."""


@dataclass
class Analysis:
    name: str
    """For its folder."""
    title: str
    stages: Sequence[Stage]
    map_name: str
    space: Space | None = None
    """For diffusion maps."""
    subjects: list[str] = field(default_factory=list)
    """The labels of those that entered."""
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """A subject's label, and why it or one of its maps did not."""
    result: Result | None = None
    regions: Result | None = None
    region_test: Result | None = None
    note: str = ""
    """Why there is no test, where that is no fault."""
    warning: str = ""
    error: str = ""


def check_design(plan: Plan, options: GroupOptions) -> None:
    """Refuse, before any scan is read, a formula or contrast that would fail even if every subject succeeded."""
    if options.formula is None:
        if options.group_contrast is not None:
            raise MedGPUError('group_contrast needs a formula of participants.tsv\'s columns, such as "group + age".')
        return
    stages = [stage for label, own in plan.stages.items() if label not in options.set_aside for stage in own]
    visits = list(dict.fromkeys(_visit(stage) for stage in stages if isinstance(stage, Model | DiffusionFit)))
    design, _ = Participants(plan.dataset.raw, options.participants).design(visits, options.formula)
    if len(design) > 1:
        build_design([""] * len(design), design, options.group_contrast, formula=options.formula)


def analyses_of(plan: Plan, outcomes: Mapping[str, Outcome], measures: Sequence[str]) -> Iterator[Analysis]:
    stages = [stage for own in plan.stages.values() for stage in own]
    for task, own in plan.tasks.items():
        models = [stage for stage in stages if isinstance(stage, Model) and stage.name.entities.get("task", "") == task]
        for contrast in own.contrasts:
            yield Analysis(f"task-{task}_contrast-{contrast.label}", f"{task}: {contrast.name}", models, contrast.name)
    if fits := [stage for stage in stages if isinstance(stage, DiffusionFit)]:
        done = next((fit for fit in fits if fit.key in outcomes and outcomes[fit.key].row["status"] == "ok"), None)
        expected = _USUAL_MEASURES if fits[0].model in _WITH_USUAL_MEASURES else ["each map"]
        offered = list(done.record()["maps"]) if done else list(measures or expected)
        names = measures or [name for name in _USUAL_MEASURES if name in offered] or offered
        for protocol in protocols_of(fits, outcomes):
            for name in names:
                folder = "_".join(filter(None, ["dwi", protocol.label, f"param-{label(name)}"]))
                title = f"diffusion{protocol.title}: {name}"
                analysis = Analysis(folder, title, protocol.fits, name, fits[0].preprocessing.space)
                analysis.warning = protocol.warning
                if name not in offered:
                    remedy = f"Choose measures among {', '.join(offered)}."
                    analysis.error = f"The diffusion model has no map {name!r}. {remedy}"
                yield analysis


def run_analysis(
    analysis: Analysis,
    plan: Plan,
    outcomes: Mapping[str, Outcome],
    options: GroupOptions,
    device: str,
    progress: ProgressCallback,
) -> None:
    """Fill in its members and results. A fault becomes its `error`, so that the other analyses go on."""
    if analysis.error:
        return
    try:
        members = _members(analysis, plan.stages, outcomes, options.set_aside)
        design = None
        if options.formula is not None:
            participants = Participants(plan.dataset.raw, options.participants)
            design, causes = participants.design([visit for visit, _ in members], options.formula)
            analysis.left_out += [(visit[0], _in_session(visit, cause)) for visit, cause in causes.items()]
            members = [(visit, path) for visit, path in members if visit not in causes]
        analysis.subjects = list(dict.fromkeys(visit[0] for visit, _ in members))
        if members:
            with compute.turn():
                _test(analysis, members, design, plan, options, device, progress)
        else:
            analysis.error = "No subject has a map for it."
    except MedGPUError as error:
        analysis.error = str(error)


def _members(
    analysis: Analysis, subjects: Collection[str], outcomes: Mapping[str, Outcome], set_aside: Mapping[str, str]
) -> list[tuple[Visit, Path]]:
    """The maps of this very run's results. Files that an earlier one left never count."""
    members = []
    have_scans = {_visit(stage)[0] for stage in analysis.stages}
    for subject in subjects:
        if cause := set_aside.get(subject) or ("" if subject in have_scans else "It has no such scan."):
            analysis.left_out.append((subject, cause))
    for stage in analysis.stages:
        visit = _visit(stage)
        if visit[0] in set_aside:
            continue
        row = outcomes[stage.key].row
        entry = stage.record()["maps"].get(analysis.map_name, {}) if row["status"] == "ok" else {}
        if "effect" in entry:
            members.append((visit, stage.output / stage.name.folder / Path(entry["effect"]).name))
        else:
            cause = entry.get("missing") or _first_cause(stage, outcomes) or f"It has no map {analysis.map_name}."
            analysis.left_out.append((visit[0], _in_session(visit, cause)))
    return members


def _first_cause(stage: Stage, outcomes: Mapping[str, Outcome]) -> str:
    """Why a stage has no result: the fault of an earlier one, if all of those failed."""
    causes = [_first_cause(earlier, outcomes) for earlier in stage.needs]
    return " ".join(dict.fromkeys(causes)) if causes and all(causes) else outcomes[stage.key].row.get("error", "")


def _test(
    analysis: Analysis,
    members: list[tuple[Visit, Path]],
    design: Any,
    plan: Plan,
    options: GroupOptions,
    device: str,
    progress: ProgressCallback,
) -> None:
    maps = [load(path) for _, path in members]
    atlas = options.atlas
    if atlas is None and analysis.space is not None:
        atlas = _tissue_atlas(analysis.space)
    if atlas is not None:
        analysis.regions = regions.measure(maps, atlas, progress=progress)
    if len(analysis.subjects) < 2:
        analysis.note = "There is only one subject, so there is no group to test."
        return
    if analysis.space is not None and design is None:
        analysis.note = "A diffusion measure is above 0 in everybody. Give a formula and a group contrast to test it."
        return
    shared: dict[str, Any] = {
        "design": design,
        "contrasts": options.group_contrast,
        "formula": options.formula,
        "subjects": [f"sub-{visit[0]}" for visit, _ in members],
        "n_permutations": options.n_permutations,
        "two_sided": options.two_sided,
        "seed": plan.settings.seed,
        "device": device,
        "progress": progress,
    }
    if analysis.space is not None:
        fwhm = HUMAN_FWHM if plan.settings.fwhm is None else plan.settings.fwhm
        maps = [_smoothed(own, fwhm, device) for own in maps]
    result = fmri.group_test(maps, inference=options.inference, atlas=options.atlas, **shared)
    analysis.result = replace(result, source=analysis.title)  # which names its layers
    if analysis.regions is not None:
        analysis.region_test = fmri.group_test(analysis.regions, **shared)


def _smoothed(image: Volume, fwhm: float, device: str) -> Volume:
    """Within the voxels that it covers. A run is smoothed by its model, but a diffusion map only here."""
    if not fwhm:
        return image
    mask = None if image.covered is None else image.map_of(image.covered.astype(np.uint8), "mask")
    smoothed: Volume = filters.smooth(image, fwhm, mask=mask, device=device)
    return replace(smoothed, name=image.name)


def _tissue_atlas(space: Space) -> Volume:
    """The template's grey and white matter on each side."""
    tissues = space.tissues()
    x = tissues.affine[0, 0] * np.arange(tissues.shape[2]) + tissues.affine[0, 3]
    labels = np.where((tissues.data > 1) & (x != 0), 2 * (tissues.data.astype(np.int16) - 2) + 1 + (x > 0), 0)
    names = [f"{side} {tissue} matter" for tissue in ("grey", "white") for side in ("left", "right")]
    return regions.atlas(tissues.map_of(labels.astype(np.uint8), "tissues"), dict(enumerate(names, 1)))


def _visit(stage: Stage) -> Visit:
    return stage.name.entities["sub"], stage.name.entities.get("ses", "")


def _in_session(visit: Visit, cause: str) -> str:
    return f"In ses-{visit[1]}: {cause}" if visit[1] else cause
