"""Welch's F of shuffled maps on the CPU. welch.cu describes the arrays. Every inner loop runs along the voxels."""

import numpy as np

from napari_medgpu.compute.jit import compiled


@compiled
def welch_f(
    products: np.ndarray,
    totals: np.ndarray,
    signs: np.ndarray,
    stops: np.ndarray,
    shares: np.ndarray,
    sizes: np.ndarray,
    group_df: np.ndarray,
    df: float,
    least_rss: float,
    bar: np.ndarray,
    counts: np.ndarray,
    maps: np.ndarray,
    first: int,
) -> None:
    shuffles, _, width = products.shape
    groups, rank, _ = shares.shape
    covariance = np.empty((rank, rank, width), np.float32)
    precision = np.empty((groups, width), np.float32)
    variance, all_precision, imbalance, inverse, ratio = np.empty((5, width), np.float32)
    one = np.float32(1)
    for s in range(shuffles):
        own = products[s]
        covariance.fill(0)
        all_precision.fill(0)
        for g in range(groups):
            total = totals[min(s, len(totals) - 1), g]
            for v in range(width):
                variance[v] = total[v]
            for k in range(stops[g - 1] if g else rank, stops[g]):
                _add_product(variance, -signs[k], own[k], own[k])
            for v in range(width):
                variance[v] = max(variance[v], least_rss) / df
                precision[g, v] = sizes[g] / variance[v]
                all_precision[v] += precision[g, v]
            for i in range(rank):
                for j in range(i + 1):
                    _add_multiple(covariance[i, j], shares[g, i, j], variance)

        form = maps[s, first : first + width]
        form.fill(0)
        for i in range(rank):  # Gaussian elimination, in place in the tested products
            effect = own[i]
            for v in range(width):
                inverse[v] = one / max(covariance[i, i, v], least_rss / df)
                form[v] += effect[v] * effect[v] * inverse[v]
            for j in range(i + 1, rank):
                ratio.fill(0)
                _add_product(ratio, one, covariance[j, i], inverse)
                _add_product(own[j], -one, ratio, effect)
                for m in range(i + 1, j + 1):
                    _add_product(covariance[j, m], -one, ratio, covariance[m, i])
        imbalance.fill(rank)
        for g in range(groups):
            for v in range(width):
                ratio[v] = one - precision[g, v] / all_precision[v]
            _add_product(imbalance, np.float32(2 * (rank - 1) / (rank + 2) / group_df[g]), ratio, ratio)
        for v in range(width):
            form[v] /= imbalance[v]
            counts[v] += np.int32(form[v] >= bar[v])


@compiled
def _add_product(target: np.ndarray, factor: float, left: np.ndarray, right: np.ndarray) -> None:
    for v in range(len(target)):
        target[v] += factor * left[v] * right[v]


@compiled
def _add_multiple(target: np.ndarray, factor: float, values: np.ndarray) -> None:
    for v in range(len(target)):
        target[v] += factor * values[v]
