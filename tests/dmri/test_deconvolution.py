"""Deconvolution, against known fibres, a general solver, DIPY's basis and MRtrix3's results."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls
from scipy.spatial.transform import Rotation
from support import fibres

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.core import harmonics
from napari_medgpu.dmri.deconvolution.peaks import Peaks
from napari_medgpu.dmri.deconvolution.solvers import fibre_design

SHELLS = 1000, 3000
OBLIQUE = np.eye(4)
OBLIQUE[:3, :3] = 2 * Rotation.from_euler("xyz", (20, -35, 50), degrees=True).as_matrix()


def crossings(count, seed=0):
    """Two axes at 70 degrees in each voxel of a row."""
    turns = Rotation.random(count, rng=seed)
    return [turns.apply(axis).T[:, None, None] for axis in ((1, 0, 0), (np.cos(1.22), np.sin(1.22), 0))]


def tissues_scan(shells, **options):
    """Slabs of one fibre, crossing fibres, grey matter, CSF, and all three, with axes at random."""
    first, second = (axes.reshape(3, 5, 6, 8) for axes in crossings(240))
    slab = np.array([[1, 0.5, 0, 0, 0.5], [0, 0.5, 0, 0, 0], [0, 0, 1, 0, 0.3], [0, 0, 0, 1, 0.2]])[..., None, None]
    return fibres.scan([(first, slab[0]), (second, slab[1])], shells, grey=slab[2], fluid=slab[3], **options)


def test_the_basis_is_dipys_tournier07_and_its_polynomials_equal_it():
    shm = pytest.importorskip("dipy.reconst.shm", reason="DIPY is not installed")
    x, y, z = (points := harmonics.spiral(50, -1)).T
    theirs = shm.real_sh_tournier(12, np.arccos(z), np.arctan2(y, x), legacy=False)[0]
    np.testing.assert_allclose(harmonics.basis(points, 12), theirs, atol=1e-12)
    terms = np.column_stack([x**i * y**j * z ** (8 - i - j) for i in range(8, -1, -1) for j in range(8 - i, -1, -1)])
    np.testing.assert_allclose(terms @ harmonics.to_polynomial(6, 8).T, theirs[:, :28], atol=1e-5)


@pytest.mark.parametrize("affine", [OBLIQUE, OBLIQUE * (-1, 1, 1, 1)])
def test_the_peaks_of_a_crossing_are_its_fibres_in_scanner_axes(device, affine):
    first, second = crossings(5)
    dwi = fibres.scan([(first, 0.6), (second, 0.4)], (3000,), affine=affine)
    result = mg.dmri.deconvolve(dwi, responses=fibres.responses([3000])[0][1], device=device)
    assert fibres.degrees_between(result["direction"].data, first).max() < 1.5
    assert fibres.degrees_between(result["direction2"].data, second).max() < 2.5
    np.testing.assert_allclose(result["peak2"].data / result["peak1"].data, 0.4 / 0.6, atol=0.06)
    np.testing.assert_allclose(result["wm"].data, 1, atol=0.03)
    assert not result["peak3"].data.any()


def test_three_tissues_are_the_optimum_that_a_general_solver_finds(device):
    first, second = crossings(3)
    amounts = np.array([[0.5, 0, 0.9], [0.2, 0, 0], [0.2, 1, 0], [0.1, 0.3, 0]])[:, None, None]
    dwi = fibres.scan([(first, amounts[0]), (second, amounts[1])], SHELLS, grey=amounts[2], fluid=amounts[3], noise=20)
    wm, gm, csf = fibres.responses(SHELLS)
    result = mg.dmri.deconvolve(dwi, responses=[csf, wm, gm], device=device)
    bvals, vectors = fibres.protocol(SHELLS)
    shell = np.unique(bvals, return_inverse=True)[1]
    design = np.column_stack(
        [fibre_design(vectors + (bvals == 0)[:, None] * (0, 0, 1), wm[shell], 8), gm[shell], csf[shell]]
    )
    constraints = np.zeros((302, 47))
    constraints[:300, :45] = harmonics.basis(harmonics.axes(300), 8)
    constraints[300:, 45:] = np.eye(2)
    q, r = np.linalg.qr(design)
    cone = constraints @ np.linalg.inv(r)
    for voxel in range(3):
        free = q.T @ dwi.data[:, 0, 0, voxel]
        best = np.linalg.solve(r, free + cone.T @ nnls(cone.T, -free, maxiter=10_000)[0])  # by its dual
        np.testing.assert_allclose(result["fod"].data[:, 0, 0, voxel], best[:45], atol=1e-3)
        found = [result[name].data[0, 0, voxel] for name in ("gm", "csf")]
        np.testing.assert_allclose(found, best[45:] * np.sqrt(4 * np.pi), atol=1e-3)


@given(seed=st.integers(0, 2**32 - 1))
def test_the_first_peak_is_the_highest_amplitude(seed):
    first, second = crossings(8, seed)
    fods = fibres.fods([(first, 1), (second, np.random.default_rng(seed).uniform(0, 0.9))]).data[:, 0, 0]
    with compute.on("cpu") as backend:
        peak = Peaks(backend, 8)(fods)[0]
    np.testing.assert_allclose(peak[3], (harmonics.basis(harmonics.spiral(3000), 8) @ fods).max(axis=0), rtol=5e-3)
    np.testing.assert_allclose(peak[3], (harmonics.basis(peak[:3].T, 8).T * fods).sum(axis=0), rtol=1e-4)


def test_the_responses_and_amounts_of_three_tissues_are_found(real_device):
    dwi = tissues_scan(SHELLS, noise=5)
    result = mg.dmri.deconvolve(dwi, device=real_device)
    table = result.tables["responses"]
    for tissue, truth in zip(("wm", "gm", "csf"), fibres.responses(SHELLS), strict=True):
        found = table[table.tissue == tissue].iloc[:, 2 : 2 + truth.shape[1]]
        np.testing.assert_allclose(found, truth, atol=12)  # of 3,545 at b = 0
    amounts = np.array([result[tissue].data.mean(axis=(1, 2)) for tissue in ("wm", "gm", "csf")])
    np.testing.assert_allclose(amounts[:, [0, 2, 3]], np.eye(3), atol=0.1)
    np.testing.assert_allclose([amounts[:2, 4].sum(), amounts[2, 4]], [0.8, 0.2], atol=0.05)
    assert result["wm"].data[2:4].mean() < 0.03 and not result.warnings


def test_one_shell_has_one_tissue_and_the_other_handedness_the_same_fods():
    dwi = tissues_scan((2000,), noise=5)
    result = mg.dmri.deconvolve(dwi, device="cpu")
    assert "csf" not in result and "csf" in mg.dmri.deconvolve(dwi, tissues=2, device="cpu")
    np.testing.assert_allclose(result.tables["responses"].iloc[0, 2:].tolist(), fibres.responses([2000])[0][1], atol=12)
    other = mg.dmri.deconvolve(fibres.mirrored(dwi), device="cpu")
    np.testing.assert_allclose(other["fod"].data[..., ::-1], result["fod"].data, atol=2e-3)


def test_a_scan_of_fibres_alone_gets_one_tissue_and_says_so():
    dwi = fibres.scan([(crossings(40)[0], 1)], SHELLS, noise=5)
    result = mg.dmri.deconvolve(dwi, device="cpu")
    assert result.summary["shells"] == "3000" and "white matter alone" in result.warnings[0]
    with pytest.raises(mg.MedGPUError, match="No voxels of pure"):
        mg.dmri.deconvolve(dwi, tissues=3, device="cpu")


def test_responses_serve_again_from_a_folder_a_table_or_mrtrixs_files(tmp_path):
    dwi = tissues_scan(SHELLS, noise=5)
    first = mg.dmri.deconvolve(dwi, device="cpu")
    mg.save(first, tmp_path / "first")
    for tissue, rows in first.tables["responses"].groupby("tissue"):
        np.savetxt(
            tmp_path / f"{tissue}.txt", rows.iloc[:, 2 : 7 if tissue == "wm" else 3], header="Shells: 0,1000,3000"
        )
    files = [tmp_path / f"{tissue}.txt" for tissue in ("gm", "csf", "wm")]
    for responses in first, tmp_path / "first", tmp_path / "first" / "responses.tsv", files:
        again = mg.dmri.deconvolve(dwi, responses=responses, device="cpu")
        np.testing.assert_allclose(again["gm"].data, first["gm"].data, atol=1e-4)
    first.tables["responses"].iloc[:, ::-1].to_csv(tmp_path / "excel.csv", sep=";", decimal=",", index=False)
    again = mg.dmri.deconvolve(dwi, responses=tmp_path / "excel.csv", device="cpu")
    np.testing.assert_allclose(again.tables["responses"]["l2"], first.tables["responses"]["l2"])
    assert mg.dmri.deconvolve(dwi, responses=files[::2], device="cpu").summary["tissues"] == "wm, gm"
    assert mg.dmri.deconvolve(dwi, responses=files[1:], device="cpu").summary["tissues"] == "wm, csf"
    with pytest.raises(mg.MedGPUError, match="is for b = 0, 1000, 3000"):
        mg.dmri.deconvolve(tissues_scan((1000, 2000)), responses=files, device="cpu")
    assert (
        "about 10 times" in mg.dmri.deconvolve(dwi.with_data(10 * dwi.data), responses=files, device="cpu").warnings[0]
    )


def test_voxels_without_a_finite_signal_are_left_out(device):
    dwi = fibres.scan([(crossings(4)[0], np.array([1, 0, 1, 1]))])
    dwi.data[5, 0, 0, 2] = np.nan
    result = mg.dmri.deconvolve(dwi, responses=fibres.responses([2000])[0], device=device)
    assert (result["peak1"].data > 0).ravel().tolist() == result["fod"].covered.ravel().tolist() == [1, 0, 0, 1]
    assert all(np.isfinite(volume.data).all() for volume in result.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tissues": 3}, "3 tissues need as many b-values"),
        ({"drop": "10-41"}, "at least 12 directions"),
        ({"responses": [900, 400, 100]}, "more than one column"),
        ({"responses": np.array([[900, 400, 100]])}, "second column must be below 0"),
        ({"responses": np.array([[900, -400]] * 3)}, "has 3 rows"),
        ({"responses": [np.nan, -1]}, "no response"),
        ({"mask": np.zeros((5, 6, 8))}, "empty"),
        ({"mask": np.arange(5)[:, None, None] * np.ones((5, 6, 8)) == 2}, "shows no fibres"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.dmri.deconvolve(tissues_scan((2000,)), device="cpu", **options)


def test_flipped_gradients_are_refused(data):
    dwi = mg.load(data("dmri/wholebrain/ortho.nii.gz"))
    flipped = mg.dmri.Gradients(dwi.gradients.bvals, dwi.gradients.bvecs * (1, -1, 1))
    with pytest.raises(mg.MedGPUError, match="do not match its anatomy"):
        mg.dmri.deconvolve(dwi, gradients=flipped, device="cpu")


@pytest.mark.parametrize(
    ("responses", "reference"),
    [(["reference/crop_csd_response"], "crop_csd"), ([f"multishell_crop/{n}" for n in ("wm", "gm", "csf")], "crop_wm")],
)
def test_fods_and_peaks_agree_with_mrtrix3(data, real_device, responses, reference):
    files = [data(f"tracts/{name}.txt") for name in responses]
    result = mg.dmri.deconvolve(data("tracts/multishell_crop/dwi.nii.gz"), responses=files, device=real_device)
    theirs = mg.load(data(f"tracts/reference/{reference}.nii.gz")).data_on_grid_of(result["fod"]).reshape(45, -1)
    axes = harmonics.spiral(5000)
    amplitudes = [harmonics.basis(axes, 8) @ own for own in (result["fod"].data.reshape(45, -1), theirs)]
    is_fibre = amplitudes[1].max(axis=0) > 0.1
    assert (
        np.median([np.corrcoef(a, b)[0, 1] for a, b in zip(*(own.T[is_fibre] for own in amplitudes), strict=True)])
        > 0.99
    )
    angles = fibres.degrees_between(result["direction"].data.reshape(3, -1), axes[amplitudes[1].argmax(axis=0)].T)
    assert np.median(angles[is_fibre]) < 2
