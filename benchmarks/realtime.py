"""Real-time fMRI: the time from a volume's array to its feedback values, and the memory over a long run.

The head moves by up to 2 mm and 2 degrees. Every step is on, with no mask: motion correction, smoothing, the model, a
region, and a classifier that learns from the first 120 volumes. Volumes come back to back, so the volume after those
waits for the training, which a scanner's TR would hide; it is reported apart.
"""

import time

import numpy as np
import psutil

import napari_medgpu as mg
from benchmarks.preprocessing import _head, _known_motion, _moving
from benchmarks.timing import Row

_TRAINING = 120


def _megabytes(device: str) -> np.ndarray:
    """In use by this process, and on the GPU."""
    on_gpu = 0
    if device != "cpu":
        import cupy

        free, total = cupy.cuda.Device(int(device.partition(":")[2] or 0)).mem_info
        on_gpu = total - free
    return np.array([psutil.Process().memory_info().rss, on_gpu]) / 1e6


def _stream(shape: tuple[int, ...], spacing_mm: tuple[float, ...], count: int, device: str) -> Row:
    still = _head(shape, spacing_mm)
    frames = _moving(still, _known_motion(7, 2), 49).data.clip(0).astype(np.int16)
    region = np.zeros(shape, np.uint8)
    region[tuple(slice(n // 2 - 3, n // 2 + 3) for n in shape)] = 1
    options = {"region": region, "classify": ["faces", "houses"], "train_seconds": _TRAINING, "device": device}
    start, seconds = time.perf_counter(), np.empty(count)
    events = "rest 20, faces 20, rest 20, houses 20"
    with mg.fmri.RealTimeSession(still, events, "faces - houses", tr=1, n_volumes=count, **options) as session:
        making = time.perf_counter() - start
        for index in range(count):
            start = time.perf_counter()
            values = session.add(frames[index % len(frames)])
            seconds[index] = time.perf_counter() - start
            assert values["status"] == "ok"
            if index == _TRAINING + 20:
                before = _megabytes(device)
        grown = _megabytes(device) - before
    others = 1000 * np.delete(seconds, _TRAINING)
    return {
        "job": f"`fmri.RealTimeSession`, a {'x'.join(map(str, shape[::-1]))} volume; median of {count:,}",
        "seconds": float(np.median(seconds)),
        "first_call_seconds": float(seconds[0]),
        "note": f"99th percentile {np.percentile(others, 99):.1f} ms, worst {others.max():.1f} ms; "
        f"{1000 * seconds[_TRAINING]:.1f} ms behind the training; made in {making:.1f} s; "
        f"memory changed by {grown[0]:+.1f} MB" + f", and by {grown[1]:+.1f} MB on the GPU" * (device != "cpu"),
    }


def run(device: str, quick: bool) -> list[Row]:
    rows = [_stream((22, 64, 64), (6, 3.75, 3.75), 200 if quick else 2000, device)]
    return rows if quick or device == "cpu" else [*rows, _stream((72, 90, 104), (2, 2, 2), 2000, device)]
