"""One level of the fit to a reversed pair, by Gauss-Newton (Ruthotto et al. 2012, doi 10.1088/0031-9155/57/18/5715).

The shifts d lie on the faces between a column's voxels. An image is corrected as I(y + d) (1 + d'). The cost is the
squared difference of the corrected images, the squared gradient of d, and a penalty on slopes that come near a fold.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, Backend, Progress
from napari_medgpu.filters.affine import sample, spline_matrix
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.register.distortion.columns import Columns, SevenPoint
from napari_medgpu.register.distortion.grid import ColumnGrid
from napari_medgpu.register.distortion.solver import Border, conjugate_gradients
from napari_medgpu.register.rigid.motion import FEWEST_SLICES
from napari_medgpu.register.rigid.poses import small_movements

_FREE_SLOPE = 0.8  # an image folds at 1
_FOLD_PENALTY = 10.0
_DAMPING = 1e-5
_MOVEMENT_DAMPING = 1e-2  # of the mean curvature
_STEP_LENGTHS = (1.0, 0.5, 0.25, 0.1)
_LEAST_GAIN = 2e-3  # of the cost


class Pair(NamedTuple):
    """Two (1, length, rows, width) images on the device, each on a grid with its phase-encoding axis first."""

    forward: Array
    forward_grid: ColumnGrid
    reverse: Array
    reverse_grid: ColumnGrid
    ratio: float
    """The reverse image's displacement for each mm of the forward one's: -1 for equal readouts."""


class _State(NamedTuple):
    faces: Array
    movement: np.ndarray
    moved: Array
    """The reverse image on the forward one's grid."""
    cost: float
    residual: Array
    by_shift: Array
    """The residual's derivative by the mean of a voxel's two faces."""
    by_slope: Array
    """And by their difference."""
    excess: Array
    """How far the slope is beyond what is free."""


class Level:
    """The cost on one grid, and its minimisation."""

    def __init__(
        self, backend: Backend, pair: Pair, movement: np.ndarray, smoothness: float, *, fits_movement: bool
    ) -> None:
        grid = pair.forward_grid
        self._backend = backend
        self._columns = Columns(backend)
        self._pair = pair
        self._movement = movement
        self._fits_movement = fits_movement and min(*grid.shape, *pair.reverse_grid.shape) >= FEWEST_SLICES
        self._stiffness = (smoothness * (grid.spacing_mm[0] / grid.spacing_mm) ** 2).tolist()
        self._splines = reverse_splines(backend, pair)
        self._seen = in_view(backend, pair, movement)
        self._moved = self._move(movement)
        # The images may have been scaled differently, but distortion keeps the sum.
        sums = [float((image[0] * self._seen).sum()) for image in (pair.forward, self._moved)]
        if min(sums) > 0:
            self._splines *= sums[0] / sums[1]
            self._moved *= sums[0] / sums[1]
        self._centre_mm = _centre_mm(backend, pair.forward[0], grid)
        self._freedom = _freedom(grid)

    def fit(self, faces: Array, most_steps: int, progress: Progress) -> tuple[Array, np.ndarray]:
        """The shifts and the movement at the minimum that is nearest to `faces`."""
        state = self._evaluate(faces, self._movement, self._moved)
        for _ in range(most_steps):
            before = state.cost
            state = self._improved(state)
            progress.advance(0)
            if state.cost >= before * (1 - _LEAST_GAIN):
                break
        return state.faces, state.movement

    def _improved(self, state: _State) -> _State:
        matrix, gradient = self._normal_equations(state)
        border = self._movement_equations(state) if self._fits_movement else None
        step, movement_step = conjugate_gradients(self._backend, self._columns, matrix, gradient, border)
        for length in _STEP_LENGTHS:
            movement = state.movement
            moved = state.moved
            if border is not None:
                movement = movement @ self._small_movement(-length * movement_step)
                moved = self._move(movement)
            trial = self._evaluate(state.faces - length * step, movement, moved)
            if trial.cost < state.cost:
                return trial
        return state

    def _evaluate(self, faces: Array, movement: np.ndarray, moved: Array) -> _State:
        xp = self._backend.xp
        ratio = self._pair.ratio
        shifts = (faces[1:] + faces[:-1]) / 2
        slope = faces[1:] - faces[:-1]
        forward, forward_slope = self._sampled(self._pair.forward, shifts)
        reverse, reverse_slope = self._sampled(moved, ratio * shifts)
        forward_stretch = 1 + slope
        reverse_stretch = 1 + ratio * slope
        residual = self._seen * (forward * forward_stretch - reverse * reverse_stretch)
        by_shift = self._seen * (forward_slope * forward_stretch - ratio * reverse_slope * reverse_stretch)
        by_slope = self._seen * (forward - ratio * reverse)
        excess = slope - slope.clip(-_FREE_SLOPE, -_FREE_SLOPE / ratio)
        cost = _squares(residual) + _FOLD_PENALTY * _squares(excess)
        for axis, stiffness in enumerate(self._stiffness):
            if faces.shape[axis] > 1:
                cost = cost + stiffness * _squares(xp.diff(faces, axis=axis))
        return _State(faces, movement, moved, float(cost), residual, by_shift, by_slope, excess)

    def _sampled(self, image: Array, shifts: Array) -> tuple[Array, Array]:
        """The image is its own spline's coefficients. That smooths it evenly, so noise favours no shift."""
        slopes = self._backend.empty(image.shape)
        return self._columns.sample(image, shifts, slopes)[0], slopes[0]

    def _normal_equations(self, state: _State) -> tuple[SevenPoint, Array]:
        """Half the cost's curvature by the shifts, and half its gradient."""
        xp = self._backend.xp
        along, between_rows, within_rows = self._stiffness
        diagonal = xp.zeros(state.faces.shape, np.float32)
        for axis, stiffness in enumerate(self._stiffness):
            lines = diagonal.swapaxes(0, axis)
            lines[1:] += stiffness
            lines[:-1] += stiffness
        upper = xp.full(state.residual.shape, -along, np.float32)
        gradient = self._columns.multiply(SevenPoint(diagonal, upper, -between_rows, -within_rows), state.faces)
        by_lower, by_upper = _by_faces(state)
        push = _FOLD_PENALTY * state.excess
        gradient[:-1] += by_lower * state.residual - push
        gradient[1:] += by_upper * state.residual + push
        barrier = _FOLD_PENALTY * (state.excess != 0).astype(np.float32)
        diagonal[:-1] += by_lower * by_lower + barrier
        diagonal[1:] += by_upper * by_upper + barrier
        diagonal *= 1 + _DAMPING
        upper += by_lower * by_upper - barrier
        return SevenPoint(diagonal, upper, -between_rows, -within_rows), gradient

    def _movement_equations(self, state: _State) -> Border:
        xp = self._backend.xp
        derivatives = self._by_movement(state)
        by_lower, by_upper = _by_faces(state)
        coupling = xp.zeros((len(derivatives), *state.faces.shape), np.float32)
        coupling[:, :-1] += derivatives * by_lower
        coupling[:, 1:] += derivatives * by_upper
        rows = derivatives.reshape(len(derivatives), -1)
        curvature = self._backend.download(rows @ rows.T).astype(float)
        curvature += np.eye(len(rows)) * (_MOVEMENT_DAMPING * curvature.trace() / len(rows) + 1e-6)
        return Border(coupling.reshape(len(rows), -1), curvature, rows @ state.residual.ravel())

    def _by_movement(self, state: _State) -> Array:
        """The residual's derivative by each free movement."""
        xp = self._backend.xp
        grid = self._pair.forward_grid
        shifts = self._pair.ratio * (state.faces[1:] + state.faces[:-1]) / 2
        stretch = 1 + self._pair.ratio * (state.faces[1:] - state.faces[:-1])
        gradients = self._columns.sample(xp.stack(xp.gradient(state.moved[0])), shifts) * (-stretch * self._seen)
        places = xp.ones((4, *grid.shape), np.float32)
        places[:3] = xp.indices(grid.shape, dtype=np.float32)
        places[0] += shifts
        products = (gradients[:, None] * places[None]).reshape(12, -1)
        return (self._velocities @ products).reshape(-1, *grid.shape)

    @cached_property
    def _velocities(self) -> Array:
        """For each free movement, the 3x4 matrix that takes a voxel's index to its displacement."""
        grid = self._pair.forward_grid
        amount = 1e-3
        matrices = [
            grid.reading(grid, self._small_movement(amount * unit))[0] for unit in np.eye(self._freedom.shape[1])
        ]
        return self._backend.upload((np.array(matrices) - np.eye(4))[:, :3].reshape(-1, 12) / amount, np.float32)

    def _small_movement(self, amounts: np.ndarray) -> np.ndarray:
        """The rigid movement about the head's centre."""
        movement = small_movements((self._freedom @ amounts)[None])[0]
        movement[:3, 3] += self._centre_mm - movement[:3, :3] @ self._centre_mm
        return movement

    def _move(self, movement: np.ndarray) -> Array:
        return moved_reverse(self._backend, self._pair, self._splines, movement)


