"""An affine and deformable registration of two brains, and labels followed through a gated CT scan."""

import os
from functools import partial
from unittest import mock

import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise
from napari_medgpu.anatomy.templates import template
from napari_medgpu.compute import in_threads
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.samples.heart import beating_heart


def stretching(old: int, new: int) -> np.ndarray:
    """The matrix of linear interpolation along an axis."""
    return np.maximum(1 - np.abs(np.linspace(0, old - 1, new)[:, None] - np.arange(old)), 0).astype(np.float32)


def stretched(volumes: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return along_axes(volumes, [stretching(*lengths) for lengths in zip(volumes.shape[1:], shape, strict=True)])


def brains(size_mm: int) -> tuple[mg.Volume, mg.Volume]:
    """The template, bent by about 3 mm and with a header that is 10 mm off; and the template itself."""
    whole = template("mni")
    values = np.ascontiguousarray(whole.data[::size_mm, ::size_mm, ::size_mm], np.float32)
    affine = whole.affine @ np.diag([size_mm, size_mm, size_mm, 1])
    places = np.indices(values.shape, np.float32) + stretched(noise((3, 10, 10, 10)), values.shape) * (3 / size_mm)
    misplaced = affine.copy()
    misplaced[1, 3] += 10
    return mg.Volume(ndimage.map_coordinates(values, places, order=1), misplaced), mg.Volume(values, affine)


def gated_scan(shape: tuple[int, ...], frames: int) -> tuple[mg.Volume, np.ndarray]:
    """The sample heart on a finer grid, as noisy int16, and the blood of its first frame."""
    clean = beating_heart().clean
    beat = np.tensordot(stretching(len(clean) + 1, frames + 1)[:-1], np.concatenate([clean, clean[:1]]), 1)
    scan = np.empty((frames, *shape), np.int16)
    grain = 30 * noise(shape)

    def fill(frame: int) -> None:
        scan[frame] = 1000 * stretched(beat[frame, None], shape)[0] + np.roll(grain, 7 * frame, axis=0)

    in_threads(fill, range(frames))
    return mg.Volume(scan, np.diag([*[160 / shape[-1]] * 3, 1])), stretched(beat[:1], shape)[0] > 0.8


def run(device: str, quick: bool) -> list[Row]:
    size_mm = 2 if quick else 1
    moving, fixed = brains(size_mm)
    register = partial(mg.register.align, moving, fixed, model="deformable", device=device)
    rows = [{"job": f"`register.align`, affine and deformable, {size_mm} mm brains"} | measure(register, repeats=3)]
    if device != "cpu":
        with mock.patch.dict(os.environ, MEDGPU_MEMORY_LIMIT="2GB"):
            rows.append({"job": "The same within 2 GB"} | measure(register, repeats=1))
    scan, labels = gated_scan((56, 64, 64) if quick else (224, 256, 256), 20)
    follow = partial(mg.register.follow, scan, labels, frame=0, device=device)
    rows.append({"job": f"`register.follow`, {'x'.join(map(str, scan.shape[::-1]))}"} | measure(follow, repeats=1))
    return rows
