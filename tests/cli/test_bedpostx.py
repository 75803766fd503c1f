"""`medgpu bedpostx`, read back as probtrackx would read it."""

import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
from dmri.truth import degrees_between, frames, shells, stick_signals

import napari_medgpu as mg

GRADIENTS, SHORT = shells(directions=30), "-b 200 -j 200 -s 10"
AXES, FRACTIONS = frames(12)[:, :2], np.tile([0.45, 0.25], (12, 1))
INSIDE = np.arange(24).reshape(4, 3, 2) % 2 == 0  # as nibabel has it


def save(values, name, sign=-1):
    """(voxels, ...) in the mask."""
    grid = np.zeros(INSIDE.shape + values.shape[1:], np.float32)
    grid[INSIDE] = values
    nibabel.save(nibabel.Nifti1Image(grid, np.diag([2.0 * sign, 2, 3, 1])), f"subject/{name}.nii.gz")


def make_folder(signals, gradients=GRADIENTS, sign=-1):
    Path("subject").mkdir()
    save(1000 * signals + np.random.default_rng(0).normal(0, 5, signals.shape), "data", sign)
    save(np.ones(12), "nodif_brain_mask", sign)
    np.savetxt("subject/bvals", gradients.bvals[None])
    np.savetxt("subject/bvecs", gradients.bvecs.T)


def load(name):
    image = nibabel.load(f"subject.bedpostX/{name}.nii.gz")
    assert np.array_equal(image.affine, nibabel.load("subject/data.nii.gz").affine)
    assert not image.get_fdata()[~INSIDE].any()
    return image.get_fdata()[INSIDE]


def vectors(prefix, n):
    theta, phi = load(f"{prefix}_th{n}samples"), load(f"{prefix}_ph{n}samples")
    return np.stack([np.sin(theta) * np.cos(phi), np.sin(theta) * np.sin(phi), np.cos(theta)], axis=-1)


@pytest.mark.parametrize("sign", [-1, 1])
def test_the_defaults_write_what_probtrackx_reads_in_the_frame_of_the_bvecs(medgpu, real_device, sign):
    make_folder(stick_signals(GRADIENTS, FRACTIONS, AXES, [1.2e-3] * 12, [7e-4] * 12), sign=sign)
    assert medgpu(f"bedpostx subject/ --device {real_device}").code == 0
    for n in (1, 2):
        samples = vectors("merged", n)
        assert samples.shape == (12, 50, 3) and degrees_between(samples, AXES[:, None, n - 1]).max() < 4
        values, axes = np.linalg.eigh(np.einsum("vsi,vsj->vij", samples, samples) / 50)
        for mean in (load(f"dyads{n}"), vectors("mean", n)):
            assert degrees_between(mean, axes[:, :, 2]).max() < 0.01
        np.testing.assert_allclose(load(f"dyads{n}_dispersion"), 1 - values[:, 2], atol=1e-6)
        np.testing.assert_allclose(load(f"merged_f{n}samples").mean(axis=1), load(f"mean_f{n}samples"), atol=1e-6)
        np.testing.assert_allclose(load(f"mean_f{n}samples"), FRACTIONS[:, n - 1], atol=0.03)
    assert load("mean_f3samples").max() < 0.05 and not load("dyads3_thr0.05").any()
    np.testing.assert_allclose(np.linalg.norm(load("dyads2_thr0.05_modf2"), axis=1), 0.25 / 0.45, atol=0.06)
    for name, truth in {"d": 1.2e-3, "d_std": 7e-4, "S0": 1000, "fsum": 0.7}.items():
        assert np.median(load(f"mean_{name}samples")) == pytest.approx(truth, rel=0.04)
    assert load("nodif_brain_mask").all() and np.array_equal(np.loadtxt("subject.bedpostX/xfms/eye.mat"), np.eye(4))
    assert not list(Path("subject.bedpostX").glob("*samples.json"))


