"""The hot loop of the test: reorder time, recolour, filter in space, and sum over time. Each device provides it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from napari_medgpu.compute import Array, Backend
from napari_medgpu.fmri.subject.spatial_filters import Basis, Box, Gaussian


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


class Summer(Protocol):
    batch: int
    """How many permutations to take in a call."""
    calls: int
    """How many calls may run at once."""

    def __call__(self, orders: np.ndarray) -> Sums:
        """`orders` is (permutations, frames): the frame to take at each time. A later call may reuse the arrays."""


@dataclass(frozen=True)
class Room:
    """What the caller needs of the memory budget, in bytes, and the most permutations that it has."""

    held: int
    per_permutation: int
    permutations: int


def summer_for(
    backend: Backend, box: Box, filters: Gaussian | Basis, series: Series, room: Room, *, steps: bool
) -> Summer:
    if backend.is_gpu:
        from napari_medgpu.fmri.subject.sums_cuda import CudaSummer

        return CudaSummer(backend, box, filters, series, room, steps)
    from napari_medgpu.fmri.subject.sums_cpu import CpuSummer

    return CpuSummer(backend, box, filters, series, room, steps)


def count_squares(filters: Gaussian | Basis, steps: bool) -> int:
    return filters.count * (filters.count + 1) // 2 + steps
