"""Motion, eddy currents and dropped slices, against planted ones."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.dmri.preprocessing import frames
from napari_medgpu.dmri.preprocessing.motion.dropouts import find_dropouts
from napari_medgpu.dmri.preprocessing.motion.eddy import constant_of_field
from napari_medgpu.dmri.preprocessing.motion.prediction import Predictor, bands_of
from napari_medgpu.dmri.preprocessing.motion.warps import Warps

POSE = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"]


def corrected(scan, mask, device="cpu", **options):
    options = {"steps": ["motion"], "phase_direction": "j"} | options
    return mg.dmri.preprocess(scan, mask=mask, device=device, **options)


def pose_errors(result, planted):
    errors = (result.tables["motion"][POSE].to_numpy() * np.repeat([1, 180 / np.pi], 3) - planted)[1:]
    return np.median(np.linalg.norm(errors.reshape(-1, 2, 3), axis=2), axis=0)


def outliers(result):
    table = result.tables["slices"]
    return set(map(tuple, table[table["outlier"] > 0][["volume", "slice"]].to_numpy().tolist()))


def dropped(faults):
    return set(map(tuple, np.argwhere(faults.dropped).tolist()))


def fa(scan, mask):
    return mg.dmri.fit(scan, "tensor", mask=scan.map_of(mask.astype(np.uint8), "mask"), device="cpu")["fa"].data[mask]


@pytest.fixture(scope="module")
def result(moved):
    return corrected(moved.scan, moved.mask)


def test_planted_poses_and_eddy_fields_are_recovered(result, moved):
    assert pose_errors(result, moved.faults.motion).max() < 0.3
    found = result.tables["motion"][["eddy_x", "eddy_y", "eddy_z"]].to_numpy()
    assert np.std(found - moved.faults.eddy[:, :3]) < 0.25 * np.std(moved.faults.eddy[:, :3])


def test_the_dropped_slices_and_no_others_are_replaced(result, moved):
    assert len(dropped(moved.faults)) > 5
    assert dropped(moved.faults) <= outliers(result)
    assert len(outliers(result) - dropped(moved.faults)) <= 0.005 * len(result.tables["slices"])
    table = result.tables["slices"].set_index(["volume", "slice"])
    for place in dropped(moved.faults):
        assert table.loc[place, "loss"] == pytest.approx(moved.faults.dropped[place], abs=0.05)


def test_the_error_of_fa_falls_to_a_third(result, moved, brain):
    mask = ndimage.binary_erosion(brain.mask)
    before, after = (np.std(fa(scan, mask) - fa(moved.still, mask)) for scan in (moved.scan, result["dwi"]))
    assert after < before / 3


def test_motion_does_not_pass_for_noise(result, moved, brain):
    assert np.median(mg.denoise.noise_map(moved.scan, device="cpu").data[brain.mask]) > 2 * 15
    assert np.median(result["noise"].data[brain.mask]) < 1.5 * 15


def test_gradients_turn_with_the_head(result, moved):
    flip = np.array([-1, 1, 1])
    expected = np.einsum("nab,na->nb", moved.faults.poses[:, :3, :3], moved.scan.gradients.bvecs * flip) * flip
    np.testing.assert_allclose(result["dwi"].gradients.bvecs, expected, atol=0.008)
    assert abs(moved.scan.gradients.bvecs - expected).max() > 0.05


def test_the_devices_agree_and_a_small_budget_changes_nothing(device, result, moved, monkeypatch):
    """Two copies of the scan take too much of this budget, so a GPU streams it from the host."""
    monkeypatch.setattr(frames, "_SHARE_FOR_COPIES", 0.15)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "28MB")
    other = corrected(moved.scan, moved.mask, device)
    assert outliers(other) == outliers(result)
    np.testing.assert_allclose(other.tables["motion"][POSE], result.tables["motion"][POSE], atol=0.03)
    assert np.std(other["dwi"].data - result["dwi"].data) < 1


def test_the_order_of_the_axes_and_an_unknown_phase_axis_change_nothing(result, moved):
    """The file's axes are exchanged, and its header is turned so that the likely phase axis is the wrong one."""
    affine = np.array([[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]]) @ moved.scan.affine[:, [1, 0, 2, 3]]
    gradients = mg.dmri.Gradients(moved.scan.gradients.bvals, moved.scan.gradients.bvecs[:, [1, 0, 2]] * (-1, -1, 1))
    scan = mg.Volume(moved.scan.data.transpose(0, 1, 3, 2), affine, gradients=gradients)
    other = corrected(scan, mg.Volume(moved.mask.data.transpose(0, 2, 1), affine), phase_direction=None)
    assert other.summary["phase_axis"] == "i"
    assert any("PhaseEncodingDirection" in text for text in other.warnings)
    assert np.std(other["dwi"].data.transpose(0, 1, 3, 2) - result["dwi"].data) < 3


