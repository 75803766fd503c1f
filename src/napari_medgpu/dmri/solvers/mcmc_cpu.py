"""The CPU's counterpart of mcmc.cu. It is never imported: `cpu_kernels` loads it after a model's generated code."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import inlined, kernel
from napari_medgpu.compute.numba_internals.stack import Floats, scratch
from napari_medgpu.compute.random_cpu import uniforms
from napari_medgpu.dmri.solvers.cpu_maths import is_allowed, straighten

if TYPE_CHECKING:  # what the generated code and mcmc.py define
    N_PARAMETERS = N_AXES = TWISTS = N_STORED = N_LIMITS = N_SIGNAL_COLUMNS = N_SIGNAL_HOISTED = RICIAN = 0
    prepare_signal: Any = None
    signal_at: Any = None
    rician: Any = None

AXIS_STORED = 3 + 3 * TWISTS
AXIS_MOVES = 1 + TWISTS
NOISE_MOVE = N_PARAMETERS + AXIS_MOVES * N_AXES
SIGMA, MISFIT, WIDTHS = N_STORED, N_STORED + 1, N_STORED + 2  # rows of a chain
LOWER, UPPER, LOGARITHMIC, LINEAR, QUADRATIC, CENTRE = range(6)  # columns of the rules


@inlined
def turn(x: float, y: float, z: float, state: Floats, at: int) -> None:
    """Turn a vector about (x, y, z), whose length is the tangent of half the angle."""
    a = state[at]
    b = state[at + 1]
    c = state[at + 2]
    p = y * c - z * b
    q = z * a - x * c
    r = x * b - y * a
    scale = 2 / (1 + x * x + y * y + z * z)
    state[at] = a + scale * (p + y * r - z * q)
    state[at + 1] = b + scale * (q + z * p - x * r)
    state[at + 2] = c + scale * (r + x * q - y * p)


@inlined
def shift(rules: np.ndarray, row: int, step: float, state: Floats) -> Any:
    """Move a parameter, and return the rise in its prior's energy, which is infinite beyond its bounds."""
    old = state[row]
    state[row] = value = old + float32(step)
    if not rules[row, LOWER] <= value <= rules[row, UPPER]:
        return math.inf
    rise = (value - old) * (rules[row, LINEAR] + rules[row, QUADRATIC] * (value + old - 2 * rules[row, CENTRE]))
    return rise + rules[row, LOGARITHMIC] * math.log(value / old) if rules[row, LOGARITHMIC] else rise


@inlined
def misfit_of(state: Floats, sigma: float, values: np.ndarray, table: np.ndarray, measurements: int) -> Any:
    """Infinite where the state breaks a constraint."""
    hoisted = scratch(N_SIGNAL_HOISTED)
    row = scratch(N_SIGNAL_COLUMNS)
    out = scratch(1)
    three = scratch(3)
    prepare_signal(state, hoisted)
    if not is_allowed(hoisted, N_LIMITS):
        return float32(np.inf)
    total = float32(0)
    three[2] = 1 / (sigma * sigma)
    for m in range(len(values)):
        for i in range(N_SIGNAL_COLUMNS):
            row[i] = table[i, m]
        signal_at(hoisted, row, out)
        if RICIAN:
            three[0] = values[m]
            three[1] = out[0]
            rician(three, out)
        else:
            out[0] = (values[m] - out[0]) * (values[m] - out[0])
        total += out[0] if np.int32(m) < np.int32(measurements) else float32(0)
    return total


@kernel(
    "void(Array(float32, 2, 'C', readonly=True), float32[::1], uint32[::1], float32[:, ::1], float32[:, ::1],"
    " int32[::1], UniTuple(float64, 4), uint64, int64, int64, int64, float32[:, ::1], float32[:, :, ::1])",
    makes_arrays=True,
)
def walk(
    signals: np.ndarray,
    scales: np.ndarray,
    places: np.ndarray,
    table: np.ndarray,
    rules: np.ndarray,
    moves: np.ndarray,
    tuning: tuple[float, float, float, float],
    seed: int,
    sweeps: int,
    burn_in: int,
    thin: int,
    chain: np.ndarray,
    samples: np.ndarray,
) -> None:
    """`signals` are (voxel, measurement). The table is padded to whole vectors."""
    acceptance, settling, widest, least_cost = tuning
    measurements = signals.shape[1]
    values = np.zeros(table.shape[1], float32)
    widths = np.empty(len(moves))
    state = scratch(N_STORED)
    trial = scratch(N_STORED)
    for voxel in range(len(signals)):
        if scales[voxel] <= 0:
            continue
        for m in range(measurements):
            values[m] = signals[voxel, m] / scales[voxel]
        for k in range(len(moves)):
            widths[k] = chain[WIDTHS + k, voxel]
        for i in range(N_STORED):
            state[i] = chain[i, voxel]
        sigma = float(chain[SIGMA, voxel])
        misfit = float(chain[MISFIT, voxel])

        for sweep in range(sweeps):
            for k in range(len(moves)):
                move = moves[k]
                u = uniforms(places[voxel], sweep, move, seed)
                radius = widths[k] * math.sqrt(-2 * math.log(u[0]))
                angle = float32(2 * math.pi) * u[1]
                step = radius * math.cos(angle)
                new_sigma = sigma
                rise = 0.0
                for i in range(N_STORED):
                    trial[i] = state[i]

                if move < N_PARAMETERS:
                    rise = shift(rules, move, step, trial)
                elif move > NOISE_MOVE:
                    up, down = divmod(move - NOISE_MOVE - 1, N_PARAMETERS)
                    rise = shift(rules, up, step, trial) + shift(rules, down, -step, trial)
                elif move < NOISE_MOVE:
                    at = N_PARAMETERS + (move - N_PARAMETERS) // AXIS_MOVES * AXIS_STORED
                    if (move - N_PARAMETERS) % AXIS_MOVES == 0:
                        height = 2.0 * u[2] - 1
                        ring = math.sqrt(1 - height * height)
                        x = ring * step
                        y = ring * radius * math.sin(angle)
                        z = radius * height
                        along = -(x * state[at] + y * state[at + 1] + z * state[at + 2])
                    else:
                        x = 0.0
                        y = 0.0
                        z = 0.0
                        along = step
                    x = x + along * state[at]
                    y = y + along * state[at + 1]
                    z = z + along * state[at + 2]
                    for vector in range(at, at + AXIS_STORED, 3):
                        turn(x, y, z, trial, vector)
                    straighten(trial, at, TWISTS)
                else:
                    new_sigma = sigma * math.exp(step)
                    rise = 2 * measurements * step

                total = math.inf
                accepted = rise < math.inf
                if accepted:
                    total = misfit_of(trial, new_sigma, values, table, measurements)
                    if not RICIAN:
                        total += least_cost * measurements
                    rise += total - misfit if RICIAN else 0.5 * measurements * math.log(total / misfit)
                    accepted = rise < -math.log(u[3])
                if sweep < burn_in and misfit < math.inf:
                    change = (accepted - acceptance) / math.sqrt(1 + sweep / settling)
                    widths[k] = min(widths[k] * math.exp(change), widest)
                if accepted:
                    sigma = new_sigma
                    misfit = total
                    for i in range(N_STORED):
                        state[i] = trial[i]

            recorded = sweep + 1 - burn_in
            if recorded > 0 and recorded % thin == 0:
                for i in range(N_STORED):
                    samples[recorded // thin - 1, i, voxel] = state[i]
                samples[recorded // thin - 1, SIGMA, voxel] = sigma if RICIAN and misfit < math.inf else misfit
