"""A group test refuses maps that were made with different settings, and takes those that differ only by subject."""

import numpy as np
import pytest
from support.cohorts import write_dwi

import napari_medgpu as mg


def effect(folder, subject, before=lambda run: run, **options):
    values = np.random.default_rng(subject).normal(1000, 5, (40, 6, 8, 8)).astype(np.float32)
    run = before(mg.Volume(values, np.diag([3.0, 3, 3, 1]), tr=2))
    options = {"fwhm": 6, "mask": "all", "n_permutations": 20, "device": "cpu"} | options
    path = folder / f"sub-{subject}_effect.nii.gz"
    mg.save(mg.fmri.subject_test(run, "rest 10, task 10", **options)["effect"], path)
    return path


def group(maps, **options):
    return mg.fmri.group_test(maps, **options, n_permutations=8, registered=True, device="cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fwhm": 4}, "fwhm of fmri.subject_test is 4 for sub-3_effect, but 6 for sub-1_effect and 1 more"),
        ({"hrf": "glover"}, "hrf of fmri.subject_test is glover"),
        ({"before": lambda run: mg.filters.smooth(run, 8, device="cpu")}, "is 8 for sub-3"),
    ],
)
def test_one_subject_with_other_settings_is_refused(tmp_path, options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        group([effect(tmp_path, 1), effect(tmp_path, 2), effect(tmp_path, 3, **options)])


def test_settings_that_leave_the_effect_as_it_is_may_differ(tmp_path):
    smoothed = effect(tmp_path, 2, lambda run: mg.filters.smooth(run, 4, device="cpu"))
    unrecorded = mg.Volume(mg.load(effect(tmp_path, 3)).data, np.diag([3.0, 3, 3, 1]))
    maps = [effect(tmp_path, 1, fwhm=None, seed=3, n_permutations=30), smoothed, unrecorded, effect(tmp_path, 4)]
    assert group(maps).summary["subjects"] == 4


def test_two_settings_may_be_compared_within_every_subject(tmp_path):
    maps = [effect(tmp_path / str(fwhm), subject, fwhm=fwhm) for subject in (1, 2, 3) for fwhm in (4, 8)]
    assert group(maps, subjects=[1, 1, 2, 2, 3, 3]).summary["subjects"] == 3
    with pytest.raises(mg.MedGPUError, match="different settings"):
        group(maps[:-1], subjects=[1, 1, 2, 2, 3])


def test_fits_of_scans_that_were_filtered_differently_are_refused(tmp_path):
    scans = [mg.load(write_dwi(tmp_path / f"sub-{n}_dwi.nii", n * 4e-4, noise=5)) for n in (1, 2, 3)]
    maps = [mg.dmri.fit(scan, "tensor", device="cpu")["md"] for scan in scans]
    assert group(maps).summary["subjects"] == 3
    maps[0] = mg.dmri.fit(mg.filters.smooth(scans[0], 4, device="cpu"), "tensor", device="cpu")["md"]
    with pytest.raises(mg.MedGPUError, match="the smoothing in mm is 4"):
        group(maps)
