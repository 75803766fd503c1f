import shutil

import nibabel
import numpy as np
import pytest
from napari.layers import Image, Labels
from napari.utils.notifications import notification_manager
from support.dicom import image, save, write_slices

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


def test_a_point_source_stands_out_from_an_even_background(write_scan, open_scan):
    values = np.ones((20, 16, 16), np.float32)
    values[5, 5, 5] = 1000
    assert open_scan(write_scan(values, np.eye(4))).contrast_limits == [1, 1000]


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


def test_doubts_are_told(notices, write_scan, open_scan, oblique):
    open_scan(write_scan(np.ones((4, 4, 4, 2), np.float32), np.eye(4), tr=2))
    assert notices == []
    open_scan(write_scan(np.ones((4, 4, 4, 2), np.float32), oblique, tr=2000))
    assert "TR of 2000 s" in notices[0]
    assert len(notices) == 1


@pytest.mark.parametrize(("keep", "cause"), [(0, "is empty"), (100, "cut short"), (500, "truncated")])
def test_a_damaged_file_is_refused_with_its_cause(keep, cause, viewer, write_scan, open_scan):
    path = write_scan(np.ones((8, 8, 8), np.float32), np.eye(4), "scan.nii")
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(mg.MedGPUError, match=cause):
        open_scan(path)
    assert not viewer.layers


def patches(labels):
    """Cubes of 6 voxels with these values, in an empty background."""
    return np.pad(np.kron(np.reshape(labels, (-1, 4, 4)), np.ones((6, 6, 6))), 3).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("Schaefer400", patches(np.random.default_rng(0).permutation(400)), Labels),
        ("AAL", patches(2001 + 10 * np.arange(160)), Labels),
        ("phantom", patches(100 * np.arange(16)), Image),
        ("ramp", patches(np.add.outer(np.arange(20), np.add.outer(np.arange(4), np.arange(4)))), Image),
        ("brainmask", np.random.default_rng(0).integers(0, 200, (20, 20, 20)).astype(np.uint8), Image),
    ],
)
def test_an_atlas_is_told_by_its_patches(write_scan, open_scan, name, values, kind):
    assert type(open_scan(write_scan(values, np.eye(4), f"{name}.nii"))) is kind


@pytest.mark.parametrize(
    ("name", "is_overlay"),
    [
        *((name, True) for name in ("zstat1", "spmT_0001", "motor z-map", "sub-1_stat-t_statmap", "thresh_zfstat2")),
        *((name, False) for name in ("T1map", "t2_map", "fmap", "sub-01_fmap", "ctmap", "a_tfce_corrp_tstat1")),
    ],
)
def test_a_statistic_is_told_by_its_name_and_is_clear_near_zero(write_scan, open_scan, name, is_overlay):
    layer = open_scan(write_scan(np.linspace(-8, 8, 64, dtype="f4").reshape(4, 4, 4), np.eye(4), f"{name}.nii"))
    opacity = layer.colormap.map(np.interp([-5, 0, 2, 5], layer.contrast_limits, [0, 1]))[:, 3]
    assert opacity.tolist() == ([1, 0, 0, 1] if is_overlay else [1] * 4)


def test_complex_values_open_as_a_magnitude_over_a_hidden_phase(viewer, write_scan, open_scan):
    open_scan(write_scan(np.full((4, 4, 4), 3j, np.complex64), np.eye(4)))
    found = [(layer.name, layer.visible, layer.data.max()) for layer in viewer.layers]
    assert found == [("scan_phase", False, pytest.approx(np.pi / 2)), ("scan_magnitude", True, 3)]


@pytest.mark.parametrize("shape", [(4, 5), (4, 5, 6), (4, 5, 6, 2)])
def test_colour_is_shown_as_colour(viewer, write_scan, open_scan, tmp_path, oblique, shape):
    values = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8).view([(c, "u1") for c in "RGB"])[..., 0]
    layer = open_scan(write_scan(values, oblique))
    if len(shape) == 4:
        assert [(each.colormap.name, each.visible) for each in viewer.layers] == [("red", 1), ("green", 1), ("blue", 1)]
        np.testing.assert_array_equal(mg.from_layer(layer).data.T, values["R"])
    else:
        assert layer.rgb and layer.save(str(tmp_path / "copy.nii"))
        np.testing.assert_array_equal(np.squeeze(nibabel.load(tmp_path / "copy.nii").dataobj), values)


@pytest.mark.parametrize("suffix", [".MGZ", ".nrrd", ".mif.gz"])
def test_a_layer_is_saved_and_opened_in_other_formats(write_scan, open_scan, tmp_path, oblique, suffix):
    values = np.random.default_rng(0).integers(0, 999, (3, 4, 5, 6), np.int16)
    open_scan(write_scan(values, oblique, tr=1.5)).save(str(tmp_path / f"é 1{suffix}"), plugin="napari-medgpu")
    volume = mg.from_layer(open_scan(tmp_path / f"é 1{suffix}"))
    assert np.array_equal(volume.data.T, values) and np.allclose(volume.affine, oblique, atol=1e-4) and volume.tr == 1.5


