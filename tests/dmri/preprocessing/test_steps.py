"""The operator as a whole: its steps, what it hands to a fit, its command, and bad input."""

import json
from functools import partial

import numpy as np
import pytest
from scipy import ndimage
from support.commands import app
from typer.testing import CliRunner

import napari_medgpu as mg


@pytest.fixture(scope="module")
def noisy(simulated, moved):
    return simulated.with_noise(moved.still, 30)


def preprocess(scan, **options):
    return mg.dmri.preprocess(scan, device="cpu", **options)


def actions(scan):
    return [step.action for step in scan.history]


def test_from_the_command_to_a_fit_with_no_option(simulated, brain, tmp_path):
    gradients = simulated.protocol({0: 2, 1000: 12, 2500: 14})
    faults = simulated.random_faults(gradients, brain.mask, motion=2)
    scan = simulated.with_noise(simulated.with_faults(brain.scan(gradients, faults.poses), faults), 50)
    mg.save(scan, tmp_path / "raw.nii")
    (tmp_path / "raw.json").write_text(json.dumps({"PhaseEncodingDirection": "j-"}))
    done = CliRunner().invoke(app, ["dwi-preprocess", str(tmp_path / "raw.nii"), "-o", str(tmp_path / "out")])
    assert done.exit_code == 0, done.output
    names = {path.name for path in (tmp_path / "out").iterdir()}
    assert names >= {"dwi.nii.gz", "dwi.bval", "dwi.bvec", "mask.nii.gz", "noise.nii.gz", "motion.tsv", "slices.tsv"}

    corrected = mg.load(tmp_path / "out/dwi.nii.gz")
    assert actions(corrected) == ["denoised", "unrung", "motion-corrected", "slices-replaced", "bias-corrected"]
    assert corrected.known.floor_removed
    mask = mg.load(tmp_path / "out/mask.nii.gz").data > 0
    assert 2 * (mask & brain.mask).sum() / (mask.sum() + brain.mask.sum()) > 0.93
    white = ndimage.binary_erosion(brain.white > 0.8)
    for model, name, tolerance in ("tensor", "md", 0.03), ("kurtosis", "mk", 0.08):
        found, truth = (
            mg.dmri.fit(own, model, device="cpu")[name].data[white] for own in (corrected, brain.scan(gradients))
        )
        assert np.median(found) == pytest.approx(np.median(truth), rel=tolerance)
    maps = mg.dmri.fit(corrected, "tensor", device="cpu")
    np.testing.assert_array_equal(maps["fa"].covered, mask)
    assert not maps.warnings
    with pytest.raises(mg.MedGPUError, match="corrected already"):
        preprocess(corrected)


@pytest.mark.parametrize("steps", ["mask", "bias"])
@pytest.mark.parametrize("change", [ndimage.binary_erosion, ndimage.binary_dilation])
def test_both_kinds_of_fit_keep_to_a_mask_that_the_user_corrected(noisy, brain, tmp_path, steps, change):
    corrected = change(brain.mask, iterations=2)
    mg.save(preprocess(noisy, steps=[steps], mask=corrected), tmp_path)
    for fit in partial(mg.dmri.fit, model="tensor"), partial(mg.dmri.deconvolve, tissues=1):
        np.testing.assert_array_equal(fit(tmp_path / "dwi.nii.gz", device="cpu").mask, corrected)