def test_slices_alone_changes_only_the_dropped_slices(moved):
    found = corrected(moved.scan, moved.mask, steps=["slices"])
    changed = (found["dwi"].data != moved.scan.data).any(axis=(2, 3))
    assert set(map(tuple, np.argwhere(changed).tolist())) == outliers(found) >= dropped(moved.faults)
    np.testing.assert_array_equal(found["dwi"].gradients.bvecs, moved.scan.gradients.bvecs)
    assert [step.action for step in found["dwi"].history] == ["slices-replaced"]


def test_outliers_may_be_only_reported(result, moved):
    kept = corrected(moved.scan, moved.mask, replace_slices=False)
    assert outliers(kept) == outliers(result)
    volume = min(dropped(moved.faults))[0]
    assert kept["dwi"].data[volume].sum() < 0.99 * result["dwi"].data[volume].sum()


def test_a_scan_without_shells_and_with_a_blank_volume(simulated, brain, moved):
    spread = simulated.protocol({0: 1, 1000: 24})
    gradients = mg.dmri.Gradients(np.r_[0, np.random.default_rng(0).uniform(400, 2500, 24)], spread.bvecs)
    faults = simulated.random_faults(gradients, brain.mask, motion=3, dropped=0)
    scan = simulated.with_noise(simulated.with_faults(brain.scan(gradients, faults.poses), faults), 10)
    scan.data[7] = 0
    found = corrected(scan, moved.mask)
    assert pose_errors(found, faults.motion).max() < 0.3
    assert any("Most slices lost signal" in text and " 7 " in text for text in found.warnings)
    expected = brain.scan(gradients).data[7, brain.mask].mean()
    assert found["dwi"].data[7, brain.mask].mean() == pytest.approx(expected, rel=0.1)


def test_a_still_head_is_left_still(simulated, moved):
    found = corrected(simulated.with_noise(moved.still, 15), moved.mask)
    assert found.summary["largest_displacement_mm"] < 0.4
    assert found.summary["largest_eddy_shift_mm"] < 0.2
    assert found.summary["outlier_slices"] == 0


def test_distortion_moves_with_the_head_and_is_undone_in_the_same_interpolation(simulated, brain, moved, result):
    z, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in brain.mask.shape))
    shifts = 1.5 * np.exp(-((z + 0.2) ** 2 + (y - 0.3) ** 2 + x**2) / 0.3)
    faults = replace(moved.faults, dropped=0 * moved.faults.dropped)
    scan = simulated.with_faults(brain.scan(moved.scan.gradients, faults.poses), faults, shifts)
    fieldmap = mg.Volume(shifts / -0.05, scan.affine)
    found = corrected(scan, moved.mask, fieldmap=fieldmap, phase_direction="j-", readout_time=0.05)
    assert pose_errors(found, faults.motion).max() < 0.3
    without, undone = (np.std((own["dwi"].data - moved.still.data)[:, brain.mask]) for own in (result, found))
    assert undone < 1.1 * without  # the error of a scan that had no distortion


