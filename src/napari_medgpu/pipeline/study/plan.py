"""The stages that a dataset and the settings call for."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from napari_medgpu.anatomy.templates import MNI
from napari_medgpu.io.metadata.known_elsewhere import entities_of
from napari_medgpu.pipeline.bids import Name
from napari_medgpu.pipeline.study.contrasts import Task, tasks_of
from napari_medgpu.pipeline.study.dataset.fmriprep import OF_SPACE
from napari_medgpu.pipeline.study.dataset.scans import Dataset, FieldSource, Scan, Subject
from napari_medgpu.pipeline.study.settings import Settings
from napari_medgpu.pipeline.study.space import Space
from napari_medgpu.pipeline.study.stages.anatomy import Anatomy
from napari_medgpu.pipeline.study.stages.diffusion import DiffusionFit, DiffusionPreprocessing
from napari_medgpu.pipeline.study.stages.model import Model
from napari_medgpu.pipeline.study.stages.runs import Check, Preprocessing, Run
from napari_medgpu.pipeline.study.stages.stage import Stage

_FINEST_MM = 2
_COARSEST_MM = 4


@dataclass(frozen=True)
class Plan:
    dataset: Dataset
    output: Path
    settings: Settings
    tasks: Mapping[str, Task]
    stages: Mapping[str, Sequence[Stage]]
    """For each subject's label, in an order in which they can be run."""

    @classmethod
    def of(cls, dataset: Dataset, output: Path, settings: Settings) -> "Plan":
        tasks = tasks_of(dataset, settings.contrast)
        of_runs = _space([run for subject in dataset.subjects for run in subject.runs], settings)
        of_diffusion = _space([scan for subject in dataset.subjects for scan in subject.diffusion], settings)
        plan = cls(dataset, output, settings, tasks, {})
        stages = {subject.label: list(plan._stages(subject, of_runs, of_diffusion)) for subject in dataset.subjects}
        return replace(plan, stages=stages)

    def _stages(self, subject: Subject, of_runs: Space, of_diffusion: Space) -> Iterator[Stage]:
        output = self.output
        settings = self.settings
        anatomies = {
            path: Anatomy(output, _name(subject, entities_of(path), "anat"), path, of_runs, settings.registration)
            for path in dict.fromkeys(scan.anatomy for scan in (*subject.runs, *subject.diffusion) if scan.anatomy)
        }
        yield from anatomies.values()

        def placing(scan: Scan) -> tuple[str, Anatomy | None, FieldSource | None, tuple[str, ...]]:
            anatomy = anatomies[scan.anatomy] if scan.anatomy else None
            return settings.registration, anatomy, scan.distortion if settings.distortion else None, scan.notes

        visits: dict[tuple[str, str], list[tuple[Scan, Run]]] = {}
        for scan in subject.runs:
            name = _name(subject, scan.entities, "func")
            run: Run
            if self.dataset.space:
                run = Check(output, name, scan.path, self.dataset.space, scan.mask, scan.confounds)
            else:
                run = Preprocessing(output, name, scan.path, of_runs, *placing(scan))
            visits.setdefault((scan.session, scan.task), []).append((scan, run))
            yield run
        for (session, task), runs in visits.items():
            if contrasts := self.tasks[task].contrasts:
                name = _name(subject, {"ses": session, "task": task}, "func", "model")
                yield Model(output, name, runs[0][0].path, tuple(runs), contrasts, settings)
        for scan in subject.diffusion:
            name = _name(subject, scan.entities, "dwi")
            first = DiffusionPreprocessing(output, name, scan.path, of_diffusion, *placing(scan))
            yield first
            name = _name(subject, scan.entities, "dwi", "model")
            checks = settings.check_registration, settings.gradient_check
            yield DiffusionFit(output, name, scan.path, first, settings.diffusion_model, *checks)

    @property
    def notes(self) -> list[str]:
        """What holds for the whole study."""
        notes = list(self.dataset.notes)
        for name, task in self.tasks.items():
            if not task.conditions:
                where = " If they are in the raw dataset, give its folder as raw." if self.dataset.space else ""
                why = f" {task.fault}" if task.fault else where
                notes.append(f"No run of the task {name} has events that can be read, so it gets no model.{why}")
            elif not task.contrasts:
                notes.append(f"No contrast fits the conditions of the task {name}, so it gets no model.")
        return notes


def _space(scans: Sequence[Scan], settings: Settings) -> Space:
    """By default the results have about the voxels of the usual scan, since finer ones would add only work."""
    usual = median([scan.voxel_mm for scan in scans if scan.voxel_mm > 0] or [_FINEST_MM])
    voxel_mm = settings.resolution or min(max(round(usual), _FINEST_MM), _COARSEST_MM)
    return Space(settings.template or MNI, float(voxel_mm))


def _name(subject: Subject, entities: Mapping[str, str], datatype: str, description: str = "") -> Name:
    """The subject is that of the folder, whatever a file's name says."""
    kept = {key: value for key, value in entities.items() if key not in (*OF_SPACE, "sub")} | {"desc": description}
    return Name({"sub": subject.label} | {key: value for key, value in kept.items() if value}, "", datatype)
