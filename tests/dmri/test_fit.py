"""What `fit` does for every model: inputs, frames, batches, progress and bad input."""

import threading

import nibabel
import numpy as np
import pytest
from dmri.truth import as_scan, degrees_between, flat, shells, tensor_signals, tissue, unit_vectors
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.dmri import Gradients, fit
from napari_medgpu.dmri.solvers import tensor

GRADIENTS = shells(directions=12)
SCAN = (1000 * tissue(GRADIENTS, 24, noise=0.02)[0]).T.reshape(-1, 2, 3, 4).round().astype(np.float32)
SCAN.flags.writeable = False

each_model = pytest.mark.parametrize("model", ["tensor", "noddi"])


def assert_same(result, other):
    assert list(result) == list(other)
    for name in result:
        np.testing.assert_array_equal(result[name].data, other[name].data, err_msg=name)


@pytest.mark.parametrize(
    ("model", "scalars"),
    [
        ("tensor", ["fa", "md", "ad", "rd", "s0", "residual", "aic", "bic"]),
        ("noddi", ["ndi", "odi", "fiso", "neurite_fraction", "s0", "residual", "aic", "bic"]),
    ],
)
def test_maps_are_described_and_can_be_saved(device, tmp_path, model, scalars):
    mask = np.arange(24).reshape(2, 3, 4) % 3 > 0
    result = fit(SCAN, model, gradients=GRADIENTS, mask=mask, device=device)
    assert list(result) == [*scalars, "direction", *["sigma"] * (model == "noddi"), "status"]
    assert [name for name, item in result.maps.items() if item.primary] == scalars[:1]
    assert result.maps["direction"].weight == {"tensor": "fa", "noddi": "neurite_fraction"}[model]
    assert all(not result[name].data[..., ~mask].any() for name in result)
    assert result.summary["voxels"] == 16 and result["status"].data[mask].all()
    axes = result["direction"].data[:, mask]
    np.testing.assert_allclose(np.linalg.norm(axes, axis=0), 1, atol=1e-6)
    assert (axes.max(axis=0) > -axes.min(axis=0)).all()
    mg.save(result, tmp_path)
    np.testing.assert_array_equal(mg.load(tmp_path / "direction.nii.gz").data, result["direction"].data)


@pytest.mark.parametrize("form", ["int16", "float64", "strided", "dask", "nibabel", "file", "paths"])
def test_every_form_of_input_gives_the_same_maps(real_device, tmp_path, form):
    affine = np.diag([-2.0, 2, 2, 1])
    volume = mg.Volume(SCAN, affine, gradients=GRADIENTS)
    mg.save(volume, tmp_path / "dwi.nii")
    image, gradients = {
        "int16": lambda: (volume.with_data(SCAN.astype(">i2")), None),
        "float64": lambda: (volume.with_data(SCAN.astype(float)), None),
        "strided": lambda: (volume.with_data(np.asfortranarray(SCAN)), None),
        "dask": lambda: (volume.with_data(pytest.importorskip("dask.array").from_array(SCAN, chunks=2)), None),
        "nibabel": lambda: (nibabel.Nifti1Image(SCAN.T, affine), GRADIENTS),
        "file": lambda: (tmp_path / "dwi.nii", None),
        "paths": lambda: (mg.Volume(SCAN, affine), (tmp_path / "dwi.bval", str(tmp_path / "dwi.bvec"))),
    }[form]()
    options = {"shells": "all", "device": real_device}
    assert_same(fit(image, "tensor", gradients=gradients, **options), fit(volume, "tensor", **options))


@each_model
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_input_may_be_on_the_gpu(gpu, model, where):
    import cupy

    for mask in (None, SCAN[0] > 1000):
        options = {"gradients": GRADIENTS, "mask": mask, "device": where}
        assert_same(fit(cupy.asarray(SCAN), model, **options), fit(SCAN, model, **options))


