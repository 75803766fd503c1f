"""Which voxels are clustered by default, and what the results say of it."""

import numpy as np
import pytest

import napari_medgpu as mg

AFFINE = np.diag([3.0, 3.0, 3.0, 1.0])
SHAPE = 8, 16, 16
X = np.indices(SHAPE)[2]
COVERED = X < 12


def partly_covered(frames):
    """Two groups of voxels, and zeros where there are no data."""
    random = np.random.default_rng(0)
    courses = 10 + 3 * np.array([np.cos(np.arange(frames)), np.sin(np.arange(frames))])
    data = np.moveaxis(courses[(X < 6) * 1], -1, 0) + random.normal(0, 0.05, (frames, *SHAPE))
    return mg.Volume(np.float32(data * COVERED), AFFINE).knowing(covered=COVERED)


@pytest.mark.parametrize("method", ["kmeans", "tissues", "parcels", "directions", "compress", "sweep", "predict"])
@pytest.mark.parametrize("mask", [None, np.ones(SHAPE)], ids=["no mask", "a larger mask"])
def test_voxels_without_data_are_left_out_and_the_result_says_so(method, mask):
    image = partly_covered(3)
    k = mg.cluster.kmeans(image, 2, device="cpu") if method == "predict" else 2
    result = getattr(mg.cluster, method)(image, k, mask=mask, device="cpu")
    labels = result["labels"].data
    assert not labels[~COVERED].any() and ((labels == labels[0, 0, 0]) == (X < 6)).all()
    for found in (result.mask.data, *(result[name].covered for name in result)):
        np.testing.assert_array_equal(found, COVERED)
    assert any("512 voxels that an input does not cover" in text for text in result.warnings) == (mask is not None)


def test_without_auto_mask_the_zeros_are_data():
    assert mg.cluster.kmeans(partly_covered(3), 3, auto_mask=False, device="cpu")["labels"].data.all()


def test_a_mask_that_misses_the_data_is_refused():
    with pytest.raises(mg.MedGPUError, match="no data in the voxels"):
        mg.cluster.kmeans(partly_covered(3), 2, mask=~COVERED, device="cpu")


@pytest.mark.parametrize("says_so", [True, False], ids=["our maps", "another tool's maps"])
def test_tissues_need_every_image_to_have_data(says_so):
    noise = np.random.default_rng(0).normal(0, 0.05, (2, *SHAPE))
    whole = mg.Volume(2.0 + (X < 6) + noise[0], AFFINE)
    part = mg.Volume((3.0 - (X < 6) + noise[1]) * COVERED, AFFINE).knowing(covered=COVERED if says_so else None)
    labels = mg.cluster.tissues([whole, part], 2, device="cpu")["labels"].data
    np.testing.assert_array_equal(labels, COVERED * (1 + (X < 6)))


@pytest.mark.parametrize(
    ("image", "mask", "is_head"),
    [
        ("files/nifti/mniLR.nii.gz", None, True),
        ("anatomy/heads/oasis1001_t1.nii.gz", None, True),
        ("anatomy/heads/oasis1001_t1.nii.gz", "anatomy/heads/oasis1001_mask.nii.gz", False),
        ("anatomy/labelled/1001_t1.nii.gz", None, False),
    ],
)
def test_tissues_find_the_brain_of_a_whole_head(data, image, mask, is_head):
    result = mg.cluster.tissues(data(image), mask=mask and data(mask), max_iter=1, device="cpu")
    assert result["labels"].data.max() == 3
    assert not any("whole head" in text for text in result.warnings)
    assert ("brain_found" in result.summary) == result.settings["correct_bias"] == is_head


def test_a_reconstruction_keeps_the_history_and_adds_to_it():
    image = partly_covered(6).after("smoothed", "filters.smooth", fwhm_mm=4)
    rebuilt = mg.cluster.compress(image, 2, components=1, device="cpu")["reconstruction"]
    assert [step.action for step in rebuilt.history] == ["smoothed", "denoised", "masked"]
    assert rebuilt.known.smoothed_mm == 4 and not rebuilt.known.floor_removed


def test_parcels_follow_neither_the_air_nor_the_drift_but_do_follow_a_bolus(real_device):
    random = np.random.default_rng(0)
    _, y, x = np.indices(SHAPE)
    head, left, front = (y - 7.5) ** 2 + (x - 7.5) ** 2 < 36, x < 8, y < 8
    time = np.linspace(-1, 1, 60)[:, None, None, None]
    signals = random.normal(0, 2, (2, 60, 1, 1, 1))
    data = 20 + head * (1000 + np.where(left, *signals) + np.where(front, 10, -10) * time)
    run = mg.Volume(data + random.normal(size=data.shape), AFFINE, tr=2)

    def same_as_a_corner(image, **options):
        labels = mg.cluster.parcels(image, 2, position_weight=0, device=real_device, **options)["labels"].data
        assert ((labels > 0) == head).all()
        return labels == labels[0, 5, 5]

    np.testing.assert_array_equal(same_as_a_corner(run), head & left)
    np.testing.assert_array_equal(same_as_a_corner(run, detrend=False), head & front)
    bolus = run.with_data(run.data - 300 * head * np.exp(-50 * time**2))
    assert not mg.cluster.parcels(bolus, 2, device=real_device).settings["detrend"]
