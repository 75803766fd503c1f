"""The three planes, the crosshair and its readout, in a real window. The truth is a marker at a known place."""

import napari
import nibabel
import numpy as np
import pytest
from qtpy.QtCore import QPoint, QPointF, Qt
from qtpy.QtGui import QImage, QWheelEvent
from qtpy.QtWidgets import QDockWidget
from scipy import ndimage
from scipy.spatial.transform import Rotation

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.core.volume import Header
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.layers.orientation import PLANES
from napari_medgpu.plugin.panels.viewer.panel import ViewerPanel

pytestmark = [pytest.mark.canvas, pytest.mark.filterwarnings("error:Non-orthogonal slicing")]

MARKER_MM = np.array([14.0, -32.0, 20.0])
VOXEL_MM = 2.0
LEFT = Qt.MouseButton.LeftButton
RIGHT = Qt.MouseButton.RightButton


def marked(name, axes, dtype, rest=0, **options):
    """A cube of 3 voxels about the marker, far from the grid's centre."""
    values = np.full((40, 50, 30), rest, dtype)
    values[29:32, 7:10, 21:24] = 200 if rest else 1
    affine = nibabel.affines.from_matvec(axes, MARKER_MM - axes @ (22, 8, 30))
    return mg.Volume(values, affine, name=name, **options)


TILT = Rotation.from_rotvec(np.array([2, 1, 2]) / 3 * 17, degrees=True).as_matrix()  # out of all three planes
T1 = marked("T1", VOXEL_MM * np.eye(3), np.int16, rest=40)
MASK = marked("mask", VOXEL_MM * TILT, np.uint8, header=Header(intent_code=1002))


@pytest.fixture
def viewer(qapp):
    viewer = napari.Viewer()
    viewer.window.resize(1300, 800)
    yield viewer
    viewer.close()


@pytest.fixture
def panel(qtbot, viewer):
    mg.show(T1, viewer)[0].contrast_limits = (0, 200)
    mask = mg.show(MASK, viewer)[0]
    mask.colormap = {None: "transparent", 1: "red"}
    mask.opacity = 1
    viewer.window.add_dock_widget(made := ViewerPanel(viewer))
    qtbot.waitUntil(made.other_planes.isVisible)
    space.move_crosshair(viewer, MARKER_MM)
    qtbot.wait(20)
    return made


def pixels_of(widget):
    image = widget.grab().toImage().convertToFormat(QImage.Format.Format_RGBA8888)
    rows = np.frombuffer(image.constBits().asstring(image.sizeInBytes()), np.uint8)
    return rows.reshape(image.height(), image.width(), 4)[..., :3].astype(int)


def centre_of(picture, colour):
    """x and y of the pixels of about that colour."""
    found = np.abs(picture[..., :3].astype(int) - colour).max(axis=-1) < 40
    assert found.any()
    return np.array(ndimage.center_of_mass(found))[::-1] + 0.5


@pytest.mark.parametrize("mask_first", [False, True])
def test_on_the_canvas_a_tilted_marker_lies_on_the_anatomy_in_every_plane_and_in_3d(
    viewer, open_scan, tmp_path, mask_first
):
    """From files, and with no panel. Whichever is opened second is the one that is cut."""
    for volume in (MASK, T1) if mask_first else (T1, MASK):
        mg.save(volume, tmp_path / f"{volume.name}.nii")
        open_scan(tmp_path / f"{volume.name}.nii")
    t1 = viewer.layers["T1"]
    t1.contrast_limits = (0, 200)
    t1.interpolation3d = "nearest"
    mask = viewer.layers["mask"]
    mask.colormap = {None: "transparent", 1: "white"}
    mask.opacity = 1
    mask.rendering = "translucent"
    space.move_crosshair(viewer, MARKER_MM)
    camera = viewer.scene.camera
    for ndisplay, order in [*((2, order) for order in PLANES.values()), (3, (0, 1, 2)), (3, (2, 0, 1))]:
        viewer.dims.update({"ndisplay": ndisplay, "order": order})
        camera.center = [viewer.dims.point[axis] for axis in viewer.dims.displayed]
        camera.zoom = 10
        for layer in (t1, mask):
            t1.visible = layer is t1
            mask.visible = layer is mask
            picture = viewer.screenshot(flash=False)
            pixels_per_mm = camera.zoom * viewer.window._qt_viewer.devicePixelRatioF()
            offset_mm = (centre_of(picture, 255) - np.array(picture.shape[1::-1]) / 2) / pixels_per_mm
            assert np.linalg.norm(offset_mm) < 0.15 * VOXEL_MM, (layer.name, ndisplay, order)


