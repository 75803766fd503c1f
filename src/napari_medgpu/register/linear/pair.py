"""Two images as patches at several steps, with the searches and refinements that a fit is made of."""

import math

import numpy as np

from napari_medgpu.compute import Backend, Progress
from napari_medgpu.core.volume import Volume
from napari_medgpu.register.linear.frames import dimensions_of, frames_of, grid_of
from napari_medgpu.register.linear.patches import Model, Patches
from napari_medgpu.register.linear.pyramid import Grid, Pyramid
from napari_medgpu.register.linear.search import best_starts, rotations, symmetries

SURE_QUALITY = 0.2
"""A head that is back to front can come near this."""

_STEPS_PER_RADIUS = 5.5  # the coarsest step is 7.5 mm for a human brain
_MOST_CELLS = 2e6  # of the finest step, in the smaller image
_COARSE_PATCHES, _MIDDLE_PATCHES, _FINE_PATCHES = 600, 2500, 24_000
_STARTS, _FINALISTS = 48, 6
_TURNED = 3
_NEAR_SEARCHES, _NEAR_STARTS = 3, 3
_NEAR_DEGREES = (21, 7)  # the largest rotation and the step
_CHANCE = 0.1  # a usual squared correlation of unrelated patches
_ANOTHER_POSE = 0.4  # the least distance, in radii


class Pair:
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
        self.separate_patches = self._side_by_side(middle)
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
        fits = self.poses(about, model, most_degrees, step_degrees)
        if self.quality(fits[0]) >= SURE_QUALITY:
            return fits[:1]
        # Across contrasts the outline can draw a coarse fit a centimetre away, so search again nearby at a finer step.
        return np.concatenate([fits[:1], *map(self._starts_near, fits[:_NEAR_SEARCHES])])

    def poses(self, about: np.ndarray, model: Model, most_degrees: float, step_degrees: float) -> np.ndarray:
        """The best few distinct fits from rotations of the matrix `about`, best first."""
        turns = about[:3, :3] @ rotations(self._dimensions, most_degrees, step_degrees / (4 - self._dimensions))
        arguments = self._coarse.centres, turns, self._coarse.step_mm, self._dimensions, self._progress
        starts = best_starts(self._backend, self._source, self._target, *arguments)[:_STARTS]
        starts = self._coarse.refine(starts, "rigid", 12, 0.03, self._progress)
        if model == "affine":
            starts = self._coarse.refine(starts, model, 8, 0.03, self._progress)
        fits = self._middle.refine(self._distinct(self._coarse, starts), model, 20, 0.02, self._progress)
        return self._distinct(self._middle, fits)

    def turned(self, matrix: np.ndarray, model: Model) -> list[np.ndarray]:
        """The best other fits that start from `matrix` with either object turned about its own axes."""
        source, target = (
            symmetries(image.centre, image.covariance, self._dimensions) for image in (self._source, self._target)
        )
        starts = self._coarse.refine(
            np.concatenate([matrix @ source, target @ matrix]), "rigid", 8, 0.03, self._progress
        )
        others = [start for start in self._distinct(self._coarse, starts) if self.differ(start, matrix)][:_TURNED]
        return list(self._middle.refine(np.array(others), model, 10, 0.02, self._progress)) if others else []

    def differ(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Whether two matrices are different poses, and not one pose found twice."""
        return self._apart(first, second) > _ANOTHER_POSE * self._source.radius_mm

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

    def agreements(self, matrices: np.ndarray) -> tuple[np.ndarray, float]:
        """The (matrices, patches) squared correlations at the finest step, and how many patches share each place."""
        step_mm = self._fine_steps[-1]
        each = self._patches(step_mm, _FINE_PATCHES, is_detail=False).each(matrices)
        return each, max(1.0, each.shape[1] / self._side_by_side(step_mm))

    def overlap(self, matrix: np.ndarray) -> float:
        return float(self._middle.match(matrix[None]).overlap[0])

    def _side_by_side(self, step_mm: float) -> float:
        return float(self._source.size / ((5 if self._dimensions == 2 else 3) * step_mm) ** self._dimensions)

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
