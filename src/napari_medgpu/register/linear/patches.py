"""Local correlation between two images, and Gauss-Newton steps that raise it.

Small patches of one image are compared with the other, each with its own gain and offset. The gain may be negative,
so that one measure serves within a contrast and across contrasts, and uneven brightness does not matter.
"""

import itertools
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress, spans
from napari_medgpu.register.linear import loops
from napari_medgpu.register.linear.pyramid import Pyramid

Model: TypeAlias = Literal["rigid", "affine"]

_FLOOR = 0.003**2  # a variance, for values from 0 to 1, below which a patch counts as flat
_DAMPING = 1e-3  # of the mean curvature; it holds still what the images do not decide
_TRIANGLE = np.array([[0, 1, 3], [1, 2, 4], [3, 4, 5]])
_LEAST_GAIN, _MOST_GAIN = 0.5, 6.0
_BYTES_PER_SAMPLE = 28
_PARTS_OF_BUDGET = 16


class Match(NamedTuple):
    """For each matrix."""

    correlation: np.ndarray
    """The mean squared correlation of all patches. Those out of view count as 0."""
    overlap: np.ndarray
    """The share of the patches that are in view."""


class Movements:
    """The small movements of a model about a centre, each scaled to shift an object of `radius_mm` by about 1 mm."""

    def __init__(self, model: Model, dimensions: int, centre: np.ndarray, radius_mm: float) -> None:
        self._model = model
        self.to_unit = np.diag([*[1 / radius_mm] * 3, 1])
        """Takes a point to the coordinates that `basis` multiplies."""
        self.to_unit[:3, 3] = -centre / radius_mm
        self._centre = centre
        unit = np.eye(12).reshape(3, 4, 3, 4)
        axes = range(dimensions)
        if model == "rigid":
            linear = [unit[row, column] - unit[column, row] for row, column in itertools.combinations(axes, 2)]
        else:
            linear = [unit[row, column] for row, column in itertools.product(axes, axes)]
        self.basis = np.reshape([*(unit[row, 3] for row in axes), *linear], (-1, 12))
        """For each parameter, the 3x4 matrix that gives a point's displacement."""

    def matrices(self, steps: np.ndarray) -> np.ndarray:
        """(n, 4, 4) for (n, parameters)."""
        change = (steps @ self.basis).reshape(-1, 3, 4)
        linear = change[:, :, :3] * self.to_unit[0, 0]
        matrices = np.tile(np.eye(4), (len(steps), 1, 1))
        if self._model == "rigid":  # Cayley's transform keeps it exactly rigid
            matrices[:, :3, :3] = np.linalg.solve(np.eye(3) - linear / 2, np.eye(3) + linear / 2)
        else:
            matrices[:, :3, :3] += linear
        matrices[:, :3, 3] = self._centre + change[:, :, 3] - matrices[:, :3, :3] @ self._centre
        return matrices