@each_model
@pytest.mark.parametrize("scale", [1e-6, 1e3, 1e20])
def test_the_scale_of_intensities_changes_only_s0(any_device, model, scale):
    plain, scaled = (fit(SCAN * factor, model, gradients=GRADIENTS, device=any_device) for factor in (1, scale))
    primary = next(iter(plain))
    np.testing.assert_allclose(scaled[primary].data, plain[primary].data, atol=5e-3)
    np.testing.assert_allclose(scaled["s0"].data / scale, plain["s0"].data, rtol=5e-4)


@each_model
@pytest.mark.parametrize("mirrored", [False, True])
def test_directions_are_in_scanner_axes_for_either_handedness(any_device, model, mirrored):
    signals, in_scanner = tensor_signals(GRADIENTS, np.tile([1.7e-3, 3e-4, 3e-4], (6, 1)))
    rotation = Rotation.from_euler("xyz", [20, -35, 70], degrees=True).as_matrix()
    affine = np.eye(4)
    affine[:3, :3] = rotation * (-1 if mirrored else 1, 2, 3)
    # FSL's first axis is the one that makes the voxel axes left-handed, however the image is stored.
    gradients = Gradients(GRADIENTS.bvals, GRADIENTS.bvecs @ (rotation * (-1, 1, 1)))
    result = fit(mg.Volume(as_scan(signals), affine), model, gradients=gradients, device=any_device)
    assert degrees_between(flat(result, "direction"), in_scanner).max() < (0.01 if model == "tensor" else 3)


def test_one_head_scanned_at_two_angles_gives_the_same_axes(data):
    ortho, oblique = (mg.load(data(f"dmri/wholebrain/{name}.nii.gz")) for name in ("ortho", "2axis"))
    flip = np.diag([-1.0, 1, 1, 1])
    flip[0, 3] = oblique.shape[-1] - 1
    mirrored = mg.Volume(oblique.data[..., ::-1], oblique.affine @ flip, gradients=oblique.gradients)
    assert np.linalg.det(oblique.affine) < 0 < np.linalg.det(mirrored.affine)
    first = fit(ortho, "tensor", mask=data("dmri/wholebrain/ortho_mask.nii.gz"))
    second, third = (
        fit(scan, "tensor", mask=data("dmri/wholebrain/2axis_mask.nii.gz")) for scan in (oblique, mirrored)
    )
    np.testing.assert_allclose(third["direction"].data[..., ::-1], second["direction"].data, atol=1e-6)

    here = np.argwhere(first["fa"].data > 0.45)
    there = nibabel.affines.apply_affine(np.linalg.solve(oblique.affine, ortho.affine), here[:, ::-1])[:, ::-1]
    there = np.clip(there.round().astype(int), 0, np.array(oblique.grid_shape) - 1)
    both = second["fa"].data[*there.T] > 0.45
    angles = degrees_between(first["direction"].data[:, *here.T].T, second["direction"].data[:, *there.T].T)
    assert both.sum() > 2000 and np.median(angles[both]) < 8


@each_model
def test_results_do_not_depend_on_the_batch_size(any_device, monkeypatch, model):
    monkeypatch.setenv("MEDGPU_THREADS", "2")
    options = {"gradients": GRADIENTS, "shells": "all", "device": any_device}
    whole, reports = fit(SCAN, model, **options), []
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "11kB")
    assert_same(fit(SCAN, model, **options, progress=lambda *r: reports.append(r)), whole)
    assert len(set(reports)) > 4 and reports == sorted(reports) and reports[-1] == (24, 24)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "1kB")
    with pytest.raises(mg.MedGPUError, match=r"Too little.*MEDGPU_MEMORY_LIMIT"):
        fit(SCAN, model, gradients=GRADIENTS, device=any_device)


