"""Inference that uses a voxel's neighbours: cluster extent, cluster mass and TFCE (docs/methods/group.md)."""

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.errors import MedGPUError
from napari_medgpu.filters.gaussian import bounding_box
from napari_medgpu.stats.analysis import Analysis, Tfce
from napari_medgpu.stats.glm import Model
from napari_medgpu.stats.permutation.grid import CONNECTIVITIES, LEVELS, Grid, Levels
from napari_medgpu.stats.permutation.loops import Loops

_FEWEST_LEVELS, _WIDEST_STEP = 256, 0.025  # of the exact convention
_PEERS_LEVELS = 100
_NUDGE = 3e-7  # of a step: decides the maximum, which lies on a threshold, in spite of rounding


def label_clusters(inside: np.ndarray, connectivity: int) -> tuple[np.ndarray, int]:
    """The connected components of a 3D mask, numbered from 1, and how many there are."""
    from scipy import ndimage

    labels = np.zeros(inside.shape, np.int32)
    if not inside.any():
        return labels, 0
    box = bounding_box(inside)
    labels[box], count = ndimage.label(inside[box], ndimage.generate_binary_structure(3, CONNECTIVITIES[connectivity]))
    return labels, count


class Clusters:
    """The extent and mass of the clusters above a threshold. Two-sided, positive and negative ones never join."""

    def __init__(self, backend: Backend, loops: Loops, mask: np.ndarray, analysis: Analysis) -> None:
        self._loops = loops
        self._mask = mask
        self._connectivity = analysis.cluster_connectivity
        self._sides = (1, -1) if analysis.two_sided else (1,)
        wanted = {"extent": analysis.extent_threshold, "mass": analysis.mass_threshold}
        self._thresholds = {kind: threshold for kind, threshold in wanted.items() if threshold is not None}
        self._grid = Grid.of(backend, mask, self._connectivity)
        self.bytes_per_map = loops.bytes_per_map(self._grid)

    def observed(self, statistic: np.ndarray) -> dict[str, np.ndarray]:
        """For each voxel, the extent or mass of its cluster."""
        scores = {kind: np.zeros(len(statistic)) for kind in self._thresholds}
        above = np.zeros_like(self._mask)
        for kind, threshold in self._thresholds.items():
            for side in self._sides:
                above[self._mask] = chosen = side * statistic > threshold
                labels = label_clusters(above, self._connectivity)[0][above]
                scores[kind][chosen] = np.bincount(labels, side * statistic[chosen] if kind == "mass" else None)[labels]
        return scores

    def maxima(self, maps: Array) -> dict[str, np.ndarray]:
        found = {
            threshold: np.max(
                [self._loops.cluster_maxima(maps, side, threshold, self._grid) for side in self._sides], 0
            )
            for threshold in set(self._thresholds.values())
        }
        return {kind: found[threshold][:, int(kind == "mass")] for kind, threshold in self._thresholds.items()}


class Enhancer:
    """TFCE of the observed statistic and of the shuffled ones, by the same rule."""

    def __init__(
        self, backend: Backend, loops: Loops, mask: np.ndarray, model: Model, two_sided: bool, options: Tfce
    ) -> None:
        self._backend = backend
        self._loops = loops
        self._model = model
        self._options = options
        self._sides = (1, -1) if two_sided else (1,)
        self._on_z = model.is_f or options.convention == "palm"
        self._step = options.step
        self._grid = Grid.of(backend, mask, options.connectivity)
        self._kept = None
        if options.convention == "randomise":
            if min(mask.shape) < 3:
                raise MedGPUError("randomise's TFCE skips the image's outermost voxels, so each axis needs 3 or more.")
            self._kept = backend.upload(np.pad(np.ones(np.subtract(mask.shape, 2), np.float32), 1)[mask])
        heights = np.arange(float(LEVELS))
        power = options.height_power
        weights = heights**power * (heights > 0)
        exact = options.convention == "exact"
        self._below = backend.upload(heights ** (power + 1) / (power + 1) if exact else np.cumsum(weights))
        copies = 6 * self._on_z + (self._kept is not None) + 7 * options.uncorrected
        self.bytes_per_map = loops.bytes_per_map(self._grid) + 4 * copies * len(self._grid.places)

    def observed(self, statistic: np.ndarray) -> np.ndarray:
        maps = self._backend.upload(statistic[None], np.float32)
        if self._options.convention == "randomise" and self._step is None:
            heights = self._model.as_z(maps) if self._on_z else maps
            top = max(float((side * heights).max()) for side in self._sides)
            self._step = top / _PEERS_LEVELS if top > 0 else _WIDEST_STEP  # with nothing above 0, every p is 1 anyway
        return self._backend.download(self.scores(maps, whole=True))[0].astype(np.float64)

    def scores(self, maps: Array, *, whole: bool) -> Array:
        """Each map's largest score, or every voxel's."""
        xp = self._backend.xp
        heights = self._model.as_z(maps) if self._on_z else maps
        heights = heights if self._kept is None else heights * self._kept
        best = None
        for side in self._sides:
            tops = side * heights[xp.arange(len(heights)), self._loops.peaks(heights, side)].astype(np.float64)
            step, rounding, gain = self._steps(xp.maximum(tops, 1e-6))
            levels = Levels((1 / step).astype(np.float32), rounding, self._below, self._options.extent_power)
            scores = self._loops.tfce(heights, side, levels, self._grid, whole=whole)
            scores *= gain.astype(np.float32)[:, None] if whole else gain.astype(np.float32)
            best = scores if best is None else xp.maximum(best, scores, out=best)
        return best

    def _steps(self, tops: Array) -> tuple[Array, float, Array]:
        """For maps with these maxima: the step between levels, how values round to levels, and the scores' unit."""
        xp = self._backend.xp
        power = self._options.height_power + 1
        if self._options.convention == "exact":  # the exact integral, of the map rounded to the nearest level
            step = tops / xp.clip(xp.ceil(tops / _WIDEST_STEP), _FEWEST_LEVELS, LEVELS - 1)
            return step, 0.5, step**power
        if self._options.convention == "palm":
            return tops / _PEERS_LEVELS * (1 - _NUDGE), 0, (tops / _PEERS_LEVELS) ** power
        # randomise keeps one step and does not multiply by it. A map too high for it gets wider ones, to scale.
        step = xp.maximum(tops / (LEVELS - 1), self._step)
        return step * (1 + _NUDGE), 0, step**power / self._step
