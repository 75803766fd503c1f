"""The single-subject test on runs as they come: unmasked, smoothed, filtered, cleaned, scaled or of a small head."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal

import napari_medgpu as mg
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.head_size import default_fwhm

BLOCKS = "rest 20, task 20"
SHAPE = (6, 12, 12)


def scan(frames=80, shape=SHAPE, seed=0, voxel=3.0, tr=2.0, rho=0.3):
    noise = signal.lfilter([1], [1, -rho], np.random.default_rng(seed).normal(size=(frames, *shape)), axis=0)
    return mg.Volume(200 + noise, np.diag([voxel] * 3 + [1]), tr=tr)


def run(bold, **options):
    return mg.fmri.subject_test(bold, BLOCKS, **{"n_permutations": 20, "device": "cpu"} | options)


def active(bold, percent):
    task = run(bold, n_permutations=1).tables["design"]["task"].to_numpy()
    return bold.with_data(bold.data + np.multiply.outer(task - task.mean(), bold.data.mean(axis=0)) * percent / 100)


def without(bold, columns):
    basis = np.linalg.qr(columns - columns.mean(axis=0))[0]
    return bold.with_data(bold.data - np.tensordot(basis @ basis.T, bold.data, 1))


def head():
    brain = np.pad(np.ones((8, 10, 10), bool), 4)
    return scan(40, brain.shape).with_data(scan(40, brain.shape).data - 195 * ~brain), brain


def test_the_brain_is_tested_unless_every_voxel_is_asked_for():
    bold, brain = head()
    result = run(bold)
    for found in (result["mask"].data, result.mask.data, *(result[name].covered for name in ("t", "z", "variance"))):
        np.testing.assert_array_equal(found, brain)
    assert run(bold, mask="all")["mask"].data.all()


def test_a_stripped_run_keeps_its_dim_brain():
    bold, brain = head()
    gain = 1.0 * brain
    gain[:, :5] *= 0.3
    np.testing.assert_array_equal(run(bold.with_data(bold.data * gain))["mask"].data, brain)


def test_voxels_that_a_run_does_not_cover_are_left_out_in_its_own_voxel_order():
    covered = np.broadcast_to(np.arange(12) < 9, SHAPE)
    mirror = np.array([[-1, 0, 0, 11], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    second = mg.Volume(scan(seed=1).data, scan().affine @ mirror, tr=2).knowing(covered=covered)
    np.testing.assert_array_equal(run([scan(), second])["mask"].data, covered[..., ::-1])


def test_effects_are_in_percent_whatever_the_gain_of_a_run(real_device):
    runs = [active(scan(seed=seed), 2) for seed in range(3)]
    louder = [runs[0], runs[1].with_data(4 * runs[1].data), runs[2]]
    plain, scaled = (run(each, device=real_device) for each in (runs, louder))
    assert plain["effect"].data.mean() == pytest.approx(2, abs=0.02) and plain.maps["effect"].unit == "%"
    for name in ("effect", "variance", "t", "z"):
        np.testing.assert_allclose(scaled[name].data, plain[name].data, rtol=2e-3)
    assert run(louder, scaling="none")["effect"].data.mean() == pytest.approx(4 * 2, rel=0.02)


@pytest.mark.parametrize("noise_model", ["ols", "ar"])
def test_the_variance_is_that_of_the_effect_and_z_is_standard(noise_model):
    result = run(scan(120, (8, 24, 24), rho=0.6), fwhm=0, noise_model=noise_model, n_permutations=1)
    assert result["variance"].data.mean() == pytest.approx(result["effect"].data.var(), rel=0.1)
    assert result["z"].data.std() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("added", [0, 10_000])
def test_a_demeaned_run_has_no_percent(added):
    runs = [active(scan(seed=seed), 2) for seed in range(2)]
    runs = [
        own.with_data(gain * (own.data - own.data.mean(axis=0)) + added) for own, gain in zip(runs, (1, 5), strict=True)
    ]
    result = run(runs)
    assert result["mask"].data.all() and result.maps["effect"].unit == ""
    assert result["effect"].data.mean() == pytest.approx(4, rel=0.03)
    assert any("not in percent" in text for text in result.warnings)


def test_voxels_without_a_baseline_have_no_effect_in_percent():
    bold = scan()
    bold.data[..., :4] -= 200
    result = run(bold, mask="all", fwhm=0)
    assert result["t"].covered.all() and (result["effect"].covered == (np.arange(12) >= 4)).all()


@pytest.mark.parametrize(
    ("shape", "voxel", "fwhm"),
    [
        ((20, 64, 64), 0.4, 0.8),
        ((40, 64, 64), 1.5, 3),
        ((30, 200, 200), 0.8, 6),
        ((4, 8, 8), 2, 6),
        ((9, 64, 64), 4, 6),
    ],
)
def test_the_default_smoothing_follows_the_head(shape, voxel, fwhm):
    assert default_fwhm(mg.Volume(np.zeros(shape), np.diag([voxel] * 3 + [1]))) == fwhm


def test_a_mouse_is_tested_like_a_human_with_as_many_voxels():
    mouse, human = run(scan(voxel=0.4)), run(scan())
    np.testing.assert_allclose(mouse.tables["null"], human.tables["null"], rtol=1e-3)


@pytest.mark.parametrize(("fwhm", "added"), [(4.5, 3.97), (6, 0), (9, 0)])
def test_only_the_missing_smoothing_is_added_with_or_without_a_history(fwhm, added):
    raw = scan(40, (12, 20, 20))
    smooth = raw.with_data(ndimage.gaussian_filter(raw.data, fwhm / 3 / 2.3548, axes=(1, 2, 3)))
    recorded = smooth.after("smoothed", "another tool", fwhm_mm=fwhm)
    assert run(recorded).settings["added_fwhm"] == added and run(recorded, as_is=True).settings["added_fwhm"] == 6
    assert np.hypot(fwhm, run(smooth).settings["added_fwhm"]) == pytest.approx(max(6, fwhm), rel=0.05)
    assert run(smooth, fwhm=6).settings["added_fwhm"] == run(raw).settings["added_fwhm"] == 6


def test_restricted_cca_refuses_a_smoothed_run():
    with pytest.raises(MedGPUError, match="no smoothing to adapt"):
        run(scan().after("smoothed", "another tool", fwhm_mm=6), statistic="rcca")


@settings(max_examples=8, deadline=None)
@given(st.integers(1, 24), st.integers(0, 99))
def test_a_cleaned_run_gives_the_t_of_the_raw_run_with_its_confounds(count, seed):
    confounds, raw = np.random.default_rng(seed).normal(size=(80, count)), scan()
    cleaned, expected = run(without(raw, confounds)), run(raw, confounds=confounds)
    np.testing.assert_allclose(cleaned["t"].data, expected["t"].data, atol=1e-3)
    assert cleaned.summary["df"] == expected.summary["df"] == 75 - count


def test_cleaning_is_seen_in_whole_numbers_and_beyond_a_small_mask():
    cleaned = without(scan(), np.random.default_rng(1).normal(size=(80, 6)))
    mask = np.pad(np.ones((2, 2, 2)), [(0, 4), (0, 10), (0, 10)])
    assert run(cleaned.with_data(np.rint(10 * cleaned.data)), mask=mask).settings["removed_columns"] == [6]
    assert run(cleaned, as_is=True).summary["df"] == 75


def test_cleaning_that_the_values_do_not_show_is_refused_without_its_confounds():
    confounds = np.random.default_rng(1).normal(size=(80, 3))
    few = without(scan(shape=(2, 4, 4)), confounds).after("cleaned", "another tool")
    with pytest.raises(MedGPUError, match="give the confounds"):
        run(few)
    assert run(few, confounds=confounds).summary["df"] == 72


def test_the_model_knows_of_drift_that_was_removed():
    raw = scan(shape=(2, 3, 3))
    detrended = without(raw, np.vander(np.linspace(-1, 1, 80), 4)[:, :3])
    recorded = run(detrended.after("detrended", "fmri.preprocess", drift="cubic"), drift="none")
    np.testing.assert_allclose(recorded["t"].data, run(raw)["t"].data, atol=1e-3)
    assert run(without(scan(), np.vander(np.linspace(-1, 1, 80), 4)[:, :3])).settings["removed_columns"] == [0]


def test_a_high_pass_filter_leaves_z_standard():
    raw = scan(150, (6, 24, 24), rho=0.6)
    sections = signal.butter(5, 0.015, "highpass", fs=0.5, output="sos")
    passed = raw.with_data(200 + signal.sosfiltfilt(sections, raw.data, axis=0))
    assert run(passed, fwhm=0, as_is=True)["z"].data.std() > 1.2
    assert run(passed, fwhm=0)["z"].data.std() == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("tr", [0.5, 2, 3])
@pytest.mark.parametrize("ideal", [False, True])
def test_a_band_passed_run_is_refused_but_not_slow_noise(tr, ideal):
    raw = scan(200, (3, 6, 6), tr=tr)
    hertz = np.fft.rfftfreq(200, tr)[:, None, None, None]
    passed = np.fft.irfft(np.fft.rfft(raw.data, axis=0) * ((hertz > 0.01) & (hertz < 0.1)), axis=0)
    if not ideal:
        passed = signal.filtfilt(*signal.butter(2, (0.01, 0.1), "bandpass", fs=1 / tr), raw.data, axis=0)
    with pytest.raises(MedGPUError, match="lacks fast changes"):
        run(raw.with_data(np.rint(1000 + 20 * passed)))
    with pytest.raises(MedGPUError, match="was band-pass filtered"):
        run(raw.after("band-passed", "another tool"))
    assert not run(scan(200, (3, 6, 6), tr=tr, rho=0.9)).warnings


@pytest.mark.parametrize("tr", [0.5, 2])
def test_a_strong_response_is_not_taken_for_a_low_pass_filter(tr):
    noise = scan(round(240 / tr), (3, 6, 6), tr=tr)
    events = {"task": np.column_stack([np.sort(np.random.default_rng(0).uniform(0, 220, 40)), [2] * 40, [1] * 40])}
    options = {"fwhm": 0, "scaling": "none", "n_permutations": 20, "device": "cpu"}
    response = mg.fmri.subject_test(noise, events, **options).tables["design"]["task"].to_numpy()
    result = mg.fmri.subject_test(noise.with_data(noise.data + 200 * response[:, None, None, None]), events, **options)
    np.testing.assert_allclose(result["effect"].data, 200, rtol=0.02)


def test_dummy_scans_are_left_out_of_the_fit(real_device):
    bold = scan()
    bold.data[:2] += np.reshape([20, 15], (2, 1, 1, 1))
    result, expected = run(bold, device=real_device), run(bold, confounds=np.eye(80, 2))
    np.testing.assert_allclose(result["t"].data, expected["t"].data, atol=1e-3)
    assert "(0, 1; counted from 0)" in result.warnings[0] and not expected.warnings


def test_a_scan_that_is_given_twice_is_refused():
    first = scan()
    echo = first.with_data(first.data / 2 + scan(seed=1).data / 10, name="echo")
    with pytest.raises(MedGPUError, match="image and echo have much the same noise"):
        run([first, scan(seed=2), echo])
    assert not run([first, scan(seed=2)]).warnings


def test_the_null_distribution_holds_at_a_short_tr_with_breathing():
    rng, times = np.random.default_rng(0), 0.5 * np.arange(480)[:, None, None, None]
    slow = scan(480, (4, 20, 20), seed=1, tr=0.5, rho=np.exp(-0.5 / 6))
    values = 200 + rng.normal(size=slow.shape) + 0.5 * (slow.data - 200) / slow.data.std()
    values += np.sin(2 * np.pi * 0.3 * times + rng.uniform(0, 7, slow.grid_shape))
    results = [run(slow.with_data(values), fwhm=0, n_permutations=100, null_model=name) for name in ("adaptive", "ar4")]
    rates = [(result["p_uncorrected"].data <= 0.0501).mean() for result in results]
    assert rates[0] == pytest.approx(0.05, abs=0.015) and rates[1] > 0.08
