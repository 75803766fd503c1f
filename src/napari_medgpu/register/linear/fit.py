"""Finds the rigid or affine matrix between two images: search, refine from coarse to fine, and judge the result."""

import math
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Backend, Progress, ProgressCallback
from napari_medgpu.core.volume import Volume
from napari_medgpu.errors import MedGPUError
from napari_medgpu.register.linear.frames import dimensions_of, frames_of, grid_of
from napari_medgpu.register.linear.patches import Model, Patches
from napari_medgpu.register.linear.pyramid import Grid, Pyramid
from napari_medgpu.register.linear.search import best_starts, rotations

LEAST_QUALITY = 0.06
"""Below this a registration has failed."""
GOOD_QUALITY = 0.12
"""Below this it is in doubt, and the search is widened."""

_LEAST_OVERLAP = 0.2
_FEWEST_PATCHES = 4
_MOST_STRETCH = 2.0
_STEPS_PER_RADIUS = 5.5  # the coarsest step is 7.5 mm for a human brain
_MOST_CELLS = 2e6  # of the finest step, in the smaller image
_COARSE_PATCHES, _MIDDLE_PATCHES, _FINE_PATCHES = 600, 2500, 24_000
_STARTS, _FINALISTS = 48, 6
_NEAR_SEARCHES, _NEAR_STARTS = 3, 3
_NEAR_DEGREES = (21, 7)  # the largest rotation and the step
_SURE_QUALITY = 0.2  # a head that is back to front can come near this
# The largest rotation and the step in degrees, and the quality after which no other search follows.
_SEARCHES = ((60, 15, _SURE_QUALITY), (180, 30, GOOD_QUALITY), (84, 12, GOOD_QUALITY), (180, 18, GOOD_QUALITY))
_CHANCE = 0.1  # a usual squared correlation of unrelated patches


class LinearFit(NamedTuple):
    matrix: np.ndarray
    """Takes points of the fixed image to points of the moving one, in RAS mm."""
    quality: float
    """0 where the images agree no better than by chance, and near 1 where they agree perfectly."""


def find_linear(
    backend: Backend,
    moving: Volume,
    fixed: Volume,
    *,
    model: Model = "affine",
    moving_mask: np.ndarray | None = None,
    fixed_mask: np.ndarray | None = None,
    start: np.ndarray | None = None,
    search: bool = True,
    progress: ProgressCallback | None = None,
) -> LinearFit:
    """Align two 3D images, or two 2D ones. Raises a `MedGPUError` if that fails.

    The masks are NumPy booleans on their images' grids, and true where voxels count; NaN never does. `start` is a
    matrix like the result. If it leads to a good fit, or without `search`, no other start is tried.
    """
    counter = Progress(progress, 4)
    pair = _Pair(backend, moving, fixed, moving_mask, fixed_mask, counter)
    counter.advance()
    given = pair.from_ras(np.eye(4) if start is None else start, model)
    best = pair.choose(given[None], model)
    enough = math.inf if start is None else _SURE_QUALITY
    for most_degrees, step_degrees, enough_after in _SEARCHES if search else ():
        if pair.quality(best) >= enough:
            break
        best = pair.choose(pair.search(given, model, most_degrees, step_degrees), model, rival=best)
        enough = enough_after
    counter.advance(2)
    best = pair.finish(best, model)
    quality = pair.quality(best)
    overlap = pair.overlap(best)
    # Among few patches, a search finds a fair match by luck.
    least = max(LEAST_QUALITY, 1 / math.sqrt(max(pair.separate_patches * overlap, _FEWEST_PATCHES)))
    if cause := _cause_of_failure(best, quality, least, overlap):
        remedy = "give a start, or masks of what both show" if search else "allow the search for a start"
        raise MedGPUError(
            f"The registration of {moving.name} to {fixed.name} failed: {cause}. "
            f"Check that they show the same thing and that their voxel sizes are right, or {remedy}."
        )
    counter.finish()
    return LinearFit(pair.to_ras(best), quality)


