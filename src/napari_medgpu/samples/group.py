"""A group study: one contrast map a subject."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from napari_medgpu.core.volume import Volume
from napari_medgpu.samples import head
from napari_medgpu.samples.grid import Grid, depth_in

_GRID = Grid((47, 55, 45), 3.5, head.CENTRE_MM)
_REGIONS = (  # centre and radii in MNI mm, and the effect at the centre in standard deviations of the noise
    ((-54, -22, 8), (16, 24, 15), 3.6),  # the auditory cortex, left and right
    ((56, -19, 8), (15, 21, 14), 3.0),
    ((0, -85, 6), (26, 17, 17), 3.2),  # the visual cortex
    ((0, 53, 6), (16, 17, 19), -3.0),  # the medial prefrontal cortex, which a task quietens
)


@dataclass(frozen=True)
class GroupStudy:
    maps: Volume
    mask: Volume
    anatomy: Volume
    effect: np.ndarray
    """The population's mean, which is exactly 0 outside four regions."""


def group_study(*, subjects: int = 20, seed: int = 0) -> GroupStudy:
    """Watching a film: three activations and a deactivation, in smooth noise of unit variance."""
    inside = head.tissues(_GRID).sum(axis=0) > 0.5
    effect = np.zeros(_GRID.shape, np.float32)
    for centre, radii, peak in _REGIONS:
        depth = np.maximum(depth_in(_GRID.position, centre, radii) / min(radii), 0)
        effect += peak * np.sin(np.pi / 2 * depth) * inside
    noise = np.random.default_rng(seed).standard_normal((subjects, *_GRID.shape), np.float32)
    noise = ndimage.gaussian_filter(noise, (0, 1, 1, 1), mode="wrap")
    return GroupStudy(
        maps=head.in_mni(np.where(inside, effect + noise / noise.std(), 0), _GRID, "subjects"),
        mask=head.in_mni(inside.astype(np.uint8), _GRID, "group mask"),
        anatomy=head.anatomy(),
        effect=effect,
    )
