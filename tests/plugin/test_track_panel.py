"""Deconvolving, tracking and measuring in the panels."""

import json

import napari
import numpy as np
import pytest
from PIL import Image
from qtpy.QtCore import QPoint, Qt
from qtpy.QtTest import QTest

import napari_medgpu as mg
from napari_medgpu.core import harmonics, phantom
from napari_medgpu.plugin import demo
from napari_medgpu.plugin.layers import space
from napari_medgpu.plugin.panels import (
    BundlePanel,
    ConnectomePanel,
    DeconvolvePanel,
    DiffusionPanel,
    ProfilePanel,
    TrackPanel,
)
from napari_medgpu.plugin.panels.tracts import spheres
from napari_medgpu.samples.tracts import SEED_MM, crossing_bundles

pytestmark = pytest.mark.usefixtures("qapp")


@pytest.fixture
def fod(oblique):
    """Fibres along x, on a tilted grid."""
    along_x = harmonics.basis(np.eye(3)[:1], 8).reshape(-1, 1, 1, 1) / 4
    along_x[0] += 0.1
    return mg.Volume(np.tile(along_x, (1, 12, 14, 20)).astype(np.float32), oblique, name="fod")


@pytest.fixture
def settle(qtbot):
    def wait(panel):
        qtbot.waitUntil(lambda: not (panel.live.busy or panel.busy), timeout=240_000)
        return panel.result

    return wait


@pytest.fixture
def panel(viewer, fod):
    mg.show(fod, viewer)
    panel = TrackPanel(viewer)
    panel.choose(method="deterministic", device="cpu", select=600)
    return panel


def middle_of(volume):
    return volume.affine[:3] @ [*(np.array(volume.grid_shape[::-1]) - 1) / 2, 1]


def put_sphere(region, viewer, point_mm, radius_mm):
    space.move_crosshair(viewer, point_mm)
    region.sphere_button.click()
    region.radius.setValue(radius_mm)
    return region.chosen()


def distances_from_axis(result, point_mm):
    return np.linalg.norm(result.outputs["tracks"].points[:, 1:] - point_mm[1:], axis=1)


def executed(script, viewer):
    names = {"viewer": viewer}
    exec(script, names)
    return names["result"]


def test_the_bundle_follows_the_sphere_and_equals_its_run_and_its_script(viewer, fod, panel, settle, run):
    centre = middle_of(fod)
    seed = put_sphere(panel.seeds, viewer, centre, 3)
    assert 2.5 < distances_from_axis(settle(panel), centre).max() < 3.05
    layers = list(viewer.layers)
    for step in range(1, 6):
        moved = np.add(centre, (0, step, -step))
        spheres.move_sphere(seed, 0, np.linalg.solve(space.world_to_ras(viewer), [*moved, 1])[:3])
    live = settle(panel)
    assert 2.5 < distances_from_axis(live, moved).max() < 3.05 and len(live.outputs["tracks"]) == 600
    assert list(viewer.layers) == layers and viewer.layers.selection.active is seed
    assert mg.from_layer(viewer.layers["tracks (fod)"]) is live.outputs["tracks"]
    np.testing.assert_array_equal(mg.from_layer(viewer.layers["density (fod)"]), live["density"])
    for again in (executed(panel.script(), viewer), run(panel)):
        np.testing.assert_array_equal(again.outputs["tracks"].points, live.outputs["tracks"].points)


def test_the_bundle_follows_the_brush_and_undo(viewer, panel, settle):
    panel.seeds.paint_button.click()
    seed = panel.seeds.chosen()
    assert settle(panel) is None and "is empty" in panel.report.plain_text
    seed.brush_size = 1
    seed.paint((5, 5, 10), 1)
    first = settle(panel)["density"].data > 0
    assert first.sum() == 20 and (first & (mg.from_layer(seed).data > 0)).any()
    assert viewer.layers.selection.active is seed and seed.mode == "paint"
    seed.paint((5, 8, 10), 2)
    assert np.count_nonzero(settle(panel)["density"].data) == 40
    seed.show_selected_label = True
    np.testing.assert_array_equal(settle(panel)["density"].data > 0, first)
    np.testing.assert_array_equal(executed(panel.script(), viewer)["density"], panel.result["density"])
    seed.show_selected_label = False
    seed.undo()
    seed.undo()
    assert settle(panel) is None and not viewer.layers["tracks (fod)"].visible
    seed.redo()
    assert settle(panel) is not None and viewer.layers["tracks (fod)"].visible


