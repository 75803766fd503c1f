"""From a raw task run to its activity, with defaults only and through saved files."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage, stats

import napari_medgpu as mg
from napari_medgpu.cli import main

BLOCKS = "rest 20, task 20"
PERCENT = 2.0


@pytest.fixture
def medgpu(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        with pytest.raises(SystemExit, match="0"):
            main([*shlex.split(line), "--device", "cpu"])

    return run


def summary():
    return json.loads(Path("out/result.json").read_text())["summary"]


def raw_run(seed=0, gain=1.0):
    """A textured head in noisy air, with drift. A cube of it answers the task."""
    z, y, x = np.ogrid[-8:8, -11:11, -11:11]
    brain = z**2 / 36 + y**2 / 72 + x**2 / 64 < 1
    texture = ndimage.gaussian_filter(np.random.default_rng(9).normal(size=brain.shape), 1)
    head = 1000 * (1 + texture) * ndimage.gaussian_filter(1.0 * brain, 0.6)
    cube = np.broadcast_to((abs(z) <= 2) & (abs(y) <= 2) & (abs(x) <= 2), brain.shape)
    since = 2.0 * np.arange(60)[:, None] - np.arange(20, 120, 40)
    steps = [(6 * stats.gamma.cdf(t, 6) - stats.gamma.cdf(t, 16)) / 5 for t in (since, since - 20)]
    change = np.multiply.outer((steps[0] - steps[1]).sum(axis=1), PERCENT / 100 * cube)
    change += np.linspace(-0.01, 0.01, 60)[:, None, None, None]
    values = np.abs(head * (1 + change) + np.random.default_rng(seed).normal(0, 8, change.shape))
    return mg.Volume((gain * values).astype(np.float32), np.diag([3, 3, 3, 1]), tr=2), brain, cube


def check(folder, brain, cube):
    effect, p = (mg.load(f"{folder}/{name}.nii.gz") for name in ("effect", "p_fwe"))
    assert effect.data[8, 11, 11] == pytest.approx(PERCENT, rel=0.15) and effect.known.meaning.unit == "%"
    assert effect.covered[ndimage.binary_erosion(brain)].all()
    assert not effect.covered[~ndimage.binary_dilation(brain, iterations=2)].any()
    found = p.data <= np.float32(0.05)
    assert found[cube].mean() > 0.9 and found[~ndimage.binary_dilation(cube, iterations=3)].sum() < 5


def test_preprocessing_with_its_defaults_and_then_the_test(medgpu):
    raw, brain, cube = raw_run()
    mg.save(raw, "raw.nii")
    medgpu("preprocess raw.nii -o pre")
    medgpu(f"subject pre/bold.nii.gz --events '{BLOCKS}' -n 100 -o out")
    check("out", brain, cube)
    assert summary()["smoothness_mm"] == pytest.approx(6, rel=0.15)


def test_runs_of_unequal_gain_that_another_tool_smoothed(medgpu):
    for seed, gain in enumerate((1, 4)):
        raw, brain, cube = raw_run(seed, gain)
        mg.save(raw.with_data(ndimage.gaussian_filter(raw.data, 0.85, axes=(1, 2, 3))), f"run{seed}.nii")
    medgpu(f"subject run0.nii run1.nii --events '{BLOCKS}' -n 100 -o out")
    check("out", brain, cube)
    assert summary()["smoothness_mm"] == pytest.approx(6, rel=0.15)


def test_a_real_run_keeps_its_auditory_cortex_through_preprocessing(medgpu, data):
    bold, events = (data(f"fmri/task_av/{name}") for name in ("bold.nii.gz", "events.tsv"))
    medgpu(f"preprocess '{bold}' -o pre")
    medgpu(f"subject pre/bold.nii.gz --events '{events}' --contrast auditory -n 300 -o out")
    by_hand = mg.fmri.subject_test(
        bold, events, "auditory", mask=data("fmri/task_av/mask.nii.gz"), fwhm=6, n_permutations=300
    )
    expected = by_hand.summary["significant_voxel"]
    assert expected > 50 and summary()["significant_voxel"] == pytest.approx(expected, rel=0.35)
