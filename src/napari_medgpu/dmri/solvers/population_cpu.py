"""The CPU's counterpart of population.cu, with its loops over members vectorised.

It is never imported: `cpu_kernels` loads it with a model's generated code before it.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import inlined, kernel, shared
from napari_medgpu.compute.numba_internals.stack import scratch
from napari_medgpu.compute.random_cpu import uniforms
from napari_medgpu.dmri.solvers.cpu_maths import exp, is_allowed, log

if TYPE_CHECKING:  # what the generated code defines
    N_PARAMETERS = N_LIMITS = N_SIGNAL_COLUMNS = N_SIGNAL_HOISTED = 0
    prepare_signal: Any = None
    signal_at: Any = None

ENERGY = N_PARAMETERS  # the last row of a member
LOWER, UPPER, LOGARITHMIC, LINEAR, QUADRATIC, CENTRE, IS_FREE = range(7)  # columns of the rules
COST, SLOPE, SQUARE = range(3)  # rows of the sums
INFINITY = float32(np.inf)
FIRST_DRAWS, LAST_DRAWS, EVERY_VOXEL = 1 << 16, 1 << 17, 0xFFFFFFFF  # counters that no stage and no voxel has


@shared
def evaluate_all(
    cloud: np.ndarray, values: np.ndarray, table: np.ndarray, rules: np.ndarray, sigma: Any, sums: np.ndarray
) -> None:
    """Fill in the energies of (row, member) `cloud`: -log posterior, and infinity where a member is not allowed.

    `sums` ends with each member's squared residuals, residuals times signal, and squared signal.
    """
    state = scratch(N_PARAMETERS)
    hoisted = scratch(N_SIGNAL_HOISTED)
    row = scratch(N_SIGNAL_COLUMNS)
    out = scratch(1)
    count = cloud.shape[1]
    energies = cloud[ENERGY]
    for p in range(count):
        sums[COST, p] = sums[SLOPE, p] = sums[SQUARE, p] = 0
    for m in range(len(values)):
        for i in range(N_SIGNAL_COLUMNS):
            row[i] = table[i, m]
        value = values[m]
        for p in range(count):
            for i in range(N_PARAMETERS):
                state[i] = cloud[i, p]
            prepare_signal(state, hoisted)
            signal_at(hoisted, row, out)
            residual = value - out[0]
            sums[COST, p] += residual * residual
            sums[SLOPE, p] += residual * out[0]
            sums[SQUARE, p] += out[0] * out[0]
    fits_s0 = rules[0, IS_FREE] > 0
    for p in range(count):
        for i in range(N_PARAMETERS):
            state[i] = cloud[i, p]
        prepare_signal(state, hoisted)
        cost = sums[COST, p] - (sums[SLOPE, p] * sums[SLOPE, p] / sums[SQUARE, p] if fits_s0 else float32(0))
        energy = float32(0.5) * (cost / (sigma * sigma) + (log(sums[SQUARE, p]) if fits_s0 else float32(0)))
        energies[p] = energy if is_allowed(hoisted, N_LIMITS) else INFINITY
    for i in range(1, N_PARAMETERS):
        if not rules[i, IS_FREE]:
            continue
        lower, upper, logarithmic, linear, quadratic, centre, _ = rules[i]
        for p in range(count):
            x = cloud[i, p]
            energy = energies[p] + linear * x + quadratic * (x - centre) * (x - centre)
            energy += logarithmic * log(x) if logarithmic else float32(0)
            energies[p] = energy if (x >= lower) & (x <= upper) else INFINITY
    for p in range(count):
        energies[p] = energies[p] if energies[p] < INFINITY else INFINITY


@inlined
def weigh(energies: np.ndarray, least: Any, step: float, weights: np.ndarray) -> Any:
    """Fill `weights` for a step in the power, and return their effective share of the members that are allowed."""
    total = squares = allowed = float32(0)
    for p in range(len(energies)):
        is_finite = energies[p] < INFINITY
        weights[p] = exp(float32(step) * (least - energies[p])) if is_finite else float32(0)
        total += weights[p]
        squares += weights[p] * weights[p]
        allowed += float32(is_finite)
    return total * total / (squares * allowed)


@inlined
def resample(cloud: np.ndarray, weights: np.ndarray, offset: float, spare: np.ndarray) -> None:
    """Systematically, so that a member of the mean weight is copied once."""
    count = len(weights)
    total = weights.sum()
    source = 0
    reached = weights[0]
    for p in range(count):
        while reached < (p + offset) / count * total and source < count - 1:
            source += 1
            reached += weights[source]
        for i in range(ENERGY + 1):
            spare[i, p] = cloud[i, source]
    for i in range(ENERGY + 1):
        for p in range(count):
            cloud[i, p] = spare[i, p]


@shared
def propose(cloud: np.ndarray, first: int, shifts: tuple[int, int], shares: np.ndarray, trial: np.ndarray) -> None:
    """Move the half that begins at `first` by the differences of members of the other half."""
    half = trial.shape[1]
    others = half - first
    for i in range(N_PARAMETERS):
        for p in range(half):
            one = p + shifts[0] - (half if p + shifts[0] >= half else 0)
            other = p + shifts[1] - (half if p + shifts[1] >= half else 0)
            difference = cloud[i, np.uint32(others + one)] - cloud[i, np.uint32(others + other)]
            trial[i, p] = cloud[i, np.uint32(first + p)] + shares[p] * difference


@kernel(
    "void(Array(float32, 2, 'C', readonly=True), float32[::1], float32[::1], uint32[::1], float32[:, ::1],"
    " float32[:, ::1], UniTuple(float64, 6), uint64, int64, float32[:, ::1], float32[:, :, ::1])",
    makes_arrays=True,
)
def temper(
    signals: np.ndarray,
    scales: np.ndarray,
    sigmas: np.ndarray,
    places: np.ndarray,
    table: np.ndarray,
    rules: np.ndarray,
    tempering: tuple[float, ...],
    seed: int,
    sweeps: int,
    start: np.ndarray,
    members: np.ndarray,
) -> None:
    """`signals` are (voxel, measurement), and `members` (member, row, voxel)."""
    kept, shrinking, octaves, leaps, attempts, most_stages = tempering
    count = len(members)
    half = count // 2
    values = np.empty(signals.shape[1], float32)
    cloud = np.empty((ENERGY + 1, count), float32)
    spare = np.empty((ENERGY + 1, count), float32)
    trial = np.empty((ENERGY + 1, half), float32)
    sums = np.empty((3, count), float32)
    weights = np.empty(count, float32)
    shares = np.empty(half, float32)
    allowances = np.empty(half, float32)
    energies = cloud[ENERGY]
    for voxel in range(len(signals)):
        if not scales[voxel] > 0:
            continue
        place = places[voxel]
        sigma = sigmas[voxel]
        for m in range(len(values)):
            values[m] = signals[voxel, m] / scales[voxel]
        energies.fill(INFINITY)
        for attempt in range(int(attempts)):
            for p in range(count):
                for i in range(0 if energies[p] < INFINITY else N_PARAMETERS):
                    cloud[i, p] = start[i, voxel]
                    if i > 0 and rules[i, IS_FREE]:
                        share = uniforms(place, FIRST_DRAWS + attempt, p * N_PARAMETERS + i, seed)[0]
                        cloud[i, p] = rules[i, LOWER] + share * (rules[i, UPPER] - rules[i, LOWER])
            evaluate_all(cloud, values, table, rules, sigma, sums)
            if energies.max() < INFINITY:
                break

        power = 0.0
        for stage in range(int(most_stages) if energies.min() < INFINITY else 0):
            is_last = stage == int(most_stages) - 1
            least = energies.min()
            step = 1 - power if is_last or not stage else min(1 - power, 4 * power)
            while weigh(energies, least, step, weights) < kept and not is_last:
                step *= shrinking
            power = 1.0 if step >= 1 - power else power + step
            resample(cloud, weights, uniforms(place, stage, EVERY_VOXEL, seed)[0], spare)
            for turn in range(2 * sweeps * (2 if power == 1 else 1)):
                first = turn % 2 * half
                u = uniforms(EVERY_VOXEL, stage, turn, seed)
                shift = int(u[0] * half)
                for p in range(half):
                    draws = uniforms(place, stage, turn * half + p, seed)
                    shares[p] = exp(float32(-octaves * math.log(2)) * max(draws[0] - float32(leaps), float32(0)))
                    allowances[p] = -log(draws[1])
                propose(cloud, first, (shift, (shift + 1 + int(u[1] * (half - 1))) % half), shares, trial)
                evaluate_all(trial, values, table, rules, sigma, sums)
                for p in range(half):
                    if float32(power) * (trial[ENERGY, p] - energies[first + p]) < allowances[p]:
                        for i in range(ENERGY + 1):
                            cloud[i, first + p] = trial[i, p]
            if power == 1:
                break

        evaluate_all(cloud, values, table, rules, sigma, sums)
        for p in range(count):
            for i in range(ENERGY + 1):
                members[p, i, voxel] = cloud[i, p]
            if rules[0, IS_FREE]:
                u = uniforms(place, LAST_DRAWS, p, seed)
                normal = math.sqrt(-2 * math.log(u[0])) * math.cos(2 * math.pi * u[1])
                members[p, 0, voxel] *= (
                    1 + (sums[SLOPE, p] + sigma * math.sqrt(sums[SQUARE, p]) * normal) / sums[SQUARE, p]
                )
