"""A beating heart, as in a gated CT scan at a low dose."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.samples.grid import Grid, depth_in, fraction

_GRID = Grid((21, 72, 68), 2.25)
_FRAMES = 16
_BEAT_SECONDS = 0.8


@dataclass(frozen=True)
class Heart:
    noisy: Volume
    clean: np.ndarray
    sigma: float
    """The standard deviation of the noise. Clean values lie between 0 and 1."""


def beating_heart(*, sigma: float = 0.12, seed: int = 0) -> Heart:
    """One whole beat, so the last frame leads into the first, with Gaussian noise."""
    clean = np.stack([_frame(np.cos(np.pi * frame / _FRAMES) ** 2) for frame in range(_FRAMES)])
    noisy = clean + sigma * np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    return Heart(Volume(noisy, _GRID.affine, tr=_BEAT_SECONDS / _FRAMES, name="heart"), clean, sigma)


def _frame(contraction: float) -> np.ndarray:
    x, y, z = position = _GRID.position
    image = np.zeros(_GRID.shape, np.float32)

    def paint(depth_mm: np.ndarray, value: float) -> None:
        image[...] += (value - image) * fraction(depth_mm, _GRID.spacing_mm)

    paint(depth_in(position, (0, 0, 0), (73, 78, 400)), 0.3)  # the chest
    for side in (-1, 1):
        paint(depth_in(position, (side * 40, -14, 0), (25, 46, 90)), 0.06)  # a lung
    paint(depth_in(position, (0, -58, 0), (12, 11, 400)), 0.95)  # the spine
    paint(depth_in(position, (0, -58, 0), (8, 7, 400)), 0.6)
    paint(depth_in(position, (-16, -39, 0), (8, 8, 400)), 0.85)  # the aorta

    # The long axis points forward and to the patient's left.
    across = 0.8 * x + 0.6 * (y - 16)
    along = -0.6 * x + 0.8 * (y - 16)
    heart = (across, along, z)
    outer = 1 - 0.08 * contraction
    inner = 1 - 0.32 * contraction
    paint(depth_in(heart, (12, -2, 0), (32 * outer, 38 * outer, 34)), 0.48)
    paint(depth_in(heart, (15, -3, 0), (23 * (outer + inner) / 2, 31 * outer, 27)), 0.72)  # the right ventricle
    paint(depth_in(heart, (-13, 3, 0), (28 * outer, 42 * outer, 32)), 0.48)
    paint(depth_in(heart, (-13, 1, 0), (19 * inner, 33 * (outer + inner) / 2, 23 * inner)), 0.92)  # the left
    for offset in (-1, 1):
        paint(depth_in(heart, (-13 + 10 * inner * offset, 8 * offset, 0), (4, 6, 14)), 0.48)  # a papillary muscle
    from_wall = 28 * (np.hypot((across + 13) / 28, (along - 3) / 42) - outer)
    paint(np.minimum(2 - np.hypot(from_wall - 4, z - along / 12), -10 - across), 0.9)  # a coronary artery
    return image
