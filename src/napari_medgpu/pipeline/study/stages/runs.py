"""An fMRI run, made ready for the model: preprocessed here, or only checked if fMRIPrep has done that."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from napari_medgpu import fmri, register
from napari_medgpu.core.known import Meaning
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.values import LARGEST_VALUE
from napari_medgpu.io.tables.cells import is_gap
from napari_medgpu.io.tables.confounds import MOTION, read_confounds
from napari_medgpu.io.tables.table import read_table
from napari_medgpu.pipeline.study.report import pictures
from napari_medgpu.pipeline.study.stages import quality
from napari_medgpu.pipeline.study.stages.placing import EchoPlanar
from napari_medgpu.pipeline.study.stages.quality import Quality
from napari_medgpu.pipeline.study.stages.stage import Stage, Work
from napari_medgpu.register.rigid.poses import framewise_displacement

CONFOUNDS = "desc-confounds_timeseries.tsv"

_FEWEST_VOLUMES = 4
_LEAST_SIGNAL = 0.15  # of the brain's median, below which a voxel has none to speak of
_MOST_SPIKES = 0.1  # of the volumes, without a warning
_HEAD_RADIUS_MM = 50.0
_OLDER_NAMES = {"WhiteMatter": "white_matter", "CSF": "csf"}


@dataclass(frozen=True, eq=False)
class Preprocessing(EchoPlanar):
    kind = "preprocessing"
    operators = ("register.unwarp", "register.align", "register.apply", "fmri.preprocess")

    @property
    def space_label(self) -> str:
        return self.space.label

    @property
    def bold(self) -> Path:
        return self.path(f"space-{self.space_label}_desc-preproc_bold.nii.gz")

    @property
    def confounds(self) -> Path:
        return self.path(CONFOUNDS)

    def run(self, work: Work) -> None:
        import pandas

        work.warnings += self.notes
        run = work.load(self.scan)
        run.require_frames(_FEWEST_VOLUMES, "a study", "Check that the file is a whole run.")
        dummies = quality.count_dummies(run)
        number = quality.typical_volume(run, dummies)
        values = np.asarray(run.data[number], np.float32)
        acquired = run.with_data(np.where(abs(values) <= LARGEST_VALUE, values, np.float32(0)), slice_times=None)
        if options := self.field_options(work):
            unwarped = work.call(register.unwarp, acquired, **options)
            work.figures["largest_shift_mm"] = unwarped.summary["largest_shift_mm"]
            work.save(unwarped["field"], "desc-preproc_fieldmap.nii.gz")
            placed = self.place(work, replace(unwarped["corrected"], name=run.name), acquired, "boldref")
            transform = unwarped.transform @ placed.transform
        else:
            placed = self.place(work, acquired, None, "boldref")
            transform = placed.transform
        grid = self.space.mask
        result = work.call(
            fmri.preprocess,
            run,
            steps=["slice-timing", "motion"],
            reference=number,
            dummies=dummies,
            transform=transform,
            like=grid,
            mask=grid,
        )
        del run
        bold = result["bold"].after("unwarped", "register.unwarp", jacobian=False) if options else result["bold"]
        work.figures["slice_timing"] = "corrected" if "slice-timing" in result.settings["steps"] else "not corrected"

        brain = _with_signal(bold, result["mask"].data > 0)
        series = bold.gather(brain)
        measured = Quality.of(series, dummies)
        motion = result.tables["motion"]
        signals = quality.tissue_signals(series, brain, placed.tissues)
        columns = {name: motion[name].to_numpy() for name in motion} | {"dvars": measured.dvars}
        columns |= {"global_signal": measured.global_signal} | signals
        carpet = quality.carpet(series, np.asarray(placed.tissues)[brain])
        columns |= _checked(work, self.space_label, bold, brain, measured, columns, dummies, carpet)
        work.figures["brain_covered"] = round(float(brain.sum() / np.count_nonzero(grid.data)), 3)
        work.save(pandas.DataFrame(columns), CONFOUNDS)
        work.save_scan(bold, f"space-{self.space_label}_desc-preproc_bold")


@dataclass(frozen=True, eq=False)
class Check(Stage):
    """Of a run that fMRIPrep has preprocessed."""

    space_label: str
    given_mask: Path | None
    given_confounds: Path | None

    kind = "check"
    operators = ()

    @property
    def bold(self) -> Path:
        return self.scan

    @property
    def confounds(self) -> Path:
        return self.path(CONFOUNDS)

    def options(self) -> dict[str, Any]:
        return {"space": self.space_label}

    def sources(self) -> list[Path]:
        if self.given_mask is None or self.given_confounds is None:
            what = "desc-brain_mask" if self.given_mask is None else "desc-confounds table"
            raise MedGPUError(f"{self.scan.name} has no {what} beside it. Copy all of fMRIPrep's output for the run.")
        return [self.scan, self.given_mask, self.given_confounds]

    def run(self, work: Work) -> None:
        import pandas

        _, mask, confounds = self.sources()
        bold = work.load(self.scan)
        bold.require_frames(_FEWEST_VOLUMES, "a study", "Check that the file is a whole run.")
        brain = _with_signal(bold, np.asarray(bold.mask_from(work.load(mask))))
        columns, dummies = _read_fmriprep(confounds, bold)
        series = bold.gather(brain)
        brain[brain] = is_finite = np.isfinite(series).all(axis=0)
        series = series if is_finite.all() else series[:, is_finite]
        measured = Quality.of(series, dummies)
        columns["dvars"] = measured.dvars
        carpet = quality.carpet(series, None)
        columns |= _checked(work, self.space_label, bold, brain, measured, columns, dummies, carpet)
        work.save(pandas.DataFrame(columns), CONFOUNDS)
        mean = bold.scatter(measured.mean, brain, "mean")
        work.save(pictures.outlined(mean, bold.map_of(brain.astype(np.uint8), "mask")), pictures.named("mask"))


Run: TypeAlias = Preprocessing | Check


def mask_of(run: Run) -> Path:
    return run.path(f"space-{run.space_label}_desc-brain_mask.nii.gz")


def mean_of(run: Run) -> Path:
    return run.path(f"space-{run.space_label}_boldref.nii.gz")


def tsnr_of(run: Run) -> Path:
    return run.path(f"space-{run.space_label}_stat-tsnr_boldmap.nii.gz")


def _with_signal(bold: Volume, brain: np.ndarray) -> np.ndarray:
    middle = np.asarray(bold.data[bold.n_frames // 2])
    usual = np.nanmedian(middle[brain]) if brain.any() else 0
    if not usual > 0:
        raise MedGPUError(f"{bold.name} has no signal in most of the brain. Check the scan.")
    return np.asarray(brain & (middle > _LEAST_SIGNAL * usual))


def _read_fmriprep(path: Path, bold: Volume) -> tuple[dict[str, np.ndarray], int]:
    """The motion and the tissue signals under today's names, and the number of dummy volumes."""
    motion = read_confounds(path, None, bold.name, bold.n_frames, [])
    by_name = {name.lower().replace("_", "").removeprefix("trans"): values for name, values in motion.items()}
    wanted = [name.replace("_", "").removeprefix("trans") for name in MOTION]
    if (table := read_table(path)) is None or not by_name.keys() >= set(wanted):
        raise MedGPUError(f"{path} lacks the six columns of motion, such as trans_x. Give fMRIPrep's whole table.")
    columns = {name: by_name[key] for name, key in zip(MOTION, wanted, strict=True)}
    columns["framewise_displacement"] = framewise_displacement(np.column_stack([*columns.values()]), _HEAD_RADIUS_MM)
    for name, cells in table.columns.items():
        if _OLDER_NAMES.get(name, name) in _OLDER_NAMES.values() and not any(map(is_gap, cells)):
            columns[_OLDER_NAMES.get(name, name)] = table.numbers(name)
    marks = [name for name in table.columns if name.startswith((quality.DUMMY, "NonSteadyStateOutlier"))]
    return columns, max((int(table.numbers(name).argmax()) + 1 for name in marks), default=0)


