"""Layers with different tilts in one space. The truth is a ball that all scans hold at one place in the scanner."""

import nibabel
import numpy as np
import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from napari.components import ViewerModel
from napari.layers import Vectors
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.core.volume import Header
from napari_medgpu.plugin import napari_private
from napari_medgpu.plugin.layers import colours, peak_marker, space

pytestmark = pytest.mark.filterwarnings("error:Non-orthogonal slicing")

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


EPI, T1 = scan("epi", 20, 4, (17, 0, 0), (3, -6, 5)), scan("T1", 40, 2)
angles = st.tuples(*[st.sampled_from([0, -9, 17, 40, 100])] * 3)


@settings(max_examples=12)
@given(epi_degrees=angles, t1_degrees=st.none() | angles, anatomy_first=st.booleans())
def test_a_result_lies_on_the_anatomy_whatever_their_tilts_and_order(epi_degrees, t1_degrees, anatomy_first):
    viewer, t1 = ViewerModel(), scan("T1", 40, 2, t1_degrees or epi_degrees)
    result = result_on(scan("epi", 20, 4, epi_degrees, (3, -6, 5)))
    for item in (t1, result)[:: 1 if anatomy_first else -1]:
        mg.show(item, viewer)
    layer = viewer.layers["t (epi)"]
    np.testing.assert_allclose(ball_in_world(layer), ball_in_world(viewer.layers["T1"]), atol=0.6)
    assert [(other.name, other.visible) for other in viewer.layers] == [("T1", True), ("t (epi)", True)]
    for shown, volume in ((layer, result["t"]), (viewer.layers["T1"], t1)):
        np.testing.assert_array_equal(mg.from_layer(shown).data, volume.data)
        np.testing.assert_array_equal(mg.from_layer(shown).affine, volume.affine)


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
        ball = ball_in_world(viewer.layers["T1"])
        for layer in shown:
            k, j, i = layer.world_to_data([0, *ball][-layer.ndim :])[-3:]
            np.testing.assert_allclose((i, 19 - j, 19 - k), voxel[:3], atol=0.1)
            if isinstance(layer, Vectors):  # one line, followed through the anatomy, runs from back to front
                ends = [layer.data_to_world(layer.data[0, 0] + step * layer.data[0, 1]) for step in (0, 1)]
                beneath = viewer.layers["T1"]
                k, j, i = np.subtract(*map(beneath.world_to_data, ends))
                along = mg.from_layer(beneath).affine[:3, :3] @ (i, j, k)
                np.testing.assert_allclose(np.abs(along) / np.linalg.norm(along), (0, 1, 0), atol=1e-3)


def test_the_peak_is_ringed_on_the_anatomy_and_the_result_is_saved_as_computed(viewer, tmp_path):
    mg.show(T1, viewer)
    (layer,) = mg.show(result_on(EPI), viewer)
    peak_marker.go_to(BALL_MM, layer, viewer)
    ring, ball = viewer.layers["peak"], ball_in_world(viewer.layers["T1"])
    np.testing.assert_allclose([ring.data_to_world(ring.data[0]), viewer.dims.point], [ball, ball], atol=2)
    layer.save(str(tmp_path / "t.nii"))
    saved = nibabel.load(tmp_path / "t.nii")
    np.testing.assert_allclose(saved.affine, EPI.affine, atol=1e-5)
    np.testing.assert_array_equal(saved.get_fdata().T, 10 * EPI.data)


def ball_in_scanner(layer, viewer):
    return nibabel.affines.apply_affine(space.world_to_ras(viewer), ball_in_world(layer))


def mask_on(volume, name="mask"):
    return mg.Volume((volume.data > 0.5).astype(np.uint8), volume.affine, name=name, header=Header(intent_code=1002))


def drawn(layer):
    """The values that napari hands to the canvas, and the world's two displayed coordinates of each."""
    shown = layer._slice_input.displayed
    values = layer._slice.image.raw
    places = layer._transforms.simplified.set_slice(shown)(np.indices(values.shape[:2]).reshape(2, -1).T + 0.5)
    half_a_voxel = layer._data_to_world.set_slice(shown).linear_matrix.sum(axis=1) / 2  # as the canvas does
    return values.reshape(len(places), -1), places - half_a_voxel


