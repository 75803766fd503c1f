"""From a known truth, through files and the commands' defaults, to diffusion maps."""

import json
import shutil

import nibabel
import numpy as np
import pytest
from dmri.truth import kappa_of, noddi_signals, shells, tensor_signals, unit_vectors

import napari_medgpu as mg
from napari_medgpu.cli import main

AFFINE = np.diag([-2.0, 2, 2, 1])
GRADIENTS = shells((1000, 2000, 3000), directions=20, references=6)
NDI = 0.4
TISSUE, WATER = np.s_[:, 9:15, 2:9], np.s_[:, 1:4]


def medgpu(*words):
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, words), "--device", "cpu"])


def as_fsl_has_it(folder, data, bvals=GRADIENTS.bvals, bvecs=GRADIENTS.bvecs):
    folder.mkdir()
    nibabel.Nifti1Image(data.T.astype(np.float32), AFFINE).to_filename(folder / "data.nii.gz")
    np.savetxt(folder / "bvals", bvals[None])
    np.savetxt(folder / "bvecs", bvecs.T)
    return folder / "data.nii.gz"


def magnitudes(clean, snr):
    real, imaginary = np.random.default_rng(0).normal(0, 1 / snr, (2, *clean.shape))
    return 1000 * np.hypot(clean + real, imaginary)


@pytest.fixture
def head(tmp_path):
    """Free water, two bundles and air, at an SNR of 15, and a mask of what is checked."""
    signals = noddi_signals(GRADIENTS, [NDI, 0.6, 0], kappa_of([0.25, 0.15, 1]), [0.1, 0.05, 1], unit_vectors(3))
    clean = np.zeros((len(GRADIENTS), 6, 24, 24))
    clean[:, :, :6] = 2 * signals[2, :, None, None, None]
    clean[:, :, 6:18, :12] = signals[0, :, None, None, None]
    clean[:, :, 6:18, 12:] = signals[1, :, None, None, None]
    mask = np.zeros(clean.shape[1:], np.uint8)
    mask[TISSUE] = mask[WATER] = 1
    mg.save(mg.Volume(mask, AFFINE), tmp_path / "mask.nii.gz")
    return as_fsl_has_it(tmp_path / "subject", magnitudes(clean, 15))


@pytest.mark.parametrize("route", ["raw", "denoised", "denoised as Rician", "denoised by another tool"])
def test_the_floor_is_removed_once(head, tmp_path, route):
    scan = head
    if route != "raw":
        scan = head.with_name("clean.nii.gz")
        medgpu("denoise", head, scan, *["--noise", "rician"] * (route == "denoised as Rician"))
    if route == "denoised by another tool":
        scan = as_fsl_has_it(tmp_path / "elsewhere", np.asarray(mg.load(scan).data))
    for options in ([], ["--noise", "rician"]):
        medgpu("fit", "noddi", scan, "--mask", tmp_path / "mask.nii.gz", "-o", tmp_path / "out", *options)
        ndi, fiso = (mg.load(tmp_path / f"out/{name}.nii.gz") for name in ("ndi", "fiso"))
        assert np.median(ndi.data[TISSUE]) == pytest.approx(NDI, abs=0.025)
        assert ndi.covered[TISSUE].all() and ndi.covered[WATER].mean() < 0.05 and fiso.covered[WATER].all()
        assert not fiso.covered[:, 18:].any()


@pytest.mark.parametrize(("kind", "options"), [("magnitude", []), ("magnitude", ["--noise", "gaussian"]), ("real", [])])
def test_denoised_tissue_without_air_or_water_gives_the_true_density(tmp_path, kind, options):
    gradients = shells((1000, 3000 if kind == "magnitude" else 2000), directions=40, references=6)
    signals = noddi_signals(gradients, [NDI] * 4, kappa_of([0.25] * 4), [0.1] * 4, unit_vectors(4))
    clean = np.broadcast_to(signals.T.repeat(10, axis=1)[:, None, None], (len(gradients), 20, 40, 40))
    data = magnitudes(clean, 10) if kind == "magnitude" else np.random.default_rng(0).normal(1000 * clean, 100)
    scan = as_fsl_has_it(tmp_path / "subject", data, gradients.bvals, gradients.bvecs)
    medgpu("denoise", scan, tmp_path / "clean.nii", *options)
    (step,) = mg.load(tmp_path / "clean.nii").known.history
    assert step.details["sigma"] == pytest.approx(100, rel=0.03)
    assert step.details["floor_removed"] == (not options)
    medgpu("fit", "noddi", tmp_path / "clean.nii", "-o", tmp_path / "out")
    assert np.median(mg.load(tmp_path / "out/ndi.nii.gz").data) == pytest.approx(NDI, abs=0.025)


def test_a_batch_finds_fsls_layout_and_takes_the_options(head, tmp_path):
    medgpu("batch", head, "-o", tmp_path / "out", "--mask", tmp_path / "mask.nii.gz", "--run", "fit noddi --drop 0,7-8")
    (found,) = (tmp_path / "out").rglob("*ndi.nii.gz")
    assert np.median(mg.load(found).data[TISSUE]) == pytest.approx(NDI, abs=0.025)
    assert any('"measurements": 63' in file.read_text() for file in (tmp_path / "out").rglob("*.json"))


def test_joined_series_with_b_in_the_lengths_and_a_high_shell_give_the_true_diffusivity(tmp_path, capsys):
    one = shells((500, 1000, 4000), directions=15, references=2)
    true = mg.dmri.Gradients(np.tile(one.bvals, 2), np.tile(one.bvecs, (2, 1)))
    clean = tensor_signals(true, np.tile([1.5e-3, 5e-4, 4e-4], (400, 1)))[0].T.reshape(-1, 4, 10, 10)
    data = magnitudes(clean, 30) * np.repeat([1, 1.2], len(one))[:, None, None, None]
    lengths = np.sqrt(true.bvals / 4000)[:, None]
    scan = as_fsl_has_it(tmp_path / "subject", data, 4000 * (true.bvals > 0), true.bvecs * lengths)
    medgpu("fit", "tensor", scan, "-o", tmp_path / "out")
    assert np.median(mg.load(tmp_path / "out/md.nii.gz").data) == pytest.approx(8e-4, rel=0.015)
    assert "shells: 0, 500, 1000\n" in capsys.readouterr().out
    recorded = json.loads((tmp_path / "out/result.json").read_text())["input"]["gradients"]["bvals"]
    np.testing.assert_allclose(recorded, true.bvals[true.bvals < 1500])

    shutil.rmtree(tmp_path / "out")
    medgpu("fit", "tensor", scan, "-o", tmp_path / "out", "--shells", "all", "--no-b-scaling", "--no-match-gains")
    assert np.median(mg.load(tmp_path / "out/md.nii.gz").data) < 4e-4