class _Pair:
    """Two images, of which the one that shows less is the source of the patches. Matrices take it to the other."""

    def __init__(
        self,
        backend: Backend,
        moving: Volume,
        fixed: Volume,
        moving_mask: np.ndarray | None,
        fixed_mask: np.ndarray | None,
        progress: Progress,
    ) -> None:
        self._backend = backend
        self._progress = progress
        self._dimensions = dimensions_of(moving, fixed)
        self._frames = frames_of(moving, fixed, self._dimensions)
        grids = [grid_of(image, frame) for image, frame in zip((moving, fixed), self._frames, strict=True)]
        finest = _finest_step(grids, self._dimensions)
        pyramids = [
            Pyramid(backend, grid, None if mask is None else mask.reshape(grid.values.shape), finest, image.name)
            for grid, mask, image in zip(grids, (moving_mask, fixed_mask), (moving, fixed), strict=True)
        ]
        self._is_swapped = pyramids[0].size < pyramids[1].size
        self._source, self._target = pyramids if self._is_swapped else pyramids[::-1]
        # A slice has fewer edges than a volume, and needs finer steps to tell its poses apart.
        radius = max(self._source.radius_mm, self._target.radius_mm / 2) / (4 - self._dimensions)
        coarsest = max(radius / _STEPS_PER_RADIUS, finest)
        middle = max(coarsest / 2, finest)
        self._coarse = self._patches(coarsest, _COARSE_PATCHES)
        self._middle = self._patches(middle, _MIDDLE_PATCHES)
        self._broad = self._patches(1.4 * middle, _MIDDLE_PATCHES)
        self.separate_patches = self._source.size / ((5 if self._dimensions == 2 else 3) * middle) ** self._dimensions
        """How many patches of the middle level fit into the source side by side."""
        between = np.geomspace(middle, finest, math.ceil(math.log(middle / finest, 2.3)) + 1)[1:-1]
        self._fine_steps = [*between.tolist(), finest]

    def from_ras(self, matrix: np.ndarray, model: Model) -> np.ndarray:
        """The nearest matrix that the model allows."""
        own = np.linalg.solve(self._frames[0], matrix @ self._frames[1])
        if self._dimensions == 2:
            own[2] = own[:, 2] = (0, 0, 1, 0)
        own = np.linalg.inv(own) if self._is_swapped else own
        if model == "rigid":
            left, _, right = np.linalg.svd(own[:3, :3])
            own[:3, 3] += (own[:3, :3] - left @ right) @ self._source.centre
            own[:3, :3] = left @ right
        return own

    def to_ras(self, matrix: np.ndarray) -> np.ndarray:
        own = np.linalg.inv(matrix) if self._is_swapped else matrix
        return np.asarray(self._frames[0] @ own @ np.linalg.inv(self._frames[1]))

    def search(self, about: np.ndarray, model: Model, most_degrees: float, step_degrees: float) -> np.ndarray:
        """Some good starts, from rotations of the matrix `about`."""
        turns = about[:3, :3] @ rotations(self._dimensions, most_degrees, step_degrees / (4 - self._dimensions))
        arguments = self._coarse.centres, turns, self._coarse.step_mm, self._dimensions, self._progress
        starts = best_starts(self._backend, self._source, self._target, *arguments)[:_STARTS]
        starts = self._coarse.refine(starts, "rigid", 12, 0.03, self._progress)
        if model == "affine":
            starts = self._coarse.refine(starts, model, 8, 0.03, self._progress)
        fits = self._middle.refine(self._distinct(self._coarse, starts), model, 20, 0.02, self._progress)
        fits = self._distinct(self._middle, fits)
        if self.quality(fits[0]) >= _SURE_QUALITY:
            return fits[:1]
        # Across contrasts the outline can draw a coarse fit a centimetre away, so search again nearby at a finer step.
        return np.concatenate([fits[:1], *map(self._starts_near, fits[:_NEAR_SEARCHES])])

    def _starts_near(self, matrix: np.ndarray) -> np.ndarray:
        turns = matrix[:3, :3] @ rotations(self._dimensions, *_NEAR_DEGREES)
        near = matrix[:3, :3] @ self._source.centre + matrix[:3, 3]
        arguments = self._broad.centres, turns, self._broad.step_mm, self._dimensions, self._progress, near
        return best_starts(self._backend, self._source, self._target, *arguments)[:_NEAR_STARTS]

    def _distinct(self, patches: Patches, matrices: np.ndarray) -> np.ndarray:
        """The best few, without those that are nearly a better one."""
        kept: list[np.ndarray] = []
        for matrix in _ranked(patches, matrices):
            if len(kept) < _FINALISTS and all(self._apart(matrix, other) > self._middle.step_mm for other in kept):
                kept.append(matrix)
        return np.array(kept)

    def choose(self, starts: np.ndarray, model: Model, rival: np.ndarray | None = None) -> np.ndarray:
        """The best of the starts after refining each, or the `rival`, which is refined already."""
        if rival is None:  # a start that no search has found may be far off
            starts = np.concatenate([starts, self._coarse.refine(starts, "rigid", 20, 0.03, self._progress)])
        fits = self._middle.refine(starts, model, 20, 0.02, self._progress)
        return np.asarray(_ranked(self._middle, fits if rival is None else np.concatenate([fits, rival[None]]))[0])

    def finish(self, matrix: np.ndarray, model: Model) -> np.ndarray:
        for step_mm in self._fine_steps:
            is_last = step_mm == self._fine_steps[-1]
            patches = self._patches(step_mm, _FINE_PATCHES if is_last else _FINE_PATCHES // 3, is_detail=False)
            matrix = patches.refine(matrix[None], model, 40, 0.002 if is_last else 0.01, self._progress)[0]
        return matrix

    def quality(self, matrix: np.ndarray) -> float:
        """How far the squared correlation has come towards 1 from what it is three steps away, at two scales."""
        own = self._source.finest
        axes = (own.to_mm[:3, :3] / own.spacing_mm).T[np.array(own.values.shape) > 1]
        shifts = np.tile(np.eye(4), (1 + 2 * len(axes), 1, 1))
        gains = []
        for patches in self._middle, self._broad:
            shifts[1:, :3, 3] = 3 * patches.step_mm * np.concatenate([axes, -axes])
            correlation, overlap = patches.match(matrix @ shifts)
            chance = correlation[1:].sum() / max(overlap[1:].sum(), 1e-6)
            gains.append((correlation[0] / max(overlap[0], 1e-6) - chance) / (1 - chance))
        return max(0.0, float(np.mean(gains)))

    def overlap(self, matrix: np.ndarray) -> float:
        return float(self._middle.match(matrix[None]).overlap[0])

    def _patches(self, step_mm: float, count: int, *, is_detail: bool = True) -> Patches:
        return Patches(self._backend, self._source, self._target, step_mm, count, self._dimensions, is_detail)

    def _apart(self, first: np.ndarray, second: np.ndarray) -> float:
        """The root mean square distance in mm between where two matrices put the source."""
        change = (first - second)[:3]
        at_centre = change[:, :3] @ self._source.centre + change[:, 3]
        return math.sqrt(at_centre @ at_centre + np.trace(change[:, :3] @ self._source.covariance @ change[:, :3].T))


def _finest_step(grids: list[Grid], dimensions: int) -> float:
    """The voxel size of the coarser image, or more for large images."""
    voxels = [grid.spacing_mm[np.array(grid.values.shape) > 1].prod() for grid in grids]
    smaller, larger = sorted(voxel * math.prod(grid.values.shape) for voxel, grid in zip(voxels, grids, strict=True))
    return float(max(*voxels, smaller / _MOST_CELLS, larger / (8 * _MOST_CELLS)) ** (1 / dimensions))


def _ranked(patches: Patches, matrices: np.ndarray) -> np.ndarray:
    correlation, overlap = patches.match(matrices)
    return matrices[np.argsort(_CHANCE * overlap - correlation, kind="stable")]


def _cause_of_failure(matrix: np.ndarray, quality: float, least_quality: float, overlap: float) -> str | None:
    stretches = np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if overlap < _LEAST_OVERLAP:
        return "they hardly overlap" if overlap else "they do not overlap"
    if quality < least_quality:
        return f"the best fit has a quality of {quality:.3f}, and {least_quality:.2f} is the least that is trusted"
    if max(stretches[0], 1 / stretches[-1]) > _MOST_STRETCH:
        return f"the best fit changes lengths by more than a factor of {_MOST_STRETCH:g}"
    return None
