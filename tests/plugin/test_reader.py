import nibabel
import numpy as np
import pytest
from napari.layers import Image, Labels
from napari.utils.notifications import notification_manager

import napari_medgpu as mg


@pytest.fixture
def notices(monkeypatch):
    seen = []
    monkeypatch.setattr(notification_manager, "dispatch", lambda notice: seen.append(notice.message))
    return seen


def test_a_series_gets_a_time_slider_in_seconds(viewer, write_scan, open_scan):
    layer = open_scan(write_scan(np.ones((3, 5, 6, 7), np.float32), np.eye(4), "Tête 1.NII.GZ", tr=1.5))
    assert (layer.name, layer.rgb, layer.ndim) == ("Tête 1", False, 4)  # an axis of 3 is no colour
    assert (viewer.dims.range[0].step, viewer.dims.nsteps[0], str(layer.units[0])) == (1.5, 7, "second")


def test_scans_with_and_without_a_tr_keep_their_units_together(viewer, write_scan, open_scan):
    open_scan(write_scan(np.ones((4, 5, 6, 7), np.float32), np.eye(4), "bold.nii", tr=2))
    open_scan(write_scan(np.ones((4, 5, 6, 7), np.float32), np.eye(4), "subjects.nii"))
    assert viewer.layers.units is not None


def test_contrast_ignores_nan_and_an_outlier(write_scan, open_scan):
    values = np.random.default_rng(0).uniform(0, 100, (20, 20, 20)).astype(np.float32)
    values[0], values[5, 5, 5] = np.nan, 1e9
    np.testing.assert_allclose(open_scan(write_scan(values, np.eye(4))).contrast_limits, (0, 100), atol=1)


@pytest.mark.parametrize("value", [0, 7, -3, np.nan])
def test_a_constant_image_opens(value, write_scan, open_scan):
    low, high = open_scan(write_scan(np.full((4, 4, 4), value, np.float32), np.eye(4))).contrast_limits
    assert low < high


def test_an_atlas_opens_as_labels(data, open_scan):
    path = data("files/nifti/bigbrain_labels.nii.gz")
    layer = open_scan(path)
    assert isinstance(layer, Labels)
    assert np.array_equal(mg.from_layer(layer).data.T, nibabel.load(path).dataobj)


@pytest.mark.parametrize(("value", "kind"), [(2, Labels), (0.5, Image), (np.nan, Image)])
def test_floats_marked_as_labels_open_as_labels_only_if_no_value_changes(value, kind, tmp_path, open_scan):
    image = nibabel.Nifti1Image(np.full((4, 4, 4), value, np.float32), np.eye(4))
    image.header.set_intent("label")
    image.to_filename(tmp_path / "regions.nii")
    assert type(open_scan(tmp_path / "regions.nii")) is kind


@pytest.mark.parametrize(("step", "kind"), [(0, Labels), (0.001, Image), (1, Image)])
def test_a_name_makes_labels_only_of_a_few_whole_numbers(step, kind, write_scan, open_scan):
    values = 1 + step * np.arange(216, dtype=np.float32).reshape(6, 6, 6)
    assert type(open_scan(write_scan(values, np.eye(4), "brain_mask.nii"))) is kind


def test_a_stack_of_files_is_one_4d_layer(write_scan, open_scan, oblique):
    maps = np.random.default_rng(0).random((3, 4, 5, 6), np.float32)
    layer = open_scan([write_scan(values, oblique, f"{n}.nii") for n, values in enumerate(maps)], stack=True)
    np.testing.assert_array_equal(mg.from_layer(layer).data, maps.transpose(0, 3, 2, 1))


def test_doubts_and_a_dropped_tilt_are_told(notices, write_scan, open_scan, oblique):
    open_scan(write_scan(np.ones((4, 4, 4, 2), np.float32), np.eye(4), tr=2))
    assert notices == []
    open_scan(write_scan(np.ones((4, 4, 4, 2), np.float32), oblique, tr=2000))
    assert "TR of 2000 s" in notices[0]
    assert "tilted by 20 degrees" in notices[1]


@pytest.mark.parametrize(("keep", "cause"), [(0, "is empty"), (100, "cut short"), (500, "truncated")])
def test_a_damaged_file_is_refused_with_its_cause(keep, cause, viewer, write_scan, open_scan):
    path = write_scan(np.ones((8, 8, 8), np.float32), np.eye(4), "scan.nii")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(mg.MedGPUError, match=cause):
        open_scan(path)
    assert not viewer.layers