@each_model
def test_a_large_scan_keeps_to_a_gpu_budget(gpu, monkeypatch, model):
    scan = np.tile(SCAN, (1, 20, 20, 20))
    whole = fit(scan, model, gradients=GRADIENTS, device=gpu)
    np.testing.assert_array_equal(whole["s0"].data, np.tile(whole["s0"].data[:2, :3, :4], (20, 20, 20)))
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "50MB")
    assert_same(fit(scan, model, gradients=GRADIENTS, device=gpu), whole)


def test_progress_can_cancel_between_batches(device, monkeypatch):
    monkeypatch.setenv("MEDGPU_THREADS", "2")
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "11kB")

    def cancel(done, total):
        if done:
            raise InterruptedError(done)

    with pytest.raises(InterruptedError) as stopped:
        fit(SCAN, "noddi", gradients=GRADIENTS, device=device, progress=cancel)
    assert stopped.value.args[0] < 24


def test_progress_can_cancel_while_kernels_compile(monkeypatch):
    began, released, ended = threading.Event(), threading.Event(), threading.Event()
    monkeypatch.setattr(tensor, "compile_for_cpu", lambda: (began.set(), released.wait(60), ended.set()))

    def cancel(done, total):
        if began.is_set():
            raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(SCAN, "tensor", gradients=GRADIENTS, device="cpu", progress=cancel)
    assert not ended.is_set()
    released.set()


@each_model
@pytest.mark.parametrize("masked", [False, True])
def test_unusable_voxels_are_flagged_counted_and_harm_no_others(device, model, masked):
    signals = SCAN.reshape(len(SCAN), -1).T[:9].astype(float)
    options = {"gradients": GRADIENTS, "shells": "all", "noise": "gaussian", "device": device}
    sound = fit(as_scan(signals), model, **options)
    signals[0, 5], signals[1, 0], signals[2, -1], signals[3, 3] = np.nan, np.inf, -np.inf, 1e300
    signals[4], signals[5], signals[6] = 7, -np.abs(signals[5]), 0
    mask = np.ones((1, 1, 9)) if masked else None
    result = fit(as_scan(signals), model, mask=mask, **options)
    assert flat(result, "status")[:7].tolist() == [3] * 6 + [3 * masked]
    assert any(text.startswith(f"{6 + masked} voxels were not fitted") for text in result.warnings)
    for name in list(result)[:-1]:
        assert not flat(result, name)[:7].any() and not result[name].covered.ravel()[:7].any()
        np.testing.assert_array_equal(flat(result, name)[7:], flat(sound, name)[7:])


@each_model
@pytest.mark.filterwarnings("error")
@given(arrays(np.float32, (8, len(GRADIENTS)), elements=st.floats(width=32) | st.sampled_from([0.0, 1.0, 2.0**-20])))
def test_no_values_give_nan_or_a_fraction_out_of_range(any_device, model, signals):
    options = {"gradients": GRADIENTS, "match_gains": False, "force": True, "device": any_device}  # refuse nothing
    result = fit(as_scan(np.vstack([signals, SCAN[:, 0, 0, 0]])), model, **options)
    for name, item in result.maps.items():
        assert np.isfinite(result[name].data).all()
        assert item.kind != "fraction" or 0 <= result[name].data.min() <= result[name].data.max() <= 1