class Patches:
    """Up to `count` patches of `source`, with samples `step_mm` apart. Matrices take its points to `target`."""

    def __init__(
        self,
        backend: Backend,
        source: Pyramid,
        target: Pyramid,
        step_mm: float,
        count: int,
        dimensions: int,
        is_detail: bool,
    ) -> None:
        xp = backend.xp
        self._backend = backend
        level = Pyramid.detail if is_detail else Pyramid.at
        self._target = level(target, step_mm)
        self.step_mm = step_mm
        self._movements = {
            model: Movements(model, dimensions, source.centre, 1.5 * source.radius_mm) for model in ("rigid", "affine")
        }
        own = level(source, step_mm)
        reach = 1 if dimensions == 3 else 2
        pattern = itertools.product(*(range(-reach, reach + 1) if length > 1 else [0] for length in own.values.shape))
        steps = np.minimum(step_mm, own.extent_mm / 4) / own.spacing_mm  # so that a patch fits into a thin slab
        self._offsets = backend.upload((np.array(list(pattern)) * steps) @ own.to_mm[:3, :3].T, np.float32)
        # More than a few patches for each sample's cell would add nothing.
        centres = _scattered(source, min(count, max(200, round(4 * source.size / step_mm**dimensions))))
        self.centres = backend.upload(centres, np.float32)
        values = backend.empty((len(centres), len(self._offsets)))
        room = backend.budget // _PARTS_OF_BUDGET
        for part in spans(len(centres), max(1, room // (_BYTES_PER_SAMPLE * len(self._offsets)))):
            samples = (self.centres[part, None] + self._offsets).reshape(-1, 3)
            values[part] = own.probe(backend, samples)[:, 0].reshape(-1, len(self._offsets))
        is_known = ~xp.isnan(values)
        known = is_known.sum(axis=1, keepdims=True).astype(np.float32)
        mean = xp.where(is_known, values, np.float32(0)).sum(axis=1, keepdims=True) / xp.maximum(known, np.float32(1))
        self._values = values - mean
        self._most_weight = max(float(xp.maximum(1.5 * known / values.shape[1] - 0.5, 0).sum()), 1.0)
        unit = np.column_stack([centres, np.ones(len(centres))]) @ self._movements["rigid"].to_unit.T
        self._moments = backend.upload((unit[:, :, None] * unit[:, None]).reshape(-1, 16), np.float32)

    def match(self, matrices: np.ndarray) -> Match:
        sums = self._sums(matrices)
        return Match(sums[:, 0, 3, 3], sums[:, 1, 3, 3])

    def each(self, matrices: np.ndarray) -> np.ndarray:
        """The (matrices, patches) squared correlations."""
        return self._backend.download(self._terms(matrices)[:, 0])

    def refine(
        self, matrices: np.ndarray, model: Model, iterations: int, tolerance: float, progress: Progress
    ) -> np.ndarray:
        """Move each of the (n, 4, 4) matrices to its nearest optimum, until it moves by under `tolerance` steps."""
        movements = self._movements[model]
        matrices = matrices.copy()
        active = np.arange(len(matrices))
        gains = np.full(len(matrices), 1.5)
        last_step = np.zeros((len(matrices), len(movements.basis)))
        last_gradient = last_step.copy()
        for _ in range(iterations):
            gradient, curvature = self._derivatives(matrices[active], movements)
            # Noise and unlike contrasts make Gauss-Newton's curvature too large; the last step shows by how much.
            expected = np.einsum("ni,nij,nj->n", last_step[active], curvature, last_step[active])
            found = np.einsum("ni,ni->n", last_step[active], last_gradient[active] - gradient)
            ratio = np.clip(expected / np.maximum(found, 1e-30), _LEAST_GAIN, _MOST_GAIN)
            gains[active] = np.where(expected > 0, np.minimum(ratio, 2 * gains[active]), gains[active])
            step = gains[active, None] * np.linalg.solve(curvature, gradient[..., None])[..., 0]
            length = np.linalg.norm(step, axis=1) / self.step_mm
            step /= np.maximum(length, 1)[:, None]
            matrices[active] = matrices[active] @ movements.matrices(step)
            last_step[active] = step
            last_gradient[active] = gradient
            active = active[length > tolerance]
            progress.advance(0)
            if not len(active):
                break
        return matrices

    def _terms(self, matrices: np.ndarray) -> Array:
        to_index = self._target.to_index @ matrices
        return loops.correlate(
            self._backend, self._target.values, to_index, self.centres, self._offsets, self._values, _FLOOR
        )

    def _sums(self, matrices: np.ndarray) -> np.ndarray:
        """The terms of `loops.correlate`, times each product of two of a patch's coordinates: (n, 11, 4, 4)."""
        sums = self._backend.download(self._terms(matrices).reshape(-1, len(self.centres)) @ self._moments)
        return sums.astype(np.float64).reshape(-1, 11, 4, 4) / self._most_weight

    def _derivatives(self, matrices: np.ndarray, movements: Movements) -> tuple[np.ndarray, np.ndarray]:
        """Each patch counts as shifting with its centre, without turning."""
        sums = self._sums(matrices)
        to_index = (self._target.to_index @ matrices)[:, None, :3, :3]
        basis = (to_index @ movements.basis.reshape(-1, 3, 4)).reshape(len(matrices), -1, 12)
        gradient = basis @ sums[:, 2:5, 3].reshape(-1, 12, 1)
        curvature = sums[:, 5 + _TRIANGLE].transpose(0, 1, 3, 2, 4).reshape(-1, 12, 12)
        curvature = basis @ curvature @ basis.transpose(0, 2, 1)
        size = curvature.shape[1]
        damping = _DAMPING * np.abs(np.trace(curvature, axis1=1, axis2=2)) / size + 1e-12
        return gradient[..., 0], curvature + damping[:, None, None] * np.eye(size)


def _scattered(source: Pyramid, count: int) -> np.ndarray:
    """Points spread evenly over the object, off its grid, in the order of its voxels. They are the same every time."""
    chosen = source.foreground[((np.arange(count) + 0.5) * len(source.foreground) / count).astype(int)]
    jitter = np.random.default_rng(0).uniform(-0.5, 0.5, chosen.shape) * (np.array(source.survey.values.shape) > 1)
    return source.survey.points(chosen + jitter)
