"""A real window under a seeded series of what users do. A fault in OpenGL kills the process, so each has its own."""

import random
import subprocess
import sys
from pathlib import Path

import napari
import numpy as np
import pytest
from qtpy.QtGui import QOpenGLContext
from qtpy.QtTest import QTest

import napari_medgpu as mg


@pytest.mark.canvas
def test_opening_running_hiding_deleting_and_reordering_leave_the_window_alive(tmp_path):
    command = [sys.executable, "-P", "-X", "faulthandler", __file__, str(tmp_path), "0", "1"]
    session = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert session.returncode == 0, session.stdout + session.stderr


def note_stray_commands(canvas):
    """A list of the commands that run in a context that is not the canvas's. They crash only some later draws."""
    stray, parser = [], canvas.context.shared.parser
    parse = parser.parse

    def checked(commands):
        if QOpenGLContext.currentContext() is not canvas.native.context():
            stray.extend(command[0] for command in commands)
        parse(commands)

    parser.parse = checked
    return stray


def use_at_random(folder, seed, rounds):
    rng = random.Random(seed)
    values = np.random.default_rng(seed).normal(size=(12, 5, 20, 20))
    values[:, 1, 4:7, 4:7] += 4
    maps = mg.Volume(values, np.diag([2, 2, 2, 1]), name="maps")
    result = mg.fmri.group_test(maps, n_permutations=50, device="cpu")
    mg.save(result, folder / "group")
    viewer = napari.Viewer()
    layers, qt_viewer = viewer.layers, viewer.window._qt_viewer
    stray = note_stray_commands(qt_viewer.canvas._scene_canvas)
    panel = viewer.window.add_plugin_dock_widget("napari-medgpu", "Group test")[1]

    def open_file():
        viewer.open(folder / "group" / "t.nii.gz", plugin="napari-medgpu")

    def show():
        mg.show(result["t"], viewer)

    def run():
        panel.choose(maps=mg.show(maps, viewer)[0], n_permutations=50, device="cpu")
        panel.run_button.click()
        while panel.busy:
            QTest.qWait(20)
        assert panel.result is not None, panel.error

    def hide():
        for layer in rng.sample(list(layers), min(2, len(layers))):
            layer.visible = not layer.visible

    def reorder():
        if layers:
            layers.move(rng.randrange(len(layers)), rng.randrange(len(layers)))

    def press_bin(chosen):
        layers.selection = chosen
        QTest.qWait(100)
        qt_viewer.layerButtons.deleteButton.repaint()  # as under the mouse; it leaves Qt's own context current
        qt_viewer.layerButtons.deleteButton.click()

    def delete():
        press_bin(rng.sample(list(layers), (len(layers) + 1) // 2))

    def delete_results():
        press_bin(layers[1:])

    steps = [open_file, show, run, hide, reorder, delete, delete]
    for step in [run, delete_results, *rng.sample(steps * rounds, len(steps) * rounds)]:
        print(step.__name__, flush=True)
        step()
        QTest.qWait(30)
        assert not stray, stray
    viewer.close()


if __name__ == "__main__":
    use_at_random(Path(sys.argv[1]), *map(int, sys.argv[2:]))
