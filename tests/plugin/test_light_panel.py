"""The Activity as light panel, and the lit brain that follows the camera."""

import gc
import inspect
import threading

import napari
import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import napari_medgpu as mg
from napari_medgpu.plugin.panels.light.lit_brain import LitBrain
from napari_medgpu.plugin.panels.light.panel import LightPanel
from napari_medgpu.plugin.panels.viewer.panel import ViewerPanel
from napari_medgpu.render import light
from napari_medgpu.render.camera import directions
from napari_medgpu.render.scene import Scene

pytestmark = pytest.mark.usefixtures("qapp")

X, Y, Z = 4.0 * (np.indices((17, 17, 17)) - 8)
AFFINE = nibabel.affines.from_matvec(4 * np.eye(3), [-32] * 3)
BALL = (100 * np.clip(6.5 - np.sqrt(X**2 + Y**2 + Z**2) / 4, 0, 1)).astype(np.float32)
SPOT = (6 * np.exp(-((X - 14) ** 2 + (Y - 10) ** 2 + (Z - 16) ** 2) / 40) - 0.1).astype(np.float32)
"""On the surface, at the right, front and top."""


def volume(values):
    return mg.Volume(values.T, AFFINE)


def warm(picture):
    alpha = picture[..., 3] if picture.shape[-1] == 4 else 255
    return (picture[..., 0].astype(int) - picture[..., 2] > 100) & (alpha > 128)


def side_of(picture):
    """Whether the light is to the right of the middle, and above it."""
    row, column = ndimage.center_of_mass(warm(picture))
    return column > picture.shape[1] / 2, row < picture.shape[0] / 2


@pytest.fixture
def settle(qtbot):
    return lambda *things: qtbot.waitUntil(lambda: not any(thing.busy for thing in things), timeout=120_000)


@pytest.fixture
def shown(viewer, open_scan, write_scan, run, settle):
    def show(**values):
        open_scan(write_scan(SPOT, AFFINE, "zstat.nii.gz"))
        open_scan(write_scan(BALL, AFFINE, "T1.nii.gz"))
        panel = LightPanel(viewer)
        run(panel, **{"threshold": 3, "size": 96} | values)
        assert panel.brain is not None, panel.report.plain_text
        settle(panel.brain)
        return panel

    viewer.canvas.size = 120, 160
    return show


def test_defaults_are_those_of_the_public_function(viewer):
    panel, parameters = LightPanel(viewer), inspect.signature(light).parameters
    for name in panel.fields.keys() - {"anatomy", "activity"}:
        assert panel.fields[name].value(None) == parameters[name].default
    assert parameters.keys() - panel.fields.keys() == {"view", "progress"}


def test_the_saved_picture_is_the_script_s(shown, settle, real_device, tmp_path):
    panel = shown(device=real_device, opacity=0.8, cut=("x", 15))
    assert f"voxels that shine: {(SPOT >= 3).sum()}" in panel.report.plain_text
    panel.brain.turn_to((100, 20))
    panel.save_picture(tmp_path / "né w")
    settle(panel, panel.brain)
    names = {}
    exec(panel.script().replace("mg.render.light", "light"), {"light": light}, names)
    saved = np.array(Image.open(tmp_path / "né w.png"))
    assert warm(saved).sum() > 20 and np.abs(saved.astype(int) - names["picture"]).mean() < 0.05
    panel.save_picture(tmp_path / "né w.png" / "inside.png")
    settle(panel)
    assert "Cannot write" in panel.report.plain_text


def test_the_picture_follows_the_camera_and_the_sliders(viewer, shown, settle):
    panel = shown()
    brain = panel.brain
    # napari's axes run to the feet, the back and the left.
    for forward, up, side in [((1, 0, 0), (0, -1, 0), (True, True)), ((0, 1, 0), (-1, 0, 0), (False, True))]:
        viewer.scene.camera.set_view_direction(forward, up)
        settle(brain)
        assert side_of(brain.layer.texture) == side
    lit = warm(brain.layer.texture).sum()
    panel.fields["glow"].slider.setValue(200)
    settle(brain)
    assert warm(brain.layer.texture).sum() > 1.3 * lit
    panel.choose(threshold="high")
    assert "must be a number" in panel.report.plain_text
    panel.choose(threshold=7)
    settle(brain)
    assert not warm(brain.layer.texture).any() and "shine: 0" in panel.report.plain_text


