"""A bank of 4D kernels, the monomial denoiser that is built on it, and denoising from file to file."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.denoising import beating_ball
from benchmarks.timing import Row, measure, noise, peer, seconds
from napari_medgpu.compute.memory import format_size


def _size(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape[::-1]))


def _with_cupy(image: Any, kernels: np.ndarray, keep: Callable[[Any], Any]) -> list[Any]:
    cupy, cupy_ndimage = peer("cupy"), peer("cupyx.scipy.ndimage")
    there = cupy.asarray(image)
    outputs = [keep(cupy_ndimage.convolve(there, cupy.asarray(kernel))) for kernel in kernels]
    cupy.cuda.Device().synchronize()
    return outputs


def bank(device: str, quick: bool) -> list[Row]:
    image, kernels = noise((10, 16, 32, 32) if quick else (20, 64, 128, 128)), noise((14, 7, 7, 7, 7))
    job = f"`filters.convolve`, {_size(image.shape)}, 14 kernels of 7^4"

    def rows(image: Any, where: str, name: str, peer_seconds: object) -> list[Row]:
        return [
            {"job": f"{job}, {method}{where}", "peer": name, "peer_seconds": peer_seconds}
            | measure(partial(mg.filters.convolve, image, kernels, method=method, device=device), repeats=3)
            for method in ("spatial", "fft")
        ]

    if device == "cpu":
        return rows(image, "", "scipy.ndimage, one core", 14 * seconds(lambda: ndimage.convolve(image, kernels[0])))
    name, there = "cupyx.scipy.ndimage, same GPU", peer("cupy").asarray(image)
    from_host = measure(lambda: _with_cupy(image, kernels, lambda output: output.get()), repeats=1)["seconds"]
    on_device = measure(lambda: _with_cupy(there, kernels, lambda output: output), repeats=1)["seconds"]
    return rows(image, "", name, from_host) + rows(there, ", CuPy arrays", name, on_device)


def monomial(device: str, quick: bool) -> Row:
    image = beating_ball((20, 56, 64, 64) if quick else (20, 448, 512, 512))
    row: Row = {"job": f"`denoise.adaptive`, monomial, {_size(image.shape)} float32"}
    return row | measure(lambda: mg.denoise.adaptive(image, method="monomial", device=device), repeats=1)


def _flush(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _plain_copy(source: Path, copy: Path) -> Row:
    """The time to copy a file as far as the disk, where the command's output also is when it ends."""
    cached = seconds(lambda: shutil.copyfile(source, copy))
    flushed = seconds(lambda: _flush(copy))
    copy.unlink()
    return {"peer": "a plain copy, flushed to the disk", "peer_seconds": cached + flushed}


def streaming(device: str, quick: bool) -> Row:
    """The command's whole time, and its resident memory as seen every 10 ms."""
    shape, peak = (20, 112, 256, 256) if quick else (20, 448, 512, 512), 0
    with tempfile.TemporaryDirectory(dir=".") as folder:
        source, destination = Path(folder, "in.nii"), Path(folder, "out.nii")
        mg.save(beating_ball(shape), source)
        _flush(source)
        copy = _plain_copy(source, Path(folder, "copy.nii"))
        command = [sys.executable, "-m", "napari_medgpu.cli", "denoise", source, destination, "--device", device]
        start = time.perf_counter()
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as process, suppress(psutil.NoSuchProcess):
            while process.poll() is None:
                peak = max(peak, process.memory_info().rss)
                time.sleep(0.01)
        note = f"{format_size(peak)} of memory for {format_size(destination.stat().st_size)} in and as much out"
        job = f"`medgpu denoise`, {_size(shape)} .nii"
        return {"job": job, "seconds": time.perf_counter() - start, "note": note} | copy


def run(device: str, quick: bool) -> list[Row]:
    return [*bank(device, quick), monomial(device, quick), streaming(device, quick)]
