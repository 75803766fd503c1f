"""Slice timing, detrending, the steps together, and bad input. Motion is in test_motion.py."""

import doctest

import dask.array
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.core.volume import Header
from napari_medgpu.fmri.preprocessing import operator, preprocess

AFFINE = np.diag([3.0, 3.0, 4.0, 1.0])


def waves(slice_times, tr, frames=150):
    """Two waves, at 0.1 and 0.7 of the Nyquist frequency, as (time, slices, 2, 3)."""
    phase = np.pi * (np.arange(frames)[:, None] + np.divide(slice_times, tr))
    return np.tile((1000 + 10 * np.sin(0.1 * phase) + 10 * np.cos(0.7 * phase))[..., None, None], (2, 3))


def small_run(frames=12, shape=(12, 24, 20)):
    random = np.random.default_rng(0)
    radius = sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape)))
    head = ndimage.gaussian_filter((radius < 0.5) * random.uniform(500, 1500, shape), 0.8)
    data = np.stack([ndimage.shift(head, random.uniform(-0.4, 0.4, 3)) for _ in range(frames)])
    data = (data + random.normal(0, 5, data.shape)).astype(np.float32)
    return mg.Volume(data, AFFINE, tr=2, slice_times=np.arange(shape[0]) * 7 % shape[0] * 2 / shape[0])


@given(fractions=st.lists(st.floats(0, 0.99), min_size=1, max_size=5), tr=st.floats(0.3, 5), axis=st.integers(0, 2))
def test_every_slice_is_shifted_to_the_start_time(real_device, fractions, tr, axis):
    times = tr * np.array(fractions)
    data, header = np.moveaxis(waves(times, tr), 1, 3 - axis), Header().with_slice_axis(axis)
    run = mg.Volume(data, AFFINE, tr=tr, slice_times=times, header=header)
    bold = preprocess(run, steps=["slice-timing"], device=real_device)["bold"]
    assert bold.slice_times is None and bold.start_time == pytest.approx((times.min() + times.max()) / 2, abs=1e-6)
    error = np.moveaxis(bold.data, 3 - axis, 1) - waves([bold.start_time], tr)
    assert np.abs(error[16:-16]).max() < 0.03


@pytest.mark.parametrize(
    ("order", "multiband", "turns"),
    [
        ("ascending", 1, [0, 1, 2, 3]),
        ("descending", 1, [3, 2, 1, 0]),
        ("interleaved", 1, [0, 3, 1, 4, 2]),
        ("interleaved-descending", 1, [3, 1, 2, 0]),
        ("interleaved-from-second", 1, [2, 0, 3, 1, 4]),
        ("interleaved-siemens", 1, [2, 0, 3, 1]),
        ("interleaved-siemens", 1, [0, 3, 1, 4, 2]),
        ("interleaved", 3, [0, 2, 1, 0, 2, 1, 0, 2, 1]),
        ("descending", 2, [2, 1, 0, 2, 1, 0]),
    ],
)
def test_a_named_order_gives_each_slice_its_turn(order, multiband, turns):
    run = waves(2 * np.array(turns) / (max(turns) + 1), 2)
    bold = preprocess(run, tr=2, steps="slice-timing", slice_order=order, multiband=multiband, device="cpu")["bold"]
    assert np.abs(bold.data - waves([bold.start_time], 2))[16:-16].max() < 0.03


def test_the_end_of_a_run_does_not_leak_into_its_start_and_constants_stay_exact():
    data = np.full((40, 2, 1, 2), 1234.567, np.float32)
    data[-1, :, :, 0] = 9000
    found = preprocess(data, tr=2, steps=["slice-timing"], slice_order="ascending", device="cpu")["bold"].data
    assert (found[:20] == data[:20]).all() and (found[..., 1] == data[..., 1]).all()


def test_slice_timing_is_skipped_with_a_word_if_unknown_or_done():
    unknown = preprocess(waves([0, 1], 2), steps=["slice-timing"], device="cpu")
    assert "skipped" in unknown.warnings[0] and unknown.settings["steps"] == [] and unknown["bold"].start_time is None
    once = preprocess(unknown["bold"], tr=2, steps=["slice-timing"], slice_order="ascending", device="cpu")["bold"]
    twice = preprocess(once, steps=["slice-timing"], slice_order="ascending", device="cpu")
    assert "already" in twice.warnings[0] and twice["bold"].start_time == 0.5
    np.testing.assert_array_equal(twice["bold"].data, once.data)


