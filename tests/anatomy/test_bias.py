"""Bias correction, against planted fields."""

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.anatomy import bias


def tissues(shape):
    random = np.random.default_rng(0)
    pattern = ndimage.gaussian_filter(random.normal(size=shape), 1)
    return (np.where(pattern > 0, 900, 600) * random.normal(1, 0.02, shape)).astype(np.float32)


def field_on(shape):
    return 1 + 0.25 * np.sin(sum(np.ix_(*(np.linspace(-0.5, 0.7, length) for length in shape))))


def spread(ratio):
    return ratio.std() / ratio.mean()


@pytest.mark.parametrize("shape", [(18, 21, 20), (60, 70)])
def test_a_planted_field_is_removed_and_the_brightness_kept(real_device, shape):
    truth = tissues(shape)
    shaded = truth * field_on(shape)
    corrected = mg.anatomy.correct_bias(shaded, mask="all", levels=3, device=real_device)
    assert spread(corrected / truth) < 0.015 and spread(shaded / truth) > 0.1
    assert np.log(corrected / shaded).mean() == pytest.approx(0, abs=1e-3)
    np.testing.assert_array_equal(corrected, mg.anatomy.correct_bias(shaded, mask="all", levels=3, device=real_device))


def test_the_devices_agree(device):
    shaded = tissues((5, 6, 7)) * field_on((5, 6, 7))
    ours, theirs = (mg.anatomy.correct_bias(shaded, mask="all", levels=1, device=name) for name in (device, "cpu"))
    np.testing.assert_allclose(ours, theirs, rtol=5e-3)


def test_frames_share_one_field_and_bad_voxels_stay(real_device):
    shape = (14, 15, 16)
    frames = np.stack([tissues(shape), tissues(shape) / 2]) * field_on(shape)
    frames[0, 3, 3, 3:7] = np.nan, np.inf, 0, -5
    scan = mg.Volume(frames, np.eye(4), tr=2)
    corrected = mg.anatomy.correct_bias(scan, mask=np.ones(shape), levels=2, device=real_device)
    assert corrected.tr == 2 and corrected.history[-1].action == "bias-corrected"
    np.testing.assert_allclose(corrected.data[0, 4:], 2 * corrected.data[1, 4:], rtol=1e-6)
    assert np.count_nonzero(~np.isfinite(corrected.data)) == 2
    assert spread(corrected.data[1] / tissues(shape)) < 0.03


def test_a_nibabel_image_comes_back_as_one_and_a_constant_one_unchanged():
    image = nibabel.Nifti1Image(np.full((8, 9, 10), 5, np.int16), np.eye(4))
    np.testing.assert_allclose(mg.anatomy.correct_bias(image, device="cpu").get_fdata(), 5, rtol=1e-3)


@pytest.mark.parametrize(
    ("values", "message"),
    [(np.zeros((9, 9, 9)), "too few voxels above 0"), (np.resize([-1000, 40, 900], (9, 9, 9)), "is a CT")],
)
def test_images_without_a_field_are_refused(values, message):
    with pytest.raises(mg.MedGPUError, match=message):
        mg.anatomy.correct_bias(values, device="cpu")


@given(st.lists(st.floats(-1, 1), min_size=4, max_size=12))
def test_a_subdivided_spline_is_the_same_curve(coefficients):
    count = len(coefficients)
    coarse, fine = (bias._basis(np.arange(-3, 40), slice(2, 33), length) for length in (count, 2 * count - 3))
    np.testing.assert_allclose(fine @ bias._subdivision(count) @ coefficients, coarse @ coefficients, atol=1e-12)


def test_white_matter_is_more_even_than_before_a_field_was_planted(data, real_device):
    brain = mg.load(data("anatomy/labelled/1003_t1.nii.gz"))
    white = ndimage.binary_erosion(mg.load(data("anatomy/labelled/1003_tissues.nii.gz")).data == 3)
    corrected = mg.anatomy.correct_bias(brain.data * field_on(brain.shape), mask=brain.data, device=real_device)
    assert spread(corrected[white]) < spread(brain.data[white])
