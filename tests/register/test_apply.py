"""Transforms and what they carry, against SciPy and formulas."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from support.commands import app
from typer.testing import CliRunner

import napari_medgpu as mg
from napari_medgpu.cli import main
from napari_medgpu.core.displacement import Field
from napari_medgpu.core.gradients import Gradients, fsl_to_scanner
from napari_medgpu.core.known import Meaning
from napari_medgpu.pipeline.chain import run_chain
from napari_medgpu.pipeline.steps import Step
from napari_medgpu.register import apply, jacobian

SHAPE = (9, 10, 11)
FIXED = mg.Volume(np.zeros(SHAPE), from_matvec(np.diag([-2, 2.5, 3]), [10, -11, -12]), name="fixed")
MOVING = from_matvec([[0, 2, 0], [0, 0, 2], [2, 0, 0]], [-13, -14, -15])
TURN = from_matvec(Rotation.from_euler("xyz", [10, -5, 20], degrees=True).as_matrix(), [1, -0.7, 0.4])
SKEW = TURN @ from_matvec([[1.1, 0.2, 0], [0, 0.9, 0], [0, 0, 1.2]])


def moving(frames=(), seed=0, **facts):
    return mg.Volume(np.random.default_rng(seed).random((*frames, 15, 14, 16), np.float32), MOVING, **facts)


def displacement(seed=0, largest_mm=2.5):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(3, *SHAPE)), (0, 1.5, 1.5, 1.5))
    return field * largest_mm / np.abs(field).max()


def warp(seed=0):
    return mg.Transform.deformable(SKEW, displacement(seed), FIXED.affine, fixed=FIXED, moving=moving())


def centres(volume):
    return apply_affine(volume.affine, np.moveaxis(np.indices(volume.grid_shape)[::-1], 0, -1))


def sampled(volume, points, order):
    """SciPy's values at the points, and whether each lies among the voxels' centres."""
    index = np.moveaxis(apply_affine(np.linalg.inv(volume.affine), points), -1, 0)[::-1]
    inside = ((index >= 0) & (index <= np.reshape(volume.grid_shape, (3, 1, 1, 1)) - 1)).all(axis=0)
    frames = volume.data.reshape(-1, *volume.grid_shape)
    return np.array([ndimage.map_coordinates(frame, index, order=order, mode="nearest") for frame in frames]), inside


def test_points_follow_the_formula():
    expected = apply_affine(SKEW, centres(FIXED) + np.moveaxis(displacement(), 0, -1))
    np.testing.assert_allclose(warp().points(centres(FIXED)), expected, atol=1e-5)
    np.testing.assert_allclose(warp().points([500, 0, 0]), apply_affine(SKEW, [500, 0, 0]))
    assert np.isnan(warp().inverse.points([[np.nan, 0, 0]])).any()


@given(st.integers(0, 1000))
def test_the_inverse_undoes_a_warp_between_its_voxels_too(seed):
    points = apply_affine(FIXED.affine, np.random.default_rng(seed).uniform(0, 8, (200, 3)))
    transform = warp(seed)
    np.testing.assert_allclose(transform.inverse.points(transform.points(points)), points, atol=2e-3)


@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("linear", 1)])
def test_a_run_is_sampled_where_scipy_samples_it(device, interpolation, order):
    run = moving((3,), tr=2)
    output = apply(run, warp(), interpolation=interpolation, device=device)
    expected, inside = sampled(run, warp().points(centres(FIXED)), order)
    assert np.isclose(output.data, expected, atol=1e-4)[:, inside].mean() > 0.998
    assert output.tr == 2
    np.testing.assert_array_equal(output.affine, FIXED.affine)


def test_cubic_splines_are_those_of_resample(device):
    image = moving()
    output = apply(image, mg.Transform.linear(TURN), like=FIXED, interpolation="cubic", device=device)
    target = mg.Volume(FIXED.data, TURN @ FIXED.affine)
    expected = mg.filters.resample(image, target, interpolation="cubic", antialias=False, device="cpu")
    np.testing.assert_allclose(output.data, expected.data, atol=1e-4)


@pytest.mark.parametrize("start", [None, np.zeros((3, *SHAPE))])
def test_there_and_back_is_interpolated_once(device, start):
    transform = mg.Transform.deformable(SKEW, displacement(), FIXED.affine, start, fixed=FIXED, moving=moving())
    image = FIXED.with_data(np.random.default_rng(0).random(SHAPE))
    np.testing.assert_allclose(apply(image, transform.inverse @ transform, device=device).data, image.data, atol=2e-3)


def test_a_product_carries_an_image_by_its_left_factor_first():
    first = mg.Transform.linear(TURN)
    second = mg.Transform.deformable(np.eye(4), displacement(), FIXED.affine)
    expected, inside = sampled(moving(), first.points(second.points(centres(FIXED))), 1)
    for given_as in (first @ second, [first, second]):
        output = apply(moving(), given_as, like=FIXED, device="cpu")
        np.testing.assert_allclose(output.data[inside], expected[0][inside], atol=1e-4)


def test_a_small_budget_changes_nothing(device, monkeypatch):
    whole = apply(moving((3,)), warp(), interpolation="nearest", device=device)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "50KB")
    np.testing.assert_array_equal(apply(moving((3,)), warp(), interpolation="nearest", device=device).data, whole.data)


def test_labels_keep_their_numbers(device):
    labels = moving(name="atlas").with_data(np.where(moving().data > 0.5, 600_000_001, 7).astype(np.int32))
    output = apply(labels, warp(), device=device)
    assert output.data.dtype == np.int32
    assert {7, 600_000_001} <= set(np.unique(output.data)) <= {0, 7, 600_000_001}


def test_nan_does_not_spread(device):
    image = moving()
    image.data[5:9, 5:9, 5:9] = np.nan
    gaps = [np.isnan(apply(image, warp(), interpolation=way, device=device).data) for way in ("nearest", "cubic")]
    assert gaps[0].any()
    np.testing.assert_array_equal(*gaps)


def test_directions_follow_the_curves_that_they_are_tangent_to(device):
    along = np.array([0.6, 0, 0.8])
    image = moving().with_data(np.ones((3, 15, 14, 16)) * along[:, None, None, None])
    output = apply(image.knowing(meaning=Meaning("direction")), warp(), device=device)
    found = np.moveaxis(output.data, 0, -1)[3:-3, 3:-3, 3:-3]
    points = centres(FIXED)[3:-3, 3:-3, 3:-3]
    step = warp().points(points + 0.01 * found) - warp().points(points - 0.01 * found)
    assert (step @ along / np.linalg.norm(step, axis=-1)).min() > 0.9999
    np.testing.assert_allclose(np.linalg.norm(found, axis=-1), 1, atol=1e-5)
    with pytest.raises(mg.MedGPUError, match="signs are arbitrary"):
        apply(image, warp(), directions=True, interpolation="linear")


def test_gradients_turn_with_the_head():
    scan = moving((3,), gradients=Gradients([1000] * 3, np.eye(3)))
    output = apply(scan, mg.Transform.linear(TURN), like=FIXED, device="cpu")
    in_fixed = output.gradients.bvecs @ fsl_to_scanner(FIXED.affine).T
    np.testing.assert_allclose(in_fixed @ TURN[:3, :3].T, fsl_to_scanner(MOVING).T, atol=1e-6)
    with pytest.warns(mg.MedGPUWarning, match="Fit the model first"):
        apply(scan, warp(), device="cpu")


def test_the_jacobian_is_that_of_central_differences(device):
    slopes = np.stack(np.gradient(warp().points(centres(FIXED)), axis=(2, 1, 0)), axis=-1)
    expected = np.linalg.det(slopes) / np.linalg.det(FIXED.affine)
    inner = (slice(1, -1),) * 3
    np.testing.assert_allclose(jacobian(FIXED, warp(), device=device).data[inner], expected[inner], atol=1e-4)
    logarithm = jacobian(FIXED, mg.Transform.linear(SKEW), log=True, device=device)
    np.testing.assert_allclose(logarithm.data, np.log(1.1 * 0.9 * 1.2), atol=1e-4)


def test_two_dimensions(device):
    image = mg.Volume(np.arange(20.0).reshape(4, 5), np.eye(4))
    shift = np.zeros((3, 1, 4, 5))
    shift[0] = 1
    transform = mg.Transform.deformable(np.eye(4), shift, np.eye(4), fixed=image, moving=image)
    np.testing.assert_allclose(apply(image, transform, device=device).data[:, :-1], image.data[:, 1:])
    np.testing.assert_allclose(apply(image, transform, inverse=True, device=device).data[:, 1:], image.data[:, :-1])
    np.testing.assert_allclose(jacobian(image, transform, device=device).data, 1)


def test_a_map_keeps_its_meaning_and_coverage_and_takes_the_space():
    covered = np.zeros((15, 14, 16), bool)
    covered[3:12, 3:11, 3:12] = True
    image = moving().with_data(covered * np.float32(4)).knowing(covered=covered, entities={"sub": "01"})
    transform = mg.Transform.linear(TURN, fixed=FIXED.knowing(entities={"space": "MNI152NLin2009aSym"}), moving=image)
    output = apply(image.knowing(meaning=Meaning("statistic", threshold=3.1)), transform, device="cpu")
    assert output.known.entities == {"sub": "01", "space": "MNI152NLin2009aSym"}
    assert output.known.meaning.threshold == 3.1
    np.testing.assert_array_equal(output.covered, output.data > 3.98)
    assert apply(output, transform, inverse=True, device="cpu").known.space is None


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (FIXED, "the other way round"),
        (moving().knowing(entities={"sub": "02"}), "different subjects"),
        (moving().knowing(entities={"space": "MNI152NLin6Asym"}), "space MNI152NLin6Asym"),
        (mg.Volume(moving().data, from_matvec(np.eye(3), [0, 0, 22]) @ MOVING), "hardly overlap"),
    ],
)
def test_a_transform_for_another_space_is_refused(image, cause):
    transform = mg.Transform.linear(TURN, fixed=FIXED, moving=moving().knowing(entities={"sub": "01", "space": "T1w"}))
    with pytest.raises(mg.MedGPUError, match=cause):
        apply(image, transform)
    assert apply(image, transform, check_space=False, device="cpu").shape == SHAPE


def test_an_unknown_grid_nearby_is_pointed_out():
    with pytest.warns(mg.MedGPUWarning, match="another field of view"):
        apply(mg.Volume(moving().data, from_matvec(np.eye(3), [0, 0, 8]) @ MOVING), warp(), device="cpu")


def test_other_bad_input():
    far = from_matvec(np.eye(3), [900, 0, 0])
    with pytest.raises(mg.MedGPUError, match="wholly outside"):
        apply(moving(), mg.Transform.linear(far), like=FIXED)
    with pytest.raises(mg.MedGPUError, match="--like"):
        apply(moving(), mg.Transform.linear(TURN))
    with pytest.raises(mg.MedGPUError, match="Check the order"):
        warp() @ mg.Transform.linear(far, moving=mg.Volume(FIXED.data, far))
    with pytest.raises(mg.MedGPUError, match="singular"):
        mg.Transform.linear(np.diag([1, 1, 0, 1]))
    with pytest.raises(mg.MedGPUError, match="NaN"):
        mg.Transform.deformable(np.eye(4), displacement() * np.nan, np.eye(4))


def test_the_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"in.nii": moving(), "fixed.nii": FIXED, "t.h5": warp()}.items():
        mg.save(content, name)
    for line in (
        "apply in.nii out.nii --transform t.h5 --like fixed.nii --interpolation cubic",
        "apply out.nii back.nii --transform t.h5 --inverse",
        "jacobian fixed.nii jacobian.nii --transform t.h5",
    ):
        ran = CliRunner().invoke(app, [*line.split(), "--device", "cpu"])
        assert ran.exit_code == 0, ran.output
    expected = apply(moving(), warp(), interpolation="cubic", device="cpu")
    np.testing.assert_allclose(mg.load("out.nii").data, expected.data, atol=1e-5)
    assert mg.load("back.nii").shape == moving().shape
    step = Step("register.apply", {"transform": ["t.h5"], "interpolation": "cubic"})
    np.testing.assert_allclose(run_chain(moving(), [step], "cpu")[0]["transformed"].data, expected.data, atol=1e-5)


def of_a_subject(shape, size_mm, **entities):
    affine = np.diag([size_mm] * 3 + [1.0])
    affine[:3, 3] = -size_mm * (np.array(shape[::-1]) - 1.3) / 2
    return mg.Volume(np.ones(shape, np.float32), affine).knowing(entities=entities)


@pytest.mark.parametrize("subject", [{"sub": "01"}, {}])
def test_a_runs_map_reaches_the_template_only_by_both_transforms_in_their_order(subject):
    run = of_a_subject((20, 40, 40), 5, task="faces", **subject)
    t1 = of_a_subject((60, 64, 64), 4, **subject)
    template = of_a_subject((40, 50, 40), 4, space="MNI152NLin2009aSym")
    to_t1 = mg.Transform.linear(np.eye(4), moving=run, fixed=t1)
    to_mni = mg.Transform.linear(np.eye(4), moving=t1, fixed=template)
    assert mg.register.apply(run, [to_t1, to_mni], device="cpu").known.space == "MNI152NLin2009aSym"
    with pytest.raises(mg.MedGPUError, match="Check the order"):
        mg.register.apply(run, [to_mni, to_t1], device="cpu")
    with pytest.raises(mg.MedGPUError, match="give both transforms"):
        mg.register.apply(run, to_mni, device="cpu")
    assert mg.register.apply(run, to_mni, check_space=False, device="cpu").shape == template.shape


@pytest.mark.filterwarnings("error")
def test_an_atlas_in_mni_space_goes_to_a_subject_only_by_the_inverse():
    atlas = mg.Volume(
        np.ones((46, 55, 46), np.uint8), np.diag([4.0, 4, 4, 1]) + np.outer([-90, -126, -72, 0], [0, 0, 0, 1])
    )
    t1 = of_a_subject((60, 64, 64), 4)
    to_mni = mg.Transform.linear(np.eye(4), moving=t1, fixed=of_a_subject((40, 50, 40), 4, space="MNI152NLin6Asym"))
    assert mg.register.apply(atlas, to_mni, inverse=True, device="cpu").shape == t1.shape
    with pytest.raises(mg.MedGPUError, match="in MNI space already"):
        mg.register.apply(atlas, to_mni, device="cpu")


def test_distortion_is_not_corrected_twice():
    scan = of_a_subject((8, 9, 10), 3)
    shifts = np.random.default_rng(0).normal(0, 0.2, (3, *scan.shape))
    distortion, warp = (
        mg.Transform.deformable(np.eye(4), own, scan.affine, fixed=scan, moving=scan)
        for own in (np.multiply.outer([0.1, 1, 0.2], shifts[0]), shifts)
    )
    onwards = mg.Transform.linear(np.eye(4) + np.eye(4, k=3), fixed=scan, moving=scan)
    corrected = scan.after("unwarped", "register.unwarp")
    for image, transform in (scan, distortion), (corrected, warp), (corrected, distortion.inverse):
        assert mg.register.apply(image, [transform, onwards], device="cpu").shape == scan.shape
    with pytest.raises(mg.MedGPUError, match="corrected already"):
        mg.register.apply(corrected, [distortion, onwards], device="cpu")


def test_the_command_converts_a_transform(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scan = of_a_subject((8, 9, 10), 3)
    transform = mg.Transform.linear(np.eye(4) + np.eye(4, k=3), fixed=scan, moving=scan)
    mg.save(transform, "shift.h5")
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["convert", "shift.h5", "shift.lta"])
    np.testing.assert_allclose(mg.load("shift.lta").matrix, transform.matrix, atol=1e-5)


def test_a_gpu_carries_an_image_without_the_cpus_loops_which_are_slow_to_import(emulated, monkeypatch):
    shift = np.full((3, *SHAPE), 0.5, np.float32)
    warp = mg.Transform.deformable(TURN, shift, FIXED.affine, None, fixed=FIXED, moving=moving())
    expected = apply(moving(), warp, device="cpu").data
    monkeypatch.delattr(Field, "move_on_cpu")
    np.testing.assert_allclose(apply(moving(), warp, device=emulated).data, expected, atol=1e-5)
