"""Results over an anatomy with another tilt. The truth is a ball that both scans hold at one place in the scanner."""

import nibabel
import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from napari.components import ViewerModel
from napari.layers import Image, Vectors
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.plugin.layers import alignment, colours, peak_marker

BALL_MM = np.array([12, -15, 9])


def scan(name, side, size_mm, degrees=(0, 0, 0), centre=(0, 0, 0)):
    axes = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * (-size_mm, size_mm, size_mm)
    affine = nibabel.affines.from_matvec(axes, centre - axes @ np.full(3, (side - 1) / 2))
    points = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices((side,) * 3)[::-1], 0, -1))
    return mg.Volume(np.exp(-((points - BALL_MM) ** 2).sum(axis=-1) / 40).astype(np.float32), affine, name=name)


def result_on(volume):
    maps = [Map(volume.map_of(10 * volume.data, "t"), "statistic", "", threshold=3.0)]
    return Record("test").result(volume, maps, device="", settings={}, summary={})


def ball_in_world(layer):
    values = np.asarray(layer.data)
    return np.array(layer.data_to_world(ndimage.center_of_mass(values * (values > 0.1 * values.max()))))


def anatomy_in_sight(viewer):
    (layer,) = [layer for layer in viewer.layers if layer.visible and layer.name.startswith("T1")]
    return layer


EPI, T1 = scan("epi", 20, 4, (17, 0, 0), (3, -6, 5)), scan("T1", 40, 2)
angles = st.tuples(*[st.sampled_from([0, -9, 17, 40, 100])] * 3)


@settings(max_examples=12)
@given(epi_degrees=angles, t1_degrees=st.none() | angles, anatomy_first=st.booleans())
def test_a_result_lies_on_the_anatomy_whatever_their_tilts_and_order(epi_degrees, t1_degrees, anatomy_first):
    viewer, t1 = ViewerModel(), scan("T1", 40, 2, t1_degrees or epi_degrees)
    result = result_on(scan("epi", 20, 4, epi_degrees, (3, -6, 5)))
    for item in (t1, result)[:: 1 if anatomy_first else -1]:
        mg.show(item, viewer)
    layer, beneath = viewer.layers["t (epi)"], anatomy_in_sight(viewer)
    np.testing.assert_allclose(ball_in_world(layer), ball_in_world(beneath), atol=0.6)
    np.testing.assert_array_equal(mg.from_layer(layer).data, result["t"].data)
    if beneath.name != "T1":
        assert viewer.layers.index(beneath) < viewer.layers.index(layer)
        saved = mg.from_layer(beneath)
        centre = ndimage.center_of_mass(saved.data * (saved.data > 0.1))[::-1]
        np.testing.assert_allclose(nibabel.affines.apply_affine(saved.affine, centre), BALL_MM, atol=0.3)


def test_without_this_they_would_be_far_apart(viewer):
    (one,), (other,) = mg.show(EPI, viewer), mg.show(T1, viewer)
    assert np.linalg.norm(ball_in_world(one) - ball_in_world(other)) > 2


def _run(frames):
    noise = np.random.default_rng(0).normal(0, 0.02, (frames, *EPI.shape))
    return mg.Volume((1 + EPI.data + noise).astype(np.float32), EPI.affine, name="epi", tr=2.0)


def _tensor():
    vectors = np.random.default_rng(0).normal(size=(12, 3))
    gradients = mg.dmri.Gradients([0, *[1000] * 11], vectors, frame="scanner")
    signal = np.exp(-gradients.bvals * (0.3e-3 + 1.4e-3 * gradients.bvecs[:, 1] ** 2))  # fibres from back to front
    dwi = mg.Volume(signal[:, None, None, None] * (1 + EPI.data), EPI.affine, name="epi", gradients=gradients)
    return mg.dmri.fit(dwi, "tensor", device="cpu")


_EVENTS = pandas.DataFrame({"onset": [10, 40], "duration": 14, "trial_type": "task"})
OPERATORS = {
    "smooth": lambda: mg.filters.smooth(EPI, 4, device="cpu"),
    "preprocess": lambda: mg.fmri.preprocess(_run(8), steps=["smooth"], device="cpu"),
    "subject": lambda: mg.fmri.subject_test(
        _run(40), _EVENTS, "task", mask=EPI.data > 0.01, n_permutations=20, device="cpu"
    ),
    "group": lambda: mg.fmri.group_test(_run(6), device="cpu"),
    "tensor": _tensor,
    "kmeans": lambda: mg.cluster.kmeans(EPI, 2, device="cpu"),
}


@pytest.mark.parametrize("operator", OPERATORS)
def test_every_layer_of_an_operators_result_lies_on_the_anatomy(operator):
    result = OPERATORS[operator]()
    voxel = np.linalg.solve(EPI.affine, [*BALL_MM, 1])
    for items in ((T1, result), (result, T1)):
        viewer = ViewerModel()
        shown = {id(item): mg.show(item, viewer) for item in items}[id(result)]
        ball = ball_in_world(anatomy_in_sight(viewer))
        for layer in shown:
            k, j, i = layer.world_to_data([0, *ball][-layer.ndim :])[-3:]
            np.testing.assert_allclose((i, 19 - j, 19 - k), voxel[:3], atol=0.1)
            if isinstance(layer, Vectors):  # one line, followed through the anatomy, runs from back to front
                ends = [layer.data_to_world(layer.data[0, 0] + step * layer.data[0, 1]) for step in (0, 1)]
                beneath = anatomy_in_sight(viewer)
                k, j, i = np.subtract(*map(beneath.world_to_data, ends))
                along = mg.from_layer(beneath).affine[:3, :3] @ (i, j, k)
                np.testing.assert_allclose(np.abs(along) / np.linalg.norm(along), (0, 1, 0), atol=1e-3)


