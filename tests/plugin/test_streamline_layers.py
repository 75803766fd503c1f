"""Streamlines as layers: where they are drawn, and what is saved."""

import napari
import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from napari.components import ViewerModel
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.figures import segments
from napari_medgpu.plugin.layers import orientation, space
from napari_medgpu.plugin.layers.streamlines import segments_in_view

BALL_MM = np.array([12.0, -15, 9])
CROSS = [BALL_MM + np.outer(np.linspace(-20, 20, 6), axis) for axis in np.eye(3)]


def scan(name, side, size_mm, degrees=(0, 0, 0)):
    axes = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * (-size_mm, size_mm, size_mm)
    affine = nibabel.affines.from_matvec(axes, -axes @ np.full(3, (side - 1) / 2))
    points = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices((side,) * 3)[::-1], 0, -1))
    return mg.Volume(np.exp(-((points - BALL_MM) ** 2).sum(axis=-1) / 40).astype(np.float32), affine, name=name)


def many_lines(count):
    starts = np.random.default_rng(0).uniform(-20, 20, (count, 1, 3))
    return mg.Streamlines(starts + np.outer(range(4), (1, 2, 0)), per_line={"weight": np.arange(count, dtype="f4")})


angles = st.tuples(*[st.sampled_from([0, -9, 17, 40, 100])] * 3)


@settings(max_examples=10)
@given(t1_degrees=angles, own_degrees=st.none() | angles, anatomy_first=st.booleans())
def test_lines_cross_at_the_anatomy_whatever_their_tilts_and_order(t1_degrees, own_degrees, anatomy_first):
    viewer = ViewerModel()
    lines = mg.Streamlines(CROSS, grid=own_degrees and scan("dwi", 20, 4, own_degrees))
    for item in (scan("T1", 40, 2, t1_degrees), lines)[:: 1 if anatomy_first else -1]:
        mg.show(item, viewer)
    anatomy, layer = viewer.layers
    assert anatomy.name == "T1"
    ball = anatomy.data_to_world(ndimage.center_of_mass(np.asarray(anatomy.data)))
    viewer.dims.ndisplay = 3
    ends, colours = segments_in_view(layer)
    np.testing.assert_allclose(ends.reshape(3, -1, 3).mean(axis=1), [ball] * 3, atol=0.05)
    np.testing.assert_allclose(colours, np.repeat(np.eye(3), 5, axis=0), atol=1e-6)
    np.testing.assert_array_equal(mg.from_layer(layer).points, lines.points)


def test_a_slice_shows_only_the_part_of_a_line_within_its_slab(viewer):
    grid = scan("dwi", 21, 4)
    mg.show(grid, viewer)
    (layer,) = mg.show(mg.Streamlines([[(-30, 0, -30), (30, 0, 30)]], grid=grid), viewer)
    space.move_crosshair(viewer, (0, 0, 8))
    assert sorted(-segments_in_view(layer)[0][0, :, 1]) == pytest.approx([6, 10])
    viewer.dims.thickness = (20, 0, 0)
    assert sorted(-segments_in_view(layer)[0][0, :, 1]) == pytest.approx([-2, 18])
    space.move_crosshair(viewer, (0, 4, 8))
    orientation.show_plane(viewer, "Coronal", neurological=False)
    assert not len(segments_in_view(layer)[0])


@settings(max_examples=25)
@given(counts=st.lists(st.integers(0, 30), max_size=8), most=st.integers(1, 60))
def test_joined_steps_keep_each_lines_ends_and_never_join_two_lines(counts, most):
    lines = mg.Streamlines([[(line, point, 0) for point in range(count)] for line, count in enumerate(counts)])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "_MOST_SEGMENTS", most)
        ends = segments.Segments.of(lines).ends
    assert len(ends) <= most + len(counts) and (ends[:, 0, 0] == ends[:, 1, 0]).all()
    lengths = np.bincount(ends[:, 0, 0].astype(int), ends[:, 1, 1] - ends[:, 0, 1], len(counts))
    assert lengths.tolist() == [max(count - 1, 0) for count in counts]


