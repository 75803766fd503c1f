"""From the sums over time to a map of the statistic, for the observed data and for every permutation alike.

The observed data come as their residuals, with the `fitted` coefficients beside them, which spares float32 from
subtracting a strong fit.
"""

from typing import Protocol

import numpy as np

from napari_medgpu.compute import Array, Backend, blocks
from napari_medgpu.fmri.subject.noise import sum_of_products
from napari_medgpu.fmri.subject.series import Sums
from napari_medgpu.fmri.subject.space import LONGEST_LAG, Space
from napari_medgpu.stats.glm import Model

_LEAST_RSS = 1e-12  # of the explained sum of squares: a perfect fit's statistic is huge, but finite
_TINY = 1e-30
_RHO = np.linspace(-0.7, 0.9, 33)
_LEAST_PIVOT = 1e-5
_RIDGE = 1e-7
_THREADS = 128


class Statistic(Protocol):
    maps_needed: int
    """Working memory, in maps for each permutation."""

    def __call__(self, sums: Sums, fitted: Array | None = None) -> Array:
        """(permutations, voxels). `fitted` is (columns, filters, 1, voxels)."""


class LeastSquares:
    """t or F by ordinary least squares."""

    def __init__(self, backend: Backend, space: Space, model: Model) -> None:
        self._xp = backend.xp
        self._model = model
        self._columns = space.basis.shape[1]
        self._contrast = backend.upload(model.tested.T @ space.basis, np.float32)
        self._estimator = backend.upload(model.estimator @ space.basis, np.float32)
        self.maps_needed = self._columns + 2 * model.rank + 5

    def __call__(self, sums: Sums, fitted: Array | None = None) -> Array:
        coefficients, rss, variances = self._fit(sums)
        tested = self._contrast @ (coefficients if fitted is None else coefficients + _flat(fitted))
        if variances is not None:
            tested = self._standardised(tested, variances)
        xp = self._xp
        model = self._model
        explained = sum_of_products(tested, tested)
        rss = xp.maximum(rss, _LEAST_RSS * explained + _TINY)
        values = explained / rss * (model.df / model.rank) if model.is_f else tested[0] * xp.sqrt(model.df / rss)
        return values.reshape(sums.squares.shape[1:])

    def effect(self, sums: Sums, fitted: Array) -> Array:
        return (self._estimator @ (self._fit(sums)[0] + _flat(fitted)))[0]

    def _fit(self, sums: Sums) -> tuple[Array, Array, Array | None]:
        """The coefficients, the residual sum of squares, and the coefficients' variances unless those are all 1."""
        products = _flat(sums.products)
        return products, sums.squares[0].ravel() - sum_of_products(products, products), None

    def _standardised(self, tested: Array, variances: Array) -> Array:
        """The tested estimates made independent and of variance 1, by elimination in each voxel."""
        rank = len(tested)
        pairs = (self._contrast[:, None] * self._contrast).reshape(rank * rank, -1)
        covariance = (pairs @ variances).reshape(rank, rank, -1)
        for i in range(rank):
            if i + 1 < rank:
                share = covariance[i + 1 :, i] / covariance[i, i]
                tested[i + 1 :] -= share * tested[i]
                covariance[i + 1 :, i + 1 :] -= share[:, None] * covariance[i, i + 1 :]
            tested[i] /= self._xp.sqrt(covariance[i, i])
        return tested


class Prewhitened(LeastSquares):
    """t or F by generalised least squares, with an AR(1) coefficient from each voxel's own residuals.

    The coefficient is estimated anew in each permutation, so its error is part of the null distribution.
    """

    def __init__(self, backend: Backend, space: Space, model: Model) -> None:
        super().__init__(backend, space, model)
        self._roughness = backend.upload(space.roughness[:, None], np.float32)
        # rho as a function of the residuals' Durbin-Watson ratio, free of the bias that the design causes.
        correlations = _RHO ** np.arange(LONGEST_LAG + 1)[:, None]
        squares = sum(space.expected_lagged(run, 0) for run in space.runs) @ correlations
        ratios = space.expected_steps() @ correlations / squares
        self._limits = (ratios.min(), ratios.max())
        self._polynomial = np.polyfit(ratios, _RHO, 3).tolist()
        self.maps_needed = 5 * self._columns + 2 * model.rank**2 + 10

    @staticmethod
    def regressors(space: Space) -> np.ndarray:
        """The basis, and then the part of D'D times it that lies outside the design."""
        return np.hstack([space.basis, space.second_differences - space.basis * space.roughness])

    def _fit(self, sums: Sums) -> tuple[Array, Array, Array]:
        xp = self._xp
        both = _flat(sums.products)
        products = both[: self._columns]
        outside = both[self._columns :]
        rss = sums.squares[0].ravel() - sum_of_products(products, products)
        steps = sums.squares[1].ravel() - sum_of_products(products, self._roughness * products + 2 * outside)
        ratio = xp.clip(steps / xp.maximum(rss, _TINY), *map(float, self._limits))
        a, b, c, d = self._polynomial
        rho = xp.clip(((a * ratio + b) * ratio + c) * ratio + d, float(_RHO[0]), float(_RHO[-1]))
        level = (1 - rho) * (1 - rho)
        variances = 1 / (level + rho * self._roughness)
        change = rho * outside * variances
        return products + change, level * rss + rho * (steps - sum_of_products(change, outside)), variances


class RestrictedCorrelation:
    """The largest partial correlation of the contrast with a mixture of the filters that has no negative weight."""

    def __init__(self, backend: Backend, space: Space, model: Model, filters: int, two_sided: bool) -> None:
        self._backend = backend
        self._two_sided = two_sided or model.is_f
        self._unsigned = model.is_f
        self._shape = {"FILTERS": filters, "RANK": model.rank}
        self._contrast = backend.upload(model.tested.T @ space.basis, np.float32)
        self.maps_needed = 2 if backend.is_gpu else filters * (filters + 2 * model.rank) + 2

    def __call__(self, sums: Sums, fitted: Array | None = None) -> Array:
        backend = self._backend
        columns, filters, _, voxels = sums.products.shape
        shift = None if fitted is None else (self._contrast @ _flat(fitted)).reshape(-1, filters, voxels)
        out = backend.empty(sums.squares.shape[1:])
        if backend.is_gpu:
            from napari_medgpu.fmri.subject.sums_cuda import load

            load(backend, "rcca.cu", THREADS=_THREADS, **self._shape).launch(
                "correlate",
                blocks(out.size, _THREADS),
                _THREADS,
                *(sums.squares, sums.products, columns, out.size, self._contrast, shift, voxels),
                *(self._two_sided, _LEAST_PIVOT, _RIDGE, out),
            )
        else:
            from napari_medgpu.fmri.subject.rcca_cpu import correlate

            products = sums.products.reshape(columns, filters, -1)
            tested = (self._contrast @ _flat(products)).reshape(-1, filters, out.size)
            tested = tested if shift is None else tested + shift
            residual = _flat(sums.squares).copy()
            for row, i, j in zip(residual, *np.tril_indices(filters), strict=True):
                row -= sum_of_products(products[:, i], products[:, j])
                if i == j:
                    row += _RIDGE * sum_of_products(tested[:, i], tested[:, i])
            correlate(residual, tested, self._two_sided, np.float32(_LEAST_PIVOT), out.reshape(-1))
        return abs(out) if self._unsigned else out


def _flat(array: Array) -> Array:
    return array.reshape(len(array), -1)
