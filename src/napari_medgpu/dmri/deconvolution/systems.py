"""Solving (Q + C' diag(w) C) x = b in every voxel, where only the weights w and the side b are the voxel's own.

Each step of either kind of deconvolution is such a system. C gives the FOD's amplitude along each constrained axis, and
then each isotropic tissue. A product of two harmonics is a sum of a few of up to twice the order, so the matrix is a
sparse sum of the weights' own harmonic moments. One matrix product gives those, and a kernel does the rest.
"""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from napari_medgpu.compute import Array, Backend, blocks, read_source
from napari_medgpu.compute.rows import blocks_of
from napari_medgpu.core import harmonics

CONSTRAINED_AXES = 300

_WARPS = 4  # in a block, as in systems.cu


class Systems:
    """Arrays are (rows, voxels), on the device. `scale` multiplies C. Only a GPU takes single steps."""

    def __init__(self, backend: Backend, base: np.ndarray, order: int, dtype: DTypeLike, scale: float = 1) -> None:
        self._backend = backend
        to_moments, starts, which, shares = _products(order, len(base) - harmonics.coefficient_count(order))
        self._to_moments = backend.upload(to_moments * scale**2, dtype)
        self._tables = (
            backend.upload(base[np.tril_indices(len(base))], dtype),
            backend.upload(starts, np.int32),
            backend.upload(which, np.int32),
            backend.upload(shares, dtype),
        )
        if backend.is_gpu:
            source = read_source(Path(__file__).with_name("systems.cu"))
            is_double = np.dtype(dtype) == np.float64
            sizes = {"UNKNOWNS": len(base), "MOMENTS": len(to_moments), "AXES": CONSTRAINED_AXES}
            self._kernels = backend.load(source, DOUBLE=is_double, **sizes)

    def for_lanes(self) -> tuple[np.ndarray, ...]:
        """The system as `systems_cpu` takes it, with room for one thread."""
        base = self._tables[0]
        return *blocks_of(base.dtype, len(base), len(self._to_moments)), self._to_moments, *self._tables

    def room_for_factors(self, voxels: int) -> Array:
        base = self._tables[0]
        return self._backend.empty(voxels * len(base), base.dtype)

    def solve(self, weights: Array, sides: Array, factors: Array) -> Array:
        """The solutions. The matrices' `factors` are kept."""
        return self._solve(self._backend.xp.ascontiguousarray(weights.T @ self._to_moments.T), factors, sides)

    def solve_again(self, factors: Array, sides: Array) -> Array:
        """The solutions of the same matrices for other sides."""
        return self._solve(None, factors, sides)

    def penalised(self, first: Array, amplitudes: Array, sides: Array, rounds: int) -> Array:
        """Solve with a weight of 1 on the negative axes, until those stay the same in a voxel.

        `first` has the amplitudes to start from, as (voxels, axes). `amplitudes` takes a solution to the next ones.
        """
        x = sides.copy(order="C")
        unknowns, voxels = x.shape
        upload = self._backend.upload
        if self._backend.is_gpu:
            arguments = upload(first), upload(amplitudes.T), upload(self._to_moments.T), *self._tables, rounds, x
            self._kernels.launch("penalise", blocks(voxels, _WARPS), 32 * _WARPS, *arguments, voxels)
            return x
        from napari_medgpu.dmri.deconvolution.penalised_cpu import penalise

        room = blocks_of(x.dtype, unknowns, unknowns, len(amplitudes), len(amplitudes), 1)
        penalise(self.for_lanes(), upload(first), amplitudes, rounds, x, np.zeros((2, room[0].shape[1]), int), room)
        return x

    def _solve(self, moments: Array | None, factors: Array, sides: Array) -> Array:
        x = sides.copy(order="C")
        voxels = x.shape[1]
        self._kernels.launch("solve", blocks(voxels, _WARPS), 32 * _WARPS, moments, *self._tables, factors, x, voxels)
        return x


@cache
def _products(order: int, isotropic: int) -> tuple[np.ndarray, ...]:
    """(moments, constraints), which takes weights to moments; and the matrix's terms, as `assemble` takes them."""
    heights, weights = np.polynomial.legendre.leggauss(2 * order + 2)  # exact for three harmonics; half of it serves
    angles = 2 * np.pi * np.arange(4 * order + 1) / (4 * order + 1)
    z, angle = (grid.ravel() for grid in np.meshgrid(heights[order + 1 :], angles, indexing="ij"))
    areas = np.repeat(weights[order + 1 :], len(angles)) * 4 * np.pi / len(angles)
    values = harmonics.basis(
        np.column_stack([np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z]), 2 * order
    )
    count = harmonics.coefficient_count(order)
    moments = values.shape[1]
    rows, columns = np.tril_indices(count)
    products = np.zeros(((count + isotropic) * (count + isotropic + 1) // 2, moments + isotropic))
    products[: len(rows), :moments] = (values[:, rows] * values[:, columns]).T @ (values * areas[:, None])
    products[np.abs(products) < 1e-12] = 0
    to_moments = np.zeros((moments + isotropic, CONSTRAINED_AXES + isotropic))
    to_moments[:moments, :CONSTRAINED_AXES] = harmonics.basis_on_axes(CONSTRAINED_AXES, 2 * order).T
    for tissue in range(isotropic):
        products[(count + tissue) * (count + tissue + 3) // 2, moments + tissue] = 1
        to_moments[moments + tissue, CONSTRAINED_AXES + tissue] = 1
    elements, which = np.nonzero(products)
    return to_moments, np.searchsorted(elements, np.arange(len(products) + 1)), which, products[elements, which]
