"""The CPU's counterpart of levenberg.cu, with its loop over measurements vectorised.

It is never imported: `cpu_kernels` loads it with a model's generated code before it.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import inlined, kernel, shared
from napari_medgpu.compute.numba_internals.stack import Floats, packed, scratch
from napari_medgpu.dmri.solvers.cpu_maths import solve, straighten

if TYPE_CHECKING:  # what the generated code defines
    N_PARAMETERS = N_AXES = TWISTS = N_FREE = N_STORED = N_LIMITS = N_COLUMNS = N_HOISTED = 0
    N_SIGNAL_COLUMNS = N_SIGNAL_HOISTED = 0
    prepare_signal: Any = None
    signal_at: Any = None
    expectation: Any = None
    excess: Any = None
    prepare: Any = None
    evaluate: Any = None

AXIS_STORED = 3 + 3 * TWISTS
N_STATE = N_PARAMETERS + 9 * N_AXES
N_OUTPUTS = 1 + N_FREE
TRIANGLE = N_FREE * (N_FREE + 1) // 2
# The sum of squares about a state is cost - 2 slope.step + step.curvature.step. The three are kept in a row.
COST = 0
SLOPE = 1
CURVATURE = 1 + N_FREE
N_SUMS = 1 + N_FREE + TRIANGLE


@inlined
def complete_frame(state: Floats, at: int) -> None:
    """Make an axis a unit vector and put two tangents after it (Duff et al. 2017). A pair has the first already."""
    straighten(state, at, TWISTS)
    x = np.float64(state[at])
    y = np.float64(state[at + 1])
    z = np.float64(state[at + 2])
    if TWISTS:
        u = state[at + 3]
        v = state[at + 4]
        w = state[at + 5]
        state[at + 6] = y * w - z * v
        state[at + 7] = z * u - x * w
        state[at + 8] = x * v - y * u
        return
    sign = math.copysign(1.0, z)
    a = -1 / (sign + z)
    b = x * y * a
    for i, value in enumerate((x, y, z, 1 + sign * x * x * a, sign * b, -sign * x, b, sign + y * y * a, -y)):
        state[at + i] = value


@inlined
def linearise(
    state: Floats,
    values: np.ndarray,
    table: np.ndarray,
    measurements: int,
    margin: float,
    stiffness: float,
    result: Floats,
) -> float:
    """Fill `result`, and return the part of its cost that is the constraints' penalty."""
    hoisted = scratch(N_HOISTED)
    row = scratch(N_COLUMNS)
    out = scratch(N_OUTPUTS)
    sums = scratch(N_SUMS)
    prepare(state, hoisted)
    for i in range(N_SUMS):
        sums[i] = 0
    for m in range(len(values)):
        for i in range(N_COLUMNS):
            row[i] = table[i, m]
        evaluate(hoisted, row, out)
        out[0] = values[m] - out[0]
        for i in range(N_OUTPUTS):
            out[i] = out[i] if np.int32(m) < np.int32(measurements) else float32(0)
        sums[COST] += out[0] * out[0]
        for i in range(N_FREE):
            sums[SLOPE + i] += out[1 + i] * out[0]
            for j in range(N_FREE):
                if j <= i:
                    sums[CURVATURE + packed(i, j)] += out[1 + i] * out[1 + j]
    for i in range(N_SUMS):
        result[i] = sums[i]
    penalty = 0.0
    for limit in range(N_LIMITS):
        normal = limit * (1 + N_PARAMETERS) + 1
        square = 1e-30
        for i in range(N_PARAMETERS):
            square += hoisted[normal + i] * hoisted[normal + i]
        depth = margin * math.sqrt(square) - hoisted[normal - 1]
        weight = stiffness * measurements / square if depth > 0 else 0.0
        penalty += weight * depth * depth
        for i in range(N_PARAMETERS):
            result[SLOPE + i] += weight * depth * hoisted[normal + i]
            for j in range(N_PARAMETERS):
                if j <= i:
                    result[CURVATURE + packed(i, j)] += weight * hoisted[normal + i] * hoisted[normal + j]
    result[COST] += penalty
    return penalty


