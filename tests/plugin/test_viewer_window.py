"""The Viewer panel and tilted layers, judged by the pixels on a real canvas."""

import itertools

import napari
import nibabel
import numpy as np
import pytest
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.core.volume import Header
from napari_medgpu.plugin.layers import orientation
from napari_medgpu.plugin.panels.viewer.panel import ViewerPanel

pytestmark = pytest.mark.canvas

SIDE = 21
AFFINE = nibabel.affines.from_matvec(2 * np.eye(3), (-20, -20, -20))


@pytest.fixture
def viewer(qapp):
    viewer = napari.Viewer()
    viewer.window.resize(1000, 500)
    yield viewer
    viewer.close()


@pytest.fixture
def panel(viewer):
    viewer.window.add_dock_widget(made := ViewerPanel(viewer))
    made.three_planes.setChecked(False)
    made.has_crosshair.setChecked(False)
    return made


def canvas(viewer):
    return viewer.screenshot(flash=False)[..., :3].astype(int)


def letters(viewer):
    """Right, left, top and bottom."""
    edges = ("middle_right", "middle_left", "top_center", "bottom_center")
    return [viewer.canvas.overlays[f"medgpu_{edge}"].text for edge in edges]


def test_the_letters_follow_the_picture_under_every_roll_and_flip_and_in_3d(qapp, viewer, panel):
    viewer.window.resize(1300, 600)  # so that no ball is cut off
    for axis, colour in enumerate(("red", "green", "blue")):  # balls to the right, the front and the top
        values = np.zeros((SIDE,) * 3, np.float32)
        values[tuple(slice(16, 21) if n == 2 - axis else slice(8, 13) for n in range(3))] = 1
        (layer,) = mg.show(mg.Volume(values, AFFINE, name=colour), viewer)
        layer.colormap, layer.blending = colour, "additive"
    qapp.processEvents()
    flips = list(itertools.product(("towards", "away"), ("down", "up"), ("right", "left")))
    turns = iter(np.random.default_rng(0).uniform(-180, 180, (99, 3)))
    checked = 0
    for ndisplay, order in itertools.product((2, 3), itertools.permutations(range(3))):
        viewer.dims.ndisplay, viewer.dims.order = ndisplay, order
        for flip in flips[:4] if ndisplay == 2 else flips[sum(order[:2]) % 2 :: 2]:
            viewer.scene.camera.orientation = flip
            viewer.scene.camera.center, viewer.scene.camera.zoom = (0, 0, 0), 4
            if ndisplay == 3:
                viewer.scene.camera.angles = next(turns)
            picture, (right, left, top, bottom) = canvas(viewer)[40:-40, 70:-70], letters(viewer)
            radius = 16 * 4 * viewer.window._qt_viewer.devicePixelRatioF()
            for channel, (towards, away) in enumerate(("RL", "AP", "SI")):
                if not (ball := picture[..., channel] > 128).any():
                    continue
                down, along = (np.array(ndimage.center_of_mass(ball)) - np.array(ball.shape) / 2) / radius
                for share, ahead, behind in ((along, right, left), (-down, top, bottom)):
                    if abs(share) > 0.4:
                        assert (towards if share > 0 else away) in ahead, (ndisplay, order, flip)
                        assert (away if share > 0 else towards) in behind
                        checked += 1
                    elif abs(share) < 0.2:
                        assert towards not in ahead + behind
    assert checked > 100


