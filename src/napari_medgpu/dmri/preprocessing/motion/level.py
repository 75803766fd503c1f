"""The corrected volumes at one resolution, and the Gauss-Newton equations that bring each to its prediction."""

import math
from typing import NamedTuple

import numpy as np

from napari_medgpu.compute import Array, product, spans
from napari_medgpu.dmri.preprocessing.frames import Frames
from napari_medgpu.dmri.preprocessing.motion import warps as warping
from napari_medgpu.dmri.preprocessing.motion.prediction import Predictor
from napari_medgpu.dmri.preprocessing.motion.warps import Warps
from napari_medgpu.filters.affine import spline_matrix
from napari_medgpu.filters.gaussian import FWHM_PER_SIGMA
from napari_medgpu.filters.separable import along_axes
from napari_medgpu.register.distortion.grid import ColumnGrid, blurring

RIGID = slice(0, 6)
EDDY = slice(6, 15)
GAIN = slice(15, 19)
"""A gain that is linear in space. It keeps broad anisotropy from passing for the brightness that a stretch changes."""
N_UNKNOWNS = GAIN.stop

_REACH = 0.15  # voxels; further out, the value at the edge would hold a volume back
_VOXELS_PER_FWHM = 1.4
_NEAR_BRAIN = 0.08  # the share of brain around a voxel that counts, so that the brain's edge does
_SEEN_POWER = 12
_LEAST_VARIANCE = 1.0  # of the median voxel's
_VOXELS_PER_SAMPLE = 12  # residuals are smooth, so this many tell as much as one that stands alone
_BYTES_PER_ROW = 4 * 3 * N_UNKNOWNS
_BYTES_PER_VALUE = 32  # of a level, with its prediction, residuals and weights
_MOST_GPU_ROWS = 1 << 22
_MOST_CPU_ROWS = 1 << 16


class Equations(NamedTuple):
    """For each volume, in units of the residuals' variance."""

    curvatures: np.ndarray
    slopes: np.ndarray

    def steps(self, n_free: int) -> np.ndarray:
        """With only the first `n_free` unknowns and the gain free. The others stay 0."""
        free = np.r_[:n_free, GAIN]
        steps = np.zeros_like(self.slopes)
        steps[:, free] = np.linalg.solve(self.curvatures[:, free[:, None], free], self.slopes[:, free, None])[..., 0]
        return steps

    def explained(self, n_free: int) -> np.ndarray:
        """By how much those steps lower each volume's cost."""
        return np.asarray((self.steps(n_free) * self.slopes).sum(axis=1))


