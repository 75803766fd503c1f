"""The linear model in the form that shuffling needs (docs/methods/group.md).

A contrast splits the design's space into what is tested and the nuisance, each with an orthonormal basis. With a
voxel's nuisance removed and its length scaled to 1, its products `a` with the tested basis and `g` with the nuisance
basis give the residual sum of squares `1 - |a|^2 - |g|^2`, and so t or F. Shuffling the bases' rows instead of the
data is the method of Freedman and Lane.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.errors import MedGPUError
from napari_medgpu.stats.analysis import Contrast, Design

LEAST_RSS = {4: 1e-7, 8: 1e-12}
"""By the bytes of a float: what a perfect fit's residual counts as, which keeps its statistic huge but finite."""

_RANK_TOLERANCE = 2e-6  # designs often come as text with seven digits
_LARGEST_Z, _Z_POINTS = 36.0, 4096  # beyond this a p value underflows


@dataclass(frozen=True, eq=False)
class Model:
    tested: np.ndarray
    """(maps, the contrast's rank)"""
    nuisance: np.ndarray
    estimator: np.ndarray
    """(the contrast's rows, maps): takes a voxel's values to the contrast's effect."""
    df: int
    is_f: bool
    inflation: float
    """How many times larger the contrast's standard error is than it would be with uncorrelated columns."""

    @property
    def rank(self) -> int:
        return int(self.tested.shape[1])

    @property
    def ceiling(self) -> float:
        """Where clusters and TFCE cut the statistic off. A perfect fit lies above it, however float32 rounds."""
        return 1e6 / self.rank if self.is_f else 1e3

    def statistic(self, a: Array, rss: Array) -> Array:
        """t or F from the (..., rank, voxels) products with the tested basis and the (..., voxels) residual."""
        xp = array_module(a)
        variance = xp.maximum(rss, LEAST_RSS[rss.itemsize]) / self.df
        return (a * a).mean(axis=-2) / variance if self.is_f else a[..., 0, :] / xp.sqrt(variance)

    def statistic_at(self, p: float, df: float | None = None) -> float:
        """The statistic whose parametric, one-sided p value is `p`. `df` stands in for the residual's."""
        from scipy import special

        df = df or self.df
        return float(special.fdtri(self.rank, df, 1 - p) if self.is_f else -special.stdtrit(df, p))

    def as_z(self, statistic: Array) -> Array:
        """The normal deviate with the same p value, to 1e-6; for F, 0 where that would be negative.

        z is nearly linear in `sqrt(df log(1 + t^2 / df))`, so it is read from a table over that.
        """
        xp = array_module(statistic)
        ratio = statistic * (self.rank / self.df) if self.is_f else statistic * statistic / self.df
        place = xp.sqrt(xp.log1p(ratio) * self.df) * ((_Z_POINTS - 1) / _LARGEST_Z)
        below = xp.minimum(place, _Z_POINTS - 2).astype(np.int32)
        table = xp.asarray(_z_table(self.rank if self.is_f else 0, self.df), statistic.dtype)
        z = table.take(below)
        z += (place - below.astype(place.dtype)) * (table[1:] - table[:-1]).take(below)
        return xp.maximum(z, 0) if self.is_f else xp.copysign(z, statistic)


@lru_cache(maxsize=8)
def _z_table(f_rank: int, df: int) -> np.ndarray:
    from scipy import special

    # The share of the variance that is left over is beta distributed; a t is the root of an F of rank 1.
    left = np.exp(-(np.linspace(0, _LARGEST_Z, _Z_POINTS) ** 2) / df)
    p = special.betainc(df / 2, max(1, f_rank) / 2, left) / (1 if f_rank else 2)
    return np.asarray(-special.ndtri(np.clip(p, 1e-300, 1 - 1e-16)))


def model_for(design: Design, contrast: Contrast) -> Model:
    """Split `design` for `contrast`. Redundant columns are harmless as long as the contrast can be estimated."""
    lengths = np.linalg.norm(design.matrix, axis=0)
    lengths[lengths == 0] = 1
    matrix = design.matrix / lengths
    weights = contrast.weights / lengths
    left, singular, right = np.linalg.svd(matrix, full_matrices=False)
    rank = int((singular > _RANK_TOLERANCE * singular[0]).sum())
    left = left[:, :rank]
    singular = singular[:rank]
    right = right[:rank]
    if not weights.any():
        raise MedGPUError(f"The contrast {contrast.name} is all zeros. Give some column a weight.")
    if np.abs(weights - weights @ right.T @ right).max() > 1e-5 * np.abs(weights).max():
        raise MedGPUError(
            f"The contrast {contrast.name} cannot be estimated: the design's columns ({', '.join(design.columns)}) "
            "are redundant or empty, and it depends on how they share the fit. Drop a column, or change the contrast."
        )
    if len(matrix) <= rank:
        raise MedGPUError(f"{len(matrix)} maps leave no residual after a design of rank {rank}. Use fewer columns.")
    within = weights @ right.T / singular  # the estimator, in the coordinates of `left`
    rows = within / np.maximum(np.linalg.norm(within, axis=1, keepdims=True), math.ulp(0))
    _, strength, axes = np.linalg.svd(rows)
    n_tested = int((strength > _RANK_TOLERANCE * strength[0]).sum())
    tested = axes[:n_tested] if contrast.is_f else rows
    spreads = np.linalg.norm(matrix - matrix.mean(axis=0), axis=0)
    alone = np.linalg.norm(weights / np.where(spreads > _RANK_TOLERANCE, spreads, 1), axis=1)
    inflation = float((np.linalg.norm(within, axis=1) / np.maximum(alone, math.ulp(0))).max())
    df = len(matrix) - rank
    return Model(left @ tested.T, left @ axes[n_tested:].T, within @ left.T, df, contrast.is_f, inflation)