@pytest.mark.filterwarnings("ignore:.*has no place for")
@pytest.mark.parametrize("suffix", [".tck", ".trk", ".trx"])
def test_a_sample_is_drawn_over_the_density_of_all_and_all_are_saved(suffix, viewer, tmp_path):
    lines = many_lines(segments.MOST_LINES + 500)
    mg.save(lines, tmp_path / f"in{suffix}")
    density, layer = viewer.open(tmp_path / f"in{suffix}", plugin="napari-medgpu")
    viewer.dims.ndisplay = 3
    assert len(segments_in_view(layer)[0]) == 3 * segments.MOST_LINES
    counted = mg.from_layer(density)
    np.testing.assert_array_equal(counted, mg.tracts.density(tmp_path / f"in{suffix}", like=counted)["density"])
    (written,) = layer.save(str(tmp_path / "out.tck"), plugin="napari-medgpu")
    np.testing.assert_allclose(nibabel.streamlines.load(written).streamlines.get_data(), lines.points, atol=1e-4)


def test_a_file_whose_header_misses_its_lines_opens_with_their_whole_density(viewer, tmp_path):
    lines = many_lines(segments.MOST_LINES + 1)
    mg.save(mg.Streamlines(lines.points + 100, lines.offsets, grid=scan("dwi", 4, 2)), tmp_path / "far.trk")
    density, _ = viewer.open(tmp_path / "far.trk", plugin="napari-medgpu")
    assert density.data.sum() > len(lines)


def test_lines_that_were_moved_by_hand_are_saved_where_they_are_seen_with_their_values(viewer, tmp_path):
    lines = many_lines(5)
    mg.show(scan("T1", 10, 4), viewer)
    (layer,) = mg.show(lines, viewer)
    layer.translate = np.add(layer.translate, (1, 2, 3))
    files = viewer.layers.save(str(tmp_path / "all"), plugin="napari-medgpu")
    again = mg.load(files[1])
    np.testing.assert_allclose(again.points, lines.points - (3, 2, 1), atol=1e-4)
    assert again.per_line["weight"].tolist() == [0, 1, 2, 3, 4]


def test_other_vectors_are_not_saved_as_streamlines(viewer, tmp_path):
    (grid,) = mg.show(mg.Transform.linear(np.eye(4), fixed=scan("a", 16, 4)), viewer)
    with pytest.raises(mg.MedGPUError, match="holds no streamlines"):
        grid.save(str(tmp_path / "grid.trk"), plugin="napari-medgpu")
    assert [file.endswith(".h5") for file in grid.save(str(tmp_path / "grid"), plugin="napari-medgpu")] == [True]


def test_an_empty_file_opens_and_a_truncated_one_is_refused(viewer, open_scan, tmp_path):
    mg.save(mg.Streamlines([]), tmp_path / "none.tck")
    assert not len(segments_in_view(open_scan(tmp_path / "none.tck"))[0])
    mg.save(mg.Streamlines(CROSS), tmp_path / "cut.tck")
    (tmp_path / "cut.tck").write_bytes((tmp_path / "cut.tck").read_bytes()[:-40])
    with pytest.raises(mg.MedGPUError, match="truncated"):
        open_scan(tmp_path / "cut.tck")


@pytest.mark.canvas
def test_on_the_canvas_lines_cross_at_the_ball_in_every_plane_and_in_3d(qapp):
    viewer = napari.Viewer()
    try:
        mg.show(scan("T1", 40, 2, (12, 0, 0)), viewer)
        (layer,) = mg.show(mg.Streamlines(CROSS, grid=scan("dwi", 20, 4, (-9, 17, 0))), viewer)
        layer.edge_width = 3
        for plane, axes in ("Axial", [0, 1]), ("Coronal", [0, 2]), ("Sagittal", [1, 2]), ("3D", [1, 2]):
            if plane == "3D":
                viewer.dims.ndisplay = 3
            else:
                orientation.show_plane(viewer, plane, neurological=False)
            space.move_crosshair(viewer, BALL_MM)
            viewer.reset_view()
            qapp.processEvents()
            picture = viewer.screenshot(canvas_only=True, flash=False)[..., :3]
            ball = np.array(ndimage.center_of_mass(picture.min(axis=-1) > 128))
            for colour in 255 * np.eye(3)[axes]:
                line = np.argwhere((picture == colour).all(axis=-1))
                assert np.linalg.norm(line - ball, axis=1).min() < viewer.scene.camera.zoom, plane  # 1 mm
    finally:
        viewer.close()