@settings(max_examples=10)
@given(degrees=angles, t1_degrees=angles, order=st.permutations(range(3)), kind=st.sampled_from(["3D", "4D", "lazy"]))
def test_each_pixel_shows_the_voxel_that_nibabel_finds_there(degrees, t1_degrees, order, kind):
    import dask.array

    viewer = ViewerModel()
    affine = scan("epi", 10, 4, degrees, (3, -6, 5)).affine @ np.diag([1, 0.75, 1.5, 1])
    values = np.arange(3 * 7 * 9 * 8, dtype=np.int16).reshape(3, 7, 9, 8)
    data = {"3D": values[2], "4D": values, "lazy": dask.array.from_array(values, chunks=(1, 7, 9, 8))}[kind]
    mg.show(scan("T1", 20, 4, t1_degrees), viewer)
    (layer,) = mg.show(mg.Volume(data, affine, tr=None if kind == "3D" else 2.0), viewer)
    lead = viewer.dims.ndim - 3
    viewer.dims.order = (*range(lead), *(lead + axis for axis in order))
    viewer.dims.point = (4,) * lead + viewer.dims.point[lead:]
    space.move_crosshair(viewer, (affine @ (4.2, 3.9, 3.1, 1))[:3])
    found, places = drawn(layer)
    world = np.tile(viewer.dims.point[-3:], (len(places), 1))
    world[:, order[1:]] = places
    voxels = nibabel.affines.apply_affine(np.linalg.solve(affine, space.world_to_ras(viewer)), world)
    expected = ndimage.map_coordinates(values[2].T, voxels.T, float, order=0, mode="grid-constant", cval=np.nan)
    is_clear = (np.abs(voxels - voxels.round()) < 0.499).all(axis=1)
    np.testing.assert_array_equal(found[is_clear, 0], expected[is_clear])
    assert np.isfinite(expected).sum() > 30
    assert layer.get_value(viewer.dims.point, world=True) == values[2, 3, 4, 4]


def test_only_the_frame_in_view_is_read(viewer):
    import dask.array

    def read(block, block_id):
        frames.add(block_id[0])
        return block

    frames = set()
    lazy = dask.array.from_array(_run(30).data, chunks=(1, -1, -1, -1)).map_blocks(read, meta=np.float32([]))
    mg.show(T1, viewer)
    (layer,) = mg.show(mg.Volume(lazy, EPI.affine, tr=2.0), viewer)
    frames.clear()
    viewer.dims.set_point(0, 14)
    assert napari_private.is_cut(layer) and frames == {7}


def test_dropped_files_lie_in_one_space_and_are_saved_as_they_were(viewer, open_scan, tmp_path):
    for volume in (T1, mask_on(EPI)):
        mg.save(volume, tmp_path / f"{volume.name}.nii")
        layer = open_scan(tmp_path / f"{volume.name}.nii")
        np.testing.assert_allclose(ball_in_world(layer), -BALL_MM[::-1], atol=1)
    layer.save(str(tmp_path / "again.nii"))
    before, after = (nibabel.load(tmp_path / name) for name in ("mask.nii", "again.nii"))
    np.testing.assert_array_equal(after.affine, before.affine)
    np.testing.assert_array_equal(after.dataobj, before.dataobj)


def test_the_brush_turns_the_view_to_the_masks_own_slices_and_nothing_moves_in_the_scanner(viewer):
    (t1,) = mg.show(T1, viewer)
    (epi,) = mg.show(EPI, viewer)
    mark = viewer.add_points([-BALL_MM[::-1]], units=t1.units)
    viewer.layers.selection.active = epi
    viewer._new_labels()
    mask = viewer.layers[-1]
    viewer.layers.remove(epi)
    space.move_crosshair(viewer, BALL_MM)
    assert napari_private.is_cut(mask)
    mask.mode = "paint"
    assert not napari_private.is_cut(mask) and napari_private.is_cut(t1)
    np.testing.assert_allclose([space.crosshair_of(viewer), ball_in_scanner(t1, viewer)], [BALL_MM] * 2, atol=0.1)
    np.testing.assert_allclose(mark.data_to_world(mark.data[0]), viewer.dims.point)
    assert list(mark._view_indices) == [0]
    mask.brush_size = 1
    mask.paint(mask.world_to_data(viewer.dims.point), 1)
    space.choose_axes(viewer, None)
    painted = mg.from_layer(mask)
    assert np.argwhere(painted.data.T).tolist() == [np.linalg.solve(EPI.affine, [*BALL_MM, 1])[:3].round().tolist()]
    np.testing.assert_array_equal([painted.affine, mg.from_layer(t1).affine], [EPI.affine, T1.affine])
    assert mask.mode == "pan_zoom" and np.array_equal(t1.affine.affine_matrix, np.eye(4))


