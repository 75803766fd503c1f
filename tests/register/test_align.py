"""`register.align` against known transforms, and what it refuses."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support.commands import app
from typer.testing import CliRunner

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.register.linear import find_linear, loops
from napari_medgpu.register.linear.boundary import Epi, fit_boundary

CORNERS = np.array([(x, y, z) for x in (-40, 40) for y in (-60, 30) for z in (-20, 50)], float)


@cache
def brain(step=4):
    template = mg.anatomy.template()
    coarse = ndimage.gaussian_filter(np.asarray(template.data[::2, ::2, ::2], np.float32), 0.2 * step)
    every = slice(None, None, step // 2)
    return mg.Volume(coarse[every, every, every] / coarse.max(), template.affine @ np.diag([step] * 3 + [1]), name="t1")


def pose(degrees, shift, scales=(1, 1, 1)):
    return from_matvec(Rotation.from_rotvec(degrees, degrees=True).as_matrix() * scales, shift)


def rescanned(image, inner, header, name="other"):
    """Another contrast with shading and noise, resampled by SciPy. Returns it, and the true matrix."""
    to_index = np.linalg.solve(image.affine, inner @ image.affine)[[2, 1, 0, 3]][:, [2, 1, 0, 3]]
    values = ndimage.affine_transform(np.interp(image.data, [0, 0.3, 0.7, 0.9], [0, 1, 0.7, 0.5]), to_index, order=1)
    values = values * np.linspace(0.7, 1.3, values.shape[1])[:, None]
    values += np.random.default_rng(0).normal(0, 0.01, values.shape)
    return mg.Volume(values, header @ image.affine, name=name), header @ np.linalg.inv(inner)


def error_mm(found, truth, points=CORNERS):
    return np.linalg.norm(apply_affine(found, points) - apply_affine(truth, points), axis=1).max()


def scene(seed=0, side=64):
    return ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(side, side)), 2)


def test_the_loops_agree_with_scipy_and_the_formula(device):
    random = np.random.default_rng(0)
    volume = random.random((7, 8, 9), np.float32)
    centres = random.uniform(2, 4, (5, 3))
    offsets = random.uniform(-1, 1, (27, 3))
    values = random.normal(size=(5, 27))

    def squared_correlations(shift):
        places = (centres[:, None] + offsets + shift).transpose(2, 0, 1)
        rows = ndimage.map_coordinates(volume.astype(float), places, order=1)
        return np.array([np.corrcoef(pair)[0, 1] ** 2 for pair in zip(rows, values, strict=True)])

    with compute.on(device) as backend:
        image, *patches = (backend.upload(array, np.float32) for array in (volume, centres, offsets, values))
        terms = backend.download(loops.correlate(backend, image, np.eye(4)[None], *patches, 1e-9))[0]
        probed = backend.download(loops.probe(backend, image, np.eye(4), patches[0]))
        outside = backend.download(loops.probe(backend, image, np.eye(4), patches[0] - 5))
    np.testing.assert_allclose(probed[:, 0], ndimage.map_coordinates(volume, centres.T, order=1), atol=1e-5)
    assert np.isnan(outside[:, 0]).all()
    np.testing.assert_allclose(terms[0], squared_correlations(0), atol=1e-4)
    slopes = [(squared_correlations(step) - squared_correlations(-step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(2 * terms[2:5], slopes, atol=1e-3)


def test_a_tilted_slab_of_another_contrast_with_a_far_origin_is_found(real_device):
    other, truth = rescanned(brain(), pose((4, -3, 5), (3, -2, 1)), pose((30, -20, 15), (200, -90, 60)))
    slab = mg.Volume(other.data[16:32], other.affine @ from_matvec(np.eye(3), (0, 0, 16)))
    result = mg.register.align(slab, brain(), model="rigid", boundary="no", device=real_device)
    assert error_mm(result.transform.matrix, truth) < 0.7
    assert result.summary["quality"] > 0.2 and not result.warnings
    assert result["aligned"].shape == brain().shape and result["aligned"].known.steps("registered")


def test_an_affine_fit_is_right_and_the_same_with_any_threads(real_device, monkeypatch):
    other, truth = rescanned(brain(), pose((5, 0, -4), (2, 3, -1), (1.1, 0.95, 1.05)), np.eye(4))
    matrices = []
    for threads in "1", "3":
        monkeypatch.setenv("MEDGPU_THREADS", threads)
        result = mg.register.align(other, brain(), search=False, device=real_device)
        matrices.append(result.transform.matrix)
    assert result.settings["model"] == "affine" and error_mm(matrices[0], truth) < 2  # half a voxel
    np.testing.assert_array_equal(*matrices)


@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.floats(-180, 180), st.floats(-200, 200), st.floats(-60, 60))
def test_a_slice_is_found_wherever_its_header_puts_it(turn, shift, tilt):
    header = pose((tilt, 0, 0), (shift, 5, 9)) @ pose((0, 0, turn), (0, 0, 0))
    moving = mg.Volume(-scene()[4:, 6:], header)
    result = mg.register.align(moving, mg.Volume(scene(), np.eye(4)), model="rigid", device="cpu")
    points = np.array([(10, 10, 0), (55, 10, 0), (30, 55, 0)])
    assert error_mm(result.transform.matrix, header @ pose((0, 0, 0), (-6, -4, 0)), points) < 0.1


@pytest.mark.parametrize("way", ["lesion", "moving_mask", "nan"])
def test_what_is_left_out_has_no_influence(way, real_device):
    fixed = scene()
    moving = np.roll(fixed, 3, axis=1)
    lesion = np.zeros(fixed.shape, bool)
    lesion[:40] = True
    moving[lesion] = np.nan if way == "nan" else fixed[lesion]  # most of the image argues for no shift
    options = {"lesion": {"lesion": lesion}, "moving_mask": {"moving_mask": ~lesion}, "nan": {}}[way]
    result = mg.register.align(moving, fixed, model="rigid", device=real_device, **options)
    np.testing.assert_allclose(result.transform.points([30, 50, 0]), [33, 50, 0], atol=0.2)
    assert any("NaN" in text for text in result.warnings) == (way == "nan")


def test_a_start_takes_the_place_of_the_headers():
    far = pose((0, 0, 0), (500, 0, 0))
    moving = mg.Volume(scene(), far)
    fixed = mg.Volume(scene(), np.eye(4))
    with pytest.raises(mg.MedGPUError, match="do not overlap"):
        mg.register.align(moving, fixed, search=False, device="cpu")
    start = mg.Transform.linear(pose((0, 0, 1), (501, 0, 0)))
    result = mg.register.align(moving, fixed, start=start, search=False, device="cpu")
    np.testing.assert_allclose(result.transform.matrix, far, atol=0.05)


@pytest.mark.parametrize(
    ("moving", "message"),
    [
        (scene(1), "failed: the best fit has a quality"),
        (np.random.default_rng(0).normal(size=(90, 90)), "failed"),
        (np.ones((20, 20)), "same value everywhere"),
        (np.full((20, 20), np.nan), "only NaN"),
        (np.ones((3, 9, 9, 9)), "4D.*--frame"),
        (np.ones((9, 9, 9)), "3D and fixed is 2D"),
        (np.ones((3, 20)), "too small"),
    ],
)
def test_bad_input_is_refused(moving, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.register.align(moving, scene(), device="cpu")


def test_an_unknown_template_is_refused():
    with pytest.raises(mg.MedGPUError, match="neither a file nor a template"):
        mg.register.align(scene(), "talairach", device="cpu")


def test_the_boundary_fit_mends_a_small_error_and_declines_other_contrasts(real_device):
    epi, truth = rescanned(brain(), pose((2, 1, -2), (1, 2, 0)), np.eye(4))
    wrong = truth @ pose((0.5, 0, 0.5), (1, -1, 0.5))
    with compute.on(real_device) as backend:
        fit = fit_boundary(backend, Epi.of(epi), brain(2), wrong)
        assert fit_boundary(backend, Epi.of(brain()), brain(2), np.eye(4)) is None
    assert error_mm(fit.matrix, truth) < 1.2 < 2 < error_mm(wrong, truth)  # the EPI has voxels of 4 mm


def test_maps_that_are_carried_to_a_named_space_reach_the_group_test(real_device):
    maps = []
    for number in range(2):
        head = mg.Volume(brain(6).data, pose((0, 0, 3 * number), (4 * number, 0, 0)) @ brain(6).affine)
        head = head.knowing(entities={"sub": str(number)})
        result = mg.register.align(head, brain(6), space="Study", search=False, device=real_device)
        assert result.settings["model"] == "deformable" and result.summary["least_jacobian"] > 0
        effect = head.map_of(head.data * np.random.default_rng(number).normal(1, 0.1, head.shape), "effect")
        maps.append(mg.register.apply(effect, result, device=real_device))
    assert [image.known.space for image in (*maps, result["aligned"])] == ["Study"] * 3
    assert mg.fmri.group_test(maps, device=real_device)


def test_the_command_takes_the_moving_image_first(tmp_path):
    for name, values in ("moving", scene()[:, 5:]), ("fixed", scene()):
        mg.save(mg.Volume(values[None], np.eye(4)), tmp_path / f"{name}.nii")
    files = [str(tmp_path / name) for name in ("moving.nii", "fixed.nii")]
    outcome = CliRunner().invoke(app, ["register", *files, "-o", str(tmp_path / "out"), "--device", "cpu"])
    assert outcome.exit_code == 0, outcome.output
    np.testing.assert_allclose(mg.load(tmp_path / "out/transform.h5").points([30, 30, 0]), [25, 30, 0], atol=0.1)
    assert mg.load(tmp_path / "out/aligned.nii.gz").shape[-2:] == (64, 64)


def test_an_epi_lands_where_flirt_puts_it(data, real_device):
    epi, t1 = (mg.load(data(f"anatomy/transforms/flirt/{name}.nii.gz")) for name in ("example_func", "highres"))
    flirt = [(1, 0.008, -0.023, -0.469), (-0.010, 0.996, -0.084, -2.034), (0.022, 0.084, 0.996, 13.198), (0, 0, 0, 1)]
    result = mg.register.align(epi, t1, model="rigid", device=real_device)
    points = apply_affine(t1.affine, np.argwhere(np.asarray(t1.data)[::4, ::4, ::4])[:, ::-1] * 4)
    assert np.linalg.norm(apply_affine(flirt, result.transform.points(points)) - points, axis=1).mean() < 1.5
    assert "boundary_cost" in result.summary


def test_an_epi_is_not_drawn_to_a_bright_scalp(data, real_device):
    folder = "anatomy/bids_fieldmaps/sub-01"
    epi = mg.load(data(f"{folder}/fmap/sub-01_dir-AP_epi.nii.gz"))
    t1 = mg.load(data(f"{folder}/anat/sub-01_T1w.nii.gz"))
    header = pose((-25, 10, 20), (30, -40, 20))
    with compute.on(real_device) as backend:
        fit = find_linear(backend, mg.Volume(epi.data, header @ epi.affine), t1, model="rigid")
    assert error_mm(fit.matrix, header) < 5  # one session, but the EPI is distorted


def test_a_template_as_the_moving_image_is_refused_with_the_remedy():
    with pytest.raises(mg.MedGPUError, match="mni is a template, which goes second"):
        mg.register.align("mni", np.ones((8, 8, 8)))


def test_the_command_gives_that_remedy_too(tmp_path):
    mg.save(brain(), tmp_path / "t1.nii")
    outcome = CliRunner().invoke(app, ["register", "mni", str(tmp_path / "t1.nii"), "-o", str(tmp_path / "out")])
    assert "mni is a template, which goes second" in str(outcome.exception)