@inlined
def propose(state: Floats, here: Floats, damping: float, bounds: np.ndarray, trial: Floats) -> float:
    """Fill `trial` with the damped step from `state`, within the bounds. Return the fall in cost that it promises."""
    held = scratch(N_FREE)
    step = scratch(N_FREE)
    matrix = scratch(TRIANGLE)
    vector = scratch(N_FREE)
    for i in range(N_FREE):
        held[i] = bounds[0, i] > bounds[1, i]
        step[i] = 0
    for i in range(N_PARAMETERS):
        held[i] = state[i] <= bounds[0, i] if here[SLOPE + i] < 0 else state[i] >= bounds[1, i]
        trial[i] = state[i]
    crossed = True
    while crossed:
        for i in range(N_FREE):
            vector[i] = here[SLOPE + i]
            for j in range(N_FREE):
                element = here[CURVATURE + packed(max(i, j), min(i, j))]
                if held[j]:
                    vector[i] -= element * step[j]
                if j <= i:
                    matrix[packed(i, j)] = 0 if held[i] or held[j] else element + (damping if i == j else 0)
        solve(matrix, vector, N_FREE)
        crossed = False
        for i in range(N_FREE):
            if not held[i]:
                step[i] = vector[i]
                if i < N_PARAMETERS:
                    wanted = state[i] + step[i]
                    trial[i] = min(max(wanted, bounds[0, i]), bounds[1, i])
                    if trial[i] != wanted:
                        step[i] = trial[i] - state[i]
                        held[i] = crossed = True
    for axis in range(N_AXES):
        at = N_PARAMETERS + 9 * axis
        along = N_PARAMETERS + (2 + TWISTS) * axis
        for i in range(at, at + 3):
            trial[i] = state[i] + step[along] * state[i + 3] + step[along + 1] * state[i + 6]
            if TWISTS:
                trial[i + 3] = state[i + 3] - step[along] * state[i] + step[along + 2] * state[i + 6]
        complete_frame(trial, at)
    promised = 0.0
    for i in range(N_FREE):
        pull = 2 * here[SLOPE + i] - here[CURVATURE + packed(i, i)] * step[i]
        for j in range(i):
            pull -= 2 * here[CURVATURE + packed(i, j)] * step[j]
        promised += pull * step[i]
    return promised


@inlined
def place(i: int) -> int:
    """Where row `i` of a stored state, which has no tangents, stands in a working one."""
    return i if i < N_PARAMETERS else i + (i - N_PARAMETERS) // AXIS_STORED * (9 - AXIS_STORED)


@shared
def minimise(
    state: Floats,
    values: np.ndarray,
    table: np.ndarray,
    measurements: int,
    bounds: np.ndarray,
    rules: tuple[float, ...],
) -> tuple[float, int]:
    """Descend from `state`, and leave the end there. Return its sum of squares, and how it ended, as in `best`."""
    first_damping, least_damping, relative_gain, absolute_gain, most_steps, margin, stiffness = rules
    trial = scratch(N_STATE)
    here = scratch(N_SUMS)
    there = scratch(N_SUMS)
    for i in range(N_STATE):
        trial[i] = state[i]
    here[COST] = math.inf
    damping = first_damping * measurements
    growth = 2.0
    promised = 0.0
    penalty = 0.0
    done = False
    for _ in range(int(most_steps)):
        penalty_there = linearise(trial, values, table, measurements, margin, stiffness, there)
        if there[COST] < here[COST]:
            if promised > 0:
                trust = 2 * min((here[COST] - there[COST]) / promised, 1.0) - 1
                damping = max(damping * max(0.2, 1 - trust * trust * trust), least_damping * measurements)
            growth = 2.0
            penalty = penalty_there
            for i in range(N_SUMS):
                here[i] = there[i]
            for i in range(N_STATE):
                state[i] = trial[i]
        else:
            damping *= growth
            growth *= 2
        promised = propose(state, here, damping, bounds, trial)
        done = abs(promised) <= relative_gain * here[COST] + absolute_gain * measurements
        if done:
            break
    return here[COST] - penalty, done * (1 + (penalty > 0))


@inlined
def read_state(stored: np.ndarray, voxel: int, state: Floats) -> None:
    for i in range(N_STORED):
        state[place(i)] = stored[i, voxel]
    for axis in range(N_AXES):
        complete_frame(state, N_PARAMETERS + 9 * axis)


@inlined
def write_best(state: Floats, cost: float, outcome: int, voxel: int, best: np.ndarray) -> None:
    for i in range(N_STORED):
        best[i, voxel] = state[place(i)]
    best[N_STORED, voxel] = max(cost, 0)
    best[N_STORED + 1, voxel] = outcome