@pytest.mark.parametrize("contour", [0, 1])
def test_a_script_paints_and_undoes_on_a_mask_that_is_cut(viewer, contour):
    mg.show(T1, viewer)
    (mask,) = mg.show(mask_on(EPI), viewer)
    mask.contour = contour
    space.move_crosshair(viewer, (EPI.affine @ (12, 15, 7, 1))[:3])
    before = drawn(mask)[0].copy()
    index = np.rint(mask.world_to_data(viewer.dims.point)).astype(int)
    for edit in (lambda: mask.paint(index, 7), lambda: mask.data_setitem(tuple(index[:, None]), 7)):
        edit()
        values, places = drawn(mask)
        assert values[np.linalg.norm(places - viewer.dims.point[1:], axis=1).argmin()] == 7
        assert mask.get_value(viewer.dims.point, world=True) == 7
        mask.undo()
        np.testing.assert_array_equal(drawn(mask)[0], before)


def test_whose_axes_the_slices_follow(viewer):
    (epi,) = mg.show(EPI, viewer)
    (t1,) = mg.show(T1, viewer)
    assert not space.is_tilted(epi) and space.is_tilted(t1)  # the first
    epi.visible = False
    assert space.is_tilted(t1)  # or blinking between the two would turn the head
    viewer.layers.remove(epi)
    assert not space.is_tilted(t1)
    t1.visible = False
    (epi,) = mg.show(EPI, viewer)
    assert not space.is_tilted(epi)  # the only one in sight
    space.choose_axes(viewer, None)
    viewer.layers.remove(t1)
    assert space.is_tilted(epi)
    np.testing.assert_allclose(ball_in_world(epi), -BALL_MM[::-1], atol=0.3)
    viewer.layers.clear()
    assert not space.is_tilted(mg.show(EPI, viewer)[0])


def test_a_drawn_mask_keeps_its_place_when_its_scan_gives_way_to_another(viewer):
    (epi,) = mg.show(EPI, viewer)
    viewer._new_labels()
    mask = viewer.layers[-1]
    mask.data = (epi.data > 0.5).astype(np.uint8)
    viewer.layers.remove(epi)
    (t1,) = mg.show(T1, viewer)
    np.testing.assert_allclose(ball_in_world(mask), ball_in_world(t1), atol=1)
    np.testing.assert_array_equal(mg.from_layer(mask).affine, EPI.affine)


def test_a_scan_with_the_same_tilt_and_another_centre_keeps_its_own_slices(viewer):
    mg.show(EPI, viewer)
    other = scan("other", 30, 3, (17, 0, 0), (20, -30, 25))
    (layer,) = mg.show(mg.Volume(other.data, other.affine.astype(np.float32)), viewer)
    assert not space.is_tilted(layer)
    np.testing.assert_allclose(ball_in_scanner(layer, viewer), BALL_MM, atol=0.3)


def test_running_again_and_resetting_the_transform_leave_a_result_in_its_place(viewer):
    mg.show(T1, viewer)
    for result in (result_on(EPI), result_on(scan("epi", 20, 4, (0, -9, 17)))):
        (layer,) = mg.show(result, viewer)
        layer._reset_affine()
        np.testing.assert_allclose(ball_in_scanner(layer, viewer), BALL_MM, atol=0.3)
        np.testing.assert_array_equal(mg.from_layer(layer).affine, result["t"].affine)
    assert len(viewer.layers) == 2