def test_a_field_of_view_is_not_taken_for_a_mask(noisy, brain):
    seen = np.ones_like(brain.mask)
    seen[: len(seen) // 3] = False
    scans = noisy, noisy.knowing(covered=seen)
    whole, part = (mg.dmri.deconvolve(scan, tissues=1, device="cpu").mask.data > 0 for scan in scans)
    assert whole[~seen].any() and not whole[seen].all()
    np.testing.assert_array_equal(part, whole & seen)


def test_it_is_a_step_of_a_batch(noisy, brain, tmp_path):
    folder = tmp_path / "bids/sub-01/dwi"
    folder.mkdir(parents=True)
    mg.save(noisy, folder / "sub-01_dwi.nii")
    chain = "dwi-preprocess --steps denoise,bias, fit tensor"
    done = CliRunner().invoke(app, ["batch", str(tmp_path / "bids"), "-o", str(tmp_path / "out"), "--run", chain])
    assert done.exit_code == 0, done.output
    (found,) = (tmp_path / "out").rglob("*_md.nii.gz")
    md = mg.load(found)
    assert np.median(md.data[brain.white > 0.9]) == pytest.approx(0.8e-3, rel=0.1)
    assert md.covered.sum() == pytest.approx(brain.mask.sum(), rel=0.15)


def test_denoising_alone_is_the_denoisers_and_reports_the_snr(noisy, moved, brain):
    result = preprocess(noisy, steps=["denoise"], mask=moved.mask)
    np.testing.assert_allclose(result["dwi"].data, mg.denoise.adaptive(noisy, device="cpu").data, atol=0.01)
    assert np.median(result["noise"].data[brain.mask]) == pytest.approx(30, rel=0.1)
    means = moved.still.data[:, brain.mask].mean(axis=1)
    expected = [means[noisy.gradients.bvals == b].mean() / 30 for b in (0, 1000)]
    assert result.tables["shells"]["snr"].tolist() == pytest.approx(expected, rel=0.1)
    assert "motion" not in result.tables


def test_bias_alone_removes_the_shading_and_changes_no_ratio(noisy, moved, brain):
    shading = np.exp(0.3 * np.linspace(-1, 1, brain.mask.shape[1]))[:, None] * np.ones(brain.mask.shape)
    result = preprocess(noisy.with_data(noisy.data * shading), steps=["bias"], mask=moved.mask)
    assert np.log(result["bias"].data / shading)[brain.mask].std() < 0.3 * np.log(shading)[brain.mask].std()
    np.testing.assert_allclose(result["dwi"].data[5] / result["dwi"].data[0], noisy.data[5] / noisy.data[0], rtol=1e-4)


def test_distortion_alone_is_unwarps_and_may_follow_an_earlier_step(simulated, noisy, moved, tmp_path):
    z, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in noisy.grid_shape))
    shifts = np.exp(-(z**2 + y**2 + x**2) / 0.3)
    still = simulated.random_faults(noisy.gradients, moved.mask.data, motion=0, eddy=0, dropped=0)
    first = simulated.Faults(still.motion[:1], still.eddy[:1], still.dropped[:1])
    mg.save(simulated.with_faults(noisy, still, shifts), tmp_path / "ap.nii")
    (tmp_path / "ap.json").write_text(json.dumps({"PhaseEncodingDirection": "j", "TotalReadoutTime": 0.05}))
    reverse = mg.Volume(
        simulated.with_faults(mg.Volume(noisy.data[:1], noisy.affine), first, -shifts).data[0], noisy.affine
    )
    ours = preprocess(tmp_path / "ap.nii", steps=["unwarp"], reverse=reverse, mask=moved.mask)
    inside = moved.mask.data > 0
    assert np.std((0.05 * ours["field"].data - shifts)[inside]) < 0.1
    theirs = mg.register.unwarp(tmp_path / "ap.nii", fieldmap=ours["field"], device="cpu")["corrected"]
    assert np.std((ours["dwi"].data - theirs.data)[:, inside]) < 2

    mg.save(preprocess(tmp_path / "ap.nii", steps=["bias"], mask=moved.mask), tmp_path / "first")
    later = preprocess(tmp_path / "first/dwi.nii.gz", steps=["unwarp"], reverse=reverse, mask=moved.mask)
    assert (later.settings["phase_direction"], later.settings["readout_time"]) == ("j", 0.05)
    with pytest.raises(mg.MedGPUError, match="corrected already"):
        preprocess(later["dwi"], reverse=reverse, mask=moved.mask)


def test_only_the_mask_leaves_the_values_alone(noisy, brain):
    result = preprocess(noisy, steps=["mask"])
    np.testing.assert_array_equal(result["dwi"].data, noisy.data)
    assert (result["mask"].data.astype(bool) != brain.mask).sum() < 0.15 * brain.mask.sum()