@kernel(
    "void(Array(float32, 2, 'C', readonly=True), float32[::1], float32[:, ::1], float32[:, ::1], UniTuple(float64, 7),"
    " float32[:, ::1], float32[:, ::1], float32[::1])"
)
def descend(
    signals: np.ndarray,
    scales: np.ndarray,
    table: np.ndarray,
    bounds: np.ndarray,
    rules: tuple[float, ...],
    start: np.ndarray,
    best: np.ndarray,
    values: np.ndarray,
) -> None:
    """`signals` are (voxel, measurement). The table is padded to whole vectors, and `values` are as many zeros."""
    measurements = signals.shape[1]
    state = scratch(N_STATE)
    for voxel in range(len(signals)):
        if scales[voxel] <= 0:
            continue
        for m in range(measurements):
            values[m] = signals[voxel, m] / scales[voxel]
        read_state(start, voxel, state)
        cost, outcome = minimise(state, values, table, measurements, bounds, rules)
        if cost < best[N_STORED, voxel]:
            write_best(state, cost, outcome, voxel, best)


@inlined
def adjust(
    state: Floats,
    measured: np.ndarray,
    table: np.ndarray,
    measurements: int,
    precision: Any,
    floor_sigma: Any,
    values: np.ndarray,
) -> tuple[Any, Any, Any]:
    """Fill `values` for the next round. Return the means of the squared residual, the spread and the squared change."""
    stored = scratch(N_STORED)
    hoisted = scratch(N_SIGNAL_HOISTED)
    row = scratch(N_SIGNAL_COLUMNS)
    three = scratch(3)
    out = scratch(2)
    above = scratch(1)
    for i in range(N_STORED):
        stored[i] = state[place(i)]
    prepare_signal(stored, hoisted)
    squares = spread = change = float32(0)
    for m in range(len(values)):
        for i in range(N_SIGNAL_COLUMNS):
            row[i] = table[i, m]
        signal_at(hoisted, row, out)
        signal = out[0]
        three[0] = measured[m]
        three[1] = signal
        three[2] = precision
        expectation(three, out)
        three[0] = signal
        three[1] = max(floor_sigma, float32(1e-30))
        excess(three, above)
        value = measured[m] - above[0] if floor_sigma > 0 else out[0]
        value = -value if signal < 0 else value
        residual = max(measured[m], float32(0)) - abs(signal)
        is_measured = np.int32(m) < np.int32(measurements)
        squares += residual * residual if is_measured else float32(0)
        spread += out[1] if is_measured else float32(0)
        change += (value - values[m]) * (value - values[m]) if is_measured else float32(0)
        values[m] = value
    return squares / measurements, spread / measurements, change / measurements


@kernel(
    "void(Array(float32, 2, 'C', readonly=True), float32[::1], float32[::1], float32[:, ::1], float32[:, ::1],"
    " UniTuple(float64, 7), UniTuple(float64, 4), float32[:, ::1], float32[:, ::1], float32[:, ::1], float32[::1],"
    " float32[::1], float32[::1])"
)
def refine(
    signals: np.ndarray,
    scales: np.ndarray,
    floors: np.ndarray,
    table: np.ndarray,
    bounds: np.ndarray,
    rules: tuple[float, ...],
    rounds: tuple[float, ...],
    start: np.ndarray,
    best: np.ndarray,
    adjusted: np.ndarray,
    variances: np.ndarray,
    measured: np.ndarray,
    values: np.ndarray,
) -> None:
    """The rounds that rician.py describes. `start` has a row more than a state: its sum of squares.

    `measured` and `values` are zeros, as in `descend`.
    """
    most, settled, patience, least_variance = rounds
    measurements = signals.shape[1]
    state = scratch(N_STATE)
    for voxel in range(len(signals)):
        scale = scales[voxel]
        floor_sigma = np.float64(floors[voxel])
        cost = np.float64(start[N_STORED, voxel])
        if not (scale > 0 and cost < math.inf):
            continue
        for m in range(measurements):
            measured[m] = values[m] = signals[voxel, m] / scale
        read_state(start, voxel, state)
        variance = max(cost / measurements, least_variance)
        outcome = 0
        for number in range(int(most)):
            squares, spread, change = adjust(
                state, measured, table, measurements, float32(1 / variance), float32(floor_sigma / scale), values
            )
            # Rearranged so that, where the signal is far above the noise, one round gives the mean square.
            after = max(squares / (1 if floor_sigma > 0 else 2 - 2 * spread), least_variance)
            shift = math.sqrt(after) - math.sqrt(variance)
            tolerance = settled * (1 + (number / patience) ** 2)
            variance = after
            if number and not change + shift * shift > tolerance * tolerance * after + least_variance:
                break
            cost, outcome = minimise(state, values, table, measurements, bounds, rules)
        else:
            outcome = 0
        write_best(state, cost, outcome, voxel, best)
        variances[voxel] = variance
        for m in range(measurements):
            adjusted[voxel, m] = values[m] * scale
