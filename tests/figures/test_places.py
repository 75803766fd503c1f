"""A planted marker is drawn where it lies, on the side that the letters say."""

import io
import itertools

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from scipy.spatial.transform import Rotation
from support.figures import MNI_AFFINE, blob, is_cold, is_warm, nearest_letter, panels, pixels, places_in, words

import napari_medgpu as mg
from napari_medgpu.core.volume import Header
from napari_medgpu.figures import glass
from napari_medgpu.figures.layouts import Layout
from napari_medgpu.figures.snapshots import snapshot

MARKER = np.array([-30.0, 21, 12])  # left, front and above
IN_PLANE = ([1, 2], [0, 2], [0, 1])
ORDERS = list(itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)))


def marked(axes, shape=(31, 33, 35)):
    """A z map of 3 mm voxels along the columns of `axes`, about the origin, with one voxel at the marker."""
    affine = np.eye(4)
    affine[:3, :3] = 3 * axes
    index = np.rint(np.linalg.solve(affine[:3, :3], MARKER)).astype(int) + np.array(shape[::-1]) // 2
    affine[:3, 3] = MARKER - affine[:3, :3] @ index
    values = np.full(shape, 0.01, np.float32)
    values[tuple(index[::-1])] = 9
    return mg.Volume(values, affine, name="zstat1")


def check_marker(figure, tolerance_mm):
    warm = is_warm(pixels(figure))
    assert {"x = -30 mm", "y = 21 mm", "z = 12 mm"} <= set(words(figure))
    for axes, plane, letter in zip(panels(figure), IN_PLANE, "ALL", strict=True):
        place = places_in(figure, axes, warm).mean(axis=0)
        np.testing.assert_allclose(place, MARKER[plane], atol=tolerance_mm)
        assert nearest_letter(figure, axes, place) == letter
        assert axes.get_ylim()[0] < axes.get_ylim()[1]  # the top of the head, and its front, are up


@pytest.mark.parametrize("number", range(0, len(ORDERS), 5))
def test_a_marker_lies_at_its_coordinates_in_any_storage_order(number):
    order, signs = ORDERS[number]
    radiological = number % 3 == 0
    figure = mg.figure(marked(np.eye(3)[:, order] * signs), radiological=radiological, dpi=80)
    check_marker(figure, 0.6)
    axial = panels(figure)[2]
    is_left_on_page = axial.transData.transform(MARKER[:2])[0] < axial.transData.transform((0, 0))[0]
    assert is_left_on_page != radiological


@pytest.mark.parametrize("seed", range(4))
def test_a_tilted_map_is_cut_along_the_scanners_axes(seed):
    axes = Rotation.random(random_state=seed).as_matrix() * (1, 1, (-1) ** seed)
    check_marker(mg.figure(marked(axes), dpi=80), 0.7)


def test_a_map_and_an_underlay_on_other_grids_meet():
    anatomy = marked(Rotation.from_euler("xz", (17, -25), degrees=True).as_matrix())
    figure = mg.figure(marked(np.diag([-1, 1, 1])), underlay=anatomy, threshold=20, at=MARKER, dpi=80)
    for axes, plane in zip(panels(figure), IN_PLANE, strict=True):
        picture = axes.images[0].get_array()[..., 0]
        rows, columns = np.nonzero(picture > 0.7 * picture.max())
        left, right, bottom, top = axes.images[0].get_extent()
        x = left + (columns.mean() + 0.5) / picture.shape[1] * (right - left)
        y = top + (rows.mean() + 0.5) / picture.shape[0] * (bottom - top)
        np.testing.assert_allclose((x, y), MARKER[plane], atol=0.7)


@pytest.mark.parametrize("layout", ["row", "mosaic"])
@pytest.mark.parametrize(("axis", "caption"), [("axial", "z = 12 mm"), ("sagittal", "x = -30 mm")])
def test_parallel_slices_do_not_miss_a_single_voxel(layout, axis, caption):
    figure = mg.figure(marked(np.eye(3)[:, (2, 0, 1)]), layout=layout, axis=axis, dpi=60)
    assert caption in words(figure) and len(places_in(figure, panels(figure)[0], is_warm(pixels(figure))))


def test_slices_lie_at_the_positions_given():
    figure = mg.figure(marked(np.eye(3)), axis="coronal", slices=[-9, 21, 24], dpi=60)
    warm = is_warm(pixels(figure))
    assert [len(places_in(figure, axes, warm)) > 0 for axes in panels(figure)] == [False, True, False]
    assert {"y = -9 mm", "y = 21 mm", "y = 24 mm"} <= set(words(figure))


