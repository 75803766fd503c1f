"""Plausible fibre directions in the template, at the height of the thalamus. They are drawn, not measured."""

from itertools import pairwise

import numpy as np
from scipy import ndimage

from napari_medgpu.samples.grid import Grid

_BUNDLES = (  # of the right hemisphere: the course in MNI x and y, the radius in mm, and the rise for each mm of it
    (((0, 26), (9, 28), (16, 37), (19, 54)), 6.0, 0.0),  # the genu and the forceps minor
    (((0, -38), (12, -42), (22, -54), (24, -70), (17, -90)), 6.0, 0.0),  # the splenium and the forceps major
    (((13, 2), (19, 14), (24, 26), (28, 40)), 4.0, 0.3),  # the internal capsule's anterior limb
    (((15, -3), (21, -13), (27, -23)), 5.0, 6.0),  # its posterior limb, with the corticospinal tract
    (((31, -28), (36, -42), (34, -60), (27, -80)), 5.5, 0.0),  # the optic radiation
    (((28, 17), (32, 3), (33, -14)), 3.0, 1.0),  # the external capsule
)
_FAN = 0.12  # the weight of the fibres that run to the cortex
_FAN_BLUR_MM = 5.0


def fibres(grid: Grid, white: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's direction as (3, k, j, i) in RAS axes, and from 0 to 1 how much it belongs to a bundle.

    Outside the bundles, fibres fan out from the deep `white` matter to the cortex.
    """
    x, y, _ = np.broadcast_arrays(*grid.position)
    place = np.stack([np.abs(x), y], axis=-1)
    mirror = np.stack([np.where(x < 0, -1, 1), np.ones_like(x), np.ones_like(x)], axis=-1)
    along_y, along_x = np.gradient(ndimage.gaussian_filter(white, _FAN_BLUR_MM / grid.spacing_mm), axis=(1, 2))
    tensor = _FAN * _outer(np.stack([along_x, along_y, np.full_like(x, 0.008)], axis=-1))
    for course, radius_mm, rise in _BUNDLES:
        distance, heading = _nearest_on(np.array(course, np.float32), place)
        way = np.concatenate([heading, np.full((*grid.shape, 1), rise)], axis=-1) * mirror
        tensor += np.exp(-((distance / radius_mm) ** 2))[..., None, None] * _outer(way)

    # Directions have no sign, so they are blended as tensors.
    strengths, axes = np.linalg.eigh(ndimage.gaussian_filter(tensor, 1.0, axes=(1, 2)))
    return np.moveaxis(axes[..., -1], -1, 0), np.clip(strengths[..., -1] - strengths[..., -2], 0, 1)


def _nearest_on(course: np.ndarray, place: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distance from each (..., 2) place to a line of segments, and the unit heading of the nearest segment."""
    distances = []
    for start, end in pairwise(course):
        step = end - start
        share = np.clip((place - start) @ step / (step @ step), 0, 1)
        distances.append(np.linalg.norm(place - start - share[..., None] * step, axis=-1))
    steps = np.diff(course, axis=0)
    headings = steps / np.linalg.norm(steps, axis=1, keepdims=True)
    return np.min(distances, axis=0), headings[np.argmin(distances, axis=0)]


def _outer(way: np.ndarray) -> np.ndarray:
    unit = way.astype(np.float64) / np.linalg.norm(way, axis=-1, keepdims=True)
    return np.asarray(unit[..., :, None] * unit[..., None, :])