def test_a_cut_scan_of_integers_keeps_its_greys_and_is_clear_outside(viewer):
    mg.show(MASK, viewer)[0].opacity = 0
    (layer,) = mg.show(T1, viewer)
    layer.contrast_limits = (-60, 140)
    viewer.scene.camera.zoom /= 2
    greys = viewer.screenshot(flash=False)[..., 0]
    assert set(np.unique(greys)) <= {0, 127, 128} and 0.02 < (greys > 0).mean() < 0.5


def test_in_the_other_planes_the_marker_is_under_the_crosshair_and_on_the_right_side(qtbot, viewer, panel):
    panel.in_3d.click()
    for convention in (0, 1):
        panel.convention.setCurrentIndex(convention)
        for name, pane in panel.other_planes.panes.items():
            crosshair = pane.pixel_of(-MARKER_MM[::-1][list(PLANES[name][1:])])
            voxel = VOXEL_MM * abs(pane.pixel_of(np.ones(2)) - pane.pixel_of(np.zeros(2)))[0]
            for colour, has_mask in (((255, 0, 0), True), (255, False)):
                viewer.layers["mask"].visible = has_mask
                qtbot.wait(1)
                found = centre_of(pixels_of(pane), colour) / pane.devicePixelRatioF()
                assert pane.isVisible() and np.linalg.norm(found - crosshair) < voxel / 2, (name, colour)
            # The marker is to the right, at the back and at the top.
            assert (found[0] > pane.width() / 2) == (name == "Sagittal" or convention == 1)
            assert (found[1] > pane.height() / 2) == (name == "Axial")


def test_the_planes_complete_the_canvas_and_leave_with_the_panel(qtbot, viewer, panel):
    for name, item in panel.planes.items():
        item.click()
        assert {name for name, pane in panel.other_planes.panes.items() if pane.isVisible()} == set(PLANES) - {name}
    assert viewer.canvas.overlays["medgpu_slice"].text == "x = 14.0 mm"
    panel.three_planes.click()
    assert not panel.other_planes.isVisible()
    panel.three_planes.click()
    assert panel.other_planes.isVisible()
    green = np.diff(viewer.screenshot(flash=False)[..., :2].astype(int))[..., 0] > 60
    assert green.sum(axis=0).max() > 100 and green.sum(axis=1).max() > 100
    viewer.window.remove_dock_widget(panel)
    qtbot.wait(10)
    assert (np.diff(viewer.screenshot(flash=False)[..., :2].astype(int)) <= 60).all()
    docks = viewer.window._qt_window.findChildren(QDockWidget)
    assert not any(dock.isVisible() and dock.windowTitle() == "Planes" for dock in docks)


