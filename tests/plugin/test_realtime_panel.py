"""The real-time panel, with its session in a real process of its own."""

import time

import numpy as np
import psutil
import pytest
from qtpy.QtGui import QColor
from support.scanner import EVENTS, export, log_of, small_run, t_of

import napari_medgpu as mg
from napari_medgpu.fmri.realtime.apart import Picture
from napari_medgpu.plugin.panels.realtime.panel import RealTimePanel

RUN = small_run()
LONG = 120_000


@pytest.fixture
def panel(viewer, qtbot):
    made = RealTimePanel(viewer)
    qtbot.addWidget(made)
    made.choose(events=EVENTS, motion=False, device="cpu")
    return made


def test_a_replay_shows_the_map_and_the_traces_of_a_painted_region(panel, viewer, run):
    mg.show(RUN, viewer)
    panel.region.paint.click()
    region = viewer.layers["region"]
    assert (region.ndim, region.mode) == (3, "paint")
    region.data[-3:, -4:, -4:] = 2  # the layer's axes run against the file's
    result = run(panel, speed=50, fwhm=0, noise_model="ols", classify="task, rest", train_seconds=40)
    assert panel.error is None and len(panel.live.lines) == 30
    assert panel.live.region.curves["2"].yData[9] == pytest.approx(3, abs=0.3)
    assert (panel.live.classifier.curves["task"].yData[[24, 29]] > 0.5).tolist() == [False, True]
    t, lit = (viewer.layers[f"live {name} (run)"].data for name in ("statistic", "activation"))
    assert t[region.data == 2].mean() > 3 and abs(t[region.data == 0].mean()) < 0.3
    np.testing.assert_array_equal(np.isfinite(lit), abs(t) >= result.maps["t"].threshold)
    np.testing.assert_array_equal(mg.from_layer(viewer.layers["live statistic (run)"]).data, result["t"].data)
    assert viewer.layers[-1] is region and "Latency" in panel.live.latency.text()
    assert panel.live.mapped.text() == f"Map of task: t beyond {result.maps['t'].threshold:.2f}"

    names = {"viewer": viewer}
    exec(panel.script(), names)
    np.testing.assert_allclose(names["result"]["t"].data, result["t"].data, atol=1e-4)


def test_a_regions_trace_has_its_hue_and_shows_on_either_theme(panel, viewer, run):
    mg.show(RUN, viewer)
    panel.region.paint.click()
    region = viewer.layers["region"]
    region.data[0], region.data[1] = 1, 2
    region.colormap = {None: "transparent", 1: region.get_color(1), 2: "#f0f0ff"}  # napari's first is a dark brown
    run(panel, speed=1000)
    for label in 1, 2:
        ink, paint = panel.live.region.curves[str(label)].opts["pen"].color(), QColor.fromRgbF(*region.get_color(label))
        assert ink.hslHueF() == pytest.approx(paint.hslHueF(), abs=0.01) and 0.45 < ink.lightnessF() < 0.65


def test_a_frozen_window_holds_up_no_feedback_and_stop_keeps_the_results(panel, viewer, qtbot, tmp_path):
    folder, output = tmp_path / "export", tmp_path / "out"
    export(RUN, folder, range(5))
    panel.choose(source=folder, output=output, series="newest", timeout=100)
    panel.run_button.click()
    qtbot.waitUntil(lambda: len(panel.live.lines) == 5, timeout=LONG)
    export(RUN, folder, range(5, 30))
    deadline = time.monotonic() + 60
    while len(log_of(output)) < 30 and time.monotonic() < deadline:  # Qt gets no turn
        time.sleep(0.02)
    assert (len(log_of(output)), len(panel.live.lines)) == (30, 5)
    panel.cancel_button.click()
    qtbot.waitUntil(lambda: not panel.busy, timeout=LONG)
    np.testing.assert_allclose(panel.result["t"].data, t_of(RUN), atol=2e-3)
    assert panel.live.lines == log_of(output) and panel.save_button.isEnabled()


