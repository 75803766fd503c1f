"""Welch's t and F for any design: each variance group's residuals estimate that group's own variance.

See docs/methods/group.md.

The statistic needs a few weighted sums of squared residuals, its components. A sign flip leaves the weighted sum of the
squared data as it is, and the fit takes from it a quadratic form of low rank. So each component of a flipped voxel is
a fixed total, less the signed squares of its products with a few vectors, and a batch of flips stays a matrix product.
A permutation moves the weights too, so its totals take one more product, with the squared data.
"""

from dataclasses import dataclass

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.stats.glm import LEAST_RSS, Model

_NEGLIGIBLE = 1e-10


@dataclass(frozen=True, eq=False)
class Welch:
    model: Model
    weights: np.ndarray
    """(components, maps). A t has one component and an F one for each group. Each is scaled like a pooled residual."""
    vectors: np.ndarray
    """(maps, vectors)"""
    signs: np.ndarray
    """(components, vectors): 1 or -1 for a component's own vectors, and 0 for the others."""
    shares: np.ndarray
    """(groups, rank, rank): each group's part of the covariance of the tested products. They sum to the identity."""
    sizes: np.ndarray
    group_df: np.ndarray

    @classmethod
    def of(cls, model: Model, groups: np.ndarray) -> "Welch":
        """`groups` numbers each map's variance group from 0."""
        fit = np.hstack([model.tested, model.nuisance])
        members = np.equal.outer(np.arange(groups.max() + 1), groups).astype(float)
        group_df = members @ residual_shares(model)
        shares = np.einsum("gn,ni,nj->gij", members, model.tested, model.tested)
        weights = model.df * members / group_df[:, None]
        if not model.is_f:
            weights = shares[:, :, 0].T @ weights
        forms = [_taken_by_fit(fit, row) for row in weights]
        owners = np.repeat(np.arange(len(forms)), [len(signs) for _, signs in forms])
        signs = np.equal.outer(np.arange(len(forms)), owners) * np.concatenate([signs for _, signs in forms])
        vectors = np.hstack([vectors for vectors, _ in forms])
        return cls(model, weights, vectors, signs, shares, members.sum(axis=1), group_df)

    @property
    def df(self) -> float:
        """Satterthwaite's degrees of freedom, were the groups' variances equal."""
        parts = np.trace(self.shares, axis1=1, axis2=2) / self.model.rank
        return float(1 / (parts**2 / self.group_df).sum())

    def components(self, totals: np.ndarray, products: np.ndarray) -> np.ndarray:
        """(components, voxels), from the totals and the (vectors, voxels) products with `vectors`."""
        return np.asarray(totals - self.signs @ products**2)

    def statistic(self, a: Array, components: Array) -> Array:
        """t or F in float64, from the (rank, voxels) products with the tested basis and the components."""
        model = self.model
        xp = array_module(a)
        if not model.is_f:
            return model.statistic(a, components[0])
        variances = xp.maximum(components, LEAST_RSS[8]) / model.df
        rank = model.rank
        covariance = (xp.asarray(self.shares).reshape(len(variances), -1).T @ variances).reshape(rank, rank, -1)
        effects = a.copy()
        form = 0
        for i in range(rank):  # Gaussian elimination in each voxel
            pivot = xp.maximum(covariance[i, i], LEAST_RSS[8] / model.df)
            form = form + effects[i] ** 2 / pivot
            ratios = covariance[i + 1 :, i] / pivot
            effects[i + 1 :] -= ratios * effects[i]
            covariance[i + 1 :] -= ratios[:, None] * covariance[i]
        precision = xp.asarray(self.sizes[:, None]) / variances
        imbalance = xp.asarray(1 / self.group_df) @ (1 - precision / precision.sum(axis=0)) ** 2
        return form / (rank + 2 * (rank - 1) / (rank + 2) * imbalance)


def residual_shares(model: Model) -> np.ndarray:
    """Each map's part of the residual degrees of freedom: 1 less its leverage."""
    return np.asarray(1 - (model.tested**2).sum(axis=1) - (model.nuisance**2).sum(axis=1))


def _taken_by_fit(fit: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Vectors and signs whose signed outer products sum to W - R W R, with R the residual-forming matrix."""
    weighted = weights[:, None] * fit
    span = np.linalg.qr(np.hstack([fit, weighted]))[0]
    plain = span.T @ fit
    mixed = span.T @ weighted @ plain.T
    values, directions = np.linalg.eigh(mixed + mixed.T - plain @ (fit.T @ weighted) @ plain.T)
    kept = np.abs(values) > _NEGLIGIBLE * np.abs(values).max()
    return span @ directions[:, kept] * np.sqrt(np.abs(values[kept])), np.sign(values[kept])
