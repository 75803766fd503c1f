"""Real-time fMRI: the time from a volume's array to its feedback values, and the memory over a long run.

The head moves by up to 2 mm and 2 degrees. Every step is on, with no mask: motion correction, smoothing, the model, a
region, and a classifier that learns from the first 120 volumes. Volumes come back to back, so that the one after those
waits for the training; or one each second, as from a scanner, which finds the processors asleep and their caches cold.
"""

import time
from collections.abc import Iterator

import numpy as np
import psutil

import napari_medgpu as mg
from benchmarks.preprocessing import head_at, known_motion, moving_run
from benchmarks.timing import Row

_TRAINING = 120
_PACED = range(_TRAINING - 15, _TRAINING + 15)
_SIZES = {(22, 64, 64): (6, 3.75, 3.75), (72, 90, 104): (2, 2, 2)}


def _megabytes(device: str) -> np.ndarray:
    """In use by this process, and on the GPU."""
    on_gpu = 0
    if device != "cpu":
        import cupy

        free, total = cupy.cuda.Device(int(device.partition(":")[2] or 0)).mem_info
        on_gpu = total - free
    return np.array([psutil.Process().memory_info().rss, on_gpu]) / 1e6


def _prepared(shape: tuple[int, ...], count: int, device: str) -> tuple[mg.fmri.RealTimeSession, np.ndarray, float]:
    """A session, the volumes that it is to be given in turn, and the seconds that making it took."""
    still = head_at(shape, _SIZES[shape])
    frames = moving_run(still, known_motion(7, 2), 49).data.clip(0).astype(np.int16)
    region = np.zeros(shape, np.uint8)
    region[tuple(slice(n // 2 - 3, n // 2 + 3) for n in shape)] = 1
    options = {"region": region, "classify": ["faces", "houses"], "train_seconds": _TRAINING, "device": device}
    start, events = time.perf_counter(), "rest 20, faces 20, rest 20, houses 20"
    session = mg.fmri.RealTimeSession(still, events, "faces - houses", tr=1, n_volumes=count, **options)
    return session, frames, time.perf_counter() - start


def _timed(session: mg.fmri.RealTimeSession, frames: np.ndarray, index: int) -> float:
    start = time.perf_counter()
    values = session.add(frames[index % len(frames)])
    seconds = time.perf_counter() - start
    assert values["status"] == "ok" and (values["state"] is None) == (index < _TRAINING)
    return seconds


def _job(shape: tuple[int, ...], pace: str, count: int) -> str:
    return f"`fmri.RealTimeSession`, a {'x'.join(map(str, shape[::-1]))} volume; median of {count:,} {pace}"


def _back_to_back(shape: tuple[int, ...], count: int, device: str) -> Row:
    (session, frames, making), seconds = _prepared(shape, count, device), np.empty(count)
    with session:
        for index in range(count):
            seconds[index] = _timed(session, frames, index)
            if index == _TRAINING + 20:
                before = _megabytes(device)
        grown = _megabytes(device) - before
    return {
        "job": _job(shape, "back to back", count),
        "seconds": float(np.median(seconds)),
        "first_call_seconds": float(seconds[0]),
        "note": f"99th percentile {1000 * np.percentile(seconds, 99):.1f} ms, worst {1000 * seconds.max():.1f} ms; "
        f"{1000 * seconds[_TRAINING]:.1f} ms behind the training; made in {making:.1f} s; "
        f"memory changed by {grown[0]:+.1f} MB" + f", and by {grown[1]:+.1f} MB on the GPU" * (device != "cpu"),
    }


def _paced(shape: tuple[int, ...], device: str) -> Row:
    """The last volumes that are learnt from, and the first that are labelled."""
    (session, frames, _), seconds = _prepared(shape, _PACED.stop, device), np.empty(_PACED.stop)
    with session:
        for index in range(_PACED.stop):
            time.sleep(session.tr * (index in _PACED))
            seconds[index] = _timed(session, frames, index)
    return {
        "job": _job(shape, "at a TR of 1 s", len(_PACED)),
        "seconds": float(np.median(seconds[_PACED])),
        "note": f"worst {1000 * seconds[_PACED].max():.1f} ms; {1000 * seconds[_TRAINING]:.1f} ms behind the training",
    }


def run(device: str, quick: bool) -> Iterator[Row]:
    for shape in list(_SIZES)[: 1 if quick or device == "cpu" else None]:
        yield _back_to_back(shape, 200 if quick else 2000, device)
        if not quick:
            yield _paced(shape, device)
