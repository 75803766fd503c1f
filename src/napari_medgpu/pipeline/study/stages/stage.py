"""A stage: a few operators on one subject's scans, whose files the engine records as one result."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from napari_medgpu import compute
from napari_medgpu.compute import ProgressCallback
from napari_medgpu.core.operator import declaration_of, operator_named
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.io import load, save
from napari_medgpu.io.tables.saved import write_table
from napari_medgpu.pipeline import records
from napari_medgpu.pipeline.bids import Name
from napari_medgpu.pipeline.chain import described
from napari_medgpu.pipeline.derivatives import describe_scan
from napari_medgpu.pipeline.plan import Job, Made, files_read_with
from napari_medgpu.pipeline.study.dataset.scans import joined, suffix_of


@dataclass(frozen=True, eq=False)
class Stage:
    output: Path
    name: Name
    """Of its record. Its files' names start alike."""
    scan: Path

    kind: ClassVar[str]
    operators: ClassVar[tuple[str, ...]]
    """Those that it may call. A new revision of one makes its results out of date."""
    revision: ClassVar[int] = 1
    is_from_results: ClassVar[bool] = False

    @property
    def file(self) -> str:
        return str(self.scan)

    @property
    def title(self) -> str:
        """How its files' names start."""
        return joined(self.name.entities, without=["desc"])

    @property
    def key(self) -> str:
        """What tells it from the study's other stages."""
        return f"{self.name.prefix} {self.kind}"

    @property
    def needs(self) -> Sequence["Stage"]:
        """The stages that must have ended before it starts."""
        return ()

    def after(self, rows: Mapping[str, Mapping[str, Any]]) -> "Stage":
        """The stage as it can be run, given the summary's row of each that it needs, by key."""
        for earlier in self.needs:
            if rows[earlier.key]["status"] != "ok":
                raise MedGPUError(f"It needs the {earlier.kind} of {earlier.name.prefix}, which has no result.")
        return self

    def options(self) -> dict[str, Any]:
        raise NotImplementedError

    def sources(self) -> list[Path]:
        """The files that it reads, its scan first."""
        raise NotImplementedError

    def run(self, work: "Work") -> None:
        raise NotImplementedError

    @property
    def settings(self) -> list[dict[str, Any]]:
        revisions = {name: operator_named(name).revision for name in self.operators} | {"stage": self.revision}
        return [{"operator": f"study.{self.kind}", "options": self.options() | {"revisions": revisions}}]

    def job(self) -> Job:
        for source in self.sources():
            if not source.exists():
                remedy = "Fetch the file that it links to." if source.is_symlink() else "Run the study again."
                raise MedGPUError(f"{source} does not exist. {remedy}")
        inputs = [file for source in self.sources() for file in files_read_with(source)]
        return Job(self.scan, self.name, [], list(dict.fromkeys(inputs)), self.output, recipe=self)

    def make(self, scratch: Path, device: str, progress: ProgressCallback | None) -> Made:
        started = time.perf_counter()
        work = Work(self, scratch, device, progress)
        self.run(work)
        files = {file.name: file for file in sorted(scratch.iterdir()) if file.is_file()}
        seconds = work.seconds | {"write": time.perf_counter() - started - sum(work.seconds.values())}
        description = compute.choose(device).backend.description
        return Made(files, work.maps, work.steps, work.warnings, work.figures, seconds, description)

    def path(self, ending: str) -> Path:
        """One of its outputs."""
        return self.output / self.name.folder / f"{self.title}_{ending}"

    def record(self) -> dict[str, Any]:
        """Of a stage that has a result."""
        return dict(json.loads(records.place_of(self.output, self.name).read_bytes()))


@dataclass
class Work:
    """What a stage reads, computes and writes with. Only its operators wait for their turn on the device."""

    stage: Stage
    scratch: Path
    device: str
    progress: ProgressCallback | None
    warnings: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    """For the summary."""
    maps: dict[str, Any] = field(default_factory=dict)
    """For the later stages and the report."""
    steps: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=lambda: {"read": 0.0, "compute": 0.0})

    def load(self, path: Path) -> Volume:
        started = time.perf_counter()
        volume = load(path)
        self.warnings += volume.notes
        self.seconds["read"] += time.perf_counter() - started
        return volume

    def call(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Result:
        """Run an operator, and keep how it went."""
        operator = declaration_of(function)
        supplied = {"device": self.device, "progress": self.progress}
        options |= {name: value for name, value in supplied.items() if name in operator.options}
        with compute.turn():
            started = time.perf_counter()
            result = operator.result(*arguments, **options)
            self.seconds["compute"] += time.perf_counter() - started
        self.steps.append(described(operator, result))
        self.warnings += result.warnings
        return result

    def image(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Volume:
        """The one image that an operator gives."""
        return next(iter(self.call(function, *arguments, **options).values()))

    def path(self, ending: str) -> Path:
        return self.scratch / self.stage.path(ending).name

    def save(self, item: Any, ending: str) -> None:
        """Write an image, a transform, a table or a picture's bytes."""
        if isinstance(item, bytes):
            self.path(ending).write_bytes(item)
        elif hasattr(item, "columns"):
            write_table(item, self.path(ending))
        else:
            save(item, self.path(ending))

    def save_scan(self, scan: Volume, ending: str) -> None:
        """Write an image that BIDS has a name for, with the sidecar that it then wants."""
        self.save(scan, f"{ending}.nii.gz")
        describe_scan(self.stage.scan, suffix_of(self.stage.scan), scan, self.path(f"{ending}.json"))

    def save_mask(self, mask: Volume, ending: str) -> None:
        self.save(replace(mask, tr=None), f"{ending}.nii.gz")
        self.path(f"{ending}.json").write_text('{"Type": "Brain"}\n', "utf-8")