@pytest.mark.parametrize("how", ["layer", "activity", "panel"])
def test_the_viewer_is_put_back_when_something_is_closed(viewer, shown, qtbot, how):
    viewer.scene.camera.orientation2d = ("down", "left")
    panel = shown()
    scans = list(viewer.layers)[:2]
    assert viewer.dims.ndisplay == 3 and not any(layer.visible for layer in scans)
    viewer.dims.ndisplay = 2
    assert all(layer.visible for layer in scans)
    viewer.dims.ndisplay = 3
    panel.close() if how == "panel" else viewer.layers.remove(panel.brain.layer if how == "layer" else scans.pop())
    qtbot.waitUntil(lambda: panel.brain is None)
    assert list(viewer.layers) == scans and all(layer.visible for layer in scans) and viewer.dims.ndisplay == 2
    assert viewer.scene.camera.orientation2d == ("down", "left") and not panel.save_button.isEnabled()


def test_a_map_that_is_open_alone_gets_the_template_and_a_doubt(viewer, open_scan, write_scan, run):
    panel = LightPanel(viewer)
    run(panel)
    assert "No image is open" in panel.report.plain_text
    open_scan(write_scan(SPOT, AFFINE, "zstat.nii.gz"))
    run(panel)
    assert "load_mni152_template()" in panel.script()
    assert "does not seem to be in MNI space" in panel.report.plain_text
    own = open_scan(write_scan(BALL, AFFINE, "T1.nii.gz"))
    assert panel.fields["anatomy"].widget.value is own
    panel.close()


def test_after_a_test_just_the_significant_voxels_shine(viewer, run, settle):
    maps = SPOT.T + np.random.default_rng(0).normal(0, 0.5, (10, *SPOT.shape))
    result = mg.fmri.group_test(mg.Volume(maps, AFFINE), n_permutations=100, device="cpu")
    viewer.canvas.size = 120, 160
    mg.show(volume(BALL), viewer)
    mg.show(result, viewer)
    run(panel := LightPanel(viewer))
    settle(panel.brain)
    assert panel.brain.scene.shining == (result["p_fwe"].data <= 0.05).sum() > 10
    panel.close()


def test_the_viewer_panel_turns_the_lit_brain_and_keeps_its_convention(viewer, shown, settle, qtbot):
    qtbot.addWidget(other := ViewerPanel(viewer))
    other.convention.setCurrentIndex(1)
    brain = shown().brain
    for plane, view in {"Coronal": "posterior", "Sagittal": "left", "Axial": "superior"}.items():
        gc.collect()  # the brain's panel must outlive this
        other.planes[plane].click()
        settle(brain)
        np.testing.assert_allclose(directions(brain.view), directions(view), atol=1e-6)


def test_a_growing_map_is_drawn_off_the_window_s_thread_and_the_last_one_counts(viewer, settle, monkeypatch):
    threads, picture = set(), Scene.picture
    monkeypatch.setattr(Scene, "picture", lambda *a, **k: threads.add(threading.current_thread()) or picture(*a, **k))
    viewer.canvas.size = 120, 160
    viewer.add_image(np.zeros((2, 4, 4, 4)), rgb=False, units=("s", "mm", "mm", "mm"))
    brain, failures = LitBrain(viewer, volume(BALL), view="superior"), []
    brain.failed.connect(failures.append)
    for values in (SPOT, SPOT[::-1]):
        brain.shine(volume(values), threshold=3)
    settle(brain)
    assert side_of(brain.layer.texture) == (False, True)
    brain.shine(mg.Volume(SPOT, np.eye(4) + 900 * np.eye(4, k=3)))
    settle(brain)
    brain.shine(volume(SPOT[:, ::-1]), threshold=3)
    settle(brain)
    assert side_of(brain.layer.texture) == (True, False) and len(failures) == 1 and "outside" in failures[0]
    assert threads and threading.main_thread() not in threads


@pytest.mark.canvas
def test_on_screen_the_light_lies_on_its_point_and_is_never_mirrored(settle):
    viewer = napari.Viewer()
    try:
        brain = LitBrain(viewer, volume(BALL), view=(60, 40))
        brain.shine(volume(SPOT), threshold=3)
        settle(brain)
        viewer.scene.camera.center, viewer.scene.camera.zoom = (-5, 4, -9), 7
        settle(brain)
        lit = ndimage.center_of_mass(warm(viewer.screenshot(flash=False)))
        point = viewer.add_points([(-16, -10, -14)], size=2, face_color="lime", units=("mm",) * 3)
        point.blending = "translucent_no_depth"
        red, green = viewer.screenshot(flash=False)[..., :2].transpose(2, 0, 1)
        np.testing.assert_allclose(lit, ndimage.center_of_mass((green > 200) & (red < 50)), atol=1.5 * 7)
        point.visible = False
        for order, across in [((0, 1, 2), "right"), ((0, 1, 2), "left"), ((1, 0, 2), "right"), ((1, 0, 2), "left")]:
            viewer.dims.order, viewer.scene.camera.orientation2d = order, ("down", across)
            brain.turn_to("superior")
            settle(brain)
            assert side_of(viewer.screenshot(flash=False)) == (True, True), (order, across)
    finally:
        viewer.close()