def test_a_result_folder_opens_and_loads(open_scan, tmp_path):
    result = mg.cluster.kmeans(np.arange(64.0).reshape(4, 4, 4), 2, device="cpu")
    mg.save(result, tmp_path / "found")
    assert isinstance(open_scan(tmp_path / "found"), Labels) and isinstance(mg.load(tmp_path / "found"), mg.Result)
    np.testing.assert_array_equal(mg.load(tmp_path / "found", series="labels"), result["labels"])


@pytest.mark.parametrize("stack", [False, True])
def test_all_the_files_of_a_dicom_series_open_it_once(data, viewer, monkeypatch, stack):
    monkeypatch.setattr("napari.current_viewer", lambda: viewer)
    viewer.open(sorted(data("files/dicom/ct_tilt").iterdir()), plugin="napari-medgpu", stack=stack)
    assert [len(layer.data) for layer in viewer.layers] == [3]


def test_a_monochrome1_picture_is_shown_with_its_least_value_white(tmp_path, open_scan):
    values = np.arange(16, dtype=np.int16).reshape(1, 4, 4)
    (file,) = write_slices(tmp_path, values, Modality="CR", PhotometricInterpretation="MONOCHROME1")
    layer = open_scan(file.parent)
    np.testing.assert_array_equal(layer.colormap.map([0, 1])[:, :3], [[1, 1, 1], [0, 0, 0]])
    np.testing.assert_array_equal(np.sort(layer.data, axis=None), values.ravel())


def test_each_colour_clip_of_a_folder_is_in_colour_and_the_longest_is_shown(viewer, tmp_path):
    fields = {"Modality": "US", "SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}
    for count in (2, 3):
        timing = {"NumberOfFrames": count, "FrameTime": 20, "InstanceNumber": count}
        save(image(np.ones((count, 4, 6, 3), np.uint8), Rows=4, Columns=6, **fields, **timing), tmp_path / str(count))
    layers = viewer.open(tmp_path, plugin="napari-medgpu")
    assert [layer.colormap.name for layer in layers] == ["red", "green", "blue"] * 2
    assert [len(layer.data) for layer in layers if layer.visible] == [3] * 3


def test_a_dicom_folders_name_is_not_repeated(data, tmp_path):
    folder = shutil.copytree(data("files/dicom/two_series_ct"), tmp_path / "Quixote")
    with pytest.warns(mg.MedGPUWarning, match=r"^The DICOM folder holds 'CT 4 Scout view 1', .* beside 'CT 5"):
        mg.load(folder)
    with pytest.raises(mg.MedGPUError, match=r"^The DICOM folder holds several that fit 4"):
        mg.load(folder, series=4)
    assert len(mg.load(folder, series=5).data) == 5


def test_the_scan_is_in_sight_and_selected_wherever_its_scout_lies(viewer, monkeypatch, tmp_path):
    monkeypatch.setattr("napari.current_viewer", lambda: viewer)
    values = np.arange(1, 81, dtype=np.int16).reshape(5, 4, 4)
    for series, at in ((1, [-100]), (3, [100])):
        write_slices(tmp_path, values[:1], series=series, at=at, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_slices(tmp_path, values, series=2)
    viewer.open(tmp_path, plugin="napari-medgpu")
    scan = viewer.layers.selection.active
    assert scan.name == "MR 2" and [layer.visible for layer in viewer.layers] == [False, False, True]
    assert scan.world_to_data(viewer.dims.point)[0] == pytest.approx(2, abs=0.4)


def opacities(layer):
    low, high = layer.contrast_limits
    return layer.colormap.map(((mg.from_layer(layer).data - low) / (high - low)).ravel())[:, 3]


@pytest.mark.parametrize("name", ["t", "p_fwe"])
@pytest.mark.parametrize("has_record", [True, False])
def test_a_results_map_opens_alone_as_its_overlay(tmp_path, open_scan, name, has_record):
    maps = np.random.default_rng(0).normal(size=(10, 5, 6, 7))
    maps[:, 2, 2:4, 2:4] += 3
    result = mg.fmri.group_test(mg.Volume(maps, np.eye(4)), device="cpu")
    mg.save(result, tmp_path / "result")
    path = tmp_path / "result" / f"{name}.nii.gz"
    if has_record:
        path = shutil.copy(path, tmp_path / "sub-1_any.nii.gz")
    else:  # only result.json says what it is
        nibabel.Nifti1Image(result[name].data.T, np.eye(4)).to_filename(path)
    layer = open_scan(path)
    significant = result["p_fwe"].data.ravel() <= 0.05
    assert significant.sum() >= 4
    assert np.array_equal(opacities(layer) > 0.5, significant)
    assert layer.blending == "translucent_no_depth"


def test_fsl_s_one_minus_p_opens_as_an_overlay(write_scan, open_scan):
    values = np.random.default_rng(0).random((5, 6, 7), np.float32)
    layer = open_scan(write_scan(values, np.eye(4), "tbss_tfce_corrp_tstat1.nii.gz"))
    assert np.array_equal(opacities(layer) > 0.5, values.T.ravel() > 0.95)


def test_a_kurtosis_map_opens_in_the_range_of_tissue_whatever_its_air_holds(write_scan, open_scan):
    values = np.where(np.arange(1000) % 3, np.linspace(0.2, 1.4, 1000), 10).reshape(10, 10, 10).astype(np.float32)
    assert open_scan(write_scan(values, np.eye(4), "sub-01_mk.nii.gz")).contrast_limits == [0, 2]