def _checked(
    work: Work,
    space: str,
    bold: Volume,
    brain: np.ndarray,
    measured: Quality,
    columns: dict[str, np.ndarray],
    dummies: int,
    carpet: dict[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Write the run's mask, maps and picture of quality. Returns the confounds for its dummy volumes and spikes."""
    displacement = columns["framewise_displacement"]
    spikes = [volume for volume in quality.spikes_in(displacement, measured.dvars) if volume >= dummies]
    if len(spikes) > _MOST_SPIKES * bold.n_frames:
        work.warnings.append(f"{len(spikes)} of the {bold.n_frames} volumes of {work.stage.name.prefix} are spikes.")
    steady = displacement[dummies + 1 :]
    work.figures |= {
        "volumes": bold.n_frames,
        "dummy_volumes": dummies,
        "spikes": len(spikes),
        "mean_framewise_displacement_mm": round(float(steady.mean()), 4),
        "largest_framewise_displacement_mm": round(float(steady.max()), 4),
        "dvars_percent": round(float(np.nanmedian(measured.dvars)), 4),
        "tsnr": round(float(np.median(measured.tsnr)), 2),
    }
    tsnr = bold.scatter(measured.tsnr, brain, "tSNR").knowing(meaning=Meaning("scalar", "Temporal SNR"))
    work.save_mask(bold.map_of(brain.astype(np.uint8), "mask"), f"space-{space}_desc-brain_mask")
    work.save(bold.scatter(measured.mean, brain, "mean"), f"space-{space}_boldref.nii.gz")
    work.save(tsnr, f"space-{space}_stat-tsnr_boldmap.nii.gz")
    work.save(pictures.in_colour(tsnr), pictures.named("tsnr"))
    work.save(pictures.time_courses(columns, carpet, dummies, spikes), pictures.named("motion"))
    frames = bold.n_frames
    return quality.marking(range(dummies), frames, quality.DUMMY) | quality.marking(spikes, frames, quality.SPIKE)
