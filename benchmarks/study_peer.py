"""One subject's analysis built from ANTs and nilearn, for `study_accuracy`. A step whose files are there is skipped.

ANTs finds no brain without a template that has a skull, so it is given our masks.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import pandas

import napari_medgpu as mg
from napari_medgpu.io.tables.confounds import MOTION
from napari_medgpu.pipeline.study.space import Space
from napari_medgpu.pipeline.study.stages.quality import tissue_signals

_SPACE = Space("mni", 3.0)
_CAREFUL_MM = 2
_CAREFUL = {"syn_metric": "CC", "syn_sampling": 4, "grad_step": 0.1, "reg_iterations": (100, 70, 50)}
"""The metric, step and levels of fMRIPrep's SyN, without its last level, of 1 mm."""
WARPS = ("SyN", "SyNCC")
"""ANTsPy's default, and the careful one."""


def maps(subject: Path, ours: Path, work: Path, warp: str) -> dict[str, Path]:
    """The files of z and the effect, for all stimuli against rest, with one of `WARPS`."""
    work.mkdir(exist_ok=True)
    mg.save(_SPACE.brain, work / "template.nii.gz")
    mg.save(_SPACE.mask, work / "grid.nii.gz")
    _correct_both(subject, ours, work)
    _carry_to_template(work, warp)
    with _timed("nilearn"):
        return _fit(subject, ours, work, warp)


@contextmanager
def _timed(step: str) -> Iterator[None]:
    started = time.process_time()
    yield
    print(f"{step}: {time.process_time() - started:.0f} s of CPU time")


def _read(folder: Path, pattern: str) -> Any:
    import ants

    (path,) = folder.glob(pattern)
    return ants.image_read(str(path))


def _correct_both(subject: Path, ours: Path, work: Path) -> None:
    """The T1's bias, the run's motion, and the run's place on the T1."""
    import ants

    if not (work / "brain.nii").exists():
        with _timed("N4"):
            mask = _read(ours, "anat/*brain_mask.nii.gz")
            brain = ants.n4_bias_field_correction(_read(subject, "anat/*T1w.nii.gz"), mask) * mask
            ants.image_write(brain, str(work / "brain.nii"))
    if not (work / "motion.txt").exists():
        with _timed("motion"):
            moved = ants.motion_correction(_read(subject, "func/*bold.nii.gz"))
            ants.image_write(moved["motion_corrected"], str(work / "moved.nii"))
            matrices = np.array([ants.read_transform(files[0]).parameters for files in moved["motion_parameters"]])
            np.savetxt(work / "motion.txt", matrices[:, [9, 10, 11, 5, 2, 1]])  # shifts, and the sines of small turns
    if not (work / "rigid_0GenericAffine.mat").exists():
        with _timed("EPI to T1"):
            mean = ants.get_average_of_timeseries(_read(work, "moved.nii"))
            ants.registration(_read(work, "brain.nii"), mean, "Rigid", random_seed=1, outprefix=str(work / "rigid_"))


def _register(work: Path, warp: str, start: str) -> None:
    import ants

    template = _read(work, "template.nii.gz")
    brain = _read(work, "brain.nii")
    if warp == "SyN":
        ants.registration(template, brain, "SyN", random_seed=1, outprefix=start)
        return
    smoothed = (ants.smooth_image(image, _CAREFUL_MM, FWHM=True) for image in (template, brain))
    template, brain = (ants.resample_image(image, [_CAREFUL_MM] * 3, interp_type=0) for image in smoothed)
    template = ants.pad_image(ants.crop_image(template), pad_width=[(5, 5)] * 3)
    ants.registration(template, brain, "SyN", random_seed=1, outprefix=start, **_CAREFUL)


def _carry_to_template(work: Path, warp: str) -> None:
    import ants

    start = str(work / f"{warp}_")
    if not Path(f"{start}1Warp.nii.gz").exists():
        with _timed(warp):
            _register(work, warp, start)
    if not Path(f"{start}bold.nii").exists():
        with _timed("resampling"):
            grid = _read(work, "grid.nii.gz")
            chain = [f"{start}1Warp.nii.gz", f"{start}0GenericAffine.mat", str(work / "rigid_0GenericAffine.mat")]
            whole = ants.apply_transforms(grid, grid, chain, compose=start)
            bold = ants.apply_transforms(grid, _read(work, "moved.nii"), [whole], imagetype=3)
            ants.image_write(bold, f"{start}bold.nii")


def _fit(subject: Path, ours: Path, work: Path, warp: str) -> dict[str, Path]:
    from nilearn.glm.first_level import FirstLevelModel

    affine = _SPACE.mask.affine
    bold = _read(work, f"{warp}_bold.nii").numpy()
    inside = _read(ours, "func/*brain_mask.nii.gz").numpy() > 0
    confounds = dict(zip(MOTION, np.loadtxt(work / "motion.txt").T, strict=True))
    confounds |= tissue_signals(bold.T[:, inside.T], inside.T, _SPACE.tissues())
    model = FirstLevelModel(
        t_r=2,
        hrf_model="spm",
        drift_model="polynomial",
        drift_order=3,
        smoothing_fwhm=6,
        mask_img=nibabel.Nifti1Image(inside.astype(np.uint8), affine),
    )
    events = pandas.read_csv(next(subject.glob("func/*events.tsv")), sep="\t")[["onset", "duration", "trial_type"]]
    model.fit(nibabel.Nifti1Image(bold, affine), events, pandas.DataFrame(confounds))
    weights = model.design_matrices_[0].columns.isin(events["trial_type"]) / events["trial_type"].nunique()
    files = {name: work / f"{warp}_{name}.nii.gz" for name in ("z", "effect")}
    for name, kind in ("effect", "effect_size"), ("z", "z_score"):
        model.compute_contrast(weights, output_type=kind).to_filename(files[name])
    return files
