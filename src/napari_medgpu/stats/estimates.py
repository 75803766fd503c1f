"""Ordinary least squares in each voxel: the coefficients, and the parts that a t statistic is made of."""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import spans

_VALUES_AT_ONCE = 1 << 21


@dataclass(frozen=True, eq=False)
class Estimates:
    coefficients: np.ndarray
    """(columns, voxels). Where columns are redundant, the solution of least norm."""
    residual_variance: np.ndarray
    inverse: np.ndarray
    """The design's pseudo-inverse."""

    def effect(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray(weights @ self.coefficients)

    def effect_variance(self, weights: np.ndarray) -> np.ndarray:
        return np.asarray(np.square(weights @ self.inverse).sum() * self.residual_variance)


def least_squares(matrix: np.ndarray, df: int, values: np.ndarray) -> Estimates:
    """Fit (maps, voxels) values in float64, with the rank that the test's own degrees of freedom imply."""
    left, singular, right = np.linalg.svd(matrix, full_matrices=False)
    rank = len(matrix) - df
    inverse = right[:rank].T / singular[:rank] @ left[:, :rank].T
    coefficients = np.empty((len(inverse), values.shape[1]))
    variance = np.empty(values.shape[1])
    for part in spans(values.shape[1], max(1, _VALUES_AT_ONCE // len(matrix))):
        coefficients[:, part] = inverse @ values[:, part]
        variance[part] = np.square(values[:, part] - matrix @ coefficients[:, part]).sum(axis=0) / df
    return Estimates(coefficients, variance, inverse)