def test_a_crash_of_the_session_is_reported_and_starting_again_catches_up(panel, qtbot, tmp_path):
    folder, output, others = tmp_path / "export", tmp_path / "out", set(psutil.Process().children())
    export(RUN, folder, range(20))
    panel.choose(source=folder, output=output, series="newest", n_volumes=30, timeout=100)
    panel.run_button.click()
    qtbot.waitUntil(lambda: len(log_of(output)) == 20, timeout=LONG)
    (session,) = set(psutil.Process().children()) - others
    session.kill()
    qtbot.waitUntil(lambda: not panel.busy, timeout=LONG)
    assert "Start again" in panel.report.plain_text
    export(RUN, folder, range(20, 30))
    panel.choose(series=None)
    panel.run_button.click()
    qtbot.waitUntil(lambda: not panel.busy, timeout=LONG)
    assert [line["index"] for line in panel.live.lines] == list(range(30))
    np.testing.assert_allclose(panel.result["t"].data, t_of(RUN), atol=2e-3)


def test_the_map_shines_in_the_open_anatomy_until_the_next_session_or_the_box_ends_it(panel, viewer, qtbot):
    depth = sum(axis**2 for axis in np.ix_(*(np.linspace(-1.2, 1.2, 2 * length) for length in RUN.grid_shape)))
    mg.show(mg.Volume(np.float32(depth < 1), np.diag([1.5, 1.5, 2, 1]), name="T1w"), viewer)
    scan, active = RUN.with_data(RUN.data[0]), np.zeros(RUN.grid_shape, np.float32)
    active[2:4, 3:7, 4:8] = 12
    panel.light.click()
    for statistic in None, scan.map_of(active, "t"):
        panel.light.shine(Picture("run", scan, statistic, statistic and 5.0, "task"))
        qtbot.waitUntil(lambda: not panel.light.brain.busy, timeout=LONG)
        scene = panel.light.brain.scene
        red, _, blue = np.moveaxis(panel.light.brain.photographer(48, "black")(lambda *_: None)[..., :3], -1, 0)
        assert scene.anatomy.shape == depth.shape and (red > 1.5 * blue + 20).any() == (statistic is not None)
    assert viewer.dims.ndisplay == 3 and "Preparing" not in panel.light.text()

    panel.light.forget()
    assert panel.light.isChecked() and "live light" not in viewer.layers
    panel.light.shine(Picture("run", scan, None, None, "task"))
    qtbot.waitUntil(lambda: "live light" in viewer.layers, timeout=LONG)
    viewer.layers.remove("live light")
    qtbot.waitUntil(lambda: not panel.light.isChecked())
    assert viewer.dims.ndisplay == 2


def test_closing_the_panel_ends_the_session_and_saves_its_results(panel, qtbot, tmp_path):
    export(RUN, tmp_path / "export")
    others = set(psutil.Process().children())
    panel.choose(source=tmp_path / "export", output=tmp_path / "out", series="newest", timeout=1000)
    panel.run_button.click()
    qtbot.waitUntil(lambda: len(panel.live.lines) == 30, timeout=LONG)
    (session,) = set(psutil.Process().children()) - others
    panel.close()
    qtbot.waitUntil(lambda: not session.is_running(), timeout=LONG)
    np.testing.assert_allclose(mg.load(tmp_path / "out/t.nii.gz").data, t_of(RUN), atol=2e-3)


def test_mistakes_are_shown_on_the_page_that_mends_them(panel, run, tmp_path):
    assert run(panel) is None and "Choose the folder" in panel.report.plain_text
    assert run(panel, source=tmp_path / "absent") is None and "does not exist" in panel.report.plain_text
    assert panel.tabs.currentIndex() == 0 and panel.run_button.isEnabled()


def test_a_jerk_of_the_head_raises_an_alert_that_passes(panel):
    for index in range(12):
        line = {"index": index, "time": 2.0 * index, "condition": None, "state": None, "probabilities": None}
        line |= {"percent_change": {}, "latency_ms": 9.0, "stale": False, "motion": {"trans_x": 0}}
        panel.live.add(line | {"framewise_displacement": 0.9 if index == 3 else 0.1, "motion_alert": index == 3})
        panel.live.draw()
        assert ("0.90 mm at volume 3" in panel.live.motion.heading.text()) == (3 <= index < 8)
