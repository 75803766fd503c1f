"""A paragraph for a paper on what was done to the subjects, written from their records."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from napari_medgpu.pipeline.study.dry_run import counted
from napari_medgpu.pipeline.study.outcome import Study
from napari_medgpu.pipeline.study.settings import Settings
from napari_medgpu.pipeline.study.stages.anatomy import Anatomy
from napari_medgpu.pipeline.study.stages.diffusion import DiffusionFit, DiffusionPreprocessing
from napari_medgpu.pipeline.study.stages.model import Model
from napari_medgpu.pipeline.study.stages.placing import EchoPlanar
from napari_medgpu.pipeline.study.stages.quality import DUMMY, SPIKE, SPIKE_DVARS, SPIKE_MM
from napari_medgpu.pipeline.study.stages.runs import Check, Preprocessing
from napari_medgpu.version import __version__

_DIFFUSION_STEPS = {
    "denoise": "noise",
    "unring": "Gibbs ringing",
    "motion": "motion and eddy currents",
    "slices": "slices that had lost signal",
    "bias": "the bias field",
}


def subjects_methods(study: Study) -> str:
    stages = [stage for own in study.plan.stages.values() for stage in own]
    done = [stage for stage in stages if study.outcomes[stage.key].row["status"] == "ok"]

    def of(kind: type) -> list[Any]:
        return [stage for stage in done if isinstance(stage, kind)]

    def rows(own: Iterable[Any]) -> list[Mapping[str, Any]]:
        return [study.outcomes[stage.key].row for stage in own]

    sentences = [f"The scans were analysed with napari-medgpu {__version__}."]
    if anatomies := of(Anatomy):
        sentences.append(
            "Each T1-weighted scan was stripped of its skull, corrected for its bias field, classified into three "
            f"tissues, and registered to the template {anatomies[0].space.label} ({anatomies[0].registration})."
        )
    if runs := of(Preprocessing):
        timed = sum(row["slice_timing"] == "corrected" for row in rows(runs))
        sentences.append(f"{counted(len(runs), 'fMRI run')} had rigid motion estimated by local phase.")
        sentences.append(f"Slice timing was corrected in {_share(timed, len(runs))}.")
        sentences += _placing(runs, rows(runs))
        sentences.append(
            "Motion, distortion and the registrations were applied in one cubic B-spline interpolation, onto a "
            f"{runs[0].space.voxel_mm:g} mm grid."
        )
    if checks := of(Check):
        sentences.append(f"The fMRI runs had been preprocessed into the space {checks[0].space_label} beforehand.")
    if models := of(Model):
        sentences += _model(models, study.plan.settings)
    if scans := of(DiffusionPreprocessing):
        steps = _settings(scans[0], "dmri.preprocess")["steps"]
        corrected = "; ".join(words for step, words in _DIFFUSION_STEPS.items() if step in steps)
        sentences.append(f"{counted(len(scans), 'diffusion scan')} had these corrected: {corrected}.")
        sentences += _placing(scans, rows(scans))
    if fits := of(DiffusionFit):
        sentences.append(
            f"The model {fits[0].options()['model']} was fitted in each scan's own space, and its maps were carried to "
            f"a {fits[0].preprocessing.space.voxel_mm:g} mm grid in the template by linear interpolation."
        )
    return " ".join(sentences)


def _placing(stages: Sequence[EchoPlanar], rows: Sequence[Mapping[str, Any]]) -> list[str]:
    sources = Counter(stage.distortion.kind for stage in stages if stage.distortion)
    listed = " and ".join(f"from a {kind} in {_share(count, len(stages))}" for kind, count in sources.items())
    sentences = [f"Distortion was corrected {listed}." if sources else "Distortion was not corrected."]
    if on_t1 := sum(stage.anatomy is not None for stage in stages):
        by_boundary = sum("boundary_cost" in row for row in rows)
        sentences.append(
            f"{_share(on_t1, len(stages)).capitalize()} were registered rigidly to the T1-weighted scan"
            + (f", ending on the white matter's boundary in {_share(by_boundary, on_t1)}." if by_boundary else ".")
        )
    if direct := len(stages) - on_t1:
        sentences.append(
            f"For lack of a T1-weighted scan, {_share(direct, len(stages))} went straight to the template."
        )
    return sentences


def _model(models: Sequence[Model], chosen: Settings) -> list[str]:
    settings = _settings(models[0], "fmri.subject_test")
    fitted = (name for model in models for name in _settings(model, "fmri.subject_test")["confounds"])
    confounds = [name for name in dict.fromkeys(fitted) if not name.startswith((DUMMY, SPIKE))]
    exception = ["A tissue's signal was not fitted where the task explained more than a third of it."]
    return [
        f"Runs with a mean framewise displacement above {chosen.max_motion:g} mm were left out.",
        f"Each subject's runs of a task and visit were smoothed within the brain to {settings['fwhm']:g} mm FWHM and "
        "fitted together by ordinary least squares, with SPM's canonical haemodynamic response for each condition.",
        f"Each run had a cubic drift, the confounds {', '.join(confounds)}, and a regressor for each dummy volume and "
        f"each volume with a framewise displacement above {SPIKE_MM:g} mm or a DVARS above {SPIKE_DVARS:g} times the "
        "run's median.",
        *(exception if chosen.confounds is None else []),
        "Effects are in percent of each voxel's mean.",
    ]


def _settings(stage: Any, operator: str) -> Mapping[str, Any]:
    return dict(next(step["settings"] for step in stage.record()["steps"] if step["operator"] == operator))


def _share(count: int, total: int) -> str:
    return "all" if count == total else "none" if not count else f"{count} of them"
