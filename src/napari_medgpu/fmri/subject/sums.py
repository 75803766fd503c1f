"""The hot loop of the test: reorder time, recolour, filter in space, and sum over time. Each device provides it."""

from typing import Protocol

import numpy as np

from napari_medgpu.compute import Backend
from napari_medgpu.fmri.subject.series import MemoryNeeds, Series, Sums
from napari_medgpu.fmri.subject.spatial_filters import Basis, Box, Gaussian


class Summer(Protocol):
    batch: int
    """How many permutations to take in a call."""
    calls: int
    """How many calls may run at once."""

    def __call__(self, orders: np.ndarray) -> Sums:
        """`orders` is (permutations, frames): the frame to take at each time. A later call may reuse the arrays."""


def summer_for(
    backend: Backend, box: Box, filters: Gaussian | Basis, series: Series, needs: MemoryNeeds, *, steps: bool
) -> Summer:
    smooths = isinstance(filters, Basis) or any(filters.reach)
    if backend.is_gpu:
        from napari_medgpu.fmri.subject.sums_cuda import CudaSummer, UnsmoothedCudaSummer

        if smooths:
            return CudaSummer(backend, box, filters, series, needs, steps)
        return UnsmoothedCudaSummer(backend, series, needs, steps)
    from napari_medgpu.fmri.subject.sums_cpu import CpuSummer, UnsmoothedCpuSummer

    if smooths:
        return CpuSummer(backend, box, filters, series, needs, steps)
    return UnsmoothedCpuSummer(backend, series, needs, steps)