def in_a_plane():
    return Gradients(GRADIENTS.bvals, GRADIENTS.bvecs * (1, 1, 0))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "dki"}, "model must be one of 'tensor', 'kurtosis', 'noddi'"),
        ({"dwi": SCAN[0]}, "is 3D"),
        ({"dwi": SCAN[:5]}, "has 5 frames"),
        ({"dwi": SCAN[:-1]}, "has 27 entries, but dwi has 26 volumes"),
        ({"dwi": np.zeros_like(SCAN)}, "No voxel of dwi can be fitted"),
        ({"gradients": None}, "has no gradients"),
        ({"gradients": (GRADIENTS.bvals, GRADIENTS.bvecs)}, r"must be Gradients\(bvals, bvecs\)"),
        ({"gradients": ("no.bval", "no.bvec")}, "Cannot read no.bval"),
        ({"gradients": in_a_plane()}, "too few gradient directions.*give 3"),
        ({"gradients": Gradients(GRADIENTS.bvals, np.resize(unit_vectors(5), (27, 3)))}, "too few.*give 5"),
        ({"gradients": Gradients(GRADIENTS.bvals / 1000, GRADIENTS.bvecs)}, "highest b-value of dwi is 2.5"),
        ({"gradients": Gradients(GRADIENTS.bvals * 1e6, GRADIENTS.bvecs)}, r"in s/mm\^2"),
        ({"gradients": shells((990, 1000, 1010), 9, 0)}, "no reference volume"),
        ({"gradients": shells((1990, 2010), 12), "model": "noddi"}, "single shell"),
        ({"gradients": shells((1000, 30_000), 12), "model": "noddi"}, "only up to 22000"),
        ({"gradients": Gradients(GRADIENTS.bvals, 0.7 * GRADIENTS.bvecs)}, "lengths from 0.7 to 0.7.*b_scaling=True"),
        ({"dwi": SCAN * np.where(np.arange(27) == 2, 0.2, 1).reshape(-1, 1, 1, 1)}, "does not decay.*different gains"),
        ({"shells": [1000, 1800]}, "no shell at b = 1800. Choose among 0, 1000, 2500"),
        ({"shells": "low"}, "shells holds 'low'"),
        ({"shells": []}, "highest b-value"),
        ({"drop": [27]}, "numbered 0 to 26"),
        ({"drop": [-1]}, "drop holds -1"),
        ({"drop": "9-3"}, "drop holds '9-3'"),
        ({"drop": "0-25"}, "fewer than two"),
        ({"sigma": 0}, "sigma must be a number above 0"),
        ({"sigma": 5, "noise": "gaussian"}, "Leave one of them out"),
        ({"b_scaling": "yes"}, "b_scaling must be true or false"),
        ({"mask": np.zeros((2, 3, 4))}, "is empty"),
        ({"mask": np.ones((2, 3, 5))}, "not on the grid"),
    ],
)
def test_bad_input_is_refused_with_its_cause(changes, message):
    with pytest.raises(mg.MedGPUError, match=message):
        fit(**{"dwi": SCAN, "model": "tensor", "gradients": GRADIENTS, "device": "cpu", **changes})


def test_a_faulty_sidecar_is_given_as_the_cause_and_can_be_overridden(tmp_path):
    mg.save(mg.Volume(SCAN, gradients=GRADIENTS), tmp_path / "dwi.nii")
    (tmp_path / "dwi.bval").write_text("0 1000 1000")
    with pytest.raises(mg.MedGPUError, match=r"dwi\.bval.*3 b-values but 27 vectors"):
        fit(tmp_path / "dwi.nii", "tensor")
    assert not fit(tmp_path / "dwi.nii", "tensor", gradients=GRADIENTS).warnings


def test_a_scan_without_a_reference_gets_a_warning():
    gradients = Gradients(GRADIENTS.bvals[3:], GRADIENTS.bvecs[3:])
    assert "no reference volume" in fit(SCAN[3:], "tensor", gradients=gradients, device="cpu").warnings[0]


def test_a_header_without_orientation_is_mentioned(tmp_path):
    nibabel.Nifti1Image(SCAN.T, None).to_filename(tmp_path / "dwi.nii")
    assert "no orientation" in fit(tmp_path / "dwi.nii", "tensor", gradients=GRADIENTS, device="cpu").warnings[0]


@each_model
def test_a_reference_without_a_direction_counts_as_unweighted(model):
    bvecs = GRADIENTS.bvecs * (GRADIENTS.bvals > 0)[:, None]
    exact, result = (
        fit(SCAN, model, gradients=Gradients(GRADIENTS.bvals.clip(b), bvecs), device="cpu") for b in (0, 5)
    )
    assert_same(result, exact)
    assert "b = 5 are the reference" in result.warnings[0]