def test_waypoints_exclusions_and_a_stop_come_from_layers_on_any_grid(viewer, fod, panel, settle, tmp_path):
    centre = middle_of(fod)
    put_sphere(panel.seeds, viewer, centre, 6)
    put_sphere(panel.fields["waypoints"].rows[0], viewer, np.add(centre, (-10, 0, 0)), 4)
    put_sphere(panel.fields["waypoints"].rows[1], viewer, np.add(centre, (5, 0, 2)), 4)
    put_sphere(panel.fields["exclude"].rows[0], viewer, np.add(centre, (-14, 0, 0)), 1)
    result = settle(panel)
    assert 0.9 < distances_from_axis(result, centre).min() < distances_from_axis(result, centre).max() < 4.2
    assert distances_from_axis(result, np.add(centre, (0, 0, 2))).max() < 4.2
    panel.export_settings(tmp_path / "track.json")
    assert panel.error is None and "waypoints" in json.dumps(json.loads((tmp_path / "track.json").read_text()))

    affine = np.eye(4)
    affine[:3, 3] = np.add(centre, (10.5, -15, -15))
    (wall,) = mg.show(mg.Volume(np.ones((30, 30, 3), np.uint8), affine, name="wall"), viewer)
    panel.choose(stop=wall)
    assert settle(panel).outputs["tracks"].points[:, 0].max() == pytest.approx(centre[0] + 10, abs=0.4)
    viewer.layers.remove(wall)
    assert settle(panel).outputs["tracks"].points[:, 0].max() > centre[0] + 19


def test_a_region_that_nothing_meets_and_seeds_outside_are_told(viewer, fod, panel, settle):
    centre = middle_of(fod)
    panel.choose(count=2000)
    seed = put_sphere(panel.seeds, viewer, centre, 2)
    put_sphere(panel.fields["waypoints"].rows[0], viewer, np.add(centre, (0, 12, 0)), 2)
    assert not len(settle(panel).outputs["tracks"]) and "met the waypoint" in panel.report.plain_text
    spheres.move_sphere(seed, 0, (500, 0, 0))
    assert settle(panel) is None and "lie outside" in panel.report.plain_text


def test_the_whole_brain_waits_for_run_and_is_counted_in_seeds(viewer, fod, panel, settle):
    panel.choose(select=None)
    assert settle(panel) is None
    put_sphere(panel.seeds, viewer, middle_of(fod), 2)
    assert len(settle(panel).outputs["tracks"]) == 5000
    panel.choose(seeds=None)
    assert panel.fields["select"].chosen() is None


def test_a_saved_bundle_opens_again_and_is_drawn_and_measured(viewer, fod, panel, settle, run, qtbot, tmp_path):
    put_sphere(panel.seeds, viewer, middle_of(fod), 3)
    lines = settle(panel).outputs["tracks"]
    panel.save_result(tmp_path / "bundle")
    settle(panel)
    viewer.layers.clear()
    viewer.open(tmp_path / "bundle", plugin="napari-medgpu")
    qtbot.waitUntil(lambda: "Opened bundle" in panel.report.plain_text)
    np.testing.assert_array_equal(mg.from_layer(viewer.layers["tracks (fod)"]).points, lines.points)
    dialog = panel.make_figure()
    qtbot.waitUntil(lambda: not dialog.busy, timeout=60_000)
    assert dialog.save_button.isEnabled() and "maps" not in dialog.subject.options

    ramp = np.broadcast_to(np.arange(20, dtype=np.float32), fod.grid_shape).copy()
    mg.show(mg.Volume(ramp, fod.affine, name="dti_FA"), viewer)
    mean = BundlePanel(viewer)
    assert run(mean).summary["mean"] == pytest.approx(9.5, abs=0.1)
    assert "tracks.tck" in mean.script() and executed(mean.script(), viewer).summary == mean.result.summary
    profile = ProfilePanel(viewer)
    assert run(profile, nodes=5).tables["profile"]["mean"].tolist() == pytest.approx([0, 4.5, 9.5, 14.5, 19], abs=0.2)
    (halves,) = mg.show(mg.Volume((1 + (ramp > 9)).astype(np.uint8), fod.affine, name="halves"), viewer)
    network = ConnectomePanel(viewer)
    assert run(network, labels=halves).tables["connectome"]["streamlines"].tolist() == [0, 600, 0]
    for own in (profile, network):
        dialog = own.make_figure()
        qtbot.waitUntil(lambda dialog=dialog: not dialog.busy, timeout=60_000)
        assert dialog.save_button.isEnabled(), dialog.report.plain_text