def test_the_3d_view_is_no_mirror_image(qapp, viewer, panel):
    """With the front at the top and the right on the left, a real head is seen from below."""
    faces = {"Axial": (0, "IS"), "Coronal": (1, "AP"), "Sagittal": (2, "LL")}
    (layer,) = mg.show(mg.Volume(np.ones((8, 8, 8), np.uint8), AFFINE, header=Header(intent_code=1002)), viewer)
    layer.colormap, layer.opacity = {None: "black", 1: "red", 2: "blue"}, 1
    qapp.processEvents()
    viewer.dims.ndisplay = 3
    for (plane, (axis, nearest)), convention in itertools.product(faces.items(), (0, 1)):
        layer.data = 1 + (np.indices((8, 8, 8))[axis] >= 4).astype(np.uint8)  # blue is inferior, posterior or left
        panel.convention.setCurrentIndex(convention)
        panel.planes[plane].click()
        picture = canvas(viewer)
        red, _, blue = picture[picture.shape[0] // 2, picture.shape[1] // 2]
        assert red != blue and (blue > red) == (nearest[convention] in "IPL"), (plane, convention)


@pytest.mark.parametrize("name", ["mniLR", "mniRL"])
def test_the_burnt_in_r_is_on_the_side_of_the_letter_r(qapp, viewer, panel, open_scan, data, name):
    open_scan(data(f"files/nifti/{name}.nii.gz"))
    qapp.processEvents()
    for convention in (0, 1):
        panel.convention.setCurrentIndex(convention)
        left, right = (half.sum() for half in np.array_split(canvas(viewer).min(axis=-1) > 250, 2, axis=1))
        assert max(left, right) > 1.3 * min(left, right)  # an R takes more ink than an L
        assert letters(viewer)[:2] == (["R", "L"] if right > left else ["L", "R"])
        assert orientation.is_neurological(viewer) == (right > left) == convention


def test_closing_the_panel_takes_the_letters_off_the_canvas(qapp, viewer, panel):
    mg.show(mg.Volume(np.zeros((4, 4, 4)), AFFINE), viewer)
    qapp.processEvents()
    assert canvas(viewer).any()
    viewer.window.remove_dock_widget(panel)
    assert not canvas(viewer).any()


def test_the_letters_stay_while_tiles_are_added(qapp, viewer, panel):
    for name in "ab":
        mg.show(mg.Volume(np.zeros((4, 4, 4)), AFFINE, name=name), viewer)
    qapp.processEvents()
    panel.letters.setChecked(False)
    viewer.canvas.grid.enabled = True
    panel.letters.setChecked(True)
    mg.show(mg.Volume(np.zeros((3, 4, 4, 4)), AFFINE), viewer)
    qapp.processEvents()
    assert all(half.any() for half in np.array_split(canvas(viewer), 2, axis=1))


def test_with_a_plot_the_panel_leaves_a_laptops_canvas_its_room(qtbot, viewer):
    viewer.window.resize(1366, 768)
    for name, tilt in (("long" * 80, 0), ("other", 0.5)):
        mg.show(mg.Volume(np.zeros((3, 9, 9, 9)), AFFINE + tilt * np.diag([1, 0, 0], 1), name=name), viewer)
    viewer.window.add_dock_widget(panel := ViewerPanel(viewer))
    qtbot.wait(50)
    assert panel.time_course.isVisible() and panel.axes.isVisible()
    assert panel.width() <= 360 and not panel.horizontalScrollBar().maximum()


@pytest.mark.parametrize("anatomy_first", [True, False])
def test_on_screen_a_saved_result_covers_its_place_in_the_anatomy(
    qapp, viewer, panel, open_scan, write_scan, oblique, tmp_path, anatomy_first
):
    def ball(affine, shape):
        points = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return (np.linalg.norm(points - (30, -50, 90), axis=-1) < 8).astype(np.float32)

    fine = nibabel.affines.from_matvec(1.5 * np.eye(3), (0, -90, 10))
    files = [write_scan(ball(fine, (40, 60, 70)), fine, "T1.nii"), tmp_path / "result"]
    mg.save(mg.cluster.kmeans(mg.Volume(ball(oblique, (20, 32, 16)).T, oblique), 2, device="cpu"), files[1])
    for path in files[:: 1 if anatomy_first else -1]:
        open_scan(path)
    labels = next(layer for layer in viewer.layers if layer.name.startswith("labels"))
    inside = labels.data != labels.data[0, 0, 0]
    labels.colormap = {None: "transparent", int(labels.data[inside][0]): "red"}
    qapp.processEvents()
    panel.letters.setChecked(False)
    panel.position.entry.setText("30 -50 90")
    panel.position.go_button.click()
    viewer.layers["position"].visible = False
    for plane in panel.planes.values():
        plane.click()
        red, _, blue = canvas(viewer).transpose(2, 0, 1)
        pixels = np.subtract(ndimage.center_of_mass(red > blue + 100), ndimage.center_of_mass(blue > 35))
        assert np.linalg.norm(pixels) / viewer.scene.camera.zoom < 1.5  # mm


def test_the_letters_stand_out_from_the_canvas_in_both_themes(qapp, viewer, panel):
    def luminance(colour):
        return 0.05 + np.dot(np.asarray(colour)[:3] ** 2.2, (0.2126, 0.7152, 0.0722))

    mg.show(mg.Volume(np.ones((4, 4, 4)), AFFINE), viewer)
    panel.has_crosshair.setChecked(True)
    qapp.processEvents()
    for theme in ("light", "dark"):
        viewer.theme = theme
        for key in ("medgpu_top_center", "medgpu_slice"):
            both = luminance(viewer.canvas.overlays[key].color), luminance(viewer.canvas.background_color)
            assert max(both) / min(both) > 4.5  # WCAG's least contrast for text
