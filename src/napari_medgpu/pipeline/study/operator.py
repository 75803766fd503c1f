"""`study`: its options, and the order of its work."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from napari_medgpu import compute
from napari_medgpu.anatomy.templates import is_template_name
from napari_medgpu.compute import Progress, ProgressCallback
from napari_medgpu.core import kinds
from napari_medgpu.core.markers import MODEL, Above, Between, Flag, Internal, Label, NoField, Rare, Section, Unit
from napari_medgpu.core.operator import Operator, published
from napari_medgpu.core.types import Client, Device, FileName, Reporter, Seed
from napari_medgpu.dmri.options import ModelName
from napari_medgpu.dmri.scan.orientation import GradientCheck
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.tables.text import as_path
from napari_medgpu.pipeline.study import folder
from napari_medgpu.pipeline.study.dataset.finding import chosen_among, find_dataset, with_tasks
from napari_medgpu.pipeline.study.dataset.participants import Participants
from napari_medgpu.pipeline.study.dry_run import described
from napari_medgpu.pipeline.study.group import (
    EXCLUDED,
    NOT_CHOSEN,
    GroupOptions,
    analyses_of,
    check_design,
    run_analysis,
)
from napari_medgpu.pipeline.study.outcome import Study
from napari_medgpu.pipeline.study.plan import Plan
from napari_medgpu.pipeline.study.report.page import write_report
from napari_medgpu.pipeline.study.schedule import Schedule, Workers
from napari_medgpu.pipeline.study.settings import Settings, store_settings, stored_settings
from napari_medgpu.pipeline.study.stages.stage import Stage
from napari_medgpu.pipeline.summary import Outcome
from napari_medgpu.regions.atlases import atlas as read_atlas
from napari_medgpu.regions.options import Atlas
from napari_medgpu.stats.options import MOST_PERMUTATIONS, Inference, Permutations, TwoSided

_GROUP = Section("Group")
_CHOICE = Section("Choosing scans")
_PREPROCESSING = Section("Preprocessing")
_CHECKS = Section("Checks")


class _Labels(kinds.Kind):
    """Several words. The operator gets a list."""

    metavar = "LABEL"
    repeats = True

    def described(self) -> str:
        return "one label or several"

    def checked(self, name: str, value: Any) -> list[str]:
        items = value if isinstance(value, list | tuple | set) else [value]
        if not all(isinstance(item, str) for item in items):
            raise MedGPUError(f'{name} takes labels as text, such as "01". Put them in quotes.')
        return [word for item in items for word in re.split(r"[,\s]+", item) if word]


_Words: TypeAlias = Annotated[str | Sequence[str] | None, _Labels()]
_Expressions: TypeAlias = Annotated[str | Sequence[Any] | Mapping[str, str] | None, kinds.NamedTexts()]
_Folder: TypeAlias = Annotated[FileName, kinds.Folder()]


def _study(
    bids: Annotated[_Folder, Label("Dataset", empty="BIDS, or fMRIPrep's output")],
    output: Annotated[_Folder, Label("Results in")],
    *,
    contrast: Annotated[_Expressions, MODEL, Label("Contrasts", empty="all conditions against rest")] = None,
    formula: Annotated[str | None, _GROUP, Flag("--formula", "TERMS"), Label(empty="none: test the mean")] = None,
    group_contrast: Annotated[_Expressions, _GROUP, Label(empty="such as: patients - controls")] = None,
    level: Annotated[Literal["all", "participant", "group"], _CHOICE, NoField] = "all",
    participant_label: Annotated[_Words, _CHOICE, NoField] = None,
    exclude: Annotated[_Words, _GROUP, NoField] = None,
    task: Annotated[_Words, _CHOICE, Rare, Label("Tasks", empty="all")] = None,
    raw: Annotated[FileName | None, kinds.Folder(), _CHOICE, Rare, Label("Raw dataset", empty="to be found")] = None,
    dry_run: Annotated[bool, _CHOICE, NoField] = False,
    template: Annotated[str | None, _PREPROCESSING, Rare, Flag("", "NAME|FILE"), Label(empty="mni")] = None,
    resolution: Annotated[float | None, Above(0), Unit("mm"), _PREPROCESSING, Rare, Label(empty="the scans'")] = None,
    registration: Annotated[Literal["deformable", "affine"], _PREPROCESSING, Rare] = "deformable",
    distortion: Annotated[bool, _PREPROCESSING, Rare, Label("Correct distortion")] = True,
    fwhm: Annotated[float | None, Unit("mm"), MODEL, Rare, Label("FWHM", empty="6")] = None,
    confounds: Annotated[str | None, MODEL, Rare, Flag("", "NAMES"), Label(empty="motion and tissues")] = None,
    subject_permutations: Annotated[int, Between(0, MOST_PERMUTATIONS), MODEL, Rare, Label("Subject shuffles")] = 0,
    diffusion_model: Annotated[str, ModelName(), MODEL, Rare] = "tensor",
    max_motion: Annotated[float, Above(0), Unit("mm"), _CHECKS, Rare] = 0.5,
    check_timing: Annotated[bool, _CHECKS, Rare] = True,
    check_registration: Annotated[bool, _CHECKS, Rare] = True,
    gradient_check: Annotated[GradientCheck, _CHECKS, Rare] = "refuse",
    participants: Annotated[FileName | None, kinds.TableFile(), _GROUP, Rare, Label(empty="participants.tsv")] = None,
    measures: Annotated[_Words, _GROUP, Rare, Flag("", "NAME"), Label("Diffusion maps", empty="fa, md")] = None,
    atlas: Annotated[Atlas, _GROUP] = None,
    inference: Annotated[Inference, _GROUP] = ("voxel",),
    n_permutations: Annotated[Permutations, _GROUP, Rare] = 5000,
    two_sided: Annotated[TwoSided, _GROUP, Rare] = False,
    seed: Seed = 0,
    device: Device = "auto",
    client: Client = None,
    progress: Reporter = None,
    workers: Annotated[Workers | None, Internal] = None,
    on_plan: Annotated[Callable[[Plan], object] | None, Internal] = None,
    on_stage: Annotated[Callable[[Stage, Outcome], object] | None, Internal] = None,
    on_tests: Annotated[Callable[[Study], object] | None, Internal] = None,
) -> Study:
    """Analyse a whole fMRI or diffusion study, from a BIDS dataset to the group's corrected maps and a report.

    Each subject is preprocessed, carried to the template and modelled. One that fails is named, and the rest go on.
    Run it again to resume: a new contrast redoes only the models, and a new formula only the group test.

    Parameters
    ----------
    bids
        A raw BIDS dataset, or fMRIPrep's derivatives of one, whose preprocessing is then taken as it is.
    output
        The folder for the derivatives, summary.tsv, report.html and the group's results.
    contrast
        Of the conditions, such as "faces - houses". It applies to each task that has them. By default all, which is
        the mean of a task's conditions against rest.
    formula
        The columns of participants.tsv or sessions.tsv to fit, such as "group + age". session is the visit. By default
        the mean is tested.
    group_contrast
        Of the formula's terms, such as "patients - controls".
    level
        participant stops before the group test. group does only that, on the subjects' results in the output folder
        and with their settings.
    participant_label
        Take only these subjects, such as 01.
    exclude
        Leave these subjects out of the group test.
    task
        Take only these tasks. dwi stands for the diffusion scans.
    raw
        For fMRIPrep's derivatives: the dataset with the events and participants.tsv, if they neither link to it nor
        lie in it.
    dry_run
        List what was found and what would be done, and write nothing.
    template
        mni, MNI152NLin2009cAsym, MNI152NLin6Asym, or the file of a T1-weighted brain. By default mni, which needs no
        download. Of fMRIPrep's derivatives, the space to take.
    resolution
        The voxel size in the template's space. By default that of the scans, as a whole number from 2 to 4.
    registration
        From the T1 to the template.
    distortion
        Correct it where B0FieldSource or IntendedFor links a field map to the scan.
    fwhm
        The width of the smoothing. By default 6.
    confounds
        The columns of the confounds to fit, such as "trans_*, rot_*, global_signal". By default the six of motion,
        and white_matter and csf unless they follow the task. Dummy volumes and spikes are always fitted.
    subject_permutations
        Give each subject family-wise p values too, from this many shuffles.
    diffusion_model
        What is fitted to the diffusion scans: a model's name or file.
    max_motion
        A run with a larger mean framewise displacement is left out.
    check_timing
        Leave out a run whose events start after its end, or fit it far better at another TR.
    check_registration
        Leave out a scan whose registration is in doubt.
    gradient_check
        What to do with a diffusion scan whose gradients clearly do not match its anatomy.
    participants
        A table in place of participants.tsv.
    measures
        The diffusion maps to tabulate and test. By default fa and md, or all of a model that has neither.
    atlas
        Name the clusters, and measure and test each region, by these labels: an image with its names beside it, or a
        name such as aal.
    client
        A Dask client, as `connect` gives, among whose workers the subjects are shared.

    Returns
    -------
    Study
        With the ``group`` test's result, the ``summary``, any ``failures``, and the path of the ``report``.
    """
    given = locals()
    destination = _path(output, "output")
    values = {name: given[name] for name in Settings.names()}
    if level == "group":
        defaults = {name for name, value in values.items() if STUDY.options[name].is_default(value)}
        values |= {name: value for name, value in stored_settings(destination).items() if name in defaults}
    plan = planned(_path(bids, "bids"), destination, values)
    labels = list(plan.stages)
    chosen = chosen_among(participant_label or labels, labels, "subject", "sub-")
    set_aside = {label: NOT_CHOSEN for label in labels if label not in chosen}
    set_aside |= dict.fromkeys(chosen_among(exclude or (), labels, "subject", "sub-"), EXCLUDED)
    table = None if participants is None else _path(participants, "participants")
    group = None
    if level != "participant":
        labelled = None if atlas is None else read_atlas(atlas)
        group = GroupOptions(
            formula, group_contrast, table, measures or (), labelled, inference, n_permutations, two_sided, set_aside
        )
        check_design(plan, group)
    folder.check_folder(destination, plan.dataset)
    if on_plan is not None:
        on_plan(plan)
    if client is not None:
        workers = lambda: nullcontext((client, device))  # noqa: E731
    elif workers is None:
        compute.choose(device)  # a device that is not there would fail every stage
    computed = set() if dry_run or level == "group" else chosen
    stages = [stage for own in plan.stages.values() for stage in own]
    counter = Progress(progress, len(stages) + 2)

    def tell(stage: Stage, outcome: Outcome) -> None:
        if on_stage is not None:
            on_stage(stage, outcome)
        counter.advance()

    schedule = Schedule(stages, lambda stage: stage.name.entities["sub"] in computed, tell)
    if dry_run:
        schedule.run(device, None, counter)
        return Study(plan, schedule.outcomes, description=described(plan, schedule.outcomes, chosen, group))
    if level == "group" and not stored_settings(destination):
        raise MedGPUError(f"{destination} holds no subjects' results. Run the participant level into it first.")
    with folder.locked(destination, sorted(chosen) if level == "participant" and participant_label else None):
        folder.describe(destination)
        if level != "group":  # or a slip there would make the subjects' results seem out of date
            store_settings(destination, plan.settings)
        schedule.run(device, workers, counter)
        outcome = Study(plan, schedule.outcomes, notes=plan.notes)
        try:
            if group is not None:
                outcome = _with_group_tests(outcome, group, device, lambda *_: counter.advance(0))
                if on_tests is not None:
                    on_tests(outcome)
                question = repr([[own.title for own in outcome.analyses], formula, group_contrast])
                if aside := folder.write_group(destination, outcome.analyses, question):
                    outcome = replace(outcome, notes=[*outcome.notes, f"The group's earlier results are in {aside}."])
            elif (destination / folder.GROUP).exists():
                note = f"{folder.GROUP}/ is from an earlier run. Run the group level to bring it up to date."
                outcome = replace(outcome, notes=[*outcome.notes, note])
            counter.advance()
        finally:
            folder.write_summary(destination, outcome.lines())
        write_report(outcome)
    counter.finish()
    return outcome


_study.__name__ = _study.__qualname__ = "study"
STUDY = Operator(_study, "study", command="study", in_batch=False)
study = published(STUDY)


def planned(bids: Path, output: Path, values: Mapping[str, Any]) -> Plan:
    """The plan for these values of the `Settings`. Those that are not among them have their defaults."""
    values = {name: values.get(name, STUDY.options[name].default) for name in Settings.names()}
    raw = None if values["raw"] is None else _path(values["raw"], "raw")
    template = values["template"]
    dataset = with_tasks(find_dataset(bids, raw, template), values["task"] or ())
    if template is not None and not dataset.space and not is_template_name(template) and not template.isalnum():
        template = str(_path(template, "template"))
    model = str(values["diffusion_model"])
    settings = Settings(**values)
    settings = replace(settings, raw=None if raw is None else str(raw), template=template)
    settings = replace(
        settings, diffusion_model=str(_path(model, "diffusion_model")) if model.endswith(".py") else model
    )
    plan = Plan.of(dataset, output, settings)
    for stage in (stage for own in plan.stages.values() for stage in own[:1]):
        if space := getattr(stage, "space", None):
            _ = space.brain  # a template that cannot be read would fail every subject
    return plan


def _with_group_tests(outcome: Study, group: GroupOptions, device: str, progress: ProgressCallback) -> Study:
    plan = outcome.plan
    analyses = list(analyses_of(plan, outcome.outcomes, group.measures))
    for analysis in analyses:
        run_analysis(analysis, plan, outcome.outcomes, group, device, progress)
    notes = list(outcome.notes)
    with suppress(MedGPUError):  # without a formula, a faulty table does no harm
        if absent := Participants(plan.dataset.raw, group.participants).without_scans(list(plan.stages)):
            notes.append(f"These are in the table of participants, but have no folder: {', '.join(absent)}.")
    return replace(outcome, analyses=analyses, notes=notes)


def _path(given: Any, name: str) -> Path:
    if not isinstance(given, str | Path) or not str(given).strip():
        raise MedGPUError(f"{name} must be the name of a file or folder. Give one.")
    return as_path(given).absolute()
