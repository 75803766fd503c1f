"""Pictures of phantoms whose look is known, and of real scans."""

import itertools

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu import samples
from napari_medgpu.core.known import Meaning
from napari_medgpu.render import light
from napari_medgpu.render.camera import Camera, angles_of, directions
from napari_medgpu.render.cast import Look
from napari_medgpu.render.scene import Scene, emission

RADIUS = 24


def image(shape, matrix, function):
    """`function(x, y, z)` of RAS millimetres, on a grid that is centred on the origin."""
    affine = nibabel.affines.from_matvec(matrix, -matrix @ (np.array(shape[::-1]) - 1) / 2)
    places = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape)[::-1], 0, -1))
    return mg.Volume(function(*np.moveaxis(places, -1, 0)).astype(np.float32), affine)


def ball(matrix=None, side=11):
    matrix = 6 * np.eye(3) if matrix is None else matrix
    return image(
        (side,) * 3, matrix, lambda x, y, z: 100 * np.clip((RADIUS - np.sqrt(x * x + y * y + z * z)) / 8 + 0.5, 0, 1)
    )


def spots(*places, matrix=None):
    """Each place is x, y, z and a value."""

    def values(x, y, z):
        return sum(value * np.exp(-((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2) / 30) for a, b, c, value in places)

    return image((30, 31, 32), 2.5 * np.eye(3) if matrix is None else matrix, values)


def warmth(picture):
    """Red less blue, and 0 for the anatomy's bluish grey."""
    difference = (picture[..., 0].astype(float) - picture[..., 2]) * picture[..., 3] / 255
    return np.where(np.abs(difference) > 45, difference, 0)


def place_of(weights):
    """From the picture's middle, to the right and up, in pixels."""
    row, column = ndimage.center_of_mass(np.maximum(weights, 0)) - (np.array(weights.shape) - 1) / 2
    return np.array([column, -row])


def shot(scene, view, samples=1, **look):
    """With 1 mm pixels, and the origin in the middle."""
    return scene.picture(Camera(np.zeros(3), *directions(view), 1.0, (72, 80)), Look(**look), samples=samples)


def test_the_right_is_on_the_right_from_above_and_behind_and_on_the_left_from_the_front(device):
    scene = Scene(ball(), device=device)
    scene.relight(spots((12, 8, 4, 5), (-6, -10, -12, -5)), threshold=2)
    expected = {
        "superior": [(12, 8), (-6, -10)],
        "inferior": [(-12, 8), (6, -10)],
        "posterior": [(12, 4), (-6, -12)],
        "anterior": [(-12, 4), (6, -12)],
        "right": [(8, 4), (-10, -12)],
        "left": [(-8, 4), (10, -12)],
    }
    for view, places in expected.items():
        colour = warmth(shot(scene, view, opacity=0))
        np.testing.assert_allclose([place_of(colour), place_of(-colour)], places, atol=1.2, err_msg=view)


def test_a_ball_covers_a_disc_of_its_radius_by_its_opacity(device):
    scene = Scene(ball(), surface=50, device=device)
    alpha = shot(scene, (33, 21), samples=2)[..., 3] / 255
    assert np.sqrt(alpha.sum() / np.pi) == pytest.approx(RADIUS, abs=0.8) and not scene.tissue.stripped
    np.testing.assert_allclose(place_of(alpha), 0, atol=0.1)
    assert shot(scene, "left", opacity=0.6)[36, 40, 3] == round(0.6 * 255)


def test_a_cut_or_a_lower_opacity_shows_a_deep_source(device):
    scene = Scene(ball(), surface=50, device=device)
    scene.relight(spots((0, 0, 0, 5)), threshold=4)
    assert not warmth(shot(scene, "superior")).any()
    for view, look in [("superior", {"opacity": 0.2}), ("superior", {"cut": ("z", 0)}), ("left", {"cut": ("x", 0)})]:
        assert warmth(shot(scene, view, glow=5, **look))[36, 40] > 45
    assert not warmth(shot(scene, "superior", cut=("z", 0), glow=0)).any()
    # The camera's side goes: a cap is left from above, and the rest of the ball from below.
    cap, rest = (shot(scene, view, cut=("z", -16), glow=0)[..., 3] > 127 for view in ("superior", "inferior"))
    face = RADIUS + 1.5  # a cut shows darker tissue too, down to 5/8 of the surface's value
    assert np.sqrt(cap.sum() / np.pi) == pytest.approx(np.sqrt(face**2 - 16**2), abs=0.8)
    assert np.sqrt(rest.sum() / np.pi) == pytest.approx(RADIUS, abs=1)


def test_the_floor_of_a_groove_is_darker_than_a_plain_that_faces_the_same_way(real_device):
    def grooved(x, y, z):
        return (np.maximum(abs(x), abs(y)) < 24) & (z > -20) & (z < np.where(abs(x) < 2, -4, 10))

    scene = Scene(image((32,) * 3, 2 * np.eye(3), grooved), surface=0.5, device=real_device)
    grey = shot(scene, "superior")[36, :, 1]
    assert grey[40] < 0.4 * grey[54] and abs(int(grey[25]) - grey[54]) < 5


@pytest.mark.parametrize("seed", range(3))
def test_storage_order_and_tilt_of_either_grid_do_not_move_the_light(real_device, seed):
    rng = np.random.default_rng(seed)
    order = list(itertools.permutations(np.eye(3)))[seed + 1] * np.array([-1, 1, 1])
    tilts = Rotation.random(2, rng).as_matrix()
    scene = Scene(ball(tilts[0] @ order * (4, 5, 6), 17), device=real_device)
    scene.relight(spots((13, -7, 5, 3), matrix=tilts[1] @ order.T * (2, 3, 2.5)), threshold=1)
    for view, place in (("superior", (13, -7)), ("posterior", (13, 5))):
        np.testing.assert_allclose(place_of(warmth(shot(scene, view, opacity=0))), place, atol=1)


def test_new_light_replaces_the_old(device):
    scene = Scene(ball(), device=device)
    dark = shot(scene, "right")
    scene.relight(spots((22, 0, 0, 5)), threshold=2)
    assert scene.shining > 0 and warmth(shot(scene, "right")).any()
    scene.relight(spots((22, 0, 0, 5)), threshold=6)
    assert scene.shining == 0
    np.testing.assert_array_equal(shot(scene, "right"), dark)


def test_the_devices_agree(device):
    given = ball(), spots((15, 8, 14, 5), (-6, -10, 18, -4))
    options = {"size": (40, 30), "opacity": 0.7, "cut": ("y", -8)}
    ours, theirs = (light(*given, **options, device=where).astype(int) for where in (device, "cpu"))
    assert ours.shape == (30, 40, 4) and warmth(ours).max() > 45 and warmth(ours).min() < -45
    assert (np.abs(ours - theirs) > 1).mean() < 0.002


def test_a_transparent_picture_laid_over_a_background_is_the_one_with_that_background():
    given = ball(), spots((22, 0, 10, 5))
    clear, black, white = (
        light(*given, size=48, background=name, device="cpu") / 255 for name in (None, "black", "white")
    )
    colour, alpha = clear[..., :3], clear[..., 3:]
    np.testing.assert_allclose(colour * alpha, black[..., :3], atol=0.01)
    np.testing.assert_allclose(colour * alpha + 1 - alpha, white[..., :3], atol=0.01)
    assert alpha[0, 0] == 0 and black[..., 3].min() == 1


def test_a_large_picture_is_made_in_strips_without_a_seam(real_device):
    scene = Scene(ball(), device=real_device)
    tall = scene.picture(Camera(np.zeros(3), *directions("left"), 0.5, (8100, 280)), Look())
    seam = (1 << 21) // 280
    centre = np.array([0, 0, 0.5 * (seam - 4050)])
    across = scene.picture(Camera(centre, *directions("left"), 0.5, (8100, 280)), Look())
    assert tall[4050, 140, 3] == 255
    assert np.abs(across[seam - 60 : seam + 60].astype(int) - tall[3990:4110]).mean() < 0.05


def test_voxels_shine_from_the_threshold_on_and_no_brighter_than_the_peak():
    values = np.array([0, 1.99, 2, -2, 4, -6, 9], np.float32)
    np.testing.assert_allclose(emission(values, 2, 6), [0, 0, 0.25, -0.25, 0.625, -1, 1])
    np.testing.assert_array_equal(emission(values, None, None) != 0, np.abs(values) >= 3.6)
    np.testing.assert_array_equal(emission(np.float32([0, 1, 1]), 1, None), [0, 1, 1])


@given(st.floats(-179, 179), st.floats(-90, 90))
def test_a_view_s_angles_come_back(azimuth, elevation):
    forward, up = directions((azimuth, elevation))
    np.testing.assert_allclose(angles_of(forward, up), (azimuth, elevation), atol=1e-4)
    assert abs(forward @ up) < 1e-9 and up[2] >= 0


def test_gaps_count_as_nothing_and_the_inputs_are_left_alone():
    anatomy, activity = ball(), spots((22, 0, 10, 5))
    holed = [volume.with_data(np.where(volume.data > 1e-3, volume.data, np.nan)) for volume in (anatomy, activity)]
    before = [volume.data.copy() for volume in holed]
    np.testing.assert_array_equal(*(light(*pair, size=24, device="cpu") for pair in (holed, (anatomy, activity))))
    for volume, values in zip(holed, before, strict=True):
        np.testing.assert_array_equal(volume.data, values)


def test_a_mask_limits_the_anatomy():
    anatomy = ball()
    lower = anatomy.with_data(np.indices(anatomy.shape)[0] < 6)
    rows, columns = np.nonzero(light(anatomy, spots((0, 0, 0, 1)), glow=0, mask=lower, view="left", size=60)[..., 0])
    assert np.ptp(rows) / np.ptp(columns) == pytest.approx(0.55, abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": -1}, "threshold must be"),
        ({"peak": 0}, "peak must be"),
        ({"glow": np.nan}, "glow must be"),
        ({"opacity": 2}, "from 0 to 1"),
        ({"cut": ("w", 3)}, "cut must be"),
        ({"cut": 3}, "cut must be"),
        ({"view": "top"}, "'superior'"),
        ({"view": (1, 2, 3)}, "azimuth"),
        ({"size": 10**6}, "size must be"),
        ({"background": "red"}, "background must be"),
        ({"surface": 0}, "surface must be"),
        ({"anatomy": np.zeros((9, 9, 9))}, "nothing brighter than 0"),
        ({"anatomy": np.ones((9, 9))}, "anatomy must be 3D"),
        ({"activity": np.ones((2, 9, 9, 9))}, "activity must be 3D"),
        ({"activity": np.ones((9, 9, 9))}, "not on the grid"),
        ({"activity": mg.Volume(np.ones((4, 4, 4)), np.eye(4) + 500 * np.eye(4, k=3))}, "lies outside"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(mg.MedGPUError, match=message):
        light(**{"anatomy": ball(), "activity": spots((0, 0, 0, 1)), "size": 8, "device": "cpu"} | options)


def test_a_threshold_that_nothing_reaches_is_pointed_out():
    with pytest.warns(mg.MedGPUWarning, match="nothing shines"):
        light(ball(), spots((0, 0, 0, 1)), threshold=3, size=8, device="cpu")


def test_too_little_memory_is_refused_and_progress_can_cancel(monkeypatch):
    def cancel(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        light(ball(), spots((0, 0, 0, 1)), progress=cancel)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "2MB")
    with pytest.raises(mg.MedGPUError, match="needs at least"):
        light(ball(), spots((0, 0, 0, 1)))


def test_the_motor_map_is_warm_over_the_right_hemisphere_of_the_template(data, real_device):
    from nilearn.datasets import load_mni152_template

    motor = data("files/nifti/motor_zmap_10426.nii.gz")
    colour = warmth(light(load_mni152_template(), motor, threshold=3.1, view="superior", size=200, device=real_device))
    (right, _), (left, _) = place_of(colour), place_of(-colour)
    assert 25 < right < 50 and -50 < left < -25


def test_a_noisy_scan_s_surface_encloses_its_grey_and_white_matter():
    truth = samples.brain()
    tissue = Scene(truth.t1, device="cpu").tissue
    expected = (truth.tissue >= 2).sum() * truth.t1.voxel_mm3
    assert (tissue.values > tissue.level).sum() * tissue.voxel_mm**3 == pytest.approx(expected, rel=0.08)


def test_the_scalp_of_a_real_head_is_removed(data, real_device):
    head = mg.load(data("files/nifti/someones_anatomy.nii.gz"))
    tissue = Scene(head, device=real_device).tissue
    parts = np.bincount(ndimage.label(mg.Volume(tissue.values).__array__() > tissue.level)[0].ravel())[1:]
    assert tissue.stripped and parts.max() > 0.99 * parts.sum()
    assert 0.7 < parts.sum() * tissue.voxel_mm**3 / 1e6 < 1.4  # litres, within the middle of the cortex


def test_a_tests_map_shines_from_its_own_threshold_and_a_map_that_would_mislead_is_refused():
    plain = spots((10, 0, 0, 20), (-10, 0, 0, 6))
    tested = plain.knowing(meaning=Meaning("statistic", threshold=5))
    scene, shining = Scene(ball(), device="cpu"), []
    for activity in plain, tested:
        scene.relight(activity)
        shining.append(scene.shining)
    assert shining[0] < shining[1] == np.count_nonzero(plain.data >= 5)
    with pytest.raises(mg.MedGPUError, match="p values"):
        scene.relight(plain.knowing(meaning=Meaning("p")))
    scene.anatomy = scene.anatomy.knowing(entities={"space": "T1w"})
    with pytest.raises(mg.MedGPUError, match="MNI152NLin6Asym space"):
        scene.relight(plain.knowing(entities={"space": "MNI152NLin6Asym"}))
