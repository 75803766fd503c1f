"""Prints how long a file takes to be drawn in a new napari window. `files` runs it in a process of its own.

So the first call is the first file of a session: it loads this plugin, and whatever napari loads for its first layer.
"""

import json
import statistics
import sys
import time

import napari


def _seconds_to_draw(viewer: napari.Viewer, path: str) -> float:
    viewer.layers.clear()
    start = time.perf_counter()
    viewer.open(path, plugin="napari-medgpu")
    viewer.screenshot(flash=False)
    return time.perf_counter() - start


if __name__ == "__main__":
    window = napari.Viewer()
    window.screenshot(flash=False)
    first, *later = (_seconds_to_draw(window, sys.argv[1]) for _ in range(4))
    print(json.dumps({"first_call_seconds": first, "seconds": statistics.median(later)}))
    window.close()
