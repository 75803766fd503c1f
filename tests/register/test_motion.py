"""Motion correction, against known movements that SciPy's splines apply."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu import compute
from napari_medgpu.fmri.preprocessing import preprocess
from napari_medgpu.register.rigid.motion import MotionCorrector

UNITS = np.repeat([1, np.pi / 180], 3)  # from mm and degrees
AFFINE = np.diag([4.0, 4.0, 6.0, 1.0])


def moved(image, affine, motion):
    """The head, turned about the middle of the image and then shifted."""
    axes, middle = affine[:3, 2::-1], (np.array(image.shape) - 1) / 2
    back = np.linalg.inv(axes) @ Rotation.from_euler("xyz", motion[3:]).as_matrix().T
    offset = middle - back @ (axes @ middle + motion[:3])
    return ndimage.affine_transform(image.astype(float), back @ axes, offset, order=3, mode="nearest")


def phantom(shape):
    radius = sum(axis**2 for axis in np.ix_(*(np.linspace(-1, 1, n + 2)[1:-1] for n in shape)))
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 1.2)
    return ndimage.gaussian_filter((radius < 0.5) * (1000 + 200 * texture / texture.std()), 0.7)


def correct(frames, affine, device):
    return preprocess(mg.Volume(np.stack(frames), affine), steps=["motion"], reference=0, device=device)


def errors(result, truth):
    """The length of the error in mm and in degrees, for each volume but the reference."""
    error = (result.tables["motion"].to_numpy()[1:, :6] - truth) / UNITS
    return np.linalg.norm(error.reshape(-1, 2, 3), axis=2)


@pytest.mark.parametrize("scan", ["fmri/task_av/bold.nii.gz", "files/nifti/epi_coronal_oblique.nii.gz"])
def test_5_mm_and_5_degrees_are_recovered_in_a_real_noisy_volume(real_device, data, scan):
    epi, random = mg.load(data(scan)), np.random.default_rng(0)
    truth = np.vstack([random.uniform(-5, 5, (6, 6)), np.full(6, 5)]) * UNITS
    frames = np.array([epi.data[0], *(moved(epi.data[0], epi.affine, motion) for motion in truth)])
    frames += random.normal(0, 0.01 * np.percentile(frames[0], 95), frames.shape)
    assert errors(correct(frames, epi.affine, real_device), truth).max() < 0.06


def test_activation_and_brightness_are_not_taken_for_motion(real_device, data):
    epi = mg.load(data("fmri/task_av/bold.nii.gz"))
    image, (z, y, x) = epi.data[0].astype(float), np.ogrid[:21, :64, :64]
    regions = [(1.5 * (z - 7)) ** 2 + (y - 9) ** 2 + (x - 35) ** 2 < radius**2 for radius in (5, 10)] + [x < 32]
    frames = [image, *(image * (1 + 0.05 * region) for region in regions), 1.3 * image, 0.5 * image + 500]
    assert errors(correct(frames, epi.affine, real_device), 0).max() < 0.03


def test_the_head_is_put_back(device):
    image, truth = phantom((14, 24, 20)), np.array([2, -3, 1.5, 3, -2, 4]) * UNITS
    displaced = moved(image, AFFINE, truth)
    result = correct([image, displaced], AFFINE, device)
    assert errors(result, truth).max() < 0.1 and not result.warnings
    np.testing.assert_allclose(result["bold"].data[0], image, atol=0.01)
    back = Rotation.from_euler("xyz", truth[3:]).inv()
    by_scipy = moved(displaced, AFFINE, np.r_[-back.apply(truth[:3]), back.as_euler("xyz")])
    assert np.std((result["bold"].data[1] - by_scipy)[1:-1]) < 0.01 * np.std(displaced - image)


@settings(max_examples=10)
@given(
    motion=st.tuples(*[st.floats(-5, 5)] * 6),
    tilt=st.tuples(*[st.floats(-3, 3)] * 3),
    mirror=st.sampled_from([1, -1]),
    brightness=st.sampled_from([1e-20, 1, 1e20]),
)
def test_the_table_is_in_scanner_axes_however_the_image_is_stored(motion, tilt, mirror, brightness):
    affine = np.eye(4)
    affine[:3] = np.c_[Rotation.from_rotvec(tilt).as_matrix() * (4 * mirror, 3, 5), (90, -20, 7)]
    image, truth = brightness * phantom((22, 36, 28)), np.array(motion) * UNITS
    assert errors(correct([image, moved(image, affine, truth)], affine, "cpu"), truth).max() < 0.05


def test_a_shift_to_the_right_is_positive_and_framewise_displacement_is_powers():
    image = phantom((14, 24, 24))
    frames = [image, np.roll(image, 1, axis=2), ndimage.rotate(image, -4, (1, 2), reshape=False)]
    table = correct(frames, AFFINE, "cpu").tables["motion"]
    assert list(table) == ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "framewise_displacement"]
    turn = np.radians(4)  # from +x towards +y
    expected = [[0] * 6 + [np.nan], [4, 0, 0, 0, 0, 0, 4], [0, 0, 0, 0, 0, turn, 4 + 50 * turn]]
    np.testing.assert_allclose(table, expected, atol=0.01, rtol=0.02)


@pytest.mark.parametrize(
    ("shape", "motion"),
    [((1, 30, 26), (3, -4, 0, 0, 0, 5)), ((26, 30, 1), (0, 3, -2, 4, 0, 0)), ((3, 30, 26), (1, 2, 0, 0, 0, -3))],
)
def test_a_single_slice_or_thin_slab_is_aligned_within_its_plane(device, shape, motion):
    image, truth = phantom(shape), np.array(motion) * UNITS
    result = correct([image, moved(image, AFFINE, truth)], AFFINE, device)
    assert errors(result, truth).max() < 0.05 and "within their plane" in result.warnings[0]
    assert not result.tables["motion"].to_numpy()[1, :6][truth == 0].any()


@pytest.mark.parametrize("spoilt", ["blank", "noise"])
def test_a_spoilt_volume_is_named_and_gets_its_neighbours_motion(real_device, spoilt):
    image = phantom((14, 24, 20))
    bad = np.random.default_rng(0).normal(0, 300 * (spoilt == "noise"), image.shape)
    result = correct([image, np.roll(image, 1, axis=1), bad], AFFINE, real_device)
    assert "could not be aligned with the reference (2;" in result.warnings[0]
    np.testing.assert_allclose(result.tables["motion"]["trans_y"], [0, 4, 4], atol=0.02)


@pytest.mark.parametrize("where", [0, 1, slice(None)])
def test_a_wild_voxel_does_not_hold_the_head(real_device, where):
    image, truth = phantom((22, 36, 28)), 2 * UNITS
    frames = np.array([image, moved(image, AFFINE, truth)])
    frames[where, 10, 14, 12] = 1e8
    assert errors(correct(frames, AFFINE, real_device), truth).max() < 0.05


def test_what_leaves_the_field_of_view_leaves_the_mask(real_device):
    tall = phantom((30, 24, 20))
    result = correct([tall[9:21], tall[10:22]], AFFINE, real_device)  # the head sinks by a slice
    assert result.tables["motion"]["trans_z"][1] == pytest.approx(-6, abs=0.05)
    assert not result["mask"].data[0].any() and result["mask"].data[[1, -1], 12, 10].all()
    assert "out of the field of view" in result.warnings[0]


def test_one_volume_at_a_time_gives_the_same_as_a_batch(device):
    image = phantom((14, 24, 20))
    frames = [moved(image, AFFINE, size * UNITS) for size in (0.1, 4, -2)]
    with compute.on(device) as backend:
        corrector, volumes = MotionCorrector(backend, image, AFFINE), backend.upload(np.array(frames), np.float32)
        singly = [corrector.estimate(volume[None])[0][0] for volume in volumes]
        np.testing.assert_allclose(singly, corrector.estimate(volumes)[0], atol=1e-4)


def test_aligning_without_transfers_gives_the_same_as_estimating_and_undoing(device):
    image = phantom((14, 24, 20))
    frames = np.float32([moved(image, AFFINE, 4 * UNITS), moved(image, AFFINE, -UNITS), np.zeros_like(image)])
    frames[1, 7, 12, 10] = 1e4 * image.max()
    with compute.on(device) as backend:
        corrector, volumes = MotionCorrector(backend, image, AFFINE), backend.upload(frames)
        aligned, found = corrector.align(volumes, backend.upload(corrector.spike_limits(frames)))
        (poses, trusted), (expected, _) = corrector.poses_and_validity(found), corrector.estimate(volumes)
        np.testing.assert_array_equal(poses, expected)
        assert trusted.tolist() == [True, True, False]
        undone = backend.download(corrector.undo(volumes, poses))
        np.testing.assert_allclose(backend.download(aligned), undone, rtol=1e-4, atol=1e-4 * image.max())
