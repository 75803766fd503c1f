"""Compiling in the background once a panel is docked, and drawing the window while layers are added."""

import threading
import warnings
from types import SimpleNamespace
from typing import Literal

import numpy as np
import pytest
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QDockWidget, QMainWindow

import napari_medgpu as mg
from napari_medgpu.core import operator as operators
from napari_medgpu.core import phantom
from napari_medgpu.core.result import Map, Record, Result
from napari_medgpu.core.types import Device, Image, Reporter
from napari_medgpu.plugin.forms import rehearsal
from napari_medgpu.plugin.forms.panel import Panel
from napari_medgpu.plugin.forms.rehearsal import Plan
from napari_medgpu.plugin.layers import pacing
from napari_medgpu.plugin.panels import DiffusionPanel
from napari_medgpu.plugin.widgets.jobs import Jobs, any_job_runs


@pytest.fixture(autouse=True)
def no_rehearsals(monkeypatch, qtbot):
    """Here there are, and soon."""
    monkeypatch.setattr(rehearsal, "_POLL_MS", 5)
    yield
    qtbot.waitUntil(lambda: not any_job_runs())


@pytest.fixture
def toy(monkeypatch):
    """An operator that notes its calls, and does `toy.on_phantom(progress)` in a rehearsal."""
    monkeypatch.setattr(operators, "DECLARED", {})

    @operators.operator("toy.copies", rehearsals=lambda: [{"image": phantom.head()}])
    def copies(
        image: Image, *, edge: Literal["hard", "soft"] = "hard", device: Device = "cpu", progress: Reporter = None
    ) -> Result:
        """Copy an image three times."""
        copies.calls.append((image.name, edge))
        if image.name == "phantom":
            copies.on_phantom(progress)
        maps = [Map(image.with_data(image.data, name=name), "image", name) for name in "abc"]
        return Record("toy.copies").result(image, maps, device=device, summary={})

    copies.calls = []
    copies.on_phantom = lambda progress: None
    return copies


@pytest.fixture
def dock(qtbot, viewer, toy):
    window = QMainWindow()
    qtbot.addWidget(window)
    window.show()
    mg.show(mg.Volume(np.ones((3, 4, 5), np.float32), np.eye(4), name="scan"), viewer)

    def open_panel():
        holder = QDockWidget()
        holder.setWidget(panel := Panel(viewer, toy))
        window.addDockWidget(Qt.DockWidgetArea.RightDockWidgetArea, holder)
        return panel

    return open_panel


def test_a_docked_panel_rehearses_each_choice_once_and_adds_no_layer(qtbot, viewer, toy, dock):
    loose = Panel(viewer, toy)
    loose.show()
    qtbot.wait(100)
    assert not toy.calls
    panel = dock()
    qtbot.waitUntil(lambda: panel._plan() in rehearsal.rehearsed)
    panel.choose(edge="soft")
    qtbot.waitUntil(lambda: panel._plan() in rehearsal.rehearsed)
    dock()
    qtbot.wait(100)
    assert toy.calls == [("phantom", "hard"), ("phantom", "soft")]
    assert len(viewer.layers) == 1 and panel.result is None and not panel.busy


def test_a_run_does_not_wait_for_a_rehearsal_and_cancels_it(qtbot, toy, dock, run):
    compiled = threading.Event()
    went_on = []
    toy.on_phantom = lambda progress: (compiled.wait(30), progress(0, 1), went_on.append(True))
    panel = dock()
    qtbot.waitUntil(lambda: bool(toy.calls))
    assert run(panel) is not None and any_job_runs()
    compiled.set()
    qtbot.waitUntil(lambda: not any_job_runs())
    assert not went_on


def test_a_rehearsal_ends_with_its_panel(qtbot, toy, dock):
    def for_ever(progress):
        while not threading.Event().wait(0.005):
            progress(0, 1)

    toy.on_phantom = for_ever
    panel = dock()
    qtbot.waitUntil(lambda: bool(toy.calls))
    panel.setParent(None)
    qtbot.waitUntil(lambda: not any_job_runs())
    qtbot.wait(50)
    assert len(toy.calls) == 1


def test_a_rehearsal_shows_no_warning_or_error_and_hides_none_of_the_window(qtbot, toy, dock, recwarn, caplog):
    def fail(progress):
        warnings.warn("from the rehearsal", mg.MedGPUWarning, stacklevel=1)
        raise RuntimeError

    toy.on_phantom = fail
    panel = dock()
    qtbot.waitUntil(lambda: panel._plan() in rehearsal.rehearsed)
    warnings.warn("from the window", mg.MedGPUWarning, stacklevel=1)
    assert [str(item.message) for item in recwarn if item.category is mg.MedGPUWarning] == ["from the window"]
    assert panel.error is None and not panel.report.plain_text and not caplog.records


def test_only_the_chosen_model_is_rehearsed_with_its_choices(qtbot, viewer):
    panel = DiffusionPanel(viewer)
    panel.choose(model="ball-sticks", sticks=3, device="cpu")
    ((chosen, _),) = panel._plan().jobs()
    assert (chosen["model"], chosen["sticks"], panel._plan().device) == ("ball-sticks", 3, "cpu")
    assert not list(Plan.of(panel.declaration, {"model": "own.py"}).jobs())


def test_the_window_has_a_turn_between_layers_but_no_other_result_does(qtbot, viewer, dock, run, monkeypatch):
    monkeypatch.setattr(pacing, "_PATIENCE", 0)
    panel = dock()
    seen = set()
    polled = set()

    class Other:
        def poll(self):
            polled.add(len(viewer.layers))

    other = Other()
    Jobs(panel, other.poll, 0).start()
    pulse = QTimer(panel)
    pulse.timeout.connect(lambda: seen.add((len(viewer.layers), panel.busy)))
    pulse.start(0)
    result = run(panel)
    assert {(2, True), (3, True)} <= seen and not {2, 3} & polled and 1 in polled
    viewer.layers.clear()
    seen.clear()
    assert len(mg.show(result, viewer)) == len(viewer.layers) == 3 and not seen


def test_a_rehearsals_garbage_is_collected_once_in_the_windows_thread(qtbot, toy, dock, monkeypatch):
    collected = []
    note = SimpleNamespace(collect=lambda: collected.append((threading.current_thread(), len(toy.calls))))
    monkeypatch.setattr(rehearsal, "gc", note)
    dock()
    qtbot.waitUntil(lambda: bool(collected))
    qtbot.wait(100)
    assert collected == [(threading.main_thread(), 1)]
