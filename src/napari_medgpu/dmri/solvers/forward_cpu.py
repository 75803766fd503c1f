"""The CPU's counterpart of forward.cu. It is never imported: `cpu_kernels` loads it after a model's generated code."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import kernel, shared
from napari_medgpu.compute.numba_internals.stack import Floats, scratch
from napari_medgpu.dmri.solvers.cpu_maths import is_allowed

if TYPE_CHECKING:  # what the generated code defines
    N_STORED = N_LIMITS = N_SIGNAL_COLUMNS = N_SIGNAL_HOISTED = 0
    prepare_signal: Any = None
    signal_at: Any = None


@shared
def signals_of(state: Floats, table: np.ndarray, signals: np.ndarray) -> bool:
    """Fill `signals`, which is as long as the padded table, and say whether the state meets the constraints."""
    hoisted = scratch(N_SIGNAL_HOISTED)
    row = scratch(N_SIGNAL_COLUMNS)
    out = scratch(1)
    prepare_signal(state, hoisted)
    for m in range(len(signals)):
        for i in range(N_SIGNAL_COLUMNS):
            row[i] = table[i, m]
        signal_at(hoisted, row, out)
        signals[m] = out[0]
    return bool(is_allowed(hoisted, N_LIMITS))


@kernel("void(float32[:, ::1], float32[:, ::1], float32[:, ::1], float32[::1])")
def predict(table: np.ndarray, states: np.ndarray, signals: np.ndarray, values: np.ndarray) -> None:
    """`signals` are (measurement, voxel). `values` is room for a row of the table."""
    state = scratch(N_STORED)
    for voxel in range(states.shape[1]):
        for i in range(N_STORED):
            state[i] = states[i, voxel]
        signals_of(state, table, values)
        for m in range(len(signals)):
            signals[m, voxel] = values[m]


@kernel(
    "void(Array(float32, 2, 'C', readonly=True), float32[::1], float32[:, ::1], float32[:, ::1], boolean, boolean,"
    " float32[:, ::1], float32[:, ::1], float32[::1])"
)
def search(
    signals: np.ndarray,
    scales: np.ndarray,
    table: np.ndarray,
    points: np.ndarray,
    fits_s0: bool,
    constrained: bool,
    start: np.ndarray,
    best: np.ndarray,
    values: np.ndarray,
) -> None:
    """`signals` are (voxel, measurement). `values` is room for a row of the table."""
    state = scratch(N_STORED)
    for voxel in range(len(signals)):
        if scales[voxel] <= 0:
            continue
        for point in range(len(points)):
            for i in range(N_STORED):
                state[i] = start[i, voxel] if np.isnan(points[point, i]) else points[point, i]
            if not signals_of(state, table, values) and constrained:
                continue
            cost = slope = square = float32(0)
            for m in range(signals.shape[1]):
                residual = signals[voxel, m] / scales[voxel] - values[m]
                cost += residual * residual
                slope += residual * values[m]
                square += values[m] * values[m]
            if fits_s0 and square > 0:
                change = max(slope / square, float32(-1))
                cost -= change * (slope + slope - change * square)
                state[0] += state[0] * change
            if cost < best[N_STORED, voxel]:
                for i in range(N_STORED):
                    best[i, voxel] = state[i]
                best[N_STORED, voxel] = max(cost, float32(0))
                best[N_STORED + 1, voxel] = 1