class Level:
    """Holds the scan, smoothed by `fwhm_mm`, on a grid just fine enough for that."""

    def __init__(self, frames: Frames, warps: Warps, brain: Array, fwhm_mm: float) -> None:
        backend = frames.backend
        self._frames = frames
        self._backend = backend
        self._warps = warps
        fine = ColumnGrid(warps.shape, warps.to_mm)
        self._grid = fine.coarser(fwhm_mm / _VOXELS_PER_FWHM)
        self._blurring = blurring(backend, fine, self._grid, fwhm_mm / FWHM_PER_SIGMA)
        size = len(warps.poses) * math.prod(self._grid.shape)
        backend.how_many_fit(_BYTES_PER_VALUE * size)
        is_near = backend.download(self._blurred(brain[None])[0] > _NEAR_BRAIN)
        self._places = backend.upload(np.flatnonzero(is_near))
        self._points = self._grid.to_mm[:3, :3] @ np.array(np.nonzero(is_near)) + self._grid.to_mm[:3, 3:]
        self._bases: dict[int, list[Array]] = {}
        self._differences = [backend.upload(_derivative_matrix(length)) for length in self._grid.shape]
        self._values = backend.empty((len(warps.poses), *self._grid.shape))
        self._seen = backend.empty(self._values.shape)

    def load(self, acquired: Array, where: Array, predictor: Predictor) -> None:
        """Resample the scan as the warps now stand. What a volume did not see is filled in from its band."""
        backend = self._backend
        xp = backend.xp

        def resample(part: slice) -> None:
            values = self._warps.corrected(backend.upload(acquired[part]), part, reach=_REACH, where=where)
            is_seen = values == values
            self._values[part] = self._blurred(xp.where(is_seen, values, np.float32(0)))
            self._seen[part] = self._blurred(is_seen.astype(np.float32))

        self._frames.by_volumes(resample, warping.BYTES_PER_VALUE)
        values = self._values.reshape(len(self._values), -1)
        seen = self._seen.reshape(values.shape)
        means = backend.upload(predictor.by_means(), np.float32)
        shares = backend.upload(predictor.by_means() * predictor.scales / predictor.scales[:, None], np.float32)

        def fill(voxels: slice) -> None:
            filling = means @ values[:, voxels]
            filling /= xp.maximum(shares @ seen[:, voxels], np.float32(0.05))
            filling *= 1 - seen[:, voxels]
            values[:, voxels] += filling

        backend.across(fill, values.shape[1], len(values))

    def products(self) -> np.ndarray:
        """The mean products of the volumes near the brain."""
        values = self._near(self._values)
        return self._backend.download((values @ values.T).astype(np.float64)) / values.shape[1]

    def equations(self, prediction: np.ndarray, predictor: Predictor) -> Equations:
        """The derivatives are the prediction's, whose noise is not that of the volume."""
        backend = self._backend
        xp = backend.xp
        count = len(prediction)
        matrix = backend.upload(prediction / predictor.scales[:, None], np.float32)
        predicted = product(matrix, self._values.reshape(count, -1)).reshape(self._values.shape)
        residuals, weights = self._compared(predicted, predictor)
        points, terms, slopes = self._basis()
        to_gradients = backend.upload(np.linalg.inv(self._grid.to_mm[:3, :3]).T, np.float32)
        direction = backend.upload(self._warps.direction, np.float32)
        sums = backend.empty((count, N_UNKNOWNS + 1, N_UNKNOWNS + 1))

        def add(part: slice) -> None:
            rows = backend.empty((part.stop - part.start, N_UNKNOWNS + 1, points.shape[1]))
            gradients = rows[:, :3] = to_gradients @ self._gradients(predicted[part])
            values = rows[:, GAIN.start] = self._near(predicted[part])
            for axis, (first, second) in enumerate([(1, 2), (2, 0), (0, 1)]):
                rows[:, 3 + axis] = points[first] * gradients[:, second] - points[second] * gradients[:, first]
            rows[:, EDDY] = (direction[None] @ gradients) * terms + values[:, None] * slopes
            rows[:, GAIN.start + 1 : GAIN.stop] = values[:, None] * terms[:3]
            rows[:, -1] = residuals[part]
            rows *= xp.sqrt(weights[part, None])
            sums[part] = rows @ rows.transpose(0, 2, 1)

        voxels = max(points.shape[1], 1)
        most = _MOST_GPU_ROWS if backend.is_gpu else _MOST_CPU_ROWS
        batch = max(1, min(most, backend.budget // 8 // backend.workers // _BYTES_PER_ROW) // voxels)
        backend.each(add, spans(count, batch), lambda _: self._frames.progress.advance(0))
        totals = backend.download(sums).astype(np.float64)
        totals /= np.maximum(
            totals[:, -1:, -1:] * _VOXELS_PER_SAMPLE / voxels,
            1e-12 * totals[:, GAIN.start, GAIN.start, None, None] + 1e-30,
        )
        # The ridge keeps still what a volume does not show, such as a turn of a sphere.
        ridge = np.r_[[1e-2] * 3, [1e-2 * self._warps.unit_mm**2] * 3, [1e-2] * 9, [1] * 4]
        return Equations(totals[:, :-1, :-1] + np.diag(ridge), totals[:, :-1, -1])

    def _basis(self) -> list[Array]:
        """The points near the brain, and the eddy field's terms and their slopes there."""
        warps = self._warps
        if warps.axis not in self._bases:
            points = self._points.astype(np.float32)
            parts = points, warps.terms(points), warps.slopes(points)
            self._bases[warps.axis] = [self._backend.upload(part, np.float32) for part in parts]
        return self._bases[warps.axis]

    def _compared(self, predicted: Array, predictor: Predictor) -> tuple[Array, Array]:
        """The residuals near the brain, and their weights.

        Those are low where a volume saw little, and where predictions fail, as they do in the most anisotropic tissue.
        """
        backend = self._backend
        xp = backend.xp
        scales = backend.upload(-predictor.scales[:, None], np.float32)
        residuals = backend.empty((len(predicted), len(self._places)))
        weights = backend.empty(residuals.shape)

        def compare(part: slice) -> None:
            residuals[part] = self._near(self._values[part]) / scales[part] + self._near(predicted[part])
            weights[part] = xp.clip(self._near(self._seen[part]), 0.01, 1) ** _SEEN_POWER

        backend.across(compare, *residuals.shape)
        for band in predictor.bands[1:]:
            rows = backend.upload(band)
            own = weights[rows]
            variance = (own * residuals[rows] ** 2).sum(axis=0) / (own.sum(axis=0) + 1e-6)
            typical = np.median(backend.download(variance)) + np.float32(1e-12)
            weights[rows] = own * (typical / (variance + _LEAST_VARIANCE * typical))
        return residuals, weights

    def _gradients(self, volumes: Array) -> Array:
        """(n, 3, voxels near the brain), along z, y and x."""
        along_z, along_y, along_x = self._differences
        by_z = along_z @ volumes.reshape(*volumes.shape[:2], -1)
        by_x = (volumes.reshape(-1, len(along_x)) @ along_x.T).reshape(volumes.shape)
        return self._backend.xp.stack([self._near(own) for own in (by_z, along_y @ volumes, by_x)], 1)

    def _near(self, volumes: Array) -> Array:
        return volumes.reshape(len(volumes), -1).take(self._places, axis=1)

    def _blurred(self, volumes: Array) -> Array:
        return along_axes(volumes, self._blurring)


def _derivative_matrix(length: int) -> np.ndarray:
    """The slope of the cubic spline through some values, at each."""
    difference = (np.eye(length, k=1) - np.eye(length, k=-1)) / 2
    difference[0, 0] = -0.5
    difference[-1, -1] = 0.5
    return np.asarray(difference @ spline_matrix(length), np.float32)
