"""A single-shell diffusion scan of the template's white matter, with drawn bundles that cross."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline
from scipy.spatial import KDTree

from napari_medgpu.core.gradients import Gradients
from napari_medgpu.core.harmonics import spiral
from napari_medgpu.core.volume import Volume
from napari_medgpu.samples import head
from napari_medgpu.samples.grid import Grid

SEED_MM = (28.0, -17.0, 29.0)
"""Where the right corticospinal tract passes the corpus callosum's fibres and the arcuate fasciculus."""

_GRID = Grid((53, 61, 49), 3.0, head.CENTRE_MM)
_B = 2500  # s/mm^2
_REFERENCES = 3
_DIRECTIONS = 45
_D_PARALLEL = 1.7e-3  # mm^2/s
_D_ACROSS = 0.25e-3
_D_GREY = 1.0e-3
_D_FREE = 3.0e-3
_S0 = 1000.0
_FIBRES_IN_A_FAN = 15
_POINTS_ALONG = 60

# Of the right hemisphere, in MNI mm: a radius, and the courses of fibres between which the bundle fans out.
_BUNDLES: dict[str, tuple[Any, ...]] = {
    "corticospinal tract": (
        5.0,
        ((5, -27, -48), (13, -19, -14), (22, -14, 4), (24, -20, 30), (17, -30, 52), (11, -34, 68)),
        ((5, -25, -48), (13, -17, -14), (22, -11, 4), (27, -14, 28), (30, -18, 46), (33, -19, 62)),
    ),
    "corpus callosum": (
        4.5,
        ((0, 25, 6), (9, 28, 6), (16, 38, 5), (17, 50, 3), (15, 62, 1)),
        ((0, 14, 20), (10, 16, 23), (17, 21, 31), (16, 26, 42), (12, 29, 53)),
        ((0, -10, 26), (10, -10, 29), (18, -10, 38), (17, -10, 52), (12, -9, 66)),
        ((0, -32, 21), (11, -35, 26), (19, -43, 35), (18, -50, 48), (15, -55, 60)),
        ((0, -38, 12), (13, -43, 14), (24, -57, 14), (22, -76, 12), (15, -92, 10)),
    ),
    "lateral callosal fibres": (
        4.0,
        ((0, -4, 26), (12, -4, 28), (27, -4, 28), (41, -3, 29), (55, -1, 30)),
        ((0, -22, 25), (12, -22, 28), (27, -22, 30), (41, -22, 33), (55, -22, 36)),
    ),
    "arcuate fasciculus": (
        5.0,
        ((47, 18, 14), (37, 2, 23), (34, -20, 29), (37, -43, 22), (42, -46, 2), (53, -33, -10)),
        ((42, 16, 30), (33, 0, 29), (32, -22, 33), (37, -47, 26), (44, -51, 4), (55, -46, -8)),
    ),
    "fronto-occipital fasciculus": (
        4.5,
        ((22, 54, -2), (24, 26, -1), (31, 2, -9), (37, -28, -3), (32, -60, 2), (20, -90, 0)),
    ),
    "cingulum": (3.5, ((8, 35, 4), (8, 20, 27), (8, -12, 37), (10, -43, 26), (20, -40, -3), (25, -24, -20))),
}


@dataclass(frozen=True)
class CrossingBundles:
    dwi: Volume
    mask: Volume
    """The white matter and the bundles."""
    anatomy: Volume
    bundles: dict[str, np.ndarray]
    """For each, the voxels that it fills in both hemispheres."""


def crossing_bundles(*, snr: float = 40.0, seed: int = 0) -> CrossingBundles:
    """Outside the bundles, diffusion is isotropic. The noise is Rician, and `snr` is that at b = 0."""
    fluid, grey, white = head.tissues(_GRID)
    inside = fluid + grey + white > 0.5
    places = np.column_stack([np.broadcast_to(axis, _GRID.shape)[inside] for axis in _GRID.position])
    bvals = np.repeat([0.0, _B], [_REFERENCES, _DIRECTIONS])
    vectors = np.concatenate([np.zeros((_REFERENCES, 3)), spiral(_DIRECTIONS, 0)])
    of_fibres = np.zeros((len(bvals), len(places)))
    filled = np.zeros(len(places))
    bundles = {}
    for name, (share, axes) in bundles_at(places).items():
        cosines = vectors @ axes[share > 0].T
        diffusivities = _D_ACROSS + (_D_PARALLEL - _D_ACROSS) * cosines**2
        of_fibres[:, share > 0] += share[share > 0] * np.exp(-bvals[:, None] * diffusivities)
        filled += share
        bundles[name] = np.zeros(_GRID.shape, bool)
        bundles[name][inside] = share > 0.5
    free = np.clip(1 - grey - white, 0, 1)[inside]
    rest = (1 - free) * np.exp(-bvals * _D_GREY)[:, None] + 1.5 * free * np.exp(-bvals * _D_FREE)[:, None]
    signal = _S0 * (of_fibres / np.maximum(filled, 1) + np.maximum(1 - filled, 0) * rest)
    real, imaginary = np.random.default_rng(seed).normal(0, _S0 / snr, (2, *signal.shape))
    data = np.zeros((len(bvals), *_GRID.shape), np.float32)
    data[:, inside] = np.hypot(signal + real, imaginary)

    gradients = Gradients(bvals, vectors * (-1, 1, 1))  # FSL's frame reverses x on a right-handed grid
    dwi = replace(head.in_mni(data, _GRID, "bundles"), gradients=gradients)
    mask = inside & (white > 0.3)
    mask[inside] |= filled > 0
    anatomy = replace(head.anatomy(), name="bundles anatomy")
    return CrossingBundles(dwi, head.in_mni(mask.astype(np.uint8), _GRID, "bundles mask"), anatomy, bundles)


def bundles_at(places: np.ndarray) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """For each bundle, its share and its axis at (n, 3) places in the template."""
    return {name: _bundle(places, radius, np.array(courses, float)) for name, (radius, *courses) in _BUNDLES.items()}


def _bundle(places: np.ndarray, radius_mm: float, courses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How much of each voxel a bundle or its mirror image fills, and the axis of its nearest fibre."""
    if len(courses) > 1:
        across = np.linspace(0, len(courses) - 1, _FIBRES_IN_A_FAN * (len(courses) - 1))
        courses = CubicSpline(np.arange(len(courses)), courses)(across)
    fibres = CubicSpline(np.arange(courses.shape[1]), courses, axis=1)
    along = np.linspace(0, courses.shape[1] - 1, _POINTS_ALONG)
    mirror = np.where(places[:, :1] < 0, (-1, 1, 1), 1)
    reach_mm = radius_mm + _GRID.spacing_mm / 2
    distances, nearest = KDTree(fibres(along).reshape(-1, 3)).query(places * mirror, distance_upper_bound=reach_mm)
    axes = fibres(along, 1).reshape(-1, 3).take(nearest, axis=0, mode="clip") * mirror
    share = np.clip((reach_mm - distances) / _GRID.spacing_mm, 0, 1)
    return share, axes / np.linalg.norm(axes, axis=1, keepdims=True)