def test_a_layer_that_is_moved_by_hand_is_saved_where_it_is_seen(viewer):
    mg.show(EPI, viewer)
    (layer,) = mg.show(T1, viewer)
    layer.translate += (10, 0, -4)
    space.choose_axes(viewer, None)
    moved = mg.from_layer(layer)
    centre = ndimage.center_of_mass(moved.data * (moved.data > 0.1))[::-1]
    np.testing.assert_allclose(
        nibabel.affines.apply_affine(moved.affine, centre), ball_in_scanner(layer, viewer), atol=1e-4
    )
    np.testing.assert_allclose(ball_in_scanner(layer, viewer), BALL_MM + np.array([4, 0, -10]), atol=0.3)


def test_fibres_are_drawn_where_the_plane_passes_through_their_voxels(viewer):
    mg.show(T1, viewer)
    lines = mg.show(_tensor(), viewer)[-1]
    lines.visible = True
    space.move_crosshair(viewer, BALL_MM)
    middles = np.array([lines.data_to_world(start + step / 2) for start, step in lines.data[lines._view_indices]])
    assert len(middles) == 20 * 20 and np.abs(middles[:, 0] - viewer.dims.point[0]).max() <= 2
    on_canvas = lines._transforms.simplified.set_slice((1, 2))(lines._view_data[:, 0] + lines._view_data[:, 1] / 2)
    np.testing.assert_allclose(on_canvas, middles[:, 1:], atol=0.7)


def test_colours_are_clear_outside_their_grid_and_interpolation_is_the_layers_own(viewer):
    mg.show(T1, viewer)
    colour = next(layer for layer in mg.show(_tensor(), viewer) if getattr(layer, "rgb", False))
    colour.visible = True
    values, places = drawn(colour)
    assert values[0, 3] == 0 and values[np.linalg.norm(places, axis=1).argmin(), 3] == 255
    (epi,) = mg.show(EPI, viewer)
    space.move_crosshair(viewer, BALL_MM)
    errors = []
    for interpolation in ("nearest", "linear"):
        epi.interpolation2d = interpolation
        values, places = drawn(epi)
        errors.append(np.nanmax(np.abs(values[:, 0] - np.exp(-((places + BALL_MM[1::-1]) ** 2).sum(axis=1) / 40))))
    assert errors[1] < 0.7 * errors[0]


def test_slicing_in_the_background_cuts_too(viewer):
    mg.show(T1, viewer)
    (layer,) = mg.show(EPI, viewer)
    response = layer._slicing_state._make_slice_request(viewer.dims)()
    np.testing.assert_array_equal(response.image.raw, layer._slice.image.raw)
    assert response.image.raw.shape != layer.data.shape[1:]


def test_layers_of_other_plugins_are_left_to_napari(viewer):
    mg.show(EPI, viewer)
    with pytest.warns(UserWarning, match="Non-orthogonal"):
        layer = viewer.add_image(np.ones((4, 4, 4)), rotate=(20, 20, 0), units=("mm",) * 3, rgb=False)
    assert not napari_private.is_cut(layer)


def test_over_a_real_anatomy_each_voxel_of_a_tilted_scan_meets_the_tissue_that_nibabel_names(viewer, open_scan, data):
    paths = [data(f"files/nifti/someones_{name}.nii.gz") for name in ("epi", "anatomy")]
    epi, anatomy = map(open_scan, paths)
    index = np.argwhere(epi.data > np.percentile(epi.data, 80))[::20]
    at = np.array([anatomy.world_to_data(epi.data_to_world(place)) for place in index])
    shown = ndimage.map_coordinates(anatomy.data, at.T, order=1)
    theirs = [nibabel.load(path) for path in paths]
    voxels = np.array(epi.data.shape[::-1]) - 1 - index[:, ::-1]  # both files are RAS
    there = nibabel.affines.apply_affine(np.linalg.inv(theirs[1].affine) @ theirs[0].affine, voxels)
    np.testing.assert_allclose(shown, ndimage.map_coordinates(theirs[1].get_fdata(), there.T, order=1), atol=0.01)


@given(top=st.floats(1e-4, 1e5))
def test_a_signed_colour_bar_has_a_label_on_either_side_of_0(top):
    from vispy.visuals.axis import _get_ticks_talbot

    low, high = colours.significant_appearance(np.array([top, -top / 2]))["contrast_limits"]
    ticks = _get_ticks_talbot(low, high, 1 / 96, 2)
    assert top <= high < 1.5 * top and (np.abs(ticks) <= 1.0001 * high).sum() >= 3
