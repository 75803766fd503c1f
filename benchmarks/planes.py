"""Moving the crosshair over a 1 mm anatomy with two tilted overlays, in a window with all three planes.

Our own time is what a move takes beyond the same move in a second window, with no panel and no tilt, which napari
slices by itself. OpenGL's drawing is in neither.
"""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.page import duration
from benchmarks.timing import Row, noise

_MOVES = 40
CASES = (
    "Moving the crosshair: 1 mm anatomy, with a 2 mm statistic and 2 mm labels tilted by 17 degrees",
    "The same, sliced along the overlays, so that the anatomy is cut obliquely",
)


def run(device: str, quick: bool) -> Iterator[Row]:
    """Slices are cut on the CPU, whatever the device."""
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        yield {"job": "Three planes", "note": "not timed: there is no display"}
        return
    command = [sys.executable, "-m", "benchmarks.planes"]
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    yield from json.loads(printed.splitlines()[-1])


def _time_cases() -> list[Row]:
    import napari
    from qtpy.QtTest import QTest

    from napari_medgpu.plugin.layers import space

    viewer = napari.Viewer()
    viewer.window.resize(1440, 900)
    layers = _open_layers(viewer, degrees=17)
    plain = napari.Viewer()
    plain.window.resize(1440, 900)
    _open_layers(plain, degrees=0)
    panel = viewer.window.add_plugin_dock_widget("napari-medgpu", "Viewer")[1]
    rows: list[Row] = []
    for job, layer in zip(CASES, layers, strict=False):
        space.choose_axes(viewer, layer)
        QTest.qWait(300)
        points = np.random.default_rng(0).uniform(-40, 40, (_MOVES, 3))
        times = [(_time_move(viewer, panel, point), _time_move(plain, None, point)) for point in points.tolist()]
        own = [whole - napari_alone for whole, napari_alone in times]
        whole_seconds = statistics.median(whole for whole, _ in times)
        note = f"our own time; slowest of {_MOVES}: {duration(max(own))}; with napari's {duration(whole_seconds)}"
        rows.append({"job": job, "seconds": statistics.median(own), "note": note})
    viewer.close()
    plain.close()
    return rows


def _open_layers(viewer: Any, degrees: float) -> list[Any]:
    from scipy.spatial.transform import Rotation

    import napari_medgpu as mg
    from napari_medgpu.anatomy.templates import template
    from napari_medgpu.core.known import Meaning
    from napari_medgpu.core.volume import Header

    shape = (72, 104, 96)
    affine = np.eye(4)
    affine[:3, :3] = 2 * Rotation.from_rotvec(np.array([2, 1, 2]) / 3 * degrees, degrees=True).as_matrix()
    affine[:3, 3] = -affine[:3, :3] @ shape[::-1] / 2
    statistic = mg.Volume(2 * noise(shape), affine, name="t").knowing(meaning=Meaning("statistic", "t"))
    numbers = (np.indices(shape) // 16 * np.reshape((49, 7, 1), (3, 1, 1, 1))).sum(axis=0).astype(np.uint8)
    labels = mg.Volume(numbers, affine, name="labels", header=Header(intent_code=1002))
    return [mg.show(volume, viewer)[0] for volume in (template(), statistic, labels)]


def _time_move(viewer: Any, panel: Any, point_mm: list[float]) -> float:
    """This thread's CPU time for a move along all three axes: slicing, the readout, and painting the other planes."""
    from qtpy.QtWidgets import QApplication

    from napari_medgpu.plugin.layers import space

    start = time.thread_time()
    space.move_crosshair(viewer, point_mm)
    if panel is not None:
        panel.read_crosshair()
        for pane in panel.other_planes.panes.values():
            if pane.isVisible():
                pane.grab()
    elapsed = time.thread_time() - start
    QApplication.processEvents()
    return elapsed


if __name__ == "__main__":
    print(json.dumps(_time_cases()))
