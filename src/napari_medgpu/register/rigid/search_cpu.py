"""The search for each volume's pose on the CPU."""

from collections.abc import Sequence

import numpy as np

from napari_medgpu.compute import Backend
from napari_medgpu.filters.affine import sample
from napari_medgpu.register.rigid.phase import DAMPING, LONGEST_STEP, MOST_ITERATIONS, Scale
from napari_medgpu.register.rigid.poses import small_movements

_PAIRS = np.triu_indices(6)


class CpuSearch:
    def __init__(self, backend: Backend, scales: Sequence[Scale]) -> None:
        self._backend = backend
        self._scales = scales
        self._terms = [_terms(scale.slopes) for scale in scales]
        self.nbytes = sum(terms.nbytes for terms in self._terms)

    def __call__(self, volumes: np.ndarray) -> np.ndarray:
        """A row for each volume: its pose's 16 numbers, its agreement, and the length of its last step."""
        poses = np.tile(np.eye(4), (len(volumes), 1, 1))
        agreement, last_step = np.zeros((2, len(volumes)))
        for scale, terms in zip(self._scales, self._terms, strict=True):
            splines = scale.splines(volumes)
            moving = np.arange(len(volumes))
            for _ in range(MOST_ITERATIONS):
                normal, right, agreement[moving] = self._equations(scale, terms, splines, moving, poses[moving])
                normal += (DAMPING * np.trace(normal, axis1=1, axis2=2) + 1e-100)[:, None, None] * np.eye(6)
                steps = np.linalg.solve(normal, right[..., None])[..., 0]
                last_step[moving] = length = np.linalg.norm(steps, axis=1) / scale.voxel_mm
                steps /= np.maximum(length / LONGEST_STEP, 1)[:, None]
                poses[moving] = poses[moving] @ small_movements(steps @ scale.freedom.T)
                moving = moving[length > scale.tolerance]
                if not len(moving):
                    break
            del splines
        return np.column_stack([poses.reshape(-1, 16), agreement, last_step])

    def _equations(
        self, scale: Scale, terms: np.ndarray, splines: np.ndarray, chosen: np.ndarray, poses: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """For the chosen volumes at these poses: A and h of the normal equations A step = h, and the agreement."""
        from napari_medgpu.register.rigid.phase_cpu import compare_phases

        count = len(chosen)
        responses = terms.shape[1]
        matrices = scale.to_index @ poses @ scale.to_mm
        options = {"fill": np.nan, "reach": scale.reach, "where": scale.needed}
        moved = sample(self._backend, splines, matrices, scale.shape, order=3, sources=chosen, **options)
        compared = np.empty((count, 3, responses), np.float32)
        compare_phases(moved.reshape(count, -1), *scale.filter, compared)
        sums = (compared.reshape(-1, responses) @ terms.T).astype(np.float64)
        by_certainty, by_difference, by_strength = sums.reshape(count, 3, -1).transpose(1, 0, 2)
        normal = np.empty((count, 6, 6))
        normal[:, _PAIRS[0], _PAIRS[1]] = normal[:, _PAIRS[1], _PAIRS[0]] = by_certainty[:, :21]
        return normal, by_difference[:, 21:27], by_certainty[:, 27] / np.maximum(by_strength[:, 27], 1e-300)


def _terms(slopes: np.ndarray) -> np.ndarray:
    """The products of each pair of slopes, the slopes, and 1, so that one matrix product gives all the sums."""
    return np.concatenate([slopes[row:] * slopes[row] for row in range(6)] + [slopes, np.ones_like(slopes[:1])])
