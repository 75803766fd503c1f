"""What the test's hot loop takes and gives, on either device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array
from napari_medgpu.fmri.subject.spatial_filters import Basis, Gaussian


@dataclass(frozen=True, eq=False)
class Series:
    """Time series, and what to multiply them with."""

    values: Array
    """(frames, voxels), float32, on the device."""
    runs: Sequence[slice]
    colours: Sequence[Array]
    """For each run, the (lags, voxels) coefficients of the AR model that is applied after reordering."""
    regressors: np.ndarray
    """(frames, columns)"""


@dataclass(frozen=True, eq=False)
class Sums:
    """All that a statistic needs of the filtered series. The last two axes are the permutations and the voxels."""

    squares: Array
    """For a Gaussian: the sum of squares and, if wanted, that of the steps from frame to frame within runs.
    For a basis: the sums of the products of each two filters' outputs, as a lower triangle by rows."""
    products: Array
    """(columns, filters, ...): with each regressor."""


@dataclass(frozen=True)
class MemoryNeeds:
    """What the caller needs of the memory budget, in bytes, and the most permutations that it has."""

    held: int
    per_permutation: int
    permutations: int


def count_squares(filters: Gaussian | Basis, steps: bool) -> int:
    return filters.count * (filters.count + 1) // 2 + steps
