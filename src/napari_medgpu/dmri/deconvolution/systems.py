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
from napari_medgpu.core import harmonics
from napari_medgpu.dmri.deconvolution.layout import LANES

CONSTRAINED_AXES = 300

_WARPS = 4  # in a block, as in systems.cu


class Systems:
    """Arrays are (rows, voxels), on the device. `scale` multiplies C."""

    def __init__(self, backend: Backend, base: np.ndarray, order: int, dtype: DTypeLike, scale: float = 1) -> None:
        self._backend = backend
        to_moments, products = _products(order, len(base) - harmonics.coefficient_count(order))
        elements, which = np.nonzero(products)
        self._to_moments = backend.upload(to_moments * scale**2, dtype)
        self._tables = (
            backend.upload(base[np.tril_indices(len(base))], dtype),
            backend.upload(np.searchsorted(elements, np.arange(len(products) + 1)), np.int32),
            backend.upload(which, np.int32),
            backend.upload(products[elements, which], dtype),
        )
        if backend.is_gpu:
            source = read_source(Path(__file__).with_name("systems.cu"))
            is_double = np.dtype(dtype) == np.float64
            sizes = {"UNKNOWNS": len(base), "MOMENTS": len(to_moments), "AXES": CONSTRAINED_AXES}
            self._kernels = backend.load(source, DOUBLE=is_double, **sizes)

    def room_for_factors(self, voxels: int) -> Array:
        base = self._tables[0]
        return self._backend.empty(blocks(voxels, LANES) * LANES * len(base), base.dtype)

    def solve(self, weights: Array, sides: Array, factors: Array | None = None) -> Array:
        """The solutions. The matrices' `factors` are kept if there is room for them."""
        moments = weights.T @ self._to_moments.T if self._backend.is_gpu else self._to_moments @ weights
        return self._solve(self._backend.xp.ascontiguousarray(moments), factors, sides)

    def solve_again(self, factors: Array, sides: Array) -> Array:
        """The solutions of the same matrices for other sides."""
        return self._solve(None, factors, sides)

    def penalised(self, first: Array, amplitudes: Array, sides: Array, rounds: int) -> Array:
        """Solve with a weight of 1 on the negative axes, until those stay the same in a voxel.

        `first` has the amplitudes to start from, as (voxels, axes). `amplitudes` takes a solution to the next ones.
        """
        if self._backend.is_gpu:
            upload = self._backend.upload
            x = sides.copy(order="C")
            voxels = x.shape[1]
            arguments = upload(first), upload(amplitudes.T), upload(self._to_moments.T), *self._tables, rounds, x
            self._kernels.launch("penalise", blocks(voxels, _WARPS), 32 * _WARPS, *arguments, voxels)
            return x
        solutions = np.empty_like(sides)
        is_negative = np.ascontiguousarray(first.T < 0)
        open_voxels = np.arange(sides.shape[1])
        for _ in range(rounds):
            found = self.solve(is_negative.astype(np.float32), sides)
            solutions[:, open_voxels] = found
            is_negative_now = amplitudes @ found < 0
            changed = np.flatnonzero((is_negative_now != is_negative).any(axis=0))
            if not len(changed):
                break
            open_voxels = open_voxels[changed]
            sides = sides.take(changed, axis=1)
            is_negative = is_negative_now.take(changed, axis=1)
        return solutions

    def _solve(self, moments: Array | None, factors: Array | None, sides: Array) -> Array:
        x = sides.copy(order="C")
        voxels = x.shape[1]
        if self._backend.is_gpu:
            self._kernels.launch(
                "solve", blocks(voxels, _WARPS), 32 * _WARPS, moments, *self._tables, factors, x, voxels
            )
        else:
            from napari_medgpu.dmri.deconvolution.systems_cpu import solve

            room = np.zeros((len(self._tables[0]) + len(x) + len(self._to_moments)) * LANES, x.dtype)
            kept = room[:0] if factors is None else factors
            solve(x[:0] if moments is None else moments, *self._tables, kept, x, room)
        return x


@cache
def _products(order: int, isotropic: int) -> tuple[np.ndarray, np.ndarray]:
    """(moments, constraints), which takes weights to moments, and (packed, moments), for the matrix."""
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
    to_moments[:moments, :CONSTRAINED_AXES] = harmonics.basis(harmonics.axes(CONSTRAINED_AXES), 2 * order).T
    for tissue in range(isotropic):
        products[(count + tissue) * (count + tissue + 3) // 2, moments + tissue] = 1
        to_moments[moments + tissue, CONSTRAINED_AXES + tissue] = 1
    return to_moments, products
