"""What needs a real viewer: pixels on the canvas, docks, and the demo."""

from contextlib import nullcontext

import napari
import numpy as np
import pytest
from PIL import Image
from qtpy.QtCore import Qt, QTimer

import napari_medgpu as mg
from napari_medgpu.core.result import Map, Record
from napari_medgpu.plugin import demo
from napari_medgpu.plugin.display import require_display
from napari_medgpu.plugin.forms.panel import Panel


@pytest.fixture
def viewer(qapp):
    viewer = napari.Viewer()
    yield viewer
    if napari.current_viewer() is viewer:
        viewer.close()


@pytest.fixture(autouse=True)
def _no_second_process(monkeypatch):
    monkeypatch.setattr(demo, "compiling_ahead", lambda jobs, device: nullcontext())


def canvas(viewer):
    return viewer.screenshot(flash=False)[..., :3].astype(int)


@pytest.mark.canvas
def test_on_screen_the_right_front_is_top_left_and_only_what_is_significant_shows(viewer):
    t = np.full((5, 20, 20), 2.9, np.float32)
    t[:, 14:, :6] = 3.1  # i runs to the left and j to the front
    volume = mg.Volume(t, np.diag([-2, 2, 2, 1]), name="t")
    maps = [Map(volume, "statistic", "", threshold=3.0)]
    (layer,) = mg.show(Record("test").result(volume, maps, device="", settings={}, summary={}), viewer)
    layer.colorbar.visible = False
    for limits, gamma in [(layer.contrast_limits, 1), ((0, 12), 1), ((0, 12), 0.5), ((0, 1), 2)]:
        layer.contrast_limits, layer.gamma = limits, gamma
        picture = canvas(viewer)
        rows, columns = np.nonzero(picture[..., 0] > 200)
        assert len(rows) > 1000 and rows.max() < picture.shape[0] / 2 and columns.max() < picture.shape[1] / 2


@pytest.mark.canvas
def test_the_corrected_map_shows_on_screen_follows_the_slider_and_rings_its_peak(qtbot, viewer, run):
    def counts():
        red, green, blue = canvas(viewer).transpose(2, 0, 1)
        return ((red > 200) & (blue < 100)).sum(), ((green > 200) & (red < 50) & (blue < 50)).sum()

    maps = np.random.default_rng(0).normal(size=(12, 5, 20, 20))
    maps[:, 1, 4:7, 4:7] += 4
    mg.show(mg.Volume(maps, np.diag([2, 2, 2, 1]), name="maps"), viewer)
    panel = viewer.window.add_plugin_dock_widget("napari-medgpu", "Group test")[1]
    run(panel, n_permutations=200, device="cpu")
    qtbot.waitUntil(lambda: not panel.findings.busy)
    panel.findings.layer.colorbar.visible = False
    assert counts()[0] > 500  # the run ends on the peak's slice
    viewer.dims.set_current_step(viewer.dims.ndim - 3, 2)
    assert counts() == (0, 0)  # the middle slice
    panel.findings.clusters.clicked.emit(panel.findings.clusters.model().index(0, 0))
    coloured, ring = counts()
    assert 500 < coloured < 0.05 * canvas(viewer)[..., 0].size and ring > 100
    viewer.dims.ndisplay = 3
    assert counts()[0] > 200
    viewer.dims.ndisplay = 2
    panel.findings.slider.setValue(0)
    assert counts() == (0, 0)


@pytest.mark.canvas
def test_a_painted_mask_takes_the_grid_of_its_open_scan_after_that_is_renamed_and_moved(viewer, oblique):
    (scan,) = mg.show(mg.Volume(np.arange(210.0).reshape(5, 6, 7), oblique), viewer)
    scan.name, scan.translate = "moved", scan.translate + 2
    viewer._new_labels()
    mask = viewer.layers[-1]
    mask.brush_size = 1
    mask.paint((1, 2, 3), 1)
    drawn, beneath = mg.from_layer(mask), mg.from_layer(scan)
    np.testing.assert_array_equal(drawn.affine, beneath.affine)
    assert beneath.data[drawn.data == 1].tolist() == [scan.data[1, 2, 3]]


@pytest.mark.canvas
def test_on_a_laptop_each_new_panel_has_the_whole_height_and_keeps_run_and_its_error_in_sight(qtbot, viewer):
    def is_in_sight(widget):
        return widget.visibleRegion().boundingRect() == widget.rect()

    viewer.window.resize(1366, 700)
    viewer.window.add_plugin_dock_widget("napari-medgpu", "Viewer")
    for title in ("Preprocess fMRI", "Subject test", "Group test"):
        panel = viewer.window.add_plugin_dock_widget("napari-medgpu", title)[1]
        panel.more_button.click()
        panel.run_button.click()
        assert isinstance(panel.error, mg.MedGPUError)
        qtbot.waitUntil(lambda p=panel: p.height() > 550 and is_in_sight(p.run_button) and is_in_sight(p.report))
        assert panel.window().height() <= 700 and not panel.page_area.horizontalScrollBar().maximum()
    assert panel.page_area.verticalScrollBar().maximum() > 0


