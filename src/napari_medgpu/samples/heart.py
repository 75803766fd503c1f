"""A beating heart, as in a gated CT scan at a low dose."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.io import save
from napari_medgpu.io.images import as_labels
from napari_medgpu.samples.grid import Grid, Position, depth_in, fraction

_GRID = Grid((21, 72, 68), 2.25)
_WHOLE_GRID = Grid((35, 72, 68), 2.25)
_FRAMES = 16
_BEAT_SECONDS = 0.8


@dataclass(frozen=True)
class Heart:
    noisy: Volume
    clean: np.ndarray
    sigma: float
    """The standard deviation of the noise. Clean values lie between 0 and 1."""


def beating_heart(*, sigma: float = 0.12, seed: int = 0, grid: Grid = _GRID) -> Heart:
    """One whole beat, so the last frame leads into the first, with Gaussian noise."""
    clean = np.stack([_frame(grid, _contraction(frame)) for frame in range(_FRAMES)])
    noisy = clean + sigma * np.random.default_rng(seed).standard_normal(clean.shape, np.float32)
    return Heart(Volume(noisy, grid.affine, tr=_BEAT_SECONDS / _FRAMES, name="heart"), clean, sigma)


def write_heart(folder: Path) -> None:
    """A noisy scan that holds the whole heart, and its left ventricle at the end of diastole."""
    heart = beating_heart(grid=_WHOLE_GRID)
    cavity = (_depth_in_cavity(_WHOLE_GRID, 0) > 0).astype(np.uint8)
    save(heart.noisy, folder / "heart.nii.gz")
    save(as_labels(heart.noisy.map_of(cavity, "cavity")), folder / "cavity.nii.gz")


def _contraction(frame: int) -> float:
    """1 at the end of systole, which is the first frame, and 0 at the end of diastole."""
    return float(np.cos(np.pi * frame / _FRAMES) ** 2)


def _heart_axes(grid: Grid) -> Position:
    """Across the heart, along it and up. The long axis points forward and to the patient's left."""
    x, y, z = grid.position
    return 0.8 * x + 0.6 * (y - 16), -0.6 * x + 0.8 * (y - 16), z


def _wall_scales(contraction: float) -> tuple[float, float]:
    """Of the outer and the inner surface."""
    return 1 - 0.08 * contraction, 1 - 0.32 * contraction


def _depth_in_cavity(grid: Grid, contraction: float) -> np.ndarray:
    outer, inner = _wall_scales(contraction)
    return depth_in(_heart_axes(grid), (-13, 1, 0), (19 * inner, 33 * (outer + inner) / 2, 23 * inner))


def _frame(grid: Grid, contraction: float) -> np.ndarray:
    position = grid.position
    image = np.zeros(grid.shape, np.float32)

    def paint(depth_mm: np.ndarray, value: float) -> None:
        image[...] += (value - image) * fraction(depth_mm, grid.spacing_mm)

    paint(depth_in(position, (0, 0, 0), (73, 78, 400)), 0.3)  # the chest
    for side in (-1, 1):
        paint(depth_in(position, (side * 40, -14, 0), (25, 46, 90)), 0.06)  # a lung
    paint(depth_in(position, (0, -58, 0), (12, 11, 400)), 0.95)  # the spine
    paint(depth_in(position, (0, -58, 0), (8, 7, 400)), 0.6)
    paint(depth_in(position, (-16, -39, 0), (8, 8, 400)), 0.85)  # the aorta

    across, along, z = heart = _heart_axes(grid)
    outer, inner = _wall_scales(contraction)
    paint(depth_in(heart, (12, -2, 0), (32 * outer, 38 * outer, 34)), 0.48)
    paint(depth_in(heart, (15, -3, 0), (23 * (outer + inner) / 2, 31 * outer, 27)), 0.72)  # the right ventricle
    paint(depth_in(heart, (-13, 3, 0), (28 * outer, 42 * outer, 32)), 0.48)
    paint(_depth_in_cavity(grid, contraction), 0.92)
    for offset in (-1, 1):
        paint(depth_in(heart, (-13 + 10 * inner * offset, 8 * offset, 0), (4, 6, 14)), 0.48)  # a papillary muscle
    from_wall = 28 * (np.hypot((across + 13) / 28, (along - 3) / 42) - outer)
    paint(np.minimum(2 - np.hypot(from_wall - 4, z - along / 12), -10 - across), 0.9)  # a coronary artery
    return image
