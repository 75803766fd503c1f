"""Telling a raw dataset from derivatives, and choosing among its subjects and tasks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from napari_medgpu.errors import MedGPUError
from napari_medgpu.pipeline.study.dataset.fmriprep import PREPROCESSED, derivatives
from napari_medgpu.pipeline.study.dataset.raw import raw_subject
from napari_medgpu.pipeline.study.dataset.scans import Dataset, images_in, subject_folders

DIFFUSION = "dwi"
"""What stands for the diffusion scans among the tasks."""

_MOST_LISTED = 12


def find_dataset(root: Path, raw: Path | None = None, space: str | None = None) -> Dataset:
    """`raw` and `space` are for derivatives."""
    for folder in filter(None, (root, raw)):
        if not folder.is_dir():
            raise MedGPUError(f"{folder} is not a folder. Give a BIDS dataset, or fMRIPrep's derivatives of one.")
    folders = subject_folders(root)
    if not folders and subject_folders(root / "fmriprep"):  # as older versions wrote it
        return find_dataset(root / "fmriprep", raw, space)
    if not folders:
        remedy = "Give the folder above it" if root.name.startswith("sub-") else "Give a BIDS dataset's top folder"
        raise MedGPUError(f"{root} has no sub-* folders. {remedy}.")
    if any(images_in(folder, "func", PREPROCESSED) for folder in folders):
        return derivatives(root, raw, space)
    if raw is not None:
        raise MedGPUError(f"raw is for fMRIPrep's derivatives, and {root} holds none. Leave it out.")
    dataset = Dataset(root, tuple(map(raw_subject, folders)), root)
    if not any(subject.runs or subject.diffusion for subject in dataset.subjects):
        raise MedGPUError(f"{root} has no func/*_bold or dwi/*_dwi scans in NIfTI files. Check their names.")
    if (earlier := root / "derivatives" / "fmriprep").is_dir():
        dataset.notes.append(f"The raw scans are used. To skip their preprocessing, give {earlier} as the dataset.")
    return dataset


def with_tasks(dataset: Dataset, tasks: Sequence[str]) -> Dataset:
    """Only the scans of these tasks, or all if there are none."""
    if not tasks:
        return dataset
    present = {run.task for subject in dataset.subjects for run in subject.runs}
    present |= {DIFFUSION for subject in dataset.subjects if subject.diffusion}
    wanted = chosen_among(tasks, sorted(present), "task", "task-")
    subjects = (
        replace(
            subject,
            runs=tuple(run for run in subject.runs if run.task in wanted),
            diffusion=subject.diffusion if DIFFUSION in wanted else (),
        )
        for subject in dataset.subjects
    )
    return replace(dataset, subjects=tuple(subjects))


def chosen_among(given: Iterable[str], present: Sequence[str], what: str, prefix: str) -> set[str]:
    """The labels without their prefix. One that is not present is refused."""
    labels = {label.removeprefix(prefix) for label in given}
    if unknown := sorted(labels - set(present)):
        listed = ", ".join(present[:_MOST_LISTED]) + (" and more" if len(present) > _MOST_LISTED else "")
        raise MedGPUError(f"The dataset has no {what} {unknown[0]!r}. Choose from {listed}.")
    return labels
