import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_medgpu import MedGPUError, Volume

OBLIQUE = np.array([[1.9, 0.5, 0, -30], [-0.5, 1.9, 0.3, 12], [0, -0.2, 3, 7], [0, 0, 0, 1]])


@given(axes=st.permutations([0, 1, 2]), flips=st.lists(st.sampled_from([1, -1]), min_size=3, max_size=3))
def test_a_mask_stored_in_another_order_selects_the_same_voxels(axes, flips):
    mask = np.random.default_rng(0).integers(0, 2, (4, 5, 6)).astype(np.uint8)
    turned = nibabel.Nifti1Image(mask, OBLIQUE).as_reoriented(np.array([axes, flips]).T)
    inside = Volume(np.zeros((2, 6, 5, 4)), OBLIQUE).mask_from(Volume(np.asarray(turned.dataobj).T, turned.affine))
    np.testing.assert_array_equal(inside, mask.T)


@given(frames=st.integers(1, 5), dtype=st.sampled_from(["u1", ">i2", "f4", "f8"]), order=st.sampled_from("CF"))
def test_scatter_undoes_gather(frames, dtype, order):
    rng = np.random.default_rng(frames)
    volume, mask = Volume(rng.integers(1, 99, (frames, 3, 4, 5)).astype(dtype, order)), rng.random((3, 4, 5)) < 0.5
    rows = volume.gather(mask)
    np.testing.assert_array_equal(rows, volume.data[:, mask])
    np.testing.assert_array_equal(volume.scatter(rows, mask, "x"), volume.data * mask)
    np.testing.assert_array_equal(volume.scatter(volume.gather(None), None, "x"), volume.data)


def test_a_4d_mask_counts_if_its_painted_frames_agree():
    volume, painted = Volume(np.zeros((3, 1, 2, 2))), np.zeros((3, 1, 2, 2))
    painted[1, 0, 0] = [2, np.nan]
    assert volume.mask_from(Volume(painted)).tolist() == [[[True, False], [False, False]]]
    painted[2, 0, 1, 1] = 1
    with pytest.raises(MedGPUError, match="differs from frame to frame"):
        volume.mask_from(Volume(painted))


@pytest.mark.parametrize("change", [np.diag([1, 1, 1.05, 1]), np.eye(4) + 0.5 * np.eye(4, k=3), np.diag([-1, 1, 1, 1])])
def test_a_mask_of_the_same_shape_in_another_place_is_refused(change):
    ones = np.ones((4, 4, 4))
    with pytest.raises(MedGPUError, match=r"roi is not on the grid of scan \(the same shape, but"):
        Volume(ones, OBLIQUE, name="scan").mask_from(Volume(ones, OBLIQUE @ change, name="roi"))


@pytest.mark.parametrize(
    ("data", "affine", "message"),
    [
        ("text", None, "not str"),
        (np.ones((2, 2), complex), None, "complex128"),
        (np.ones((2, 0, 2)), None, "none empty"),
        (np.ones((2,) * 5), None, "2, 3 or 4 axes"),
        (np.ones((2, 2)), np.eye(3), "4x4"),
        (np.ones((2, 2)), np.full((4, 4), np.nan), "finite"),
        (np.ones((2, 2)), np.diag([1, 0, 1, 1]), "singular"),
    ],
)
def test_what_is_no_image_is_refused(data, affine, message):
    with pytest.raises(MedGPUError, match=message):
        Volume(data, affine)


def test_the_hidden_values_of_a_masked_array_count_as_missing():
    np.testing.assert_array_equal(Volume(np.ma.masked_equal([[1, 2]], 2)).data, [[1, np.nan]])
