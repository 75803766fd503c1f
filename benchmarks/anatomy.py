"""The brain mask and bias correction of a 1 mm head."""

from functools import partial

import numpy as np
from scipy import ndimage

import napari_medgpu as mg
from benchmarks.timing import Row, measure

_MARGIN_MM = 24


def head(voxel_mm: int) -> tuple[mg.Volume, np.ndarray]:
    """The template's brain within an invented skull and scalp, with shading and noise; and its mask."""
    template = mg.anatomy.template()
    brain = np.pad(template.data[::voxel_mm, ::voxel_mm, ::voxel_mm], _MARGIN_MM // voxel_mm)
    inside = brain > 0
    distance_mm = ndimage.distance_transform_edt(~inside, voxel_mm)
    values = np.where(inside, brain, np.array([20, 230, 0])[np.digitize(distance_mm, [8.5, 16.5])])
    values = np.random.default_rng(0).normal(values * np.linspace(0.7, 1.3, values.shape[0])[:, None, None], 5)
    return mg.Volume(np.abs(values).astype(np.float32), np.diag([0.92 * voxel_mm] * 3 + [1]), name="head"), inside


def run(device: str, quick: bool) -> list[Row]:
    scan, inside = head(2 if quick else 1)
    size = "x".join(map(str, scan.shape[::-1]))
    jobs = {
        "`anatomy.brain_mask`": partial(mg.anatomy.brain_mask, scan),
        "`anatomy.correct_bias` with a mask": partial(mg.anatomy.correct_bias, scan, mask=inside),
        "`anatomy.correct_bias`, finding the brain": partial(mg.anatomy.correct_bias, scan),
    }
    return [
        {"job": f"{name}, a head of {size}"} | measure(partial(job, device=device), repeats=3)
        for name, job in jobs.items()
    ]
