"""The brain mask, on invented and real heads, and where other operators use it."""

import nibabel
import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.anatomy import bias
from napari_medgpu.anatomy.extraction import placement
from napari_medgpu.anatomy.extraction.contrast import sums_of_squares
from napari_medgpu.anatomy.extraction.probe import probe
from napari_medgpu.anatomy.templates import bundled
from napari_medgpu.cli.batch_steps import steps_in
from napari_medgpu.pipeline.chain import run_chain, with_files_read
from napari_medgpu.pipeline.steps import chain_of

# Fluid, grey matter, white matter, bone, scalp and air.
T1 = (200, 560, 860, 60, 1100, 0)
T2 = (1000, 480, 340, 60, 600, 0)
CT = (8, 38, 28, 1000, -20, -1000)


def dice(a, b):
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def head(levels):
    """The template's tissues in a skull on a neck, tilted and far from the origin; and its brain."""
    inside, grey, white = (np.pad(bundled(part).data[::3, ::3, ::3], 8) / 255 for part in ("t1", "gm", "wm"))
    inside = inside > 0
    around = 3 + np.digitize(ndimage.distance_transform_edt(~inside), [2.1, 4.1])
    around[:14, 25:60, 25:55] = np.minimum(around[:14, 25:60, 25:55], 4)
    brain = levels[0] * (1 - grey - white) + levels[1] * grey + levels[2] * white
    values = np.random.default_rng(0).normal(np.where(inside, brain, np.take(levels, around)), 0.03 * levels[1])
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_rotvec([0.4, -0.2, 0.3]).as_matrix() * [2.6, 2.9, 2.7], [300, -200, 90]]
    return mg.Volume(values.astype(np.float32), affine, name="head"), inside


def test_points_are_read_as_scipy_does_with_their_slopes(device):
    random = np.random.default_rng(0)
    image = random.normal(size=(4, 5, 6)).astype(np.float32)
    points = random.uniform(-1, 5, (3, 200)).astype(np.float32)
    matrix = np.eye(4) + random.normal(0, 0.1, (4, 4))
    with compute.on(device) as backend:
        read = backend.download(
            probe(backend, backend.upload(image), matrix[None], backend.upload(points), slopes=True)
        )

    def index(at):
        return (matrix[:3, :3] @ at + matrix[:3, 3:])[::-1]

    def values(at):
        return ndimage.map_coordinates(image.astype(float), index(at), order=1, mode="nearest")

    beyond = (np.abs(index(points).T - [1.5, 2, 2.5]) - [1.5, 2, 2.5]).max(axis=1)
    np.testing.assert_array_equal(read[0, 0], beyond <= 0.5)
    np.testing.assert_allclose(read[0, 1], values(points), atol=1e-5)
    slopes = np.array([(values(points + 1e-6 * step[:, None]) - values(points)) / 1e-6 for step in np.eye(3)])
    np.testing.assert_allclose(read[0, 2:][:, beyond < 0], slopes[:, beyond < 0], atol=1e-3)


@pytest.mark.parametrize("levels", [T2, CT], ids=["T2", "CT"])
def test_the_brain_of_a_tilted_head_is_found_despite_bad_voxels(real_device, levels):
    scan, truth = head(levels)
    scan.data[40, 40, 40:43] = np.nan, np.inf, 1e20
    mask = mg.anatomy.brain_mask(scan, device=real_device)
    assert mask.data.dtype == np.uint8 and mask.known.kind == "labels"
    assert dice(mask.data > 0, truth) > 0.96 and mask.data[40, 40, 40:43].all()


@pytest.mark.parametrize("name", ["oasis1000", "mrtrix"])
def test_it_agrees_with_the_masks_of_real_heads(data, real_device, name):
    scan = mg.load(data(f"anatomy/heads/{name}_t1.nii.gz"))
    mask = mg.anatomy.brain_mask(scan, device=real_device).data > 0
    assert dice(mask, scan.mask_from(mg.load(data(f"anatomy/heads/{name}_mask.nii.gz")))) > 0.955


def test_a_gpu_gives_the_same_mask_twice_and_nearly_the_cpus(gpu):
    scan = head(T1)[0]
    first, second, on_cpu = (mg.anatomy.brain_mask(scan, device=name).data > 0 for name in (gpu, gpu, "cpu"))
    assert np.array_equal(first, second) and dice(first, on_cpu) > 0.995


@pytest.mark.parametrize("order", [[[0, -1], [1, 1], [2, 1]], [[1, -1], [2, -1], [0, 1]]], ids=["LAS", "PIR"])
@pytest.mark.parametrize("frames", [(), (1,)], ids=["3D", "4D"])
def test_the_order_in_which_a_head_is_stored_changes_no_voxel(real_device, order, frames):
    scan = head((1000, 480, 340, 60, 100, 0))[0]
    stored = nibabel.Nifti1Image(scan.data.T, scan.affine).as_reoriented(np.array(order))
    masks = [
        mg.anatomy.brain_mask(mg.Volume(values.reshape(frames + values.shape), affine), device=real_device)
        for values, affine in ((scan.data, scan.affine), (np.asarray(stored.dataobj).T, stored.affine))
    ]
    np.testing.assert_array_equal(masks[1].data_on_grid_of(masks[0]), masks[0].data)