@settings(max_examples=15)
@given(st.lists(st.floats(150, 10_000), min_size=9, max_size=40))
def test_any_b_values_are_predicted_from_the_other_volumes_alone(bvals):
    bvals = np.array([0, 0, *bvals])
    gradients = mg.dmri.Gradients(bvals, np.random.default_rng(0).normal(size=(len(bvals), 3)))
    assert sorted(np.concatenate(bands_of(bvals))) == list(range(len(bvals)))
    predictor = Predictor(gradients, gradients.bvecs, np.exp(-bvals / 3000))
    for matrix in predictor.by_means(), predictor.by_process(np.tile(np.eye(4), (len(bvals), 1, 1))):
        np.testing.assert_allclose(np.diag(matrix), 0, atol=1e-9)
        np.testing.assert_allclose(matrix @ predictor.scales, predictor.scales, rtol=0.3)


def test_a_slice_too_small_to_test_drops_with_its_multiband_group():
    measured = np.random.default_rng(0).normal(1000, 10, (12, 9))
    counts = np.tile([10, *[500] * 8], (12, 1))
    measured[4, [0, 3, 6]] *= 0.6
    arguments = measured, np.full((12, 9), 1000.0), counts, [np.arange(12)]
    assert np.argwhere(find_dropouts(*arguments, np.arange(9)).found).tolist() == [[4, 3], [4, 6]]
    assert np.argwhere(find_dropouts(*arguments, np.arange(9) % 3).found).tolist() == [[4, 0], [4, 3], [4, 6]]


def test_a_shift_that_follows_the_gradient_is_no_movement(simulated):
    causes = simulated.protocol({0: 1, 1000: 30}).bvecs
    field = causes @ [0.8, -0.5, 0.3]
    np.testing.assert_allclose(constant_of_field(field + np.linspace(0, 2, 31), causes, 1), field, atol=0.1)


def test_large_movements_that_follow_the_gradients_by_chance_are_no_field(simulated):
    causes = simulated.protocol({0: 1, 1000: 20}).bvecs
    movements = np.random.default_rng(0).uniform(-4, 4, (100, 21))
    errors = [np.median(abs(constant_of_field(own, causes, 1))) for own in movements]
    assert np.quantile(errors, 0.9) < 0.3


def test_faults_planted_in_a_real_scan(data, simulated, real_device):
    first = corrected(data("dmri/wholebrain/ortho.nii.gz"), data("dmri/wholebrain/ortho_mask.nii.gz"), real_device)
    assert first.summary["outlier_slices"] <= 2
    still = mg.Volume(first["dwi"].data, first["dwi"].affine, gradients=first["dwi"].gradients)
    faults = simulated.random_faults(still.gradients, first["mask"].data)
    scan = simulated.with_turned_gradients(simulated.with_faults(still, faults), faults)
    found = corrected(scan, first["mask"], real_device)
    assert pose_errors(found, faults.motion).max() < 0.3
    assert len(outliers(found) & dropped(faults)) >= 0.95 * len(dropped(faults))
    assert len(outliers(found) - dropped(faults)) < 0.005 * len(found.tables["slices"])
    mask = ndimage.binary_erosion(first["mask"].data)
    before, after = (np.std(fa(own, mask) - fa(still, mask)) for own in (scan, found["dwi"]))
    assert after < before / 3


def test_the_jump_of_a_real_head_is_found(data, real_device):
    found = mg.dmri.preprocess(data("tracts/motion/dwi.nii.gz"), steps=["motion"], device=real_device)
    table = found.tables["motion"]
    assert table["framewise_displacement"].idxmax() == 25
    assert table["displacement"][25] == pytest.approx(5.8, abs=0.8)


@pytest.mark.parametrize("axis", range(3))
def test_the_eddy_terms_slopes_are_their_differences_along_an_oblique_phase_axis(axis):
    random = np.random.default_rng(axis)
    affine = np.diag([2.0, 2.5, 3, 1])
    affine[:3] = np.linalg.qr(random.normal(size=(3, 3)))[0] @ affine[:3]
    warps = Warps(compute.Backend(), mg.Volume(np.zeros((2, 50, 60, 70), np.float32), affine), axis, None)
    points = random.normal(0, 50, (3, 4, 5))
    half = warps.direction[:, None, None] / 2
    np.testing.assert_allclose(
        warps.slopes(points), warps.terms(points + half) - warps.terms(points - half), atol=1e-12
    )
