"""Noise maps, NODDI's diffusivities, and the tensor's components."""

import shutil
import subprocess

import nibabel
import numpy as np
import pytest
from dmri import microstructure_truth as brute
from dmri.truth import as_scan, bingham_signals, degrees_between, flat, frames, shells, tissue
from scipy import stats

import napari_medgpu as mg
from napari_medgpu.core.gradients import fsl_to_scanner

TABLE = shells((1000, 3000), 30)


def rician_means(signals, sigmas):
    """What a perfect denoiser leaves."""
    return stats.rice.mean(signals / sigmas[:, None]) * sigmas[:, None]


def test_a_noise_map_sets_each_voxels_floor(any_device):
    signals, truth = tissue(TABLE, 12)
    sigmas = np.linspace(0.04, 0.12, 12)
    scan = as_scan(rician_means(signals, sigmas))
    mask = np.arange(12).reshape(1, 1, 12) > 1
    options = {"gradients": TABLE, "mask": mask, "device": any_device}
    mapped = mg.dmri.fit(scan, "noddi", sigma=sigmas.reshape(1, 1, 12), **options)
    np.testing.assert_allclose(flat(mapped, "ndi")[2:], truth["ndi"][2:], atol=0.01)
    single = mg.dmri.fit(scan, "noddi", sigma=0.08, **options)
    assert np.abs(flat(single, "ndi") - truth["ndi"])[2:].max() > 0.05
    assert (mapped.settings["sigma"], single.settings["sigma"]) == ("a map", 0.08)


def test_a_noise_map_sets_the_floor_of_shell_means(any_device):
    table = brute.protocol([1000, 2000, 3000], 60)
    density, _ = brute.watson(np.full(6, 2), brute.even_axes(6))
    sigmas = np.linspace(0.04, 0.1, 6)
    scan = as_scan(rician_means(brute.smt(table, np.full(6, 0.5), np.full(6, 2e-3), density), sigmas))
    result = mg.dmri.fit(scan, "smt", gradients=table, sigma=sigmas.reshape(1, 1, 6), device=any_device)
    np.testing.assert_allclose(flat(result, "intra"), 0.5, atol=0.005)


def test_a_faulty_noise_map_is_refused_and_a_gap_is_filled():
    scan = as_scan(tissue(TABLE, 4, noise=0.001)[0] + 0.02)
    for sigma, message in (
        (np.ones((1, 2, 4)), "not on the grid"),
        (np.zeros((1, 1, 4)), "nowhere above 0"),
        (np.array([[[1, 1, -1, 1.0]]]), "negative"),
        (np.ones((2, 1, 1, 4)), "has 2 frames"),
        (0, "sigma must be"),
    ):
        with pytest.raises(mg.MedGPUError, match=message):
            mg.dmri.fit(scan, "noddi", gradients=TABLE, sigma=sigma)
    filled = mg.dmri.fit(scan, "noddi", gradients=TABLE, sigma=np.array([[[0.02, np.nan, 0, 0.02]]]))
    assert "no value in 2 voxels" in filled.warnings[0]
    np.testing.assert_array_equal(
        filled["ndi"].data, mg.dmri.fit(scan, "noddi", gradients=TABLE, sigma=0.02)["ndi"].data
    )