def test_clicks_and_the_wheel_move_the_crosshair(qtbot, viewer, panel):
    pane = panel.other_planes.panes["Sagittal"]
    marker = centre_of(pixels_of(pane), (255, 0, 0)) / pane.devicePixelRatioF()
    space.move_crosshair(viewer, (14, 0, 0))
    qtbot.mouseClick(pane, LEFT, pos=QPoint(*marker.round().astype(int)))
    np.testing.assert_allclose(space.crosshair_of(viewer), MARKER_MM, atol=VOXEL_MM / 2)
    place = QPointF(5, 5)
    plain = Qt.MouseButton.NoButton, Qt.KeyboardModifier.NoModifier, Qt.ScrollPhase.NoScrollPhase, False
    pane.wheelEvent(QWheelEvent(place, place, QPoint(), QPoint(0, 240), *plain))
    assert space.crosshair_of(viewer)[0] == pytest.approx(14 + 2 * VOXEL_MM, abs=0.1)

    space.move_crosshair(viewer, (0, 0, 20))
    canvas = viewer.window._qt_viewer.canvas.native
    marker = centre_of(viewer.screenshot(flash=False), (255, 0, 0)) / canvas.devicePixelRatioF()
    qtbot.mouseClick(canvas, LEFT, pos=QPoint(*marker.round().astype(int)))
    np.testing.assert_allclose(space.crosshair_of(viewer), MARKER_MM, atol=VOXEL_MM / 2)
    qtbot.waitUntil(lambda: panel.readout.readings == [("mask", "1"), ("T1", "200")])
    assert panel.other_planes.summary.text() == "mask: 1   |   T1: 200"


def test_the_crosshair_is_not_rounded_to_the_sliders_steps(viewer, panel):
    space.move_crosshair(viewer, (3.3, -7.7, 1.1))
    np.testing.assert_allclose(space.crosshair_of(viewer), (3.3, -7.7, 1.1))
    sliders = viewer.window._qt_viewer.dims.slider_widgets
    assert tuple(item.slider.value() for item in sliders) == viewer.dims.current_step


@pytest.mark.parametrize("where", ["canvas", "pane"])
def test_a_right_drag_sets_window_and_level_and_does_not_zoom(qtbot, viewer, panel, where):
    widget = viewer.window._qt_viewer.canvas.native if where == "canvas" else panel.other_planes.panes["Coronal"]
    zoom = viewer.scene.camera.zoom
    qtbot.mousePress(widget, RIGHT, pos=QPoint(20, 20))
    for place in (QPoint(100, 40), QPoint(220, 70)):
        qtbot.mouseMove(widget, place)
        qtbot.wait(40)
    qtbot.mouseRelease(widget, RIGHT, pos=place)
    assert viewer.layers["T1"].contrast_limits == pytest.approx([-50, 350])
    assert viewer.scene.camera.zoom == zoom and viewer.scene.camera.mouse_pan


def test_the_brush_marks_the_voxel_under_the_mouse_and_the_other_planes_follow_it_and_its_undoing(qtbot, viewer, panel):
    mask = viewer.layers["mask"]
    mask.brush_size = 1
    mask.mode = "erase"
    qtbot.wait(20)
    pane = panel.other_planes.panes["Coronal"]
    before = pixels_of(pane)
    canvas = viewer.window._qt_viewer.canvas.native
    marker = centre_of(viewer.screenshot(flash=False), (255, 0, 0)) / canvas.devicePixelRatioF()
    qtbot.mouseClick(canvas, LEFT, pos=QPoint(*marker.round().astype(int)))
    assert np.argwhere(mg.from_layer(mask).data != MASK.data).tolist() == [[30, 8, 22]]
    assert (pixels_of(pane) != before).any()
    mask.undo()
    np.testing.assert_array_equal(pixels_of(pane), before)


def test_a_pane_colours_a_statistic_as_the_canvas_does(qtbot, viewer, panel):
    values = np.where(MASK.data, 5, np.float32(2.9))
    maps = [Map(MASK.map_of(values, "t"), "statistic", "", threshold=3.0, two_sided=True)]
    mg.show(Record("test").result(MASK, maps, device="", settings={}, summary={}), viewer)[0].gamma = 0.8
    viewer.layers["t (mask)"].colorbar.visible = False
    qtbot.wait(20)
    pictures = viewer.screenshot(flash=False)[..., :3], pixels_of(panel.other_planes.panes["Coronal"])
    for wanted in (
        lambda pixels: pixels[:, 0] > 240,
        lambda pixels: (np.ptp(pixels, axis=1) == 0) & pixels.any(axis=1),
    ):
        pixels = [picture.reshape(-1, 3) for picture in pictures]
        np.testing.assert_allclose(*(np.median(found[wanted(found)], axis=0) for found in pixels), atol=2)
