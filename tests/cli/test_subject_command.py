"""`medgpu subject`."""

import json
from pathlib import Path

import numpy as np
import pytest

import napari_medgpu as mg

BLOCKS = "rest 14, faces 10, rest 6, houses 12"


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
    line = "subject bold.nii.gz bold.nii.gz --events faces=f.txt --events houses=h.txt -o out -n 2"
    assert medgpu(f"{line} --contrast one=faces --contrast any=faces;houses").code == 0
    expected = mg.fmri.subject_test([bold, bold], "events.tsv", "faces; houses", n_permutations=2)
    np.testing.assert_allclose(mg.load("out/any/F.nii.gz").data, expected["F"].data, atol=1e-4)
    assert Path("out/one/t.nii.gz").exists()


def test_a_raw_run_is_preprocessed_first(medgpu):
    task = mg.samples.task_run()
    mg.save(task.bold, "raw.nii")
    task.events.to_csv("events.tsv", sep="\t", index=False)
    name, activity = next(iter(task.activity.items()))
    outcome = medgpu(
        f"subject raw.nii --events events.tsv --contrast {name} --preprocess --confounds motion -n 20 -o out"
    )
    assert outcome.code == 0, outcome.err
    found = mg.load("out/p_fwe.nii.gz").data <= np.float32(0.05)
    assert found[activity > activity.max() / 2].mean() > 0.8 and found.mean() < 0.05
    assert "trans_x" in Path("out/design.tsv").read_text() and Path("out/motion.tsv").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--events events.tsv --contrast cats", "Choose from faces, houses"),
        ("--contrast faces", "--events"),
        ("--events events.tsv --contrast faces --basis 3d", "--statistic rcca"),
        ("--events events.tsv --contrast faces --tr 0.5", "after its end"),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(medgpu, bold, flags, message):
    outcome = medgpu(f"subject bold.nii.gz -o out {flags}")
    assert outcome.code == 2 and message in outcome.err and outcome.err.count("\n") == 1 and not Path("out").exists()
