"""The shared runner, with an operator that does what each test tells it."""

import threading
import time
from typing import Annotated

import numpy as np
import pytest
from napari.utils._proxies import PublicOnlyProxy
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QApplication, QWidget

import napari_medgpu as mg
from napari_medgpu.core import operator as declaring
from napari_medgpu.core.markers import Label
from napari_medgpu.core.result import Map, Record
from napari_medgpu.core.types import Device, Image, Mask, Reporter
from napari_medgpu.plugin.forms.panel import Panel

Tolerance = Annotated[float, Label("Tolerance")]


class Stalling:
    """Reports half its progress, then is deaf, as in a compilation, until it is released."""

    def __init__(self):
        self.entered, self.release, self.ended = threading.Event(), threading.Event(), threading.Event()
        self.completed, self.fault = 0, None

    def __call__(
        self,
        image: Image,
        *,
        mask: Mask = None,
        tol: Tolerance = 1e-6,
        device: Device = "auto",
        progress: Reporter = None,
    ):
        record = Record("stalling")
        try:
            progress(1, 2)
            self.entered.set()
            self.release.wait(20)
            progress(2, 2)
            if self.fault:
                raise self.fault
            self.completed += 1
        finally:
            self.ended.set()
        record.warn("<b>Mind</b> this.")
        doubled = Map(image.map_of(2 * image.data, "twice"), "scalar", "")
        return record.result(image, [doubled], device="abacus", settings={}, summary={"n_voxels": 1234, "tol": tol})


@pytest.fixture
def operator():
    operator = Stalling()
    yield operator
    operator.release.set()


@pytest.fixture
def panel(qapp, viewer, operator):
    mg.show(mg.Volume(np.ones((4, 5, 6)), np.eye(4), name="scan", notes=["A doubt."]), viewer)
    yield Panel(PublicOnlyProxy(viewer), declaring.operator("x", in_batch=False)(operator.__call__))
    del declaring.DECLARED["x"]


def start(panel, operator):
    panel.run_button.click()
    assert operator.entered.wait(20)


def test_a_run_shows_progress_then_its_device_figures_and_warnings(qtbot, viewer, panel, operator):
    start(panel, operator)
    qtbot.waitUntil(lambda: panel.bar.value() == panel.bar.maximum() // 2 > 0)
    assert not panel.run_button.isEnabled()
    with qtbot.waitSignal(panel.finished):
        operator.release.set()
    status, *rest = panel.report.plain_text.splitlines()
    assert status.endswith("s on abacus.")
    assert rest == ["A doubt.", "<b>Mind</b> this.", "n voxels: 1,234", "tol: 1e-06"]
    assert "<b>" not in panel.report.text()
    assert viewer.layers["twice (scan)"].data.max() == 2


def test_cancel_is_immediate_and_the_next_run_waits_its_turn(qtbot, viewer, panel, operator):
    start(panel, operator)
    began = time.perf_counter()
    panel.cancel_button.click()
    assert time.perf_counter() - began < 1
    assert panel.run_button.isEnabled() and panel.report.plain_text == "Cancelled."

    operator.entered.clear()
    panel.choose(tol=0.5)
    panel.run_button.click()
    assert not operator.entered.wait(0.2)
    with qtbot.waitSignal(panel.finished):
        operator.release.set()
    assert (operator.completed, panel.result.summary["tol"], len(viewer.layers)) == (1, 0.5, 2)


@pytest.mark.parametrize("closing", ["layer", "panel", "dock", "window"])
def test_closing_something_during_a_run_stops_it(closing, qtbot, viewer, panel, operator):
    dock = QWidget()
    panel.setParent(dock)
    start(panel, operator)
    if closing == "window":
        dock.deleteLater()
        QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    else:
        {"layer": viewer.layers.clear, "panel": panel.close, "dock": lambda: panel.setParent(None)}[closing]()
    operator.release.set()
    assert operator.ended.wait(20)
    qtbot.wait(120)
    viewer.add_image(np.ones((5, 5)))
    assert operator.completed == 0
    assert "twice (scan)" not in viewer.layers


@pytest.mark.parametrize(
    ("fault", "text"), [(mg.MedGPUError("Mend it."), "Mend it."), (KeyError("x"), "Something unexpected went wrong")]
)
def test_an_error_is_shown_in_place_and_the_panel_runs_again(fault, text, run, panel, operator):
    operator.release.set()
    operator.fault = fault
    assert run(panel) is None
    assert panel.report.plain_text.startswith(text) and panel.error is fault
    operator.fault = None
    assert run(panel) is not None and panel.error is None


@pytest.mark.parametrize("text", ["", "0,5", "nan", "-1"])
def test_a_mistyped_number_is_refused(text, run, panel):
    assert run(panel, tol=text) is None
    assert panel.report.plain_text.startswith("Tolerance must be a number")


def test_with_no_image_it_says_where_to_get_one(run, viewer, panel):
    viewer.layers.clear()
    run(panel)
    assert "Open Sample" in panel.report.plain_text


def test_choices_stay_with_their_layers(viewer, panel):
    scan = viewer.layers[0]
    first, second = (viewer.add_labels(np.ones((4, 5, 6), int)) for _ in range(2))
    panel.choose(mask=second)
    viewer.add_image(np.ones((5, 5)))
    scan.name, second.name, first.name = "renamed", "also renamed", "none"
    viewer.layers.reverse()
    assert (panel.fields["image"].widget.value, panel.fields["mask"].widget.value) == (scan, second)
    assert panel.fields["image"].widget.current_choice == "renamed"
    viewer.layers.remove(second)
    assert panel.fields["mask"].widget.value is None


def test_a_result_is_saved_as_a_folder_or_says_why_not(qtbot, run, panel, operator, tmp_path):
    operator.release.set()
    run(panel)
    with qtbot.waitSignal(panel.finished):
        panel.save_result(tmp_path / "out")
    assert mg.load(tmp_path / "out" / "twice.nii.gz").data.max() == 2
    with qtbot.waitSignal(panel.finished):
        panel.save_result(tmp_path / "out" / "result.json")
    assert panel.report.plain_text.startswith("Cannot write") and panel.save_button.isEnabled()
