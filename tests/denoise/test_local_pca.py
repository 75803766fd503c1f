"""Diffusion scans: local PCA and the noise map, against a simulated brain."""

import runpy
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import app
from typer.testing import CliRunner

import napari_medgpu as mg
from napari_medgpu.denoise.operator import adaptive_result

simulated = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "simulated_dwi.py")))
SIGMA = 60.0


@pytest.fixture(scope="module")
def brain():
    return simulated.Brain((7, 46, 40), 4.0)


@pytest.fixture(scope="module")
def clean(brain):
    return brain.scan(simulated.protocol({0: 3, 1000: 15, 2500: 22}))


@pytest.fixture(scope="module")
def noisy(clean):
    return simulated.with_noise(clean, SIGMA)


def denoised(scan, device="cpu", **options):
    return mg.denoise.adaptive(scan, device=device, **options)


def test_the_noise_and_its_floor_are_removed_and_recorded(device, brain, clean, noisy):
    found = denoised(noisy, device)
    errors = (found.data - clean.data)[:, brain.mask]
    assert errors.std() < 0.5 * SIGMA
    weak = clean.gradients.bvals > 2000
    assert abs(errors[weak].mean()) < 0.2 * (noisy.data - clean.data)[weak][:, brain.mask].mean()
    assert found.known.floor_removed
    assert found.history[-1].details["sigma"] == pytest.approx(SIGMA, rel=0.05)


@pytest.mark.skipif(not shutil.which("dwidenoise"), reason="needs MRtrix3")
def test_gains_on_dwidenoise_and_biases_the_diffusivity_less(brain, clean, noisy, tmp_path):
    mg.save(noisy, tmp_path / "in.nii")
    subprocess.run(["dwidenoise", "in.nii", "out.nii", "-quiet"], cwd=tmp_path, check=True)
    both = denoised(noisy), noisy.with_data(mg.load(tmp_path / "out.nii").data_on_grid_of(noisy))
    ours, theirs = (np.sqrt(np.mean((own.data - clean.data)[:, brain.mask] ** 2)) for own in both)
    assert 20 * np.log10(theirs / ours) > 1.5
    truth, ours, theirs = (
        mg.dmri.fit(own, "tensor", device="cpu")["md"].data[brain.white > 0.8] for own in (clean, *both)
    )
    assert abs(np.mean(ours - truth)) < abs(np.mean(theirs - truth))


def test_the_noise_map_follows_a_planted_one(device, brain, clean):
    _, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in clean.grid_shape))
    planted = SIGMA * (0.7 + 0.6 * np.exp(-2 * (x**2 + y**2)))
    found = mg.denoise.noise_map(simulated.with_noise(clean, planted), device=device)
    assert np.quantile(abs(found.data / planted - 1)[brain.mask], 0.99) < 0.1


def test_the_command_writes_the_noise_map(noisy, tmp_path):
    mg.save(noisy, tmp_path / "dwi.nii")
    done = CliRunner().invoke(app, ["noise-map", str(tmp_path / "dwi.nii"), str(tmp_path / "noise.nii")])
    assert done.exit_code == 0, done.output
    found = mg.load(tmp_path / "noise.nii")
    assert found.shape == noisy.grid_shape
    assert np.median(found.data) == pytest.approx(SIGMA, rel=0.1)


def test_a_floor_is_removed_only_where_it_is_rician(brain, clean, noisy):
    noise = np.random.default_rng(0).normal(0, SIGMA, (8, *clean.shape)).astype(np.float32)
    real = clean.data + noise[0]
    coils = np.sqrt(real**2 + (noise[1:] ** 2).sum(axis=0))
    for scan, options, has_no_floor in (real, {}, True), (coils, {}, False), (noisy.data, {"noise": "gaussian"}, False):
        found = denoised(clean.with_data(scan), **options)
        assert found.known.floor_removed == has_no_floor
        assert np.mean((found.data - scan)[:, brain.mask]) == pytest.approx(0, abs=0.02 * SIGMA)


def test_parts_and_tiles_have_the_values_of_the_whole(noisy, monkeypatch):
    whole = adaptive_result(noisy, device="cpu")
    part = np.s_[:, 2:3, 11:20, 17:40]
    found = adaptive_result(noisy, part=part, estimate=whole.estimate, device="cpu")["denoised"]
    np.testing.assert_allclose(found.data, whole["denoised"].data[part], atol=0.5)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "25MB")
    tiled = adaptive_result(noisy, estimate=whole.estimate, device="cpu")["denoised"]
    np.testing.assert_allclose(tiled.data, whole["denoised"].data, atol=0.5)


def test_what_is_missing_masked_or_blank_stays_and_spoils_nothing(brain, clean, noisy):
    values = noisy.data * brain.mask
    values[5, 3, 20, 20] = np.nan
    values[8] = 0
    values[9] = values[10]
    mask = np.ones(clean.grid_shape, bool)
    mask[:, :10] = False
    found = denoised(noisy.with_data(values), mask=mask).data
    np.testing.assert_array_equal(found[:, ~mask | ~brain.mask], values[:, ~mask | ~brain.mask])
    np.testing.assert_array_equal(found[8], 0)
    assert np.isnan(found).sum() == 1
    assert np.nanstd((found - clean.data)[11:, mask & brain.mask]) < 0.55 * SIGMA


def test_a_lesion_of_one_voxel_and_a_dropped_slice_survive(clean):
    values = clean.data.copy()
    values[:, 3, 14, 12] = 900 * np.exp(-clean.gradients.bvals * 0.3e-3)
    values[4, 5] *= 0.5
    found = denoised(simulated.with_noise(clean.with_data(values), 25)).data
    assert found[:, 3, 14, 12].mean() == pytest.approx(values[:, 3, 14, 12].mean(), rel=0.03)
    assert found[4, 5, 12:34, 10:30].mean() == pytest.approx(values[4, 5, 12:34, 10:30].mean(), rel=0.1)


@settings(max_examples=6)
@given(scale=st.sampled_from([1e-6, 1.0, 1e6]), shape=st.sampled_from([(1, 25, 27), (9, 8, 11), (23, 24, 1)]))
def test_any_scale_and_shape_gives_its_own_noise(scale, shape):
    values = scale * np.random.default_rng(0).normal(100, 2, (12, *shape))
    assert mg.denoise.noise_map(values, device="cpu").data.mean() == pytest.approx(2 * scale, rel=0.05)
    assert denoised(values, method="pca", fourth_axis="channels").std() < 0.5 * scale


def test_a_scan_without_noise_is_kept(clean):
    np.testing.assert_allclose(denoised(clean).data, clean.data, atol=5)


def test_options_that_local_pca_lacks_choose_the_other_method_or_are_refused(noisy):
    small = noisy.with_data(noisy.data[:, 3:5, 10:30, 10:30])
    assert adaptive_result(small, device="cpu").settings["method"] == "pca"
    assert adaptive_result(small, per_frame=True, refine=False, device="cpu").settings["method"] == "multiscale"
    with pytest.raises(mg.MedGPUError, match="does not take per_frame"):
        denoised(small, method="pca", per_frame=True)
    with pytest.raises(mg.MedGPUError, match="fewer than 10 volumes"):
        mg.denoise.noise_map(noisy.data[:7])
