"""A reversed pair at 2 mm, alone and with a run."""

from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row, measure

READOUT_TIME = 0.05


def distorted(image: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Move each voxel's signal along j by its shift, as a scanner does: in small parts, which pile up or spread."""
    parts = 8
    finer = partial(ndimage.zoom, zoom=(1, parts, 1), order=1, mode="nearest", grid_mode=True)
    signal = finer(image) / parts
    z, y, x = np.indices(signal.shape, sparse=True)
    places = ((y + 0.5) / parts - 0.5 + finer(shifts)).clip(0, image.shape[1] - 1)
    voxels = np.ravel_multi_index((z, np.rint(places).astype(int), x), image.shape)
    return np.bincount(voxels.ravel(), signal.ravel(), image.size).reshape(image.shape)


def planted_hz(shape: tuple[int, ...]) -> np.ndarray:
    """A peak above the sinuses, a trough by each ear, and a broad slope."""
    z, y, x = np.ix_(*(np.linspace(-1, 1, length) for length in shape))
    peaks = [(140, -0.3, 0.45, 0, 0.18), (-90, -0.4, 0, 0.5, 0.16), (-90, -0.4, 0, -0.5, 0.16), (30, 0.4, -0.4, 0, 0.5)]
    return sum(
        hz * np.exp(-((z - c) ** 2 + (y - b) ** 2 + (x - a) ** 2) / (2 * width**2)) for hz, c, b, a, width in peaks
    )


def scanned(image: np.ndarray, shifts: np.ndarray, affine: np.ndarray, seed: int, noise: float = 20) -> mg.Volume:
    """The distorted image with Rician noise."""
    real, imaginary = np.random.default_rng(seed).normal(0, noise, (2, *image.shape))
    return mg.Volume(np.hypot(distorted(image, shifts) + real, imaginary).astype(np.float32), affine)


def reversed_pair() -> tuple[mg.Volume, dict[str, Any]]:
    """A scan, and the options that correct it."""
    shape = (72, 104, 104)
    radius = np.sqrt(sum(axis**2 for axis in np.ix_(*(np.linspace(-1.25, 1.25, length) for length in shape))))
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=shape), 2)
    head = np.where(texture > 0, 800.0, 400.0) * (radius < 1)
    shifts = planted_hz(shape) * READOUT_TIME
    affine = np.diag([2.0, 2, 2, 1])
    forward = scanned(head, shifts, affine, 1)
    options = {"reverse": scanned(head, -shifts, affine, 2), "phase_direction": "j", "readout_time": READOUT_TIME}
    return forward, options


def run(device: str, quick: bool) -> list[Row]:
    forward, options = reversed_pair()
    frames = 20 if quick else 300
    series = mg.Volume(np.repeat(forward.data[None], frames, axis=0), forward.affine)
    rows = []
    for scan, job in (forward, "a reversed pair"), (series, f"a run of {frames} with its reversed image"):
        row: Row = {"job": f"`register.unwarp`, {job}, 104x104x72 at 2 mm"}
        rows.append(row | measure(partial(mg.register.unwarp, scan, device=device, **options), repeats=3))
    return rows
