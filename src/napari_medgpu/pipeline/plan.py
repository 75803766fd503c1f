"""One scan's job: its steps with their own files, and every file that decides its result."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from napari_medgpu.compute import ProgressCallback
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io.dicom.signature import files_under, is_dicom_file
from napari_medgpu.io.metadata.gradient_files import gradient_files_of
from napari_medgpu.io.metadata.sidecars import inherited
from napari_medgpu.io.names import beside, files_of, image_suffix, stem
from napari_medgpu.pipeline import bids, patterns
from napari_medgpu.pipeline.scans import Scan
from napari_medgpu.pipeline.steps import Step

_OF_OTHER_FORMATS = (".mat", ".raw", ".raw.gz", ".zraw")  # SPM's affine, and the voxels of a detached header


@dataclass(frozen=True)
class Made:
    """A job's outputs, while they are still out of sight."""

    files: Mapping[str, Path]
    """By the names that they will have."""
    maps: Mapping[str, Any]
    steps: Sequence[Mapping[str, Any]]
    """How each operator went."""
    warnings: Sequence[str]
    figures: Mapping[str, Any]
    seconds: Mapping[str, float]
    """For reading, computing and writing."""
    device: str


class Recipe(Protocol):
    """Calls operators on several scans, which a straight chain of steps cannot."""

    @property
    def settings(self) -> list[dict[str, Any]]:
        """All that decides the result besides the job's inputs."""

    @property
    def is_from_results(self) -> bool:
        """Whether the job's scan is itself an output, and so does not tell whose the job's outputs are."""

    def make(self, scratch: Path, device: str, progress: ProgressCallback | None) -> Made: ...


@dataclass(frozen=True)
class Job:
    scan: Path
    name: bids.Name
    steps: list[Step]
    """Their files are `Path`s."""
    inputs: list[Path]
    output: Path
    """The folder of the whole cohort."""
    refusal: str = ""
    """Why the scan may not be computed, should its result not be there already."""
    modules: tuple[str, ...] = ()
    """Those that declare its operators, which a worker must import."""
    recipe: Recipe | None = None
    """In place of the steps."""

    @property
    def settings(self) -> list[dict[str, Any]]:
        """The steps as JSON. Files go by their last names, so that a dataset can be moved."""
        steps = [vars(step.with_files(lambda _, file: file.name)) for step in self.steps]
        return json.loads(json.dumps(steps if self.recipe is None else self.recipe.settings))


def job_for(scan: Scan, chain: Sequence[Step], output: Path, refusal: str = "") -> Job:
    if scan.fault:
        raise MedGPUError(scan.fault)
    path = Path(scan.file)
    if not path.exists():
        raise MedGPUError(f"{path} does not exist. Check the name and the folder.")
    steps = [_step_for(path, step) for step in chain]
    inputs = files_read_with(path)
    for step in steps:
        replace(step, options=dict(sorted(step.options.items()))).with_files(
            lambda option, file: inputs.extend([*files_read_with(file), *option.kind.read_with(file)])
        )
    modules = tuple(step.declaration.function.__module__ for step in steps)
    return Job(path, scan.name, steps, inputs, output, refusal, modules)


def _step_for(scan: Path, step: Step) -> Step:
    options = dict(step.with_files(partial(patterns.file_for, scan)).options)
    left_out = step.declaration.settings.keys() - options.keys() - step.declaration.idle(options)
    for name in left_out:
        if file := step.declaration.options[name].kind.found_for(scan):
            options[name] = file
    return replace(step, options=options)


def descriptions_of(image: Path) -> list[Path]:
    """The JSON sidecars that apply to an image, the most general first."""
    if not image_suffix(image):
        return []
    files = [*inherited(image, f"{stem(image).rpartition('_')[2]}.json"), beside(image, ".json")]
    return [file for file in files if file.is_file()]


def files_read_with(path: Path) -> list[Path]:
    """The files that are read with `path`."""
    if path.is_dir():
        return list(files_under(path)) or [path]
    if not image_suffix(path):
        series = sorted(filter(is_dicom_file, path.parent.iterdir())) if is_dicom_file(path) else []
        return list(dict.fromkeys([path, *series]))
    endings = () if image_suffix(path).startswith(".nii") else _OF_OTHER_FORMATS
    others = [*gradient_files_of(path), *(beside(path, ending) for ending in endings)]
    return list(dict.fromkeys([path, *sorted(files_of(path)), *descriptions_of(path), *filter(Path.is_file, others)]))