def reverse_splines(backend: Backend, pair: Pair) -> Array:
    return along_axes(pair.reverse, [backend.upload(spline_matrix(length)) for length in pair.reverse_grid.shape])


def moved_reverse(backend: Backend, pair: Pair, splines: Array, movement: np.ndarray) -> Array:
    """The reverse image on the forward one's grid, from its `splines`."""
    matrix = pair.forward_grid.reading(pair.reverse_grid, movement)
    return sample(backend, splines, matrix, pair.forward_grid.shape, order=3, reach=np.inf)


def in_view(backend: Backend, pair: Pair, movement: np.ndarray) -> Array:
    """1 for the voxels of the forward image that the reverse one covers, and 0 for the others."""
    ones = backend.xp.ones((1, *pair.reverse_grid.shape), np.float32)
    matrix = pair.forward_grid.reading(pair.reverse_grid, movement)
    return sample(backend, ones, matrix, pair.forward_grid.shape, order=0)[0]


def _by_faces(state: _State) -> tuple[Array, Array]:
    """The residual's derivatives by a voxel's lower face and by its upper one."""
    half = state.by_shift / 2
    return half - state.by_slope, half + state.by_slope


def _squares(values: Array) -> Array:
    return (values * values).sum()


def _centre_mm(backend: Backend, image: Array, grid: ColumnGrid) -> np.ndarray:
    mass = abs(image)
    profiles = [backend.download(mass.sum(axis=others)) + 1e-12 for others in ((1, 2), (0, 2), (0, 1))]
    index = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
    return (grid.to_mm @ [*index, 1])[:3]


def _freedom(grid: ColumnGrid) -> np.ndarray:
    """As columns: two shifts and three turns, each moving the head's surface by about 1 mm.

    The shift along the phase-encoding axis is left out, since a constant field has the same effect.
    """
    freedom = np.zeros((6, 5))
    freedom[:3, :2] = np.linalg.qr(grid.to_mm[:3, :1], mode="complete")[0][:, 1:]
    freedom[3:, 2:] = np.eye(3) * 3 / (grid.spacing_mm * grid.shape).max()
    return freedom
