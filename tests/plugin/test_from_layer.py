import dask.array
import nibabel
import numpy as np
import pytest
from napari.layers._layer_actions import _duplicate_layer, _project

import napari_medgpu as mg

VALUES = np.random.default_rng(0).random((4, 5, 6, 7), np.float32)


@pytest.fixture
def scan(viewer, oblique):
    gradients = mg.dmri.Gradients([0, 1000, 1000, 1000], [[0, 0, 0], [0.6, 0.8, 0], [0, 1, 0], [0, 0, 1]])
    return mg.show(mg.Volume(VALUES, oblique, tr=2, gradients=gradients), viewer)[0]


def position_of(value, volume):
    return nibabel.affines.apply_affine(volume.affine, np.argwhere(np.asarray(volume) == value)[0][:-4:-1])


def test_a_plain_array_has_no_place_and_is_shown_as_napari_would(viewer):
    plain = viewer.add_image(VALUES)
    volume = mg.from_layer(plain)
    assert not volume.placed
    (shown,) = mg.show(mg.Volume(VALUES, tr=3), viewer)
    np.testing.assert_array_equal(shown.data, VALUES)
    np.testing.assert_array_equal(shown.extent.world, plain.extent.world)
    assert (shown.units, shown.axis_labels) == (plain.units, plain.axis_labels)
    assert mg.from_layer(shown).tr == 3


def test_a_foreign_layer_gives_its_voxel_size_in_mm_and_its_tr_in_seconds(viewer):
    volume = mg.from_layer(viewer.add_image(VALUES, scale=(500, 40, 20, 10), units=("ms", "um", "um", "um")))
    np.testing.assert_allclose(volume.spacing_mm, (0.04, 0.02, 0.01))
    assert volume.tr == pytest.approx(0.5)
    np.testing.assert_array_equal(volume.data, VALUES)


def test_a_multiscale_dask_layer_gives_its_finest_level_unread(viewer):
    levels = [dask.array.from_array(VALUES[0]), dask.array.from_array(VALUES[0, ::2, ::2, ::2])]
    volume = mg.from_layer(viewer.add_image(levels, multiscale=True, rgb=False, scale=(3, 2, 1)))
    assert isinstance(volume.data, dask.array.Array)
    np.testing.assert_array_equal(volume, VALUES[0])


def test_an_array_on_disk_is_read_only_when_needed(viewer):
    class Stored:
        shape, dtype, ndim, size, chunks, values_read = VALUES.shape, VALUES.dtype, 4, VALUES.size, (1, 5, 6, 7), 0

        def __getitem__(self, index):
            self.values_read += VALUES[index].size
            return VALUES[index]

    stored = Stored()
    layer = viewer.add_image(stored, contrast_limits=(0, 1))
    stored.values_read = 0
    volume = mg.from_layer(layer)
    assert stored.values_read == 0
    np.testing.assert_array_equal(volume, VALUES)


def test_a_slice_in_time_is_a_series_and_is_shown_back_in_place(viewer):
    cine = viewer.add_image(VALUES[0], name="cine", scale=(0.05, 2, 2), units=("s", "mm", "mm"))
    volume = mg.from_layer(cine)
    assert (volume.shape, volume.tr) == ((5, 1, 6, 7), 0.05)
    np.testing.assert_allclose(mg.show(volume, viewer)[0].extent.world, cine.extent.world)


def test_napari_s_own_copies_of_a_scan_keep_its_grid(viewer, scan, oblique):
    _duplicate_layer(viewer.layers)
    _project(viewer.layers, axis=0, mode="max")
    _, duplicate, projection = viewer.layers
    for layer, expected in [(duplicate, VALUES), (projection, VALUES.max(axis=0))]:
        np.testing.assert_array_equal(mg.from_layer(layer).data, expected)
        np.testing.assert_array_equal(mg.from_layer(layer).affine, oblique)


def test_the_channels_of_a_colour_image_are_frames(viewer):
    picture = VALUES[0, :, :, :3]
    np.testing.assert_array_equal(mg.from_layer(viewer.add_image(picture, rgb=True)).data[1, 0], picture[..., 1])


def test_moving_a_layer_moves_its_affine_and_keeps_the_tilt(scan, oblique):
    scan.translate += (0, 10, 0, -4)  # down and to the patient's right, along the tilted axes of the view
    shift = oblique @ (4 / 2, -10 / 3, 0, 0)
    np.testing.assert_allclose(mg.from_layer(scan).affine - oblique, np.outer(shift, (0, 0, 0, 1)), atol=1e-9)


def test_rescaling_a_layer_changes_its_voxels_and_tr(scan):
    scan.scale *= (0.5, 2, 1, 1)
    volume = mg.from_layer(scan)
    np.testing.assert_allclose(volume.spacing_mm, (4, 6, 2))
    assert volume.tr == 2  # a diffusion scan's slider counts volumes, not time


def test_mirroring_a_layer_keeps_its_gradients_along_the_same_voxels(scan):
    scan.scale *= (1, 1, 1, -1)
    np.testing.assert_allclose(mg.from_layer(scan).gradients.bvecs[1], (-0.6, 0.8, 0))


def test_a_cropped_layer_keeps_its_voxels_in_place_and_drops_gradients_that_no_longer_fit(scan):
    whole = mg.from_layer(scan)
    scan.data = scan.data[:2, 1:, 2:, :-3]
    scan.translate += scan.scale * (0, 1, 2, 0)
    part, value = mg.from_layer(scan), scan.data[1, 2, 1, 3]
    np.testing.assert_allclose(position_of(value, part), position_of(value, whole), atol=1e-9)
    assert part.gradients is None


def test_labels_are_a_snapshot(viewer):
    layer = viewer.add_labels(np.zeros((5, 5), np.uint8))
    layer.paint((1, 1), 3)
    volume = mg.from_layer(layer)
    layer.paint((1, 1), 4)
    assert volume.data[1, 1] == 3


def test_a_mask_that_does_not_lie_over_its_scan_is_not_matched_by_shape(viewer):
    (scan,) = mg.show(mg.Volume(VALUES[0], np.diag([2, 2, 2, 1])), viewer)
    with pytest.raises(mg.MedGPUError, match="does not lie over"):
        mg.from_layer(viewer.add_labels(scan.data > 0.5), like=scan)
    with pytest.raises(mg.MedGPUError, match="does not lie over"):
        mg.from_layer(scan, like=viewer.add_image(scan.data))
    mask = viewer.add_labels(scan.data > 0.5, scale=scan.scale, translate=scan.translate)
    np.testing.assert_array_equal(mg.from_layer(mask, like=scan).data, VALUES[0] > 0.5)


def test_what_is_no_image_is_refused(viewer):
    with pytest.raises(mg.MedGPUError, match="not Points"):
        mg.from_layer(viewer.add_points())
    with pytest.raises(mg.MedGPUError, match="needs a napari viewer"):
        mg.show(mg.Volume(VALUES), None)
