"""From a closed file in a watched folder to the feedback, while the log and the results are being saved."""

import gzip
import io
import queue
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row
from tests.support.dicom import mosaic

_KINDS = {"NIfTI": "nii", "gzipped NIfTI": "nii.gz", "DICOM mosaic": "dcm"}
_AFFINE = np.diag([-3.0, -3, 3, 1])


def _head(shape: tuple[int, ...]) -> np.ndarray:
    depth = sum(axis**2 for axis in np.ix_(*(np.linspace(-1.2, 1.2, length) for length in shape)))
    texture = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal(shape), 1.5)
    return ndimage.gaussian_filter((depth < 1) * (1000 + 100 * texture / texture.std()), 0.7) + 50


def _content(frame: np.ndarray, suffix: str, number: int) -> bytes:
    if suffix == "dcm":
        mosaic(frame, _AFFINE, number=number).save_as(file := io.BytesIO(), enforce_file_format=True)
        return file.getvalue()
    plain = nibabel.Nifti1Image(frame.T, _AFFINE).to_bytes()
    return gzip.compress(plain, 1) if suffix.endswith("gz") else plain


def latencies(shape: tuple[int, ...], suffix: str, count: int, pause: float, device: str) -> tuple[np.ndarray, ...]:
    """In seconds, for each volume after the reference: from the closed file, and from its array."""
    head, random, total = _head(shape), np.random.default_rng(1), np.empty(count)
    region = mg.Volume(head > 1100, _AFFINE)
    sent, stop = queue.SimpleQueue[float](), threading.Event()
    with tempfile.TemporaryDirectory() as place, ThreadPoolExecutor(1) as pool:
        (folder := Path(place, "export")).mkdir()
        options = {"tr": 2, "region": region, "output": Path(place, "out"), "stop": stop, "device": device}
        outcome = pool.submit(
            mg.fmri.follow_scan, folder, "rest 20, task 20", callback=lambda _: sent.put(time.perf_counter()), **options
        )
        try:
            for number in range(count):
                frame = (head + 10 * random.standard_normal(shape, np.float32)).astype(np.uint16)
                content = _content(frame, suffix, number + 1)
                time.sleep(pause * random.uniform(0.9, 1.1) + (number == 1))
                (folder / f"vol_{number + 1:05}.{suffix}").write_bytes(content)
                closed = time.perf_counter()
                total[number] = sent.get(timeout=120) - closed
        finally:
            stop.set()
            own = outcome.result().tables["volumes"]["latency_ms"].to_numpy() / 1000
    return total[1:], own[1:]


def row(shape: tuple[int, ...], kind: str, count: int, pause: float, device: str) -> Row:
    total, own = latencies(shape, _KINDS[kind], count, pause, device)
    more = 1000 * (total - own)
    return {
        "job": f"Real time, closed file to feedback: {'x'.join(map(str, shape[::-1]))}, {kind}, {count:,} volumes",
        "seconds": float(np.median(total)),
        "note": f"{np.median(more):.0f} ms more than from an array, and at worst {more.max():.0f} ms more",
    }


def run(device: str, quick: bool) -> Iterator[Row]:
    """The pauses are far shorter than any TR, so the saving of results sometimes gets in the way."""
    for kind in _KINDS:
        yield row((22, 64, 64), kind, 2000 if kind == "DICOM mosaic" and not quick else 200, 0.01, device)
    if not quick:
        yield row((72, 90, 104), "DICOM mosaic", 100, 0.05, device)
