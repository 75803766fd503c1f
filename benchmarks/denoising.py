"""Denoising an image the size of a cardiac CT, and a diffusion scan."""

import math
import os
from functools import partial
from unittest.mock import patch

import numpy as np

import napari_medgpu as mg
from benchmarks.timing import Row, measure, noise, on_all_cores, peer, side_by_side
from napari_medgpu.compute import in_threads


def beating_ball(shape: tuple[int, ...]) -> np.ndarray:
    image = noise(shape)
    radius = np.sqrt(sum(np.ix_(*(np.linspace(-1, 1, n, dtype=np.float32) ** 2 for n in shape[1:]))))

    def add_ball(t: int) -> None:
        image[t] *= 0.1
        image[t] += radius < 0.6 + 0.1 * np.cos(2 * np.pi * t / shape[0])

    in_threads(add_ball, range(shape[0]))
    return image


def _diffusion(device: str, quick: bool) -> Row:
    shape = (64, 24, 48, 48) if quick else (108, 145, 174, 145)
    scan = beating_ball(shape)
    row: Row = {"job": f"`denoise.adaptive`, {'x'.join(map(str, shape[:0:-1]))} with {shape[0]} channels"}
    row |= measure(lambda: mg.denoise.adaptive(scan, fourth_axis="channels", device=device), repeats=3)
    if pca := peer("dipy.denoise.localpca"):
        small = scan[:, :12, :16, :16].T.copy()
        patches = [math.prod(n - 4 for n in grid) for grid in (shape[1:], small.shape[:3])]
        row["peer"] = on_all_cores("DIPY MP-PCA")
        row["peer_seconds"] = side_by_side(partial(pca.mppca, small, suppress_warning=True)) * patches[0] / patches[1]
        row["note"] = f"peer scaled up from {patches[1]:,} patches a core"
    return row


def run(device: str, quick: bool) -> list[Row]:
    shape = (20, 56, 64, 64) if quick else (20, 448, 512, 512)
    image = beating_ball(shape)
    row: Row = {"job": f"`denoise.adaptive`, {'x'.join(map(str, shape[::-1]))} float32"}
    row |= measure(lambda: mg.denoise.adaptive(image, device=device), repeats=3)
    if restoration := peer("skimage.restoration"):
        small = beating_ball((20, 56, 64, 64))
        row["peer"] = on_all_cores("scikit-image TV")
        each = side_by_side(partial(restoration.denoise_tv_chambolle, small, 0.1))
        row["peer_seconds"] = each * image.size / small.size
        row["note"] = "" if quick else "peer scaled up from 64x64x56x20 a core"
    first_stage: Row = {"job": "the same with `refine=False`"}
    first_stage |= measure(lambda: mg.denoise.adaptive(image, refine=False, device=device), repeats=1)
    with patch.dict(os.environ, MEDGPU_MEMORY_LIMIT="4GB"):
        limited: Row = {"job": "the same within 4 GB"} | measure(lambda: mg.denoise.adaptive(image, device=device), 1)
    return [row, limited, first_stage, _diffusion(device, quick)]
