"""Parametric corrections and z values of the prewhitened fit. They trust the model of the noise."""

import itertools
import math
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from napari_medgpu.compute import Array, Backend, in_threads, spans
from napari_medgpu.fmri.subject.noise import sum_of_products
from napari_medgpu.fmri.subject.passes import over_voxels
from napari_medgpu.fmri.subject.spatial_filters import Smoother
from napari_medgpu.stats.glm import Model

METHODS = {"bonferroni": "Bonferroni's correction", "rft": "random field theory", "fdr": "the false discovery rate"}
_SAMPLED_FRAMES = 64
_ROUGHNESS = 4 * math.log(2)  # the variance of a unit field's slope, per FWHM


class Neighbours:
    """The pairs of a mask's voxels that lie side by side along each axis, on the device."""

    def __init__(self, backend: Backend, mask: np.ndarray) -> None:
        self._backend = backend
        numbers = np.full(mask.shape, -1)
        numbers[mask] = np.arange(np.count_nonzero(mask))
        self._pairs = []
        for axis in range(3):
            before = (slice(None),) * axis + (slice(None, -1),)
            after = (slice(None),) * axis + (slice(1, None),)
            both = mask[before] & mask[after]
            self._pairs.append((backend.upload(numbers[before][both]), backend.upload(numbers[after][both])))
        self.nbytes = sum(2 * left.nbytes for left, _ in self._pairs)

    def smoothness(self, residuals: Array, smooth: Smoother, held: int, *, standardised: bool = False) -> np.ndarray:
        """The FWHM in voxels along each axis of the smoothed residuals, from the correlation of neighbours.

        If the voxels are `standardised` to one variance, their sums are pooled, which spares a few frames from bias.
        """
        backend = self._backend
        xp = backend.xp
        sample = residuals[:: math.ceil(len(residuals) / _SAMPLED_FRAMES)]
        squares = xp.zeros(sample.shape[1])
        products = [xp.zeros(len(left)) for left, _ in self._pairs]

        def add(frames: Array, part: slice) -> None:
            squares[part] += sum_of_products(frames[:, part], frames[:, part])
            for total, (left, right) in zip(products, self._pairs, strict=True):
                if part.start < len(left):
                    total[part] += sum_of_products(frames.take(left[part], axis=1), frames.take(right[part], axis=1))

        reserved = held + self.nbytes + 4 * squares.nbytes
        size = backend.how_many_fit(2 * smooth.bytes_per_map, reserved=reserved, most=_SAMPLED_FRAMES // 2)
        for part in spans(len(sample), size):
            over_voxels(backend, partial(add, backend.upload(smooth(sample[part]))), len(squares))
        squares = xp.maximum(squares, 1e-60)
        correlations = [0.0] * 3
        for axis, (total, (left, right)) in enumerate(zip(products, self._pairs, strict=True)):
            if len(left) and standardised:
                correlations[axis] = 2 * float(total.sum()) / float((squares.take(left) + squares.take(right)).sum())
            elif len(left):
                lengths = xp.sqrt(squares.take(left) * squares.take(right))
                correlations[axis] = float((total / lengths).sum()) / len(left)
        return np.asarray(np.sqrt(-_ROUGHNESS / 2 / np.log(np.clip(correlations, 1e-3, 1 - 1e-6))))


def resels(mask: np.ndarray, fwhm_voxels: np.ndarray) -> np.ndarray:
    """The mask's Euler characteristic, and its diameter, area and volume in FWHMs (Worsley et al. 1996)."""
    cells: dict[tuple[int, ...], np.ndarray] = {(): mask}
    for size in (1, 2, 3):
        for axes in itertools.combinations(range(3), size):
            along = np.moveaxis(cells[axes[:-1]], axes[-1], 0)
            cells[axes] = np.moveaxis(along[:-1] & along[1:], 0, axes[-1])
    counts = {axes: np.count_nonzero(cell) for axes, cell in cells.items()}
    found = np.zeros(4)
    for axes in counts:
        open_cells = sum((-1) ** (len(more) - len(axes)) * n for more, n in counts.items() if set(axes) <= set(more))
        found[len(axes)] += open_cells / np.prod(fwhm_voxels[list(axes)])
    return found


def as_z(statistic: np.ndarray, model: Model, df: float) -> np.ndarray:
    """The normal deviate with the p value of this t or F; for F, 0 where that would be negative."""
    return np.asarray(replace(model, df=cast(int, df)).as_z(statistic.astype(np.float64)))


def corrections(
    statistic: np.ndarray, model: Model, two_sided: bool, counts: np.ndarray, effective_df: float | None = None
) -> dict[str, np.ndarray]:
    """The corrected p values of each of the `METHODS`. `counts` are the resels."""
    from scipy import special

    df = model.df if effective_df is None else effective_df
    values = np.abs(statistic, dtype=np.float64) if two_sided else statistic.astype(np.float64)
    order = np.argsort(-values)
    values = values[order]
    sides = 1 + two_sided

    def tails(part: slice) -> np.ndarray:
        own = values[part]
        p = special.fdtrc(model.rank, df, own) if model.is_f else special.stdtr(df, -own)
        return np.array([p, counts[0] * p + counts[1:] @ _densities(np.maximum(own, 1e-6), model, df)])

    p, euler = sides * np.hstack(in_threads(tails, spans(len(values), 1 << 14)))
    # The Euler characteristic approximates p only for high thresholds, so below its last maximum that is kept.
    ranked = {
        "bonferroni": p * len(p),
        "rft": np.where(values > 0, np.maximum.accumulate(np.maximum(euler, p)), 1),
        "fdr": np.minimum.accumulate((p * len(p) / np.arange(1, len(p) + 1))[::-1])[::-1],
    }
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return {method: np.minimum(found, 1)[places] for method, found in ranked.items()}


def _densities(height: np.ndarray, model: Model, df: float) -> np.ndarray:
    """Euler characteristic densities of a t or F field in 1, 2 and 3 dimensions (Worsley 1994).

    Above a positive height, a t field has half those of its square, an F field of rank 1.
    """
    k = model.rank
    x = k * height / df if model.is_f else height**2 / df
    polynomials = (
        1,
        (df - 1) * x - (k - 1),
        (df - 1) * (df - 2) * x**2 - (2 * df * k - df - k - 1) * x + (k - 1) * (k - 2),
    )
    common = -(df + k - 2) / 2 * np.log1p(x) - math.lgamma(df / 2) - math.lgamma(k / 2)
    log_x = np.log(x)
    densities = [
        (_ROUGHNESS / (2 * math.pi)) ** (d / 2)
        * 2 ** (1 - d / 2)
        * np.exp(common + math.lgamma((df + k - d) / 2) + (k - d) / 2 * log_x)
        * polynomial
        for d, polynomial in enumerate(polynomials, 1)
    ]
    return np.array(densities) / (1 if model.is_f else 2)
