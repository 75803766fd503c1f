"""The linear model of a subject's runs of one task and visit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from napari_medgpu import fmri
from napari_medgpu.core.result import Result
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.head_size import default_fwhm
from napari_medgpu.fmri.subject.runs import FEWEST_VOLUMES, timings_of
from napari_medgpu.io.tables.confounds import MOTION, read_confounds
from napari_medgpu.io.tables.events import Events, read_events
from napari_medgpu.io.tables.table import read_table
from napari_medgpu.pipeline.study.contrasts import Contrast
from napari_medgpu.pipeline.study.dataset.scans import Scan
from napari_medgpu.pipeline.study.report import pictures
from napari_medgpu.pipeline.study.settings import Settings
from napari_medgpu.pipeline.study.stages.overlap import TISSUE_SIGNALS, warnings_of_overlap, without_task_signals
from napari_medgpu.pipeline.study.stages.placing import doubt_about
from napari_medgpu.pipeline.study.stages.quality import DUMMY, SPIKE
from napari_medgpu.pipeline.study.stages.runs import Run, mask_of
from napari_medgpu.pipeline.study.stages.stage import Stage, Work
from napari_medgpu.pipeline.study.stages.timing import check_timing

_USUAL_CONFOUNDS = (*MOTION, *TISSUE_SIGNALS)
_MARKS = (DUMMY, SPIKE)
_STATISTICS = {"effect": "effect", "variance": "variance", "t": "t", "z": "z", "p_fwe": "pFwe"}


@dataclass(frozen=True)
class _Ready:
    bold: Volume
    brain: np.ndarray
    events: Mapping[str, Events]
    confounds: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Model(Stage):
    runs: tuple[tuple[Scan, Run], ...]
    contrasts: tuple[Contrast, ...]
    chosen: Settings
    left_out: tuple[str, ...] = ()
    """A sentence for each run that is not among `runs`."""

    kind = "model"
    operators = ("fmri.subject_test",)
    is_from_results = True

    @property
    def needs(self) -> list[Stage]:
        return [run for _, run in self.runs]

    def after(self, rows: Mapping[str, Mapping[str, Any]]) -> "Model":
        causes = {run.key: self._obstacle(scan, run, rows) for scan, run in self.runs}
        left_out = tuple(_left_out(run, causes[run.key]) for _, run in self.runs if causes[run.key])
        if len(left_out) == len(self.runs):
            raise MedGPUError(" ".join(left_out))
        return replace(self, runs=tuple(pair for pair in self.runs if not causes[pair[1].key]), left_out=left_out)

    def _obstacle(self, scan: Scan, run: Run, rows: Mapping[str, Mapping[str, Any]]) -> str:
        row = rows[run.key]
        if row["status"] != "ok":
            return f"its {run.kind} has no result."
        if scan.events is None:
            return "it has no events.tsv, beside it or above it."
        if (motion := row["mean_framewise_displacement_mm"]) > self.chosen.max_motion:
            limit = f"max_motion is {self.chosen.max_motion:g}"
            return f"its motion is heavy, with a mean framewise displacement of {motion:.2f} mm, where {limit}."
        return doubt_about(run, rows) if self.chosen.check_registration else ""

    def options(self) -> dict[str, Any]:
        chosen = self.chosen
        return {
            "contrasts": {contrast.name: dict(contrast.weights) for contrast in self.contrasts},
            "fwhm": chosen.fwhm,
            "confounds": chosen.confounds,
            "check_timing": chosen.check_timing,
            "permutations": chosen.subject_permutations,
            "seed": chosen.seed if chosen.subject_permutations else None,
            "left_out": self.left_out,
        }

    def sources(self) -> list[Path]:
        of_runs = ((run.bold, mask_of(run), run.confounds, scan.confounds, scan.events) for scan, run in self.runs)
        return [path for paths in of_runs for path in paths if path is not None]

    def statistic(self, contrast: Contrast, name: str) -> str:
        """How the name of one of its maps ends."""
        space = self.runs[0][1].space_label
        return f"space-{space}_contrast-{contrast.label}_stat-{_STATISTICS[name]}_statmap.nii.gz"

    def run(self, work: Work) -> None:
        import pandas

        left_out = list(self.left_out)
        runs = []
        for scan, run in self.runs:
            try:
                runs.append(self._ready(work, scan, run))
            except MedGPUError as error:
                left_out.append(_left_out(run, str(error)))
        if not runs:
            raise MedGPUError(" ".join(left_out))
        conditions = sorted({name for run in runs for name in run.events})
        contrasts = self._estimable(work, runs, conditions, left_out)
        first = runs[0].bold
        masks = [run.bold.map_of(run.brain, run.bold.name).data_on_grid_of(first) for run in runs]
        result = work.call(
            fmri.subject_test,
            [run.bold for run in runs],
            [dict(run.events) for run in runs],
            {own.name: [own.weights.get(name, 0.0) for name in conditions] for own in contrasts},
            mask=first.map_of(np.all(masks, axis=0).astype(np.uint8), "mask"),
            fwhm=default_fwhm(first) if self.chosen.fwhm is None else self.chosen.fwhm,  # alike for all subjects
            confounds=[pandas.DataFrame(run.confounds) for run in runs],
            confound_columns="*",
            n_permutations=self.chosen.subject_permutations,
            seed=self.chosen.seed,
        )
        work.figures |= {"runs": len(runs), "left_out": " ".join(left_out)}
        self._save(work, result, contrasts)

    def _ready(self, work: Work, scan: Scan, run: Run) -> _Ready:
        bold = replace(work.load(run.bold), name=run.name.prefix)
        bold.require_frames(FEWEST_VOLUMES, "a model", "Give the whole run.")
        brain = np.asarray(bold.mask_from(work.load(mask_of(run))))
        (timing,) = timings_of([bold], None, work.warnings)
        confounds = self._confounds(work, scan, run, bold)
        if self.chosen.check_timing:
            events = read_events(scan.events, bold.name, math.inf, [])
            of_motion = [values for name, values in confounds.items() if name in MOTION or name.startswith(_MARKS)]
            work.warnings += check_timing(bold, brain, events, timing, np.reshape(of_motion, (-1, timing.volumes)).T)
        events = read_events(scan.events, bold.name, timing.volumes * timing.tr, work.warnings)
        if self.chosen.confounds is None:
            confounds = without_task_signals(confounds, events, timing, work.warnings)
        work.warnings += warnings_of_overlap(confounds, events, timing)
        return _Ready(bold, brain, events, confounds)

    def _confounds(self, work: Work, scan: Scan, run: Run, bold: Volume) -> dict[str, np.ndarray]:
        """The chosen columns, and always one for each dummy volume and spike."""
        table = read_table(run.confounds)
        assert table is not None
        marks = {name: table.numbers(name) for name in table.columns if name.startswith(_MARKS)}
        if self.chosen.confounds is None:
            return {name: table.numbers(name) for name in _USUAL_CONFOUNDS if name in table.columns} | marks
        given = scan.confounds or run.confounds
        return read_confounds(given, self.chosen.confounds, bold.name, bold.n_frames, work.warnings) | marks

    def _estimable(self, work: Work, runs: list[_Ready], conditions: list[str], left_out: list[str]) -> list[Contrast]:
        """The contrasts whose conditions some run has."""
        contrasts = []
        for contrast in self.contrasts:
            if lacking := [name for name in contrast.weights if name not in conditions]:
                cause = f"No run has {', '.join(lacking)}, so there is no {contrast.name}."
                work.maps[contrast.name] = {"missing": cause}
                left_out.append(cause)
            else:
                contrasts.append(contrast)
        if not contrasts:
            raise MedGPUError(" ".join(left_out))
        tested = dict.fromkeys(name for contrast in contrasts for name in contrast.weights)
        for run in runs:
            if lacking := [name for name in tested if name not in run.events]:
                work.warnings.append(f"{run.bold.name} lacks {', '.join(lacking)}, which the other runs supply.")
        return contrasts

    def _save(self, work: Work, result: Result, contrasts: list[Contrast]) -> None:
        prefixes = [name.removesuffix("effect") for name in result if name.rpartition("/")[2] == "effect"]
        for contrast, prefix in zip(contrasts, prefixes, strict=True):
            names = [name for name in _STATISTICS if prefix + name in result]
            for name in names:
                work.save(result[prefix + name], self.statistic(contrast, name))
            work.maps[contrast.name] = {name: self.path(self.statistic(contrast, name)).name for name in names}
        work.figures["peak_z"] = round(float(result[f"{prefixes[0]}z"].data.max()), 2)
        design = result.tables["design"]
        work.save(design, "design.tsv")
        work.save(pictures.design_matrix(design), pictures.named("design"))
        activity = pictures.activity(result[f"{prefixes[0]}z"], result["anatomy"], f"z of {contrasts[0].name}")
        work.save(activity, pictures.named("activity"))


def _left_out(run: Run, cause: str) -> str:
    return f"{run.name.prefix} is left out: {cause[0].lower() if cause.startswith('Its') else cause[0]}{cause[1:]}"