def test_noddis_diffusivities_can_be_set():
    axes = frames(3)
    ndi = np.array([0.3, 0.5, 0.7])
    signals = bingham_signals(TABLE, ndi, [0.2] * 3, [0.2] * 3, [0.2] * 3, axes[:, 0], axes[:, 1], 1.1e-3, 2.5e-3)
    options = {"gradients": TABLE, "noise": "gaussian", "device": "cpu"}
    result = mg.dmri.fit(
        as_scan(signals), "noddi", parallel_diffusivity=1.1e-3, isotropic_diffusivity=2.5e-3, **options
    )
    np.testing.assert_allclose(flat(result, "ndi"), ndi, atol=1e-3)
    np.testing.assert_allclose(flat(result, "fiso"), 0.2, atol=1e-3)
    assert result.settings["parallel_diffusivity"] == 1.1e-3
    with pytest.raises(mg.MedGPUError, match=r"parallel_diffusivity must be a number from 1e-05 to 0\.01"):
        mg.dmri.fit(as_scan(signals), "noddi", parallel_diffusivity=1.1, **options)


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("model", ["tensor", "kurtosis", "free-water"])
def test_the_components_are_in_each_tools_order_and_axes(any_device, model, sign):
    affine = np.eye(4)
    affine[:3, :3] = frames(1, seed=3)[0] * [2 * sign, 2, 3]
    in_scanner = np.array([[12, 2, -3], [2, 7, 1], [-3, 1, 5]]) * 1e-4
    table = shells((700, 1400))
    vectors = table.bvecs @ fsl_to_scanner(affine).T
    signal = np.exp(-table.bvals * np.einsum("mi,ij,mj->m", vectors, in_scanner, vectors))
    scan = mg.Volume(as_scan(signal[None]), affine, gradients=table)
    result = mg.dmri.fit(scan, model, keep=("tensor", "predicted"), device=any_device)
    in_table = fsl_to_scanner(affine).T @ in_scanner @ fsl_to_scanner(affine)
    np.testing.assert_allclose(result["tensor_fsl"].data.ravel(), in_table[np.triu_indices(3)], atol=1e-6)
    expected = in_scanner[[0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]]
    np.testing.assert_allclose(result["tensor_mrtrix"].data.ravel(), expected, atol=1e-6)
    np.testing.assert_allclose(result["predicted"].data.ravel(), signal, atol=1e-3)


def test_mrtrix_finds_our_maps_and_its_own_fit_in_the_saved_tensor(data, tmp_path):
    if not shutil.which("tensor2metric"):
        pytest.skip("MRtrix3 is not installed")
    scan, mask = (data(f"dmri/wholebrain/2axis{end}.nii.gz") for end in ("", "_mask"))
    result = mg.dmri.fit(scan, "tensor", mask=mask, keep="tensor", device="cpu")
    mg.save(result["tensor_mrtrix"], tmp_path / "ours.nii")
    table = [data(f"dmri/wholebrain/2axis.{end}") for end in ("bvec", "bval")]
    for command in (
        ["tensor2metric", "ours.nii", "-fa", "fa.nii", "-vector", "axis.nii", "-modulate", "none"],
        ["dwi2tensor", scan, "theirs.nii", "-fslgrad", *table, "-mask", mask],
    ):
        subprocess.run([*command, "-quiet", "-nthreads", "0"], cwd=tmp_path, check=True)
    fa, axis, theirs = (
        mg.load(tmp_path / f"{name}.nii").data_on_grid_of(result["fa"]) for name in ("fa", "axis", "theirs")
    )
    is_fibre = (result["fa"].data > 0.3) & (result["status"].data == 1)
    np.testing.assert_allclose(fa[is_fibre], result["fa"].data[is_fibre], atol=1e-5)
    assert np.quantile(degrees_between(axis[:, is_fibre].T, result["direction"].data[:, is_fibre].T), 0.99) < 0.01
    for ours, other in zip(result["tensor_mrtrix"].data[:, is_fibre], theirs[:, is_fibre], strict=True):
        assert np.median(np.abs(ours - other)) < 0.02 * other.std()


def test_fsls_components_give_its_fa_and_its_dyads(data):
    result = mg.dmri.fit(data("tracts/fsl/data.nii.gz"), "tensor", keep="tensor", device="cpu")
    fa, dyads = (nibabel.load(data(f"tracts/fsl/{name}.nii.gz")).get_fdata() for name in ("dti_FA", "bedpostX/dyads1"))
    is_fibre = (fa > 0.4) & (fa < 0.9) & dyads.any(axis=3)
    values, axes = np.linalg.eigh(
        result["tensor_fsl"].data.T[is_fibre][:, [0, 1, 2, 1, 3, 4, 2, 4, 5]].reshape(-1, 3, 3)
    )
    found = np.sqrt(1.5) * values.std(axis=1) / np.sqrt(np.mean(values**2, axis=1) + 1e-30)
    assert np.median(np.abs(found - fa[is_fibre])) < 0.02
    assert np.median(degrees_between(axes[:, :, 2], dyads[is_fibre])) < 5