def test_a_deconvolution_and_a_fit_are_tracked_from_their_layers_and_folders(viewer, run, qtbot, tmp_path):
    mg.show(phantom.diffusion_scan(), viewer)
    fit = DiffusionPanel(viewer)
    run(fit, model="tensor", device="cpu")
    panel = TrackPanel(viewer)
    result = run(panel, count=50, min_length=0, device="cpu")
    expected = mg.tracts.track(fit.result, count=50, min_length=0, device="cpu")
    np.testing.assert_array_equal(result.outputs["tracks"].points, expected.outputs["tracks"].points)
    assert len(result.outputs["tracks"]) and result.warnings == expected.warnings
    with pytest.raises(mg.MedGPUError, match="Save that"):
        panel.script()

    for layer in [layer for layer in viewer.layers if layer.name.startswith("direction")]:
        viewer.layers.remove(layer)
    np.testing.assert_array_equal(
        run(TrackPanel(viewer), count=50, min_length=0, device="cpu").outputs["tracks"].points,
        expected.outputs["tracks"].points,
    )

    fods = DeconvolvePanel(viewer)
    run(fods, tissues=1, device="cpu")
    fods.map.setCurrentIndex(0)
    assert fods.error is None and viewer.layers[-1].name.startswith("direction3 vectors")
    assert "iFOD2" in run(panel).summary["algorithm"]
    mg.save(fods.result, tmp_path / "fods")
    from_layer = panel.result.outputs["tracks"].points
    np.testing.assert_array_equal(run(panel, source=tmp_path / "fods").outputs["tracks"].points, from_layer)
    np.testing.assert_array_equal(executed(panel.script(), viewer).outputs["tracks"].points, from_layer)


@pytest.mark.parametrize("kind", [DeconvolvePanel, TrackPanel, BundlePanel, ProfilePanel, ConnectomePanel])
def test_a_panel_fits_a_laptop_and_says_what_it_lacks(kind, viewer, run, fits_a_laptop):
    viewer.add_image(np.full((1, 9), np.nan), name="long" * 80)
    panel = kind(viewer)
    assert run(panel) is None and isinstance(panel.error, mg.MedGPUError)
    fits_a_laptop(panel)


@pytest.mark.canvas
@pytest.mark.parametrize("ndisplay", [2, 3])
def test_the_mouse_drags_the_sphere_and_not_the_view(ndisplay, fod, qtbot, settle):
    viewer = napari.Viewer()
    try:
        mg.show(fod, viewer)
        _, panel = viewer.window.add_plugin_dock_widget("napari-medgpu", "Track fibres")
        panel.choose(method="deterministic", device="cpu", select=50)
        seed = put_sphere(panel.seeds, viewer, middle_of(fod), 3)
        viewer.dims.ndisplay = ndisplay
        before = settle(panel)
        camera = viewer.scene.camera
        start = np.array(seed.data_to_world(seed.data[0]))
        camera.center = tuple(start)
        qtbot.wait(50)
        view = camera.center, camera.angles
        canvas = viewer.window._qt_viewer.canvas.native
        centre = canvas.rect().center()
        QTest.mousePress(canvas, Qt.MouseButton.LeftButton, pos=centre)
        for down in (20, 40, 60):
            QTest.mouseMove(canvas, centre + QPoint(0, down))
            qtbot.wait(40)
        QTest.mouseRelease(canvas, Qt.MouseButton.LeftButton, pos=centre + QPoint(0, 60))
        np.testing.assert_allclose(seed.data_to_world(seed.data[0]) - start, (0, 60 / camera.zoom, 0), atol=0.2)
        np.testing.assert_allclose((camera.center, camera.angles), view, atol=1e-6)
        assert settle(panel) not in (None, before) and camera.mouse_pan
    finally:
        viewer.close()


def test_the_samples_seed_gives_the_three_bundles_that_cross_there():
    sample = crossing_bundles()
    fods = mg.dmri.deconvolve(sample.dwi, mask=sample.mask, device="cpu")
    reached = mg.tracts.track(fods, (*SEED_MM, 6), select=500, device="cpu")["density"].data > 0
    right = np.arange(reached.shape[2]) > reached.shape[2] // 2
    shares = {name: reached[voxels & right].mean() for name, voxels in sample.bundles.items()}
    assert min(shares[name] for name in ("corticospinal tract", "lateral callosal fibres", "arcuate fasciculus")) > 0.5
    assert shares["cingulum"] < 0.3 and not fods.warnings


@pytest.mark.canvas
def test_the_demo_leaves_a_bundle_in_direction_colours(tmp_path):
    demo.run_demo("tracts", screenshot=tmp_path / "demo.png", device="cpu")
    red, green, blue = np.asarray(Image.open(tmp_path / "demo.png"), int).transpose(2, 0, 1)
    assert min(((one > 230) & (other < 60) & (green < 60)).sum() for one, other in ((red, blue), (blue, red))) > 1000
