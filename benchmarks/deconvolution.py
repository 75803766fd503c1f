"""Deconvolution of 230,000 voxels of 102 volumes, beside MRtrix3 where it is installed."""

import os
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row, brain_mask, measure
from napari_medgpu.core import harmonics

AFFINE = np.diag([-2.0, 2, 2, 1])
PEER = "MRtrix3, one core"


def mrtrix_seconds(*words: object) -> float:
    """The CPU time of one of its commands, on one thread."""
    before = os.times()
    subprocess.run([*map(str, words), "-nthreads", "0", "-quiet", "-force"], check=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def brain(voxels: int, shells: dict[int, int]) -> tuple[mg.Volume, mg.Volume]:
    """A scan of winding, crossing fibres, grey matter and CSF at an SNR of 30, and its mask."""
    rng = np.random.default_rng(0)
    mask = brain_mask(voxels)

    def smooth(count: int) -> np.ndarray:
        coarse = rng.normal(size=(count, 12, 14, 12))
        return np.array([ndimage.map_coordinates(own, np.argwhere(mask).T / 8, order=3) for own in coarse], np.float32)

    amounts = np.exp(2.5 * smooth(4) + np.array([1, 0, 0, -2], np.float32)[:, None])
    amounts /= amounts.sum(axis=0)
    bvals = np.repeat(list(shells), list(shells.values()))
    vectors = np.vstack([harmonics.axes(count) for count in shells.values()])
    b = bvals[:, None].astype(np.float32) / 1000
    signal = 1.3 * amounts[2] * np.exp(-0.8 * b) + 3 * amounts[3] * np.exp(-3 * b)
    for amount in amounts[:2]:
        axes = smooth(3)
        cosines = vectors.astype(np.float32) @ (axes / np.linalg.norm(axes, axis=0))
        signal += amount * np.exp(-b * (0.25 + 1.45 * cosines**2))
    noise = rng.standard_normal((2, *signal.shape), np.float32) / 30
    values = np.zeros((len(bvals), *mask.shape), np.float32)
    values[:, mask] = 1000 * np.hypot(signal + noise[0], noise[1])
    scan = mg.Volume(values, AFFINE, gradients=mg.dmri.Gradients(bvals, vectors * (-1, 1, 1)))
    return scan, mg.Volume(mask.astype(np.uint8), AFFINE)


def _peer_seconds_per_voxel(scan: mg.Volume, mask: mg.Volume, result: mg.Result, count: int) -> float:
    inside = scan.data[:, mask.data > 0]
    some = inside[:, np.linspace(0, inside.shape[1] - 1, count).astype(int)].reshape(len(inside), 10, 10, -1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mg.save(mg.Volume(some, AFFINE, gradients=scan.gradients), folder / "dwi.mif")
        words = []
        for tissue, rows in result.tables["responses"].groupby("tissue", sort=False):
            np.savetxt(folder / f"{tissue}.txt", rows.iloc[:, 2 : 7 if tissue == "wm" else 3])
            words += [folder / f"{tissue}.txt", folder / f"{tissue}.mif"]
        return mrtrix_seconds("dwi2fod", "msmt_csd" if "gm" in result else "csd", folder / "dwi.mif", *words) / count


def run(device: str, quick: bool) -> list[Row]:
    voxels = 20_000 if quick else 230_000
    rows = []
    for tissues, shells, count in (
        ("one tissue", {0: 6, 3000: 96}, 4000),
        ("three tissues", {0: 6, 700: 16, 1200: 30, 2800: 50}, 500),
    ):
        scan, mask = brain(voxels, shells)
        job = partial(mg.dmri.deconvolve, scan, mask=mask, device=device)
        row: Row = {"job": f"`dmri.deconvolve`, {tissues}, {voxels:,} x 102", **measure(job, repeats=1 if quick else 3)}
        row["note"] = "with the responses and three peaks"
        if shutil.which("dwi2fod"):
            row |= {"peer": PEER, "peer_seconds": voxels * _peer_seconds_per_voxel(scan, mask, job(), count)}
            row["note"] = f"{row['note']}; the peer's FODs alone, scaled up from {count:,} voxels"
        rows.append(row)
        if device != "cpu":
            given = partial(job, responses=job(), gradient_check="skip")
            rows.append({"job": "The same with given responses, and no check of the gradients"} | measure(given, 3))
    return rows