def test_detrending_leaves_the_mean_and_the_residuals_of_a_cubic_fit(real_device):
    time = np.arange(50.0)
    data = np.random.default_rng(0).normal(1e4, 10, (50, 24)) + (time**3 / 100 - 9 * time)[:, None]
    expected = data - np.vander(time, 4) @ np.polyfit(time, data, 3) + data.mean(axis=0)
    found = preprocess(data.reshape(50, 2, 3, 4), steps=["detrend"], device=real_device)["bold"].data
    np.testing.assert_allclose(found.reshape(50, 24), expected, atol=3e-3)


@pytest.mark.parametrize("masked", [False, True])
def test_smoothing_is_that_of_the_filter(real_device, masked):
    run = small_run(2)
    mask = run.data[0] > 300 if masked else None
    result = preprocess(run, steps=["smooth"], fwhm=7, mask=mask, device=real_device)
    np.testing.assert_allclose(result["bold"].data, mg.filters.smooth(run, 7, mask=mask, device="cpu").data, atol=1e-3)
    assert not result.tables and (mask is None or (result["mask"].data == mask).all())


def test_neither_the_device_nor_the_budget_nor_the_kind_of_array_changes_the_result(device, monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "1")
    run = small_run(6)
    before, expected = run.data.copy(), preprocess(run, device="cpu")
    assert expected.settings["steps"] == list(operator.STEPS) and not expected.warnings
    for limit, data in (("", run.data), ("2MB", dask.array.from_array(run.data, chunks=(1, -1, -1, -1)))):
        monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", limit)
        found = preprocess(run.with_data(data), device=device)
        np.testing.assert_allclose(found["bold"].data, expected["bold"].data, atol=0.05)
        np.testing.assert_allclose(found.tables["motion"], expected.tables["motion"], atol=1e-3)
        np.testing.assert_array_equal(found["mask"].data, expected["mask"].data)
    np.testing.assert_array_equal(run.data, before)


def test_a_cupy_run_stays_on_its_gpu(gpu):
    import cupy

    run = small_run()
    found = preprocess(run.with_data(cupy.asarray(run.data)), device=gpu)["bold"].data
    np.testing.assert_allclose(found.get(), preprocess(run, device="cpu")["bold"].data, atol=0.05)


def test_missing_values_are_counted_and_spoil_nothing(real_device):
    run = small_run()
    data = run.data.copy()
    data[:, :, :2], data[3, 6, 12, 10] = np.nan, np.inf
    found, expected = (preprocess(scan, device=real_device) for scan in (run.with_data(data), run))
    assert f"{12 * 12 * 2 * 20 + 1:,} values" in found.warnings[0] and np.isfinite(found["bold"].data).all()
    inside = expected["mask"].data > 0
    np.testing.assert_allclose(found["bold"].data[:, inside], expected["bold"].data[:, inside], rtol=0.01)


def test_progress_reaches_its_total_and_can_cancel():
    calls = []
    preprocess(small_run(), device="cpu", progress=lambda done, total: calls.append((done, total)))
    assert calls == sorted(calls) and calls[0][0] == 0 and calls[-2][0] == calls[-2][1]

    def cancel(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        preprocess(small_run(), device="cpu", progress=cancel)


def test_what_is_given_wins_over_the_file_with_a_warning():
    result = preprocess(small_run(), tr=3, slice_order="ascending", steps=["slice-timing"], device="cpu")
    assert result["bold"].tr == 3 and "itself says 2 s" in result.warnings[0] and "differ" in result.warnings[1]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"slice_times": [0, 0]}, {}, "12 slices along k, but 2 slice times"),
        ({"slice_times": np.arange(12) * 160}, {}, "reach 1760 s, but its TR is 2 s. Are they in ms"),
        ({"slice_times": np.arange(12) / 4}, {}, "Is the TR right"),
        ({"slice_times": [np.nan] * 12}, {}, "must be seconds"),
        ({"tr": None}, {}, "TR of image is unknown"),
        ({}, {"tr": 2000}, "Is it in ms"),
        ({}, {"tr": 0}, "tr must be a number above 0"),
        ({}, {"steps": ["motion", "despike"]}, "'detrend', not 'despike'"),
        ({}, {"steps": 3}, "not 3"),
        ({}, {"slice_order": "random"}, "slice_order must be one of"),
        ({}, {"slice_order": "ascending", "multiband": 5}, "12 slices cannot be acquired 5 at a time"),
        ({}, {"multiband": 2}, "goes with a named slice order"),
        ({}, {"reference": 12}, "from 0 to 11"),
        ({}, {"fwhm": -1}, "fwhm must be"),
        ({}, {"mask": np.ones((3, 3, 3))}, "not on the grid"),
        ({"data": np.ones((12, 24, 20))}, {}, "needs a 4D image"),
        ({"data": np.ones((4, 12, 24, 20))}, {}, "has 4 frames, but removing a cubic trend needs 5"),
        ({"data": np.ones((6, 12, 4, 4))}, {}, "4x4x12 voxels, but motion correction needs 16"),
        ({"data": np.ones((6, 12, 24, 20))}, {}, "Volume 3 of image is blank"),
        ({"data": np.full((6, 12, 24, 20), np.nan)}, {}, "Every voxel"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, options, message):
    run = small_run()
    with pytest.raises(mg.MedGPUError, match=message):
        preprocess(run.with_data(**({"data": run.data} | changes)), device="cpu", **options)


