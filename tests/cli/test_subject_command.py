"""`medgpu subject`."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import napari_medgpu as mg


@pytest.fixture
def bold(medgpu):
    values = 100 + np.random.default_rng(0).normal(size=(60, 3, 6, 7))
    mg.save(mg.Volume(values, np.diag([3, 3, 3, 1]), tr=2), "bold.nii.gz")
    Path("events.tsv").write_text("onset\tduration\ttrial_type\n10\t20\tfaces\n70\t20\thouses\n")
    Path("f.txt").write_text("10 20 1\n")
    Path("h.txt").write_text("70 20 1\n")
    return mg.load("bold.nii.gz")


@pytest.mark.parametrize(
    ("flags", "options", "name"),
    [
        ("--noise-model ar --drift cosine --tfce", {"noise_model": "ar", "drift": "cosine", "inference": "tfce"}, "t"),
        (
            "--mask all --scaling none --null-model ar4 --as-is",
            {"mask": "all", "scaling": "none", "null_model": "ar4", "as_is": True},
            "effect",
        ),
        (
            "--statistic rcca --fwhm 8 --seed 2 --tr 2.5",
            {"statistic": "rcca", "fwhm": 8, "seed": 2, "tr": 2.5},
            "correlation",
        ),
    ],
)
def test_it_writes_what_the_function_gives(medgpu, bold, flags, options, name):
    assert medgpu(f"subject bold.nii.gz --events events.tsv --contrast faces-houses -o out -n 20 {flags}").code == 0
    expected = mg.fmri.subject_test(bold, "events.tsv", "faces - houses", n_permutations=20, **options)
    for title in (name, "p_fwe"):
        np.testing.assert_array_equal(mg.load(f"out/{title}.nii.gz").data, expected[title].data)
    assert json.loads(Path("out/result.json").read_text())["settings"]["n_permutations"] == 20


def test_several_runs_with_fsl_files_and_contrasts(medgpu, bold):
    later = bold.with_data(bold.data[::-1].copy())
    mg.save(later, "later.nii.gz")
    line = "subject bold.nii.gz later.nii.gz --events faces=f.txt --events houses=h.txt -o out -n 2"
    assert medgpu(f"{line} --contrast one=faces --contrast any=faces;houses").code == 0
    expected = mg.fmri.subject_test([bold, later], "events.tsv", "faces; houses", n_permutations=2)
    np.testing.assert_allclose(mg.load("out/any/F.nii.gz").data, expected["F"].data, atol=1e-4)
    assert Path("out/one/t.nii.gz").exists()


def test_a_raw_run_is_preprocessed_first(medgpu, bold):
    head = ndimage.gaussian_filter(np.pad(np.random.default_rng(0).uniform(500, 1500, (10, 12, 12)), 4), 1)
    values = head + np.random.default_rng(1).normal(size=(60, *head.shape))
    raw = mg.Volume(values.astype(np.float32), bold.affine, tr=2, slice_times=np.arange(18) / 9)
    mg.save(raw, "raw.nii")
    outcome = medgpu("subject raw.nii --events events.tsv --contrast faces --preprocess --confounds motion -n 2 -o out")
    assert outcome.code == 0, outcome.err
    corrected = mg.fmri.preprocess(raw, steps=("slice-timing", "motion"))
    options = {"mask": corrected["mask"], "confounds": corrected.tables["motion"], "n_permutations": 2}
    expected = mg.fmri.subject_test(corrected["bold"], "events.tsv", "faces", **options)
    np.testing.assert_allclose(mg.load("out/t.nii.gz").data, expected["t"].data, atol=1e-3)
    assert expected.settings["start_time"][0] > 0.8 and len(expected.settings["confounds"]) == 6
    assert 1000 < expected.summary["voxels"] < head.size / 2 and Path("out/motion.tsv").exists()


def test_raw_runs_are_aligned_with_the_first_and_their_warnings_are_kept(medgpu, bold):
    head = ndimage.gaussian_filter(np.pad(np.random.default_rng(0).uniform(500, 1500, (10, 12, 12)), 4), 1)
    for shift in (0, 2):
        values = np.roll(head, shift, axis=-1) + np.random.default_rng(shift).normal(size=(30, *head.shape))
        mg.save(mg.Volume(values.astype(np.float32), bold.affine, tr=2), f"raw{shift}.nii")
    outcome = medgpu("subject raw0.nii raw2.nii --events task=f.txt --preprocess -n 2 -o out")
    assert outcome.code == 0, outcome.err
    np.testing.assert_allclose(np.loadtxt("out/motion_run2.tsv", skiprows=1, usecols=0), 6, atol=0.05)
    assert "slice times of raw2 are unknown" in Path("out/result.json").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--events events.tsv --contrast cats", "Choose from faces, houses"),
        ("--contrast faces", "Give the events"),
        ("--events events.tsv --contrast faces --basis 3d", "--statistic rcca"),
        ("--events events.tsv --contrast faces --tr 0.5", "after its end"),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(medgpu, bold, flags, message):
    outcome = medgpu(f"subject bold.nii.gz -o out {flags}")
    assert outcome.code == 2 and message in outcome.err and outcome.err.count("\n") == 1 and not Path("out").exists()
