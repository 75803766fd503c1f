"""One row of a figure, before it is cut into slices."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.core.volume import Volume
from napari_medgpu.figures.layers import Key, Layer
from napari_medgpu.figures.planes import points_mm


@dataclass(frozen=True, eq=False)
class Picture:
    """Layers in one space, with the words that explain them."""

    layers: tuple[Layer, ...]
    """From the bottom up."""
    interest: Volume
    """On the map's grid: above 0 where there is something to see, and greatest at a peak. It places the slices."""
    title: str = ""
    note: str = ""
    """How it was thresholded or coloured."""
    beneath: Volume | None = None
    """The anatomy, which the slices are framed to."""
    peak: np.ndarray | None = None
    """In RAS mm, for a statistic."""
    ground: str = ""
    """A sentence on what it lies on."""

    @property
    def key(self) -> Key | None:
        return next((key for layer in reversed(self.layers) if (key := layer.key) is not None), None)

    @property
    def focus(self) -> np.ndarray:
        """Its peak, or else the voxel of interest that is nearest to the middle of them all."""
        return middle_of(self.interest, self.interest.data > 0) if self.peak is None else self.peak


def middle_of(volume: Volume, inside: np.ndarray) -> np.ndarray:
    """In RAS mm, the voxel `inside` that is nearest to their centre; or with none, the middle of the grid."""
    if not inside.any():
        return points_mm(volume, np.array(volume.shape) // 2)
    places = np.flatnonzero(inside)
    places = places[:: (len(places) >> 18) | 1]
    points = points_mm(volume, np.transpose(np.unravel_index(places, inside.shape)))
    centre = points.mean(axis=0)
    index = np.rint(np.linalg.solve(volume.affine, [*centre, 1])[2::-1]).astype(int)
    if inside[tuple(index)]:
        return points_mm(volume, index)
    return np.asarray(points[np.linalg.norm(points - centre, axis=1).argmin()])


def peak_of(volume: Volume, score: np.ndarray) -> np.ndarray:
    """In RAS mm, where `score` is greatest. Of a plateau, as corrected p values have, its middle."""
    score = np.where(np.isnan(score), -np.inf, score)
    return middle_of(volume, score == score.max())
