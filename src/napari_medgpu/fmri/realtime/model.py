"""Least squares for every voxel, updated one volume at a time (Gentleman 1973, doi 10.1093/imamat/12.3.329).

The design so far is kept as the triangle R of X = QR, and the data as Q'y and the residual sum of squares. Plane
rotations fold each new row into them. No sums of squares are subtracted, so rounding does not build up, and the order
of the volumes does not matter. Fitting R to Q'y is the same problem as fitting X to y, however many volumes there are.
"""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks, read_source
from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Contrast, Design
from napari_medgpu.stats.glm import Model, model_for

_THREADS = 256
_POWERS = np.arange(1, 4)
_VOLUMES_PER_UNIT = 100  # of the cubic drift's time


class RunningModel:
    """With `cubic`, powers of the time since its first volume join the design. At any length they span all cubics."""

    def __init__(self, backend: Backend, design: Design, cubic: bool, voxels: int) -> None:
        self._backend = backend
        self._design = design
        self._powers = _POWERS[: 3 * cubic]
        self.columns = (*design.columns, *(f"drift_{power}" for power in self._powers))
        count = len(self.columns)
        self._triangle = np.zeros((count, count))
        self._products = backend.xp.zeros((count, voxels), np.float64)
        self._rss = backend.xp.zeros(voxels, np.float64)
        self._first_values = backend.xp.zeros(voxels, np.float32)
        self._varying = backend.xp.zeros(voxels, bool)
        self._origin = self.count = 0
        if backend.is_gpu:
            self._kernels = backend.load(read_source(Path(__file__).with_name("model.cu")))

    @staticmethod
    def bytes_per_voxel(design: Design) -> int:
        return 8 * (2 * (len(design.columns) + len(_POWERS)) + 6)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        drift = ((indices[:, None] - self._origin) / _VOLUMES_PER_UNIT) ** self._powers
        return np.hstack([self._design.matrix[indices], drift])

    def add(self, index: int, smoothed: Array, raw: Array) -> None:
        """If the memory runs out, the model stays as it was."""
        if not self.count:
            self._origin = index
            self._first_values[...] = raw
        triangle = self._triangle.copy()
        rotations = self._backend.upload(_fold(triangle, self.rows(np.array([index]))[0]))
        arrays = smoothed, raw, self._first_values, rotations, self._products, self._rss, self._varying
        if self._backend.is_gpu:
            voxels = len(smoothed)
            self._kernels.launch("fold_in", blocks(voxels, _THREADS), _THREADS, *arrays, len(rotations), voxels)
        else:
            from napari_medgpu.fmri.realtime.model_cpu import fold_in

            fold_in(*arrays)
        self._triangle = triangle
        self.count = self.count + 1

    def varying(self) -> Array:
        """The voxels whose raw values have changed. The others hold only what aligning and smoothing spread there."""
        return self._varying

    def split(self, contrast: Contrast) -> Model | None:
        """The contrast's model for Q'y, or None while the volumes so far cannot estimate it."""
        if not self.count:
            return None
        padded = replace(contrast, weights=np.pad(contrast.weights, [(0, 0), (0, len(self._powers))]))
        try:  # the row of zeros stands for the residuals
            model = model_for(Design(np.pad(self._triangle, [(0, 1), (0, 0)]), self.columns, ()), padded)
        except MedGPUError:
            return None
        df = self.count - model.rank - model.nuisance.shape[1]
        tested = model.tested[:-1]
        nuisance = model.nuisance[:-1]
        estimator = model.estimator[:, :-1]
        return replace(model, tested=tested, nuisance=nuisance, estimator=estimator, df=df) if df > 0 else None

    def estimates(self, model: Model, contrast: Contrast) -> tuple[Array, Array]:
        """t or F, and the effect of the contrast's first row."""
        xp = self._backend.xp
        fitted = np.hstack([model.tested, model.nuisance])
        # While columns are redundant, some of Q'y lies outside the design, and belongs to the residuals.
        outside = np.linalg.svd(fitted)[0][:, fitted.shape[1] :]
        found = self._backend.upload(np.vstack([model.estimator[:1], model.tested.T, outside.T])) @ self._products
        tested = found[1 : 1 + model.rank]
        rss = self._rss
        for row in found[1 + model.rank :]:
            rss = rss + row * row
        total = xp.maximum(rss + (tested * tested).sum(axis=0), 1e-300)
        statistic = model.statistic(tested / xp.sqrt(total), rss / total)
        return statistic.astype(np.float32), found[0].astype(np.float32)


def _fold(triangle: np.ndarray, row: np.ndarray) -> np.ndarray:
    """Turn the row into the triangle, and return each rotation's cosine and sine."""
    rotations = np.tile([1.0, 0.0], (len(row), 1))
    for column, own in enumerate(triangle):
        if row[column]:
            length = math.hypot(own[column], row[column])
            rotations[column] = cosine, sine = own[column] / length, row[column] / length
            own[:], row = cosine * own + sine * row, cosine * row - sine * own
            row[column] = 0
    return rotations