@pytest.mark.canvas
def test_closing_a_dock_or_the_viewer_cancels_a_run(qtbot, viewer):
    mg.show(mg.Volume(np.random.default_rng(0).normal(size=(24, 20, 20, 20)), np.eye(4), name="maps"), viewer)
    for closing in ("dock", "viewer"):
        dock, panel = viewer.window.add_plugin_dock_widget("napari-medgpu", "Group test")
        panel.choose(n_permutations=5_000_000, device="cpu")
        panel.run_button.click()
        job = panel._task.job
        qtbot.waitUntil(lambda job=job: job.started, timeout=20_000)
        (dock.destroyOnClose if closing == "dock" else viewer.close)()
        qtbot.waitUntil(job.outcome.cancelled, timeout=20_000)


@pytest.mark.canvas
def test_a_click_on_the_canvas_plots_the_voxel_and_a_closed_panel_leaves_no_preview(qtbot, viewer, run):
    viewer.open_sample("napari-medgpu", "diffusion")
    dock, panel = viewer.window.add_plugin_dock_widget("napari-medgpu", "Diffusion fit")
    run(panel, device="cpu")
    plot = panel.results.voxel
    qtbot.mouseClick(viewer.window._qt_viewer.canvas.native, Qt.MouseButton.LeftButton)
    qtbot.waitUntil(plot.plot.isVisible, timeout=60_000)
    middle = viewer.layers["dwi"].data[:, 2, 45, 37]
    np.testing.assert_array_equal(plot.dots.getData()[1], middle)

    panel.preview.switch.click()
    qtbot.waitUntil(lambda: "fa (dwi preview, tensor)" in viewer.layers, timeout=60_000)
    dock.destroyOnClose()
    assert not any("preview" in layer.name for layer in viewer.layers)


@pytest.mark.canvas
def test_the_whole_demo_shows_six_tiles_and_a_heart_that_beats_along_the_slider(viewer):
    assert demo.perform(viewer, demo.DEMOS, "auto")
    tiles = [
        [viewer.layers[index].name for index in indices]
        for _, indices in viewer.canvas.grid.iter_viewboxes(viewer.layers)
    ]
    assert tiles == [
        ["heart"],
        ["denoised (heart)"],
        ["task anatomy", "significant t (task run)"],
        ["anatomy", "significant t (subjects)"],
        ["direction (dwi, noddi)"],
        ["labels (brain, tissues)"],
    ]
    assert viewer.dims.range[0].stop == pytest.approx(viewer.layers["heart"].extent.world[1, 0])


@pytest.mark.canvas
@pytest.mark.parametrize("name", ["light", "realtime"])
def test_a_demo_saves_its_window_and_closes_it(name, qapp, tmp_path, monkeypatch):
    choose = Panel.choose
    monkeypatch.setattr(
        Panel,
        "choose",
        lambda panel, **values: choose(panel, **values | ({"speed": 1000} if "speed" in values else {})),
    )
    demo.run_demo(name, screenshot=tmp_path / "demo.png", device="cpu")
    red, green, blue = np.asarray(Image.open(tmp_path / "demo.png"), int).transpose(2, 0, 1)
    assert ((red > 220) & (green < 150) & (blue < 90)).sum() > 1000  # the activations
    assert ((red < 60) & (blue > 220)).sum() > 100  # and the deactivations
    assert napari.current_viewer() is None


@pytest.mark.canvas
@pytest.mark.timeout(60, method="thread")
def test_closing_the_window_during_a_run_ends_the_demo(qapp, tmp_path, monkeypatch):
    choose = Panel.choose

    def choose_a_long_run_then_close(panel, **values):
        choose(panel, **values | {"n_permutations": 5_000_000})
        QTimer.singleShot(100, panel.window().close)

    monkeypatch.setattr(Panel, "choose", choose_a_long_run_then_close)
    with pytest.raises(mg.MedGPUError, match="stopped before its end"):
        demo.run_demo("group", screenshot=tmp_path / "group.png", device="cpu")


@pytest.mark.canvas
def test_a_failed_run_fails_the_demo(qapp, tmp_path, monkeypatch):
    choose = Panel.choose
    monkeypatch.setattr(Panel, "choose", lambda panel, **values: choose(panel, **values | {"smoothness": 11}))
    with pytest.raises(mg.MedGPUError, match="smoothness must be"):
        demo.run_demo("cluster", screenshot=tmp_path / "cluster.png", device="cpu")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"QT_QPA_PLATFORM": "offscreen"}, "needs a display"),
        ({"QT_QPA_PLATFORM": "absent"}, "cannot open the display"),  # Qt aborts
        ({"QT_QPA_PLATFORM": "absent", "QT_API": "absent"}, "Qt cannot be loaded"),
    ],
)
def test_without_a_window_the_demo_gives_the_remedy(variables, message, monkeypatch):
    for name, value in {"DISPLAY": "unused", **variables}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(mg.MedGPUError, match=message):
        require_display()


@pytest.mark.parametrize(
    ("name", "screenshot", "device", "message"),
    [
        ("other", "a.png", "cpu", "must be one of"),
        (None, "a.txt", "cpu", "End its name"),
        (None, "a.png", "x", "device"),
    ],
)
def test_the_demo_checks_its_options_first(name, screenshot, device, message, tmp_path):
    with pytest.raises(mg.MedGPUError, match=message):
        demo.run_demo(name, screenshot=tmp_path / screenshot, device=device)