def test_the_peak_is_ringed_on_the_anatomy_and_the_result_is_saved_as_computed(viewer, tmp_path):
    mg.show(T1, viewer)
    (layer,) = mg.show(result_on(EPI), viewer)
    peak_marker.go_to(BALL_MM, layer, viewer)
    ring, ball = viewer.layers["peak"], ball_in_world(anatomy_in_sight(viewer))
    np.testing.assert_allclose([ring.data_to_world(ring.data[0]), viewer.dims.point], [ball, ball], atol=2)
    layer.save(str(tmp_path / "t.nii"))
    saved = nibabel.load(tmp_path / "t.nii")
    np.testing.assert_allclose(saved.affine, EPI.affine, atol=1e-5)
    np.testing.assert_array_equal(saved.get_fdata().T, 10 * EPI.data)


def test_the_anatomy_follows_the_result_that_last_came_into_sight(viewer):
    (t1,) = mg.show(T1, viewer)
    (tilted,) = mg.show(result_on(EPI), viewer)
    copy = anatomy_in_sight(viewer)
    assert viewer.layers.selection.active is tilted
    (straight,) = mg.show(result_on(T1), viewer)
    assert anatomy_in_sight(viewer) is t1 and not tilted.visible
    tilted.visible = True
    assert anatomy_in_sight(viewer) is copy and not straight.visible
    mg.show(result_on(EPI), viewer)
    assert len(viewer.layers) == 4


def test_showing_the_original_by_hand_is_allowed_with_a_warning(viewer, monkeypatch):
    monkeypatch.setattr(alignment, "show_warning", (warnings := []).append)
    (t1,) = mg.show(T1, viewer)
    mg.show(result_on(EPI), viewer)
    assert not warnings
    t1.visible = True
    assert t1.visible and "does not line up" in warnings[0]


def test_layers_that_were_side_by_side_line_up_when_the_tiles_go(viewer):
    viewer.canvas.grid.enabled = True
    (t1,), (layer,) = mg.show(T1, viewer), mg.show(result_on(EPI), viewer)
    assert anatomy_in_sight(viewer) is t1
    viewer.canvas.grid.enabled = False
    np.testing.assert_allclose(ball_in_world(layer), ball_in_world(anatomy_in_sight(viewer)), atol=0.6)


def test_a_second_anatomy_is_not_left_out_of_line_beneath_the_first(viewer):
    (second,) = mg.show(scan("T1 again", 40, 2, (0, 0, 20)), viewer)
    mg.show(T1, viewer)
    (layer,) = mg.show(result_on(EPI), viewer)
    anatomy_in_sight(viewer).visible = False
    second.visible = True
    beneath = anatomy_in_sight(viewer)
    assert beneath.name == "T1 again (lined up)"
    np.testing.assert_allclose(ball_in_world(layer), ball_in_world(beneath), atol=0.6)


@pytest.mark.parametrize("result_first", [True, False])
def test_a_scan_that_is_no_anatomy_gets_one_warning(viewer, monkeypatch, result_first):
    monkeypatch.setattr(alignment, "show_warning", (warnings := []).append)
    for item in (EPI, *(scan("pet", 20, 4), result_on(EPI))[:: -1 if result_first else 1], result_on(EPI)):
        mg.show(item, viewer)
    assert len(warnings) == 1 and "pet does not line up with t (epi)" in warnings[0]


def test_an_anatomy_that_cannot_be_resampled_is_hidden(viewer, monkeypatch):
    monkeypatch.setattr(alignment, "show_warning", (warnings := []).append)
    monkeypatch.setenv("MEDGPU_MEMORY_LIMIT", "1kB")
    (t1,) = mg.show(T1, viewer)
    (layer,) = mg.show(result_on(EPI), viewer)
    assert layer.visible and not t1.visible and "could not be lined up" in warnings[0]


def test_over_a_real_anatomy_each_voxel_of_a_tilted_result_meets_the_tissue_that_nibabel_names(viewer, open_scan, data):
    paths = [data(f"files/nifti/someones_{name}.nii.gz") for name in ("epi", "anatomy")]
    epi, _ = map(open_scan, paths)
    (labels,) = mg.show(mg.cluster.kmeans(mg.from_layer(epi), 2, device="cpu"), viewer)[-1:]
    beneath = next(layer for layer in reversed(viewer.layers) if isinstance(layer, Image) and layer.visible)
    index = np.argwhere(epi.data > np.percentile(epi.data, 80))[::20]
    at = np.array([beneath.world_to_data(labels.data_to_world(place)) for place in index])
    shown = ndimage.map_coordinates(beneath.data, at.T, order=1)
    theirs = [nibabel.load(path) for path in paths]
    voxels = np.array(epi.data.shape[::-1]) - 1 - index[:, ::-1]  # both files are RAS
    there = nibabel.affines.apply_affine(np.linalg.inv(theirs[1].affine) @ theirs[0].affine, voxels)
    assert np.corrcoef(shown, ndimage.map_coordinates(theirs[1].get_fdata(), there.T, order=1))[0, 1] > 0.97


@given(top=st.floats(1e-4, 1e5))
def test_a_signed_colour_bar_has_a_label_on_either_side_of_0(top):
    from vispy.visuals.axis import _get_ticks_talbot

    volume = mg.Volume(np.array([[top, -top / 2]]))
    low, high = colours.significant_appearance(Map(volume, "statistic", "", two_sided=True))["contrast_limits"]
    ticks = _get_ticks_talbot(low, high, 1 / 96, 2)
    assert top <= high < 1.5 * top and (np.abs(ticks) <= 1.0001 * high).sum() >= 3