def test_a_tilted_slab_is_shown_in_its_own_slices():
    values = np.ones((3, 40, 40), np.float32)
    values[1, 30, 8] = 0  # the scanner's left
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("x", 20, degrees=True).as_matrix() * (2, 2, 8)
    figure = mg.figure(mg.Volume(values, affine), dpi=60)
    assert {"slice 0", "slice 1", "slice 2", "L", "R"} <= set(words(figure))
    dark = [np.argwhere(axes.images[0].get_array()[..., 0] < 60) for axes in panels(figure)]
    assert not len(dark[0]) and not len(dark[2])
    shape = panels(figure)[1].images[0].get_array().shape[:2]
    np.testing.assert_allclose((dark[1].mean(axis=0) + 0.5) / shape, (9.5 / 40, 8.5 / 40), atol=0.01)


def test_a_plain_array_has_its_first_row_on_top_and_claims_no_sides():
    values = np.ones((20, 30), np.float32)
    values[:5, :5] = 3
    figure = mg.figure(values, dpi=60)
    picture = panels(figure)[0].images[0].get_array()[..., 0]
    assert picture[2, 2] == 255 and picture[-2, 2] == picture[2, -2] == 0
    assert not {"L", "R"} & set(words(figure)) and not any("mm" in word for word in words(figure))


def test_a_file_that_gives_no_orientation_claims_no_sides():
    volume = mg.Volume(np.random.default_rng(0).random((20, 20, 20)), np.eye(4), header=Header(sform_code=0))
    assert not set("LRAP") & set(words(mg.figure(volume, dpi=60)))


@pytest.mark.parametrize("tilt", [0, 20])
def test_a_glass_brain_shows_each_sign_at_its_place(tilt):
    values = 8 * blob((42, -18, 24), 6) - 8 * blob((-36, 24, -6), 6) + 0.01
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler("z", tilt, degrees=True).as_matrix()
    volume = mg.Volume(values, turn @ MNI_AFFINE, name="zstat1").knowing(entities={"space": "MNI152NLin6Asym"})
    figure = mg.figure(volume, layout="glass", dpi=100)
    picture = pixels(figure)
    for axes, plane in zip(panels(figure), IN_PLANE, strict=True):
        for chosen, centre in ((is_warm(picture), (42, -18, 24)), (is_cold(picture), (-36, 24, -6))):
            expected = (turn[:3, :3] @ centre)[plane]
            np.testing.assert_allclose(places_in(figure, axes, chosen).mean(axis=0), expected, atol=1.5)


@pytest.mark.parametrize("normal", range(3))
def test_the_glass_brains_outlines_lie_where_nilearn_puts_them(normal):
    from nilearn.plotting.glass_brain import plot_brain_schematics

    ours, theirs = Figure().subplots(2)
    glass.draw_outlines(ours, normal)
    plot_brain_schematics(theirs, "xyz"[normal])
    expected = [
        (patch.get_transform() - theirs.transData).transform(patch.get_path().vertices) for patch in theirs.patches
    ]
    found = [patch.get_path().vertices for patch in ours.patches]
    np.testing.assert_allclose(np.concatenate(found), np.concatenate(expected), atol=1e-6)


@pytest.mark.parametrize("line", ["outline", "edges"])
def test_a_snapshots_line_follows_a_ball(line):

    radius = np.linalg.norm(np.indices((61, 61, 61)) - 30, axis=0)
    ball = mg.Volume(np.clip(20.5 - radius, 0, 1).round(0 if line == "outline" else 3), np.eye(4))
    scan = mg.Volume(np.ones((61, 61, 61)), np.eye(4))
    content = snapshot(scan, **{line: ball}, layout=Layout(slices=[30]), pixels=400)
    picture = np.asarray(Image.open(io.BytesIO(content)).convert("RGB"), int)
    red = np.argwhere(is_warm(picture))
    distances = np.linalg.norm(red - (red.min(axis=0) + red.max(axis=0)) / 2, axis=1)
    assert picture.shape[1] == 400 and len(red) > 100
    assert distances.std() < 0.03 * distances.mean()
    side_mm = {"outline": 61 * 1.1, "edges": 40 * 1.1}[line]
    assert distances.mean() * side_mm / 389 == pytest.approx(20, abs=1.2)
