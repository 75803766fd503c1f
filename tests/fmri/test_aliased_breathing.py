"""Breathing at 0.3 Hz repeats every 30 s at a TR of 3 s, as these blocks do."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import napari_medgpu as mg
from benchmarks.subject_nulls import breathing_runs, simulated
from napari_medgpu.fmri.methods_text import methods_text

BLOCKS = "rest 15, task 15"
THREE_BLOCKS = "rest 10, faces 10, houses 10"
KINDS = ("voxel", "mass", "tfce", "parametric_bonferroni")
pytestmark = pytest.mark.filterwarnings("ignore:Most tested voxels vary")


def null_runs_with_findings(count, runs, device, events=BLOCKS, **options):
    found = dict.fromkeys(KINDS, 0)
    for seed in range(count):
        bold = breathing_runs(np.random.default_rng(seed), runs)
        result = mg.fmri.subject_test(
            bold, events, n_permutations=20, inference=("mass", "tfce"), seed=seed, device=device, **options
        )
        for kind in KINDS:
            found[kind] += result.summary[f"significant_{kind}"] > 0
    return found


@pytest.mark.parametrize("runs", [1, 3])
def test_it_is_not_taken_for_activity(runs, device):
    """At a rate of 5%, more than 3 of 16 has a chance of 0.7%."""
    assert max(null_runs_with_findings(16, runs, device).values()) <= 3


@pytest.mark.parametrize(
    "options",
    [
        {"derivative": True, "contrast": "task"},
        {"events": THREE_BLOCKS, "contrast": "faces - houses"},
        {"events": THREE_BLOCKS, "contrast": "faces; houses"},
    ],
)
def test_nor_where_the_design_fits_it_in_both_phases(options):
    assert max(null_runs_with_findings(16, 1, "cpu", **options).values()) <= 3


def test_activity_in_a_third_of_the_brain_is_still_found():
    run = mg.Volume(simulated(np.random.default_rng(0), 80).data, np.diag([3, 3, 3, 1]), tr=3)
    test = partial(mg.fmri.subject_test, events=THREE_BLOCKS, contrast="faces - houses", n_permutations=100, fwhm=0)
    design = test(run, device="cpu").tables["design"]
    run.data[:, 0] += 8 * design["faces"].to_numpy()[:, None, None]
    run.data[:, 3] += 8 * (design["faces"] + design["houses"]).to_numpy()[:, None, None]
    result = test(run, device="cpu")
    assert result.summary.get("excess_variance", 1) < 2
    assert (result["p_fwe"].data[0] <= 0.05).mean() > 0.9


def test_as_is_takes_no_account_of_it():
    assert null_runs_with_findings(16, 1, "cpu", as_is=True)["parametric_bonferroni"] > 3


def test_the_result_says_what_was_allowed_for():
    result = mg.fmri.subject_test(breathing_runs(np.random.default_rng(1), 1), BLOCKS, n_permutations=20, device="cpu")
    excess = result.summary["excess_variance"]
    assert excess > 1.5
    assert any(f"{excess:.1f} times the modelled variance" in text for text in result.warnings)
    assert f"raised {excess:.2f}-fold" in methods_text(result)


@pytest.mark.parametrize("runs", [1, 3])
def test_a_late_response_in_much_of_the_brain_is_not_taken_for_it(runs, device):
    rng = np.random.default_rng(0)
    late = np.sin(2 * np.pi * (3 * np.arange(80) - 22) / 30)
    bold = [mg.Volume(simulated(rng, 80).data, np.diag([3, 3, 3, 1]), tr=3) for _ in range(runs)]
    for run in bold:
        run.data[:, :, :6] += 3 * late[:, None, None, None]
    result = mg.fmri.subject_test(bold, BLOCKS, n_permutations=100, device=device)
    assert result.summary.get("excess_variance", 1) < 1.2
    assert (result["p_fwe"].data[:, :5] <= 0.05).mean() > 0.8


def test_a_late_condition_that_one_run_lacks_is_not_taken_for_it():
    rng = np.random.default_rng(0)
    bold = [mg.Volume(simulated(rng, 100).data, np.diag([3, 3, 3, 1]), tr=3) for _ in range(2)]
    onsets = 15 + 35 * np.arange(8)
    events = [
        pd.DataFrame({"onset": onsets, "duration": 18, "trial_type": names}) for names in (["a", "b"] * 4, ["a"] * 8)
    ]
    test = partial(mg.fmri.subject_test, bold, contrast="b", n_permutations=0, device="cpu")
    late = test([own.assign(onset=onsets + 1.5) for own in events]).tables["design"]
    for run, rows in zip(bold, (late[:100], late[100:]), strict=True):
        run.data[:, :2] += 4 * rows["a"].to_numpy()[:, None, None, None]
        run.data[:, -1] += 2 * rows["b"].to_numpy()[:, None, None]
    assert test(events).summary.get("excess_variance", 1) < 1.2


@pytest.mark.parametrize("preprocess", [False, True])
def test_a_real_run_with_motion_and_no_steady_breathing_is_left_alone(data, preprocess):
    contrasts = {"seen": "visual", "heard": "auditory", "more": "auditory - visual"}
    files = data("fmri/task_av/bold.nii.gz"), data("fmri/task_av/events.tsv")
    summary = mg.fmri.subject_test(*files, contrasts, preprocess=preprocess, n_permutations=0, device="cpu").summary
    assert "more/peak" in summary
    assert not [name for name in summary if name.endswith("excess_variance")]


def test_a_response_of_the_whole_brain_with_unequal_delays_is_not_taken_for_it():
    run = mg.Volume(simulated(np.random.default_rng(0), 80).data, np.diag([3, 3, 3, 1]), tr=3)
    lags = np.array([18, 18, 20, 20, 22, 22])
    run.data[...] += 3 * np.sin(2 * np.pi * (3 * np.arange(80)[:, None] - lags) / 30)[..., None, None]
    result = mg.fmri.subject_test(run, BLOCKS, n_permutations=100, device="cpu")
    assert "excess_variance" not in result.summary
    assert (result["p_fwe"].data <= 0.05).mean() > 0.8
