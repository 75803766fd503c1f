"""The CPU's counterpart of tensor.cu, with its loops over measurements vectorised. See `tensor.cpu_source`."""

import math

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import inlined, kernel
from napari_medgpu.compute.numba_internals.stack import Floats, packed, scratch
from napari_medgpu.dmri.solvers.cpu_maths import exp, log, solve

UNKNOWNS = 7  # xx, xy, yy, xz, yz, zz, log S0
TRIANGLE = UNKNOWNS * (UNKNOWNS + 1) // 2
LARGEST = float32(1e30)  # a value beyond it counts as infinite, and one below its inverse as 0


@inlined
def rotate(tensor: Floats, axes: Floats, p: int, q: int, r: int) -> None:
    """One Jacobi rotation, which zeroes element (q, p) of the packed tensor. `r` is the third axis."""
    off = float(tensor[packed(q, p)])
    half = 0.5 * (tensor[packed(q, q)] - tensor[packed(p, p)])
    if abs(off) <= 1e-9 * abs(half):
        return
    tangent = off / (half + math.copysign(math.sqrt(half * half + off * off) + 1e-18, half))
    cosine = 1 / math.sqrt(1 + tangent * tangent)
    sine = tangent * cosine
    tensor[packed(p, p)] -= tangent * off
    tensor[packed(q, q)] += tangent * off
    tensor[packed(q, p)] = 0
    i = packed(max(r, p), min(r, p))
    j = packed(max(r, q), min(r, q))
    tensor[i], tensor[j] = cosine * tensor[i] - sine * tensor[j], sine * tensor[i] + cosine * tensor[j]
    for k in range(3):
        i = 3 * p + k
        j = 3 * q + k
        axes[i], axes[j] = cosine * axes[i] - sine * axes[j], sine * axes[i] + cosine * axes[j]


@inlined
def weighted_fit(logs: np.ndarray, table: np.ndarray, fit: Floats) -> None:
    matrix = scratch(TRIANGLE)
    change = scratch(UNKNOWNS)
    design = scratch(UNKNOWNS)
    for i in range(UNKNOWNS):
        total = float32(0)
        for m in range(len(logs)):
            total += table[UNKNOWNS + i, m] * logs[m]
        fit[i] = total
        change[i] = 0
    for i in range(TRIANGLE):
        matrix[i] = 0

    # Solving for the change from the unweighted fit keeps the rounding of the normal equations small.
    for m in range(len(logs)):
        predicted = float32(0)
        for i in range(UNKNOWNS):
            design[i] = table[i, m]
            predicted += design[i] * fit[i]
        weight = exp(float32(2) * min(max(predicted, float32(-20)), float32(20)))  # neither denormal nor infinite
        for i in range(UNKNOWNS):
            change[i] += weight * design[i] * (logs[m] - predicted)
            for j in range(UNKNOWNS):
                if j <= i:
                    matrix[packed(i, j)] += weight * design[i] * design[j]
    solve(matrix, change, UNKNOWNS)
    for i in range(UNKNOWNS):
        fit[i] += change[i]


@kernel("void(Array(float32, 2, 'C', readonly=True), float32[:, ::1], int64, int64, float32[:, ::1], float32[::1])")
def fit_tensors(
    signals: np.ndarray, table: np.ndarray, sweeps: int, highest_log: int, out: np.ndarray, logs: np.ndarray
) -> None:
    """`signals` are (voxel, measurement). The table is padded with zeros to whole vectors; `logs` are as many."""
    fit = scratch(UNKNOWNS)
    axes = scratch(9)
    for voxel in range(len(signals)):
        peak, lowest, highest = float32(0), LARGEST, float32(0)  # the last two are of the positive values
        for m in range(signals.shape[1]):
            value = logs[m] = signals[voxel, m]
            peak = max(peak, abs(value) if abs(value) < LARGEST else LARGEST)
            if value > float32(1) / LARGEST:
                lowest = min(lowest, value)
                highest = max(highest, value)
        if peak == LARGEST or highest <= lowest:
            for row in range(len(out)):
                out[row, voxel] = 0 if row else -peak
            continue
        for m in range(len(logs)):
            logs[m] = log(max(max(logs[m], lowest) / peak, float32(1) / LARGEST))
        weighted_fit(logs, table, fit)
        cost = float32(0)
        for m in range(signals.shape[1]):
            predicted = float32(0)
            for i in range(UNKNOWNS):
                predicted += table[i, m] * fit[i]
            residual = signals[voxel, m] / peak - exp(min(predicted, float32(highest_log)))
            cost += residual * residual
        out[-1, voxel] = cost

        for i in range(9):
            axes[i] = i % 4 == 0
        for _ in range(sweeps):
            for pair in range(3):
                rotate(fit, axes, pair // 2, (pair + 3) // 2, 2 - pair)

        out[0, voxel] = peak
        out[1, voxel] = fit[UNKNOWNS - 1]
        for i in range(3):
            value = fit[packed(i, i)]
            rank = 0
            for j in range(3):
                rank += fit[packed(j, j)] > value or (fit[packed(j, j)] == value and j < i)
            out[2 + rank, voxel] = value
            for j in range(3):
                out[5 + 3 * rank + j, voxel] = axes[3 * i + j]