def test_steps_that_were_done_are_skipped_and_those_that_come_too_late_are_refused(noisy, moved, tmp_path):
    mg.save(noisy, tmp_path / "data.nii")
    (tmp_path / "data.eddy_parameters").write_text("0")
    result = preprocess(tmp_path / "data.nii", mask=moved.mask)
    assert result.settings["steps"] == ["bias", "mask"]
    assert any("has had it already: motion" in text for text in result.warnings)
    with pytest.raises(mg.MedGPUError, match=r"step unring cannot be done .* as it was acquired"):
        preprocess(tmp_path / "data.nii", steps=["unring"])


def test_partial_fourier_is_named_under_unringing(noisy, moved, tmp_path):
    mg.save(noisy, tmp_path / "dwi.nii")
    (tmp_path / "dwi.json").write_text(json.dumps({"PartialFourier": 0.75}))
    for steps, count in (["unring"], 1), (["mask"], 0):
        warnings = preprocess(tmp_path / "dwi.nii", steps=steps, mask=moved.mask).warnings
        assert sum("PartialFourier of 0.75" in text for text in warnings) == count


def part_of(scan, chosen):
    gradients = mg.dmri.Gradients(scan.gradients.bvals[chosen], scan.gradients.bvecs[chosen])
    return mg.Volume(scan.data[chosen], scan.affine, gradients=gradients)


def test_bad_input_is_refused_with_its_cause(noisy):
    weighted = np.flatnonzero(noisy.gradients.bvals)
    reverse = mg.Volume(noisy.data[0], noisy.affine)
    lone = mg.dmri.Gradients([0] + [1000] * 11, noisy.gradients.bvecs[[0, *weighted[:5], *weighted[:6]]])
    cases = [
        (part_of(noisy, [0, *weighted[:6]]), {}, "too few directions"),
        (noisy.data[:12], {"gradients": lone}, "too few directions"),
        (part_of(noisy, weighted), {}, "no volume at b = 0"),
        (mg.Volume(noisy.data, noisy.affine), {}, "has no gradients"),
        (noisy, {"gradients": lone}, "12"),
        (reverse, {}, "needs a 4D image"),
        (noisy, {"reverse": reverse}, "PhaseEncodingDirection"),
        (noisy, {"reverse": reverse, "phase_direction": "j"}, "TotalReadoutTime"),
        (noisy, {"steps": ["unwarp"]}, "Give reverse or fieldmap"),
        (noisy, {"magnitude": reverse}, "belongs to a field map"),
        (noisy.with_data(noisy.data[:, 10:13]), {"steps": ["motion"]}, "too little of the head"),
        (noisy.with_data(0 * noisy.data), {}, "too little brain"),
        (noisy.with_data(np.nan * noisy.data), {}, "NaN"),
    ]
    for scan, options, cause in cases:
        with pytest.raises(mg.MedGPUError, match=cause):
            preprocess(scan, **options)


def test_a_thin_slab_gets_the_steps_that_it_allows_and_missing_values_are_filled(noisy):
    values = noisy.data[:, 12:15].copy()
    values[3, 1, 18, 9] = np.nan
    values[:, 1, 12, 12] = np.inf
    result = preprocess(noisy.with_data(values))
    assert result.settings["steps"] == ["denoise", "unring", "bias", "mask"]
    assert np.isfinite(result["dwi"].data).all()
    assert (result["mask"].data[1, 18, 9], result["mask"].data[1, 12, 12]) == (1, 0)
    assert any("motion was skipped" in text for text in result.warnings)


def test_progress_only_rises_and_may_cancel(noisy, moved):
    seen = []
    preprocess(noisy, steps=["denoise", "unring"], mask=moved.mask, progress=lambda *own: seen.append(own))
    assert seen == sorted(seen)
    assert len(set(seen)) > 5
    assert seen[-1][0] == seen[-1][1]

    def cancel(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        preprocess(noisy, steps=["motion"], progress=cancel)
