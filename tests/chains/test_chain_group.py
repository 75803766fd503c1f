"""From subjects' scans to a group's result, with no option set, through the files that each command writes."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support.cohorts import read_image, write_image

import napari_medgpu as mg
from napari_medgpu.cli import main

SHAPE = (10, 9, 12)  # x, y, z


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def medgpu(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--device", "cpu"])
    assert not stop.value.code


def test_fa_maps_of_one_head_do_not_differ_where_one_groups_masks_stop():
    rng = np.random.default_rng(0)
    bvecs = rng.normal(size=(21, 3))
    bvecs /= np.linalg.norm(bvecs, axis=1, keepdims=True)
    bvals = np.r_[0, np.full(20, 1000.0)]
    signal = 1000 * np.exp(-bvals * (bvecs**2 @ [1.5e-3, 4e-4, 4e-4]))
    for number in range(12):
        mask = np.ones(SHAPE, np.float32)
        mask[..., : 4 * (number >= 6)] = 0
        write_image(f"s{number:02}/data.nii.gz", (signal + rng.normal(0, 20, (*SHAPE, 21))).astype(np.float32))
        write_image(f"s{number:02}/mask.nii.gz", mask)
        np.savetxt(f"s{number:02}/bvals", bvals[None])
        np.savetxt(f"s{number:02}/bvecs", bvecs.T)
        medgpu(
            "fit",
            "tensor",
            f"s{number:02}/data.nii.gz",
            "--mask",
            f"s{number:02}/mask.nii.gz",
            "-o",
            f"s{number:02}/fit",
        )
    Path("groups.csv").write_text("group\n" + "whole\n" * 6 + "cut\n" * 6)
    model = ["--design", "groups.csv", "--formula", "group", "--contrast", "whole - cut"]
    medgpu("group", *sorted(Path().glob("s*/fit/fa.nii.gz")), *model, "-o", "group")
    result = mg.load("group")
    assert result.summary["significant_voxel"] == 0
    assert result.summary["voxels_not_covered"] == 10 * 9 * 4
    wider = mg.Volume(np.zeros((20, 20, 20)), result["t"].affine)
    assert mg.filters.resample("group/p_fwe.nii.gz", wider, device="cpu").data.min() > 0.05


def test_a_batchs_runs_count_as_their_subjects():
    rng = np.random.default_rng(0)
    task = np.tile(np.repeat([0.0, 1], 10), 3)
    for subject in range(4):
        gain = rng.normal(0, 10, (*SHAPE, 1))
        for run in (1, 2):
            start = f"study/sub-{subject}/func/sub-{subject}_task-a_run-{run}"
            write_image(f"{start}_bold.nii", (1000 + gain * task + rng.normal(0, 5, (*SHAPE, 60))).astype("f4"), tr=2)
            Path(f"{start}_events.tsv").write_text("onset\tduration\ttrial_type\n20\t20\ta\n60\t20\ta\n100\t20\ta\n")
    medgpu("batch", "study", "-o", "first", "--run", "subject --contrast a -n 20", "--workers", 1)
    files = sorted(Path("first").rglob("*_effect.nii.gz"))
    medgpu("group", *files, "-o", "group")
    summary = mg.load("group").summary
    assert (summary["maps"], summary["subjects"], summary["df"]) == (8, 4, 3)
    means = np.array([read_image(file) for file in files]).reshape(4, 2, *SHAPE).mean(axis=1)
    expected = stats.ttest_1samp(means, 0).statistic
    np.testing.assert_allclose(read_image("group/t.nii.gz"), expected, rtol=1e-3, atol=1e-5)