def test_zeppelins_a_floor_gradient_deviations_and_rician_noise_recover_their_truth(medgpu, real_device):
    deviations = np.random.default_rng(0).uniform(-0.12, 0.12, (12, 3, 3))
    actual = np.einsum("vij,mj->vmi", np.eye(3) + deviations, GRADIENTS.bvecs) * np.sqrt(GRADIENTS.bvals)[:, None]
    b, along = (actual**2).sum(axis=2), np.einsum("vmi,vi->vm", actual, AXES[:, 0]) ** 2
    d, spread, ratio = 1e-3, 5e-4, 0.15
    ball = (1 + b * spread**2 / d) ** -((d / spread) ** 2)
    make_folder(0.05 + 0.25 * ball + 0.7 * np.exp(-3 * d * ((1 - ratio) * along + ratio * b) / (2 * ratio + 1)))
    save(deviations.reshape(12, 9, order="F"), "grad_dev")  # down the columns
    flags = "--nf=1 -model 3 -g --f0 --rician --cnonlinear -NJOBS 4"
    assert medgpu(f"bedpostx subject {flags} {SHORT} --device {real_device}").code == 0
    assert degrees_between(load("dyads1"), AXES[:, 0]).max() < 0.5 and load("merged_f1samples").shape == (12, 20)
    for name, truth, share in (
        ("f1", 0.7, 0.1),
        ("d", d, 0.05),
        ("R", ratio, 0.2),
        ("f0", 0.05, 0.3),
        ("tau", 0.04, 0.2),
    ):
        assert np.median(load(f"mean_{name}samples")) == pytest.approx(truth, rel=share), name


def test_model_3_has_the_posterior_of_fsls_priors_and_limits(medgpu):
    """In noise so strong that the data say next to nothing, the posterior is the prior."""
    make_folder(np.random.default_rng(1).normal(0, 1, (12, len(GRADIENTS))))
    assert medgpu("bedpostx subject -n 1 -model 3 --Rmean 0.1 --Rstd 0.04 -b 300 -j 3000 -s 10").code == 0
    assert np.median(load("mean_dsamples")) == pytest.approx(3 / 4000, rel=0.3)
    assert np.median(load("mean_Rsamples")) == pytest.approx(0.1015, abs=0.005)  # a Gaussian cut at -2 and 2.5 SDs
    settings = json.loads(Path("subject.bedpostX/settings.json").read_text())
    assert settings["bounds"] == {"d": [None, 0.005], "d_std": [None, 0.004], "ratio": pytest.approx([0.02, 0.2])}


@pytest.mark.parametrize("model", [1, 2])
def test_d_ends_at_fsls_limit(medgpu, model):
    gradients = shells((200, 400), directions=30)
    make_folder(stick_signals(gradients, FRACTIONS[:, :1], AXES[:, :1], [8e-3] * 12), gradients)
    assert medgpu(f"bedpostx subject -n 1 -model {model} {SHORT}").code == 0
    assert 0.0049 < load("mean_dsamples").min() <= load("mean_dsamples").max() <= 0.005


@pytest.mark.parametrize(("flag", "s0"), [("", 1000), ("--no-match-gains", 1200)])
def test_joined_series_are_brought_to_one_scale(medgpu, flag, s0):
    signals = stick_signals(GRADIENTS, FRACTIONS[:, :1], AXES[:, :1], [1.2e-3] * 12)
    twice = mg.dmri.Gradients(np.tile(GRADIENTS.bvals, 2), np.tile(GRADIENTS.bvecs, (2, 1)))
    make_folder(np.hstack([signals, 1.4 * signals]), twice)
    outcome = medgpu(f"bedpostx subject -n 1 -model 1 {SHORT} {flag}")
    assert ("different gains" in outcome.err) == (not flag)
    assert np.median(load("mean_S0samples")) == pytest.approx(s0, rel=0.03)


def test_b_values_in_the_lengths_give_the_true_diffusivity(medgpu):
    make_folder(stick_signals(GRADIENTS, FRACTIONS[:, :1], AXES[:, :1], [1.2e-3] * 12))
    np.savetxt("subject/bvals", 2500 * (GRADIENTS.bvals[None] > 0))
    np.savetxt("subject/bvecs", GRADIENTS.bvecs.T * np.sqrt(GRADIENTS.bvals / 2500))
    assert medgpu(f"bedpostx subject -n 1 -model 1 {SHORT}").code == 0
    assert np.median(load("mean_dsamples")) == pytest.approx(1.2e-3, rel=0.03)
    np.testing.assert_allclose(np.loadtxt("subject.bedpostX/bvals"), GRADIENTS.bvals, atol=0.01)