def test_an_image_of_something_else_is_refused():
    blobs = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(40, 40, 40)), 2)
    with pytest.raises(mg.MedGPUError, match="No brain was found in knee: it does not look like a human brain"):
        mg.anatomy.brain_mask(mg.Volume(np.abs(blobs), np.diag([4, 4, 4, 1]), name="knee"), device="cpu")


def test_a_small_run_goes_by_brightness_with_a_warning_or_is_refused():
    run = np.zeros((3, 20, 20, 20))
    run[:, 5:15, 5:15, 5:15] = 100
    with pytest.warns(mg.MedGPUWarning, match="voxel size and orientation are not known"):
        np.testing.assert_array_equal(mg.anatomy.brain_mask(run, device="cpu"), run[0] > 0)
    with pytest.raises(mg.MedGPUError, match="too small to show a human brain"):
        mg.anatomy.brain_mask(mg.Volume(run, np.eye(4)), method="template", device="cpu")
    with pytest.raises(mg.MedGPUError, match="no signal"):
        mg.anatomy.brain_mask(0 * run, device="cpu")
    stripped = mg.anatomy.brain_mask(mg.Volume(run + 1, np.eye(4)), strip=True, method="brightness", device="cpu")
    assert np.array_equal(stripped.data, (run + 1) * (run > 0)) and stripped.known.steps("masked")


def test_a_chain_hands_on_the_scan_after_its_mask():
    scan = mg.Volume(np.pad(np.full((8, 8, 8), 90.0), 4) + 1, np.eye(4))
    steps = chain_of(steps_in("smooth --fwhm 0, brain-mask --method brightness, smooth --fwhm 2 --mask @mask"))
    result, _ = run_chain(scan, [with_files_read(step, scan, []) for step in steps], "cpu")
    np.testing.assert_allclose(result["smoothed"].data, 91 * (scan.data > 1), rtol=1e-5)


def test_a_fit_finds_the_brain_within_a_bright_scalp(real_device):
    scan, truth = head(T2)
    bvals = np.r_[0, np.full(6, 1000)]
    bvecs = np.array([(0, 0, 0), (1, 1, 0), (1, -1, 0), (1, 0, 1), (1, 0, -1), (0, 1, 1), (0, 1, -1)]) / np.sqrt(2)
    dwi = scan.with_data(np.abs(scan.data) * np.exp(-bvals / 1000, dtype=np.float32)[:, None, None, None])
    result = mg.dmri.fit(dwi, "tensor", gradients=mg.dmri.Gradients(bvals, bvecs), mask="auto", device=real_device)
    assert dice(result.mask.data > 0, truth) > 0.96


def test_tissues_take_a_raw_shaded_head(real_device):
    scan, truth = head(T1)
    white = truth & (np.pad(bundled("wm").data[::3, ::3, ::3], 8) > 127)
    shaded = scan.with_data(scan.data * np.linspace(0.6, 1.4, scan.shape[-1], dtype=np.float32))
    labels = mg.cluster.tissues(shaded, device=real_device)["labels"].data
    assert dice(labels > 0, truth) > 0.96 and dice(labels == 3, white) > 0.8


def test_a_stripped_and_corrected_brain_is_not_searched_or_corrected_again(tmp_path, monkeypatch):
    image, _ = head(T1)
    mg.save(mg.anatomy.brain_mask(image, strip=True, device="cpu"), tmp_path / "brain.nii")
    monkeypatch.setattr(placement, "place", lambda *_: pytest.fail("a second search"))
    even = mg.anatomy.correct_bias(tmp_path / "brain.nii", device="cpu")
    monkeypatch.setattr(bias, "find_field", lambda *_: pytest.fail("a second bias field"))
    mask = mg.anatomy.brain_mask(even, device="cpu")
    assert dice(mask.data > 0, even.data != 0) > 0.999
    options = {"model": "affine", "extract_brain": "yes", "moving_mask": "auto", "search": False}
    assert mg.register.align(even, even, device="cpu", **options).summary["quality"] > 0.8


def test_a_step_without_options_may_stand_between_two_others():
    steps = steps_in("brain-mask --strip, correct-bias, register mni")
    assert [step.operator for step in steps] == ["anatomy.brain_mask", "anatomy.correct_bias", "register.align"]


def test_many_regressions_at_once_explain_what_least_squares_does():
    random = np.random.default_rng(0)
    shares = random.dirichlet(np.ones(5), (7, 300))
    values = (shares @ random.normal(size=(7, 5, 1)))[..., 0] + random.normal(3, 0.3, (7, 300))
    sums = np.einsum("npa,npb->abn", shares, shares), np.einsum("npa,np->an", shares, values), (values**2).sum(axis=1)
    for own, centred, explained, total in zip(
        shares, (values.T - values.mean(axis=1)).T, *sums_of_squares(*sums), strict=True
    ):
        with_ridge = np.linalg.lstsq(np.vstack([own, np.eye(5)]), np.r_[centred, np.zeros(5)])[1][0]
        assert (total, total - explained) == pytest.approx((centred @ centred, with_ridge))
