"""What a user of napari waits for. Each panel is timed in a process of its own, with empty caches."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.commands import timed
from benchmarks.timing import Row, seconds

PANELS: dict[str, tuple[str, dict[str, Any]]] = {
    "Denoise": ("heart", {}),
    "Preprocess fMRI": ("task", {}),
    "Subject test": ("task", {"n_permutations": 100}),
    "Group test": ("group", {"inference": ("tfce",), "n_permutations": 500}),
    "Diffusion fit": ("diffusion", {"model": "noddi"}),
    "Cluster": ("brain", {}),
}
"""Each with its sample and its choices."""
_CACHES = ("XDG_CACHE_HOME", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH", "NUMBA_CACHE_DIR")
_FILLING_IN_MS = 10_000


def run(device: str, quick: bool) -> Iterator[Row]:
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        yield {"job": "The window", "note": "not timed: there is no display"}
        return
    for title in PANELS:
        with tempfile.TemporaryDirectory() as folder:
            environment = os.environ | {name: str(Path(folder, name)) for name in _CACHES}
            command = [sys.executable, "-m", "benchmarks.window", title, device]
            printed = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
        yield json.loads(printed.splitlines()[-1])
    demo = ["-m", "napari_medgpu.cli", "demo", "--screenshot", "demo.png", "--device", device]
    yield {"job": "`medgpu demo`, to its screenshot and its exit", **timed(demo, 1 if quick else 3)}


def _time_panel(title: str, device: str) -> Row:
    import napari

    sample, choices = PANELS[title]
    viewer = napari.Viewer()
    inputs = viewer.open_sample("napari-medgpu", sample)
    panel = viewer.window.add_plugin_dock_widget("napari-medgpu", title)[1]
    panel.choose(**choices, device=device)
    _idle(_FILLING_IN_MS)
    runs = []
    for _ in range(2):
        runs.append(_time_run(panel))
        for layer in [layer for layer in viewer.layers if layer not in inputs]:  # so that both runs add layers
            viewer.layers.remove(layer)
        _idle(500)
    own = statistics.median(_time_one_layer(viewer, inputs[-1]) for _ in range(3))
    viewer.close()
    (first, first_still), (second, second_still) = runs
    return {
        "job": f"{title}: from Run to the last layer, first 10 s after it was opened",
        "first_call_seconds": first,
        "seconds": second,
        "note": f"still for {first_still:.2f} s at most, then {second_still:.2f} s; napari adds a layer in {own:.2f} s",
    }


def _time_run(panel: Any) -> tuple[float, float]:
    """How long it took, and the longest time for which the window handled no event."""
    from qtpy.QtCore import QEventLoop, QTimer

    beats = [time.perf_counter()]
    pulse = QTimer()
    pulse.timeout.connect(lambda: beats.append(time.perf_counter()))
    pulse.start(10)
    loop = QEventLoop()
    panel.finished.connect(loop.quit)
    panel.run_button.click()
    if panel.busy:
        loop.exec()
    if panel.error is not None:
        raise panel.error
    elapsed = time.perf_counter() - beats[0]
    _idle(300)  # the last layer is drawn
    pulse.stop()
    return elapsed, max(later - earlier for earlier, later in pairwise(beats))


def _time_one_layer(viewer: Any, like: Any) -> float:
    """napari's own time to add a plain image and to draw it."""
    from qtpy.QtWidgets import QApplication

    def add() -> None:
        viewer.add_image(like.data, rgb=False, scale=like.scale, translate=like.translate, units=like.units)
        QApplication.processEvents()

    elapsed = seconds(add)
    viewer.layers.pop()
    _idle(100)
    return elapsed


def _idle(milliseconds: int) -> None:
    from qtpy.QtCore import QEventLoop, QTimer

    loop = QEventLoop()
    QTimer.singleShot(milliseconds, loop.quit)
    loop.exec()


if __name__ == "__main__":
    print(json.dumps(_time_panel(*sys.argv[1:])))