def test_the_example_runs():
    outcome = doctest.testmod(operator)
    assert outcome.attempted and not outcome.failed


def test_a_later_run_is_aligned_with_the_first(real_device):
    first = small_run(3)
    later = first.with_data(np.roll(first.data, 2, axis=-1))
    mirror = np.array([[-1, 0, 0, 19], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    stored = mg.Volume(first.data[..., ::-1], AFFINE @ mirror, name="first")
    own = preprocess(first, steps=["motion"], device=real_device)
    moved = preprocess(later, steps=["motion"], reference=stored, device=real_device)
    np.testing.assert_allclose(moved.tables["motion"]["trans_x"], own.tables["motion"]["trans_x"] + 6, atol=0.1)
    assert np.abs(moved["bold"].data - own["bold"].data)[:, own["mask"].data > 0].mean() < 5
    assert moved.settings["reference"] == "first"


def test_a_reference_that_shows_something_else_is_refused():
    run = small_run(3)
    with pytest.raises(mg.MedGPUError, match="No volume could be aligned"):
        preprocess(run, steps=["motion"], reference=np.random.default_rng(0).normal(size=run.grid_shape), device="cpu")
    with pytest.raises(mg.MedGPUError, match="not on the grid"):
        preprocess(run, steps=["motion"], reference=np.ones((4, 4, 4)), device="cpu")


def test_the_steps_are_recorded_and_by_default_not_repeated():
    once = preprocess(small_run(), device="cpu")
    actions = ["slice-time-corrected", "motion-corrected", "smoothed", "detrended"]
    assert [step.action for step in once["bold"].history] == actions and once["bold"].known.smoothed_mm == 6
    np.testing.assert_array_equal(once.mask.data, once["mask"].data)
    twice = preprocess(once["bold"], device="cpu")
    assert twice.settings["steps"] == [] and twice["bold"].history == once["bold"].history
    assert "already" in twice.warnings[0]
    np.testing.assert_array_equal(twice["bold"].data, once["bold"].data)
    named = preprocess(once["bold"], steps=["motion", "smooth"], fwhm=6, device="cpu")
    assert "motion" in named.tables and named["bold"].known.smoothed_mm == pytest.approx(72**0.5)


def test_only_the_missing_smoothing_is_added():
    run = small_run(2)
    topped_up = preprocess(mg.filters.smooth(run, 4, device="cpu"), steps=["smooth"], device="cpu")
    assert topped_up.settings["fwhm"] == pytest.approx((6**2 - 4**2) ** 0.5, abs=1e-3)
    unknown_width = preprocess(run.after("smoothed", "another tool"), steps=["smooth"], device="cpu")
    np.testing.assert_array_equal(unknown_width["bold"].data, run.data)


def test_a_mouse_gets_the_result_of_a_human_at_its_own_scale():
    run = small_run(6)
    human = preprocess(run, device="cpu")
    mouse = preprocess(run.with_data(run.data, affine=np.diag([0.4, 0.4, 0.4 * 4 / 3, 1])), device="cpu")
    np.testing.assert_allclose(mouse["bold"].data, human["bold"].data, atol=0.5)
    np.testing.assert_array_equal(mouse["mask"].data, human["mask"].data)
    steps = [result.summary["mean_framewise_displacement_mm"] for result in (mouse, human)]
    assert steps[0] == pytest.approx(steps[1] * 0.4 / 3, rel=0.01)


def test_what_a_mask_cleared_is_not_covered_and_is_not_smoothed_in_later():
    run = mg.Volume(np.full((2, 4, 8, 8), 100.0), AFFINE)
    mask = np.indices(run.grid_shape)[2] < 4
    masked = preprocess(run, steps=["smooth"], fwhm=3, mask=mask, device="cpu")["bold"]
    np.testing.assert_array_equal(masked.covered, mask)
    again = preprocess(masked, steps=["smooth"], device="cpu")["bold"]
    np.testing.assert_allclose(again.data, run.data * mask, atol=1e-3)


@pytest.mark.parametrize("steps", [["motion"], ["slice-timing"], [], None])
@pytest.mark.parametrize("is_whole", [False, True])
def test_a_given_mask_reaches_the_subject_test_through_a_file(tmp_path, steps, is_whole):
    run = small_run(40)
    mask = (np.indices(run.grid_shape)[2] < 9) | is_whole  # not what the brightness would give
    result = preprocess(run, steps=steps, mask=mask, device="cpu")
    mg.save(result["bold"], tmp_path / "bold.nii")
    events = {"onset": [10, 50], "duration": [15, 15], "trial_type": ["task", "task"]}
    tested = mg.fmri.subject_test(tmp_path / "bold.nii", events, n_permutations=20, device="cpu")
    np.testing.assert_array_equal(tested["mask"].data, result["mask"].data)
    assert result["mask"].data[1:-1, 1:-1, 1:-1].sum() == mask[1:-1, 1:-1, 1:-1].sum()


@pytest.mark.parametrize("steps", [["motion"], ["smooth"]])
def test_a_second_preprocessing_gives_the_mask_of_the_first(steps):
    run = small_run()
    first = preprocess(run, steps=steps, mask=np.indices(run.grid_shape)[2] < 9, device="cpu")
    second = preprocess(first["bold"], steps=["detrend"], device="cpu")
    np.testing.assert_array_equal(second["mask"].data, first["mask"].data)
    np.testing.assert_array_equal(second["bold"].remembered_mask, first["mask"].data)


def test_a_mask_that_cleared_nothing_hides_nothing_from_later_steps():
    run = small_run()
    across = np.indices(run.grid_shape)[2]
    masked, plain = (preprocess(run, steps=["motion"], mask=mask, device="cpu")["bold"] for mask in (across < 9, None))
    for later in (
        lambda bold: preprocess(bold, steps=["smooth"], mask=across < 15, device="cpu")["bold"],
        lambda bold: preprocess(bold, steps=["smooth"], device="cpu")["bold"],
        lambda bold: mg.filters.smooth(bold, 6, device="cpu"),
    ):
        np.testing.assert_array_equal(later(masked).data, later(plain).data)


def test_a_remembered_mask_moves_with_the_run_or_is_forgotten():
    run = small_run()
    first = preprocess(run, steps=[], mask=np.indices(run.grid_shape)[2] < 9, device="cpu")["bold"]
    beside = mg.Volume(run.data[0], AFFINE + np.outer([6, 0, 0, 0], [0, 0, 0, 1]))  # two voxels along x
    assert mg.filters.resample(first, beside, device="cpu").remembered_mask is None
    still = mg.register.align(first.with_data(first.data[0]), first.with_data(first.data[0]), device="cpu")
    carried = preprocess(first, steps=[], transform=still, like=beside, device="cpu")
    assert np.flatnonzero(carried["mask"].data[6, 12]).max() == 6
    np.testing.assert_array_equal(carried["bold"].remembered_mask, carried["mask"].data)


def test_a_run_without_its_mean_is_masked_by_the_voxels_that_vary():
    run = small_run()
    head = run.data[0] > 300
    centred = run.with_data((run.data - run.data.mean(axis=0)) * head)
    np.testing.assert_array_equal(preprocess(centred, steps=[], device="cpu")["mask"].data, head)


def test_the_edge_of_a_mask_does_not_hold_the_motion_back(real_device):
    shape = 16, 40, 40
    texture = 1000 + 1500 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 1.5)
    mask = sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape))) < 0.9
    data = np.stack([ndimage.shift(texture, (0, 0, shift), mode="nearest") * mask for shift in (0, 0.3, 0.6)])
    motion = preprocess(mg.Volume(data, AFFINE), steps=["motion"], reference=0, device=real_device).tables["motion"]
    np.testing.assert_allclose(motion["trans_x"], [0, 0.9, 1.8], atol=0.1)