def test_more_ard_weight_gives_fewer_fibres(medgpu):
    make_folder(stick_signals(GRADIENTS, FRACTIONS * (1, 0), AXES, [1.2e-3] * 12))
    shares = []
    for flag in ("--noard", "-w 0.5", "-w 3"):
        assert medgpu(f"bedpostx subject -n 2 -model 1 {flag} {SHORT}").code == 0
        shares.append(np.median(load("mean_f2samples")))
        shutil.rmtree("subject.bedpostX")
    assert shares[0] > shares[1] > 100 * shares[2]


def test_a_real_single_shell_scan_runs_with_a_note_and_follows_the_tensor(medgpu, data):
    scan = mg.load(data("dmri/wholebrain/2axis.nii.gz"))
    tensor = mg.dmri.fit(scan, "tensor", mask=data("dmri/wholebrain/2axis_mask.nii.gz"))
    mask = np.zeros(scan.grid_shape, bool)
    mask.flat[np.flatnonzero(tensor["fa"].data > 0.6)[::40]] = True
    mg.save(mg.Volume(scan.data, scan.affine), "subject/data.nii")
    mg.save(mg.Volume(mask.astype(np.uint8), scan.affine), "subject/nodif_brain_mask.nii")
    for name in ("bval", "bvec"):
        shutil.copy(data(f"dmri/wholebrain/2axis.{name}"), f"subject/{name}s")
    outcome = medgpu(f"bedpostx subject {SHORT}")
    assert outcome.code == 0 and "poorly determined" in outcome.err
    assert "poorly determined" in Path("subject.bedpostX/settings.json").read_text()
    in_voxel_axes = mg.load("subject.bedpostX/dyads1.nii.gz").data[:, mask].T  # this affine's determinant is negative
    in_scanner = in_voxel_axes @ (scan.affine[:3, :3] / np.linalg.norm(scan.affine[:3, :3], axis=0)).T
    assert np.median(degrees_between(in_scanner, tensor["direction"].data[:, mask].T)) < 8


@pytest.mark.parametrize(
    ("spoil", "flags", "message"),
    [
        (lambda: shutil.rmtree("subject"), "", "subject is no folder"),
        (lambda: Path("subject/bvecs").unlink(), "", "has no file bvecs"),
        (lambda: Path("subject/nodif_brain_mask.nii.gz").unlink(), "", "no image subject/nodif_brain_mask"),
        (lambda: save(np.ones((12, 9)), "data"), "", "63 entries, but data has 9 volumes"),
        (lambda: mg.save(np.ones((2, 2, 2)), "subject.bedpostX/merged_f3samples.nii"), "", "an earlier run"),
        (lambda: mg.save(np.ones((2, 2, 2)), "subject.bedpostX/nodif_brain_mask.nii.gz"), "", "would be overwritten"),
        (lambda: None, "-g", "no image subject/grad_dev"),
        (lambda: save(np.ones((12, 3)), "grad_dev"), "-g", "must have the 9"),
        (lambda: save(np.full((12, 9), 4), "grad_dev"), "-g", "in percent"),
        (lambda: None, "--noard --allard", "contradict"),
        (lambda: None, "-model 3 --Rmean 0", "--Rmean is 0"),
        (lambda: None, "--ardf0", "needs --f0"),
        (lambda: None, "-j 30", "under two samples"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(medgpu, spoil, flags, message):
    make_folder(stick_signals(GRADIENTS, FRACTIONS, AXES, [1.2e-3] * 12))
    spoil()
    before = sorted(Path().rglob("*"))
    outcome = medgpu(f"bedpostx subject {flags}")
    assert outcome.code == 2 and message in outcome.err and sorted(Path().rglob("*")) == before
