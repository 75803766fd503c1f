"""Denoising with its defaults, through saved files and the commands, from a known truth."""

import shutil

import nibabel
import numpy as np
import pytest
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.cli import main
from napari_medgpu.core.gradients import Gradients

AFFINE = np.diag([2.0, 2.0, 2.0, 1.0])


def medgpu(*words):
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, words), "--device", "cpu"])


def denoised(source, *options):
    destination = source.with_name(f"after_{source.name}")
    medgpu("denoise", source, destination, *options)
    return destination


def error(estimate, truth):
    return np.sqrt(np.mean((np.asarray(estimate) - truth) ** 2))


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def ball(shape=(14, 30, 32)):
    radius = np.sqrt(sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, n) for n in shape))))
    return np.clip((0.7 - radius) * 10, 0, 1)


def test_a_diffusion_scan_gives_one_result_however_it_is_stored(data, tmp_path):
    source = data("dmri/b6k/dwi.nii.gz")
    expected = mg.denoise.adaptive(source, device="cpu").data
    for layout in ("fsl", "bare"):
        (tmp_path / layout).mkdir()
        shutil.copyfile(source, tmp_path / layout / "data.nii.gz")
    for suffix in ("bval", "bvec"):
        shutil.copyfile(source.with_name(f"dwi.{suffix}"), tmp_path / "fsl" / f"{suffix}s")
    for layout, frames in (("fsl", "diffusion"), ("bare", "channels")):
        result = mg.load(denoised(tmp_path / layout / "data.nii.gz"))
        np.testing.assert_allclose(result.data, expected, atol=1e-3)
        assert result.known.frames == frames
    np.testing.assert_allclose(mg.denoise.adaptive(mg.load(source).data, device="cpu"), expected, atol=1e-3)


def test_the_anisotropy_of_a_scan_without_gradients_survives(tmp_path):
    vectors = normal((31, 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    bvals = np.where(np.arange(31), 1000.0, 0)
    signal = 100 * np.exp(-bvals * (0.4e-3 + 1e-3 * vectors[:, 2] ** 2))
    clean = signal[:, None, None, None] * ball()
    mg.save(mg.Volume(np.abs(clean + 10 * normal(clean.shape, 1)), AFFINE, tr=4), tmp_path / "scan.nii")
    result = mg.load(denoised(tmp_path / "scan.nii"))
    scan = result.with_data(result.data, gradients=Gradients(bvals, vectors))
    fa = mg.dmri.fit(scan, "tensor", mask=ball() == 1, device="cpu")["fa"].data[ball() == 1]
    assert fa.mean() == pytest.approx(1 / np.sqrt(1.4**2 + 2 * 0.4**2), abs=0.03)


def test_the_low_dose_phases_of_a_heartbeat_are_cleaned_as_well_as_any(data, tmp_path):
    clean = mg.load(data("denoise/heart_clean.nii.gz")).data[:, 12:28]
    clean = clean / clean.max()
    low_dose = np.isin(np.arange(16), range(5))
    noise = np.where(low_dose, 0.1, 0.025)[:, None, None, None] * normal(clean.shape)
    mg.save(mg.Volume(clean + noise, AFFINE), tmp_path / "heart.nii")
    result = mg.load(denoised(tmp_path / "heart.nii")).data
    assert error(result[low_dose], clean[low_dose]) < 0.021
    assert error(result[~low_dose], clean[~low_dose]) < 0.011


def test_ct_is_recognised_after_another_tool_has_stripped_its_header(data, tmp_path):
    values = mg.load(data("files/dicom/single/CT_small.dcm")).data
    nibabel.Nifti1Image(values.T, np.diag([0.66, 0.66, 5, 1])).to_filename(tmp_path / "scan.nii")
    assert mg.load(denoised(tmp_path / "scan.nii")).data[..., 112:128, 82:98].std() < 5.3


def test_a_denoised_run_keeps_its_effect_and_its_error_rate(tmp_path):
    task = np.arange(40) % 4 < 2
    active = np.zeros((14, 30, 32), bool)
    active[:, :, :12] = True
    run = 1000 + 10 * normal((40, *active.shape)) + 10 * task[:, None, None, None] * active
    mg.save(mg.Volume(run, AFFINE, tr=2), tmp_path / "run.nii")
    result = mg.load(denoised(tmp_path / "run.nii")).data
    assert (result[task] - result[~task])[..., :8].mean() == pytest.approx(10, rel=0.05)
    null = result[..., 18:] - result[..., 18:].mean(axis=0)
    assert abs((null[1:] * null[:-1]).mean() / null.var()) < 0.08
    assert np.mean(stats.ttest_ind(null[:20], null[20:]).pvalue < 0.05) < 0.09


@pytest.mark.parametrize("options", [[], ["--noise", "rician"], ["--method", "monomial"]])
def test_denoising_twice_does_no_harm_and_is_recorded(tmp_path, options):
    clean = 15 + 60 * ball()
    noisy = np.hypot(clean + 10 * normal(clean.shape), 10 * normal(clean.shape, 1))
    mg.save(mg.Volume(noisy, AFFINE), tmp_path / "scan.nii")
    path = denoised(tmp_path / "scan.nii", *options)
    once = mg.load(path)
    twice = mg.load(denoised(path, *options))
    assert error(twice, clean) < 1.02 * error(once, clean)
    assert twice.data.mean() == pytest.approx(once.data.mean(), rel=1e-3)
    first, second = twice.known.steps("denoised")
    assert first.details["sigma"] == pytest.approx(10, rel=0.15)
    assert first.details["floor_removed"] == ("rician" in options)
    assert not second.details["floor_removed"]


@pytest.mark.parametrize("noise", ["auto", "rician"])
def test_a_smoothed_scan_loses_noise_and_claims_no_correction_that_it_lacks(tmp_path, noise):
    clean = mg.Volume(50 + 100 * ball((30, 40, 42)), AFFINE)
    truth = mg.filters.smooth(clean, 3, device="cpu").data
    smoothed = mg.filters.smooth(clean.with_data(clean.data + 20 * normal(clean.shape)), 3, device="cpu")
    mg.save(smoothed.after("smoothed", "another tool"), tmp_path / "scan.nii")
    result = mg.load(denoised(tmp_path / "scan.nii", "--noise", noise))
    assert error(result, truth) < 0.6 * error(smoothed, truth)
    assert not result.known.floor_removed
