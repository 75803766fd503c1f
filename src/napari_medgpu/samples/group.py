"""A group study: one contrast map a subject."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from napari_medgpu.core.volume import Volume
from napari_medgpu.samples import head
from napari_medgpu.samples.brain import brain
from napari_medgpu.samples.grid import Grid, depth_in

_GRID = Grid((41, 61, 51), 3.0)
_REGIONS = (  # centre and radii in mm, and the effect at the centre in standard deviations of the noise
    ((-52, -4, 2), (17, 25, 20), 3.4),
    ((53, -8, 0), (15, 20, 18), 2.6),
    ((0, -68, -2), (28, 16, 20), 3.0),
    ((0, 60, 4), (17, 19, 18), -2.8),
)


@dataclass(frozen=True)
class GroupStudy:
    maps: Volume
    mask: Volume
    anatomy: Volume
    effect: np.ndarray
    """The population's mean, which is exactly 0 outside four regions."""


def group_study(*, subjects: int = 20, seed: int = 0) -> GroupStudy:
    """Three activations and a deactivation, in smooth noise of unit variance."""
    inside = head.tissues(_GRID).sum(axis=0) > 0.5
    effect = np.zeros(_GRID.shape, np.float32)
    for centre, radii, peak in _REGIONS:
        depth = np.maximum(depth_in(_GRID.position, centre, radii) / min(radii), 0)
        effect += peak * np.sin(np.pi / 2 * depth) * inside
    noise = np.random.default_rng(seed).standard_normal((subjects, *_GRID.shape), np.float32)
    noise = ndimage.gaussian_filter(noise, (0, 1.2, 1.2, 1.2), mode="wrap")
    return GroupStudy(
        maps=Volume(np.where(inside, effect + noise / noise.std(), 0), _GRID.affine, name="subjects"),
        mask=Volume(inside.astype(np.uint8), _GRID.affine, name="group mask"),
        anatomy=replace(brain(noise=0).t1, name="anatomy"),
        effect=effect,
    )
