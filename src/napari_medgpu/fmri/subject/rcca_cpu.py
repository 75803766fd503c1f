"""Restricted CCA on the CPU, by the method of rcca.cu. The innermost loops run over a tile of voxels."""

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import compiled

_TILE = 128


@compiled
def correlate(residual: np.ndarray, tested: np.ndarray, two_sided: bool, least_pivot: float32, out: np.ndarray) -> None:
    """`residual` is (the lower triangle by rows, count), and `tested` is (rank, filters, count)."""
    rank, filters, count = tested.shape
    lower = np.empty((filters, filters, _TILE), float32)
    z = np.zeros((2, filters, _TILE), float32)
    moments = np.empty((3, _TILE), float32)
    weights = np.empty((filters, _TILE), float32)
    flags = np.empty((3, _TILE), np.int32)
    used = np.empty(filters, np.int64)
    a = moments[0]
    b = moments[1]
    c = moments[2]
    unsound = flags[0]
    above = flags[1]
    below = flags[2]
    for start in range(0, count, _TILE):
        n = min(_TILE, count - start)
        best = out[start : start + n]
        best.fill(0 if two_sided else -np.inf)
        for subset in range(1, 1 << filters):
            size = 0
            for f in range(filters):
                used[size] = f
                size += subset >> f & 1
            flags.fill(0)
            moments.fill(0)
            for i in range(size):
                for j in range(i + 1):
                    given = residual[used[i] * (used[i] + 1) // 2 + used[j], start : start + n]
                    row = lower[i, j]
                    _eliminate(given, lower[i], lower[j], j, row)
                    if j < i:
                        _scale(row, lower[j, j], n)
                        continue
                    for v in range(n):
                        unsound[v] |= np.int32(not row[v] > least_pivot * given[v])
                        row[v] = float32(1) / np.sqrt(row[v])
                for r in range(rank):
                    _eliminate(tested[r, used[i], start : start + n], lower[i], z[r], i, z[r, i])
                    _scale(z[r, i], lower[i, i], n)
                p = z[0, i]
                q = z[1, i]
                for v in range(n):
                    a[v] += p[v] * p[v]
                    b[v] += p[v] * q[v]
                    c[v] += q[v] * q[v]
            for v in range(n):  # the top eigenpair of [a b; b c]: its value into a, and its vector into b and c
                half = float32(0.5) * (a[v] - c[v])
                root = np.sqrt(half * half + b[v] * b[v])
                first, second = (root + half, b[v]) if half >= 0 else (b[v], root - half)
                a[v] = c[v] + half + root
                b[v] = first
                c[v] = second
            for i in range(size - 1, -1, -1):
                row = weights[i]
                p = z[0, i]
                q = z[1, i]
                for v in range(n):
                    row[v] = b[v] * p[v] + c[v] * q[v]
                for k in range(i + 1, size):
                    for v in range(n):
                        row[v] -= lower[k, i, v] * weights[k, v]
                _scale(row, lower[i, i], n)
                for v in range(n):
                    above[v] |= np.int32(row[v] > 0)
                    below[v] |= np.int32(row[v] < 0)
            flip = float32(-1 if rank == 1 else 1)
            for v in range(n):
                value = np.sqrt(a[v] / (float32(1) + a[v])) * (flip if below[v] else float32(1))
                better = abs(value) > abs(best[v]) if two_sided else value > best[v]
                best[v] = value if better & (unsound[v] | (above[v] & below[v]) == 0) else best[v]
        for v in range(n):
            best[v] = best[v] if np.isfinite(best[v]) else 0


@compiled
def _eliminate(given: np.ndarray, left: np.ndarray, right: np.ndarray, terms: int, out: np.ndarray) -> None:
    for v in range(len(given)):
        out[v] = given[v]
    for k in range(terms):
        for v in range(len(given)):
            out[v] -= left[k, v] * right[k, v]


@compiled
def _scale(row: np.ndarray, by: np.ndarray, n: int) -> None:
    for v in range(n):
        row[v] *= by[v]
