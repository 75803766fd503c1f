"""Where a voxel's signal does not determine a map, such as the axis of a stick that has no weight.

Each unknown is moved far from its fitted value. If the signal fits about as well there, the unknown is undetermined,
and so is each derived map that the move changes. A value at a bound that the signal insists on is determined.
Two sticks that fit as well when they are made one have split a fibre, and their shares are undetermined too.
"""

import itertools
import math
from collections.abc import Callable, Collection

import numpy as np

from napari_medgpu.compute import Array, array_module
from napari_medgpu.dmri.generation.model_code import ModelCode
from napari_medgpu.dmri.models.layout import Layout
from napari_medgpu.dmri.nonlinear import model_maps

_LEAST_NOISE = 1e-3  # of the peak; no scan is cleaner, and without noise rounding would decide
_NUMBER_RISE = 4.0  # in chi-square, for a move by half the range: two standard deviations
_AXIS_RISE = 20.0  # for a right angle. An axis that is fitted to noise alone gets up to about this.
_MERGE_RISE = 40.0  # the other unknowns are not fitted again, which would take most of this back
_CHANGED = 0.1  # of a fraction, or of another map's own size
_LEAST_TISSUE = 25.0  # its share, times s0 / sigma and the root of the volumes' count; ndi's SD is about 0.3 there
_LEAST_FIBRE = 20.0  # the same for a stick, which least squares gives up to about this by fitting the noise
_MOSTLY_WATER = 0.5
_AS_UNIFORM = 0.9  # of the SD of a uniform distribution within the model's own bounds
_LEAST_PROBABILITY = 0.05  # of a solution; below it too few samples describe that


def names_of(layout: Layout, fixed: Collection[str]) -> list[str]:
    """The maps that can be undetermined."""
    free = [name for name in (*layout.unknown_names[1:], *layout.axis_names) if name not in fixed]
    return free + [item.name for item in layout.derived]


def undetermined(
    code: ModelCode,
    fixed: Collection[str],
    lost: Collection[str],
    state: Array,
    sigma: Array,
    measurements: int,
    cost_of: Callable[[Array, Array], Array],
) -> dict[str, Array]:
    """For each of `names_of`, whether each voxel leaves it open. Those that are `lost` are open in all.

    `cost_of` gives a state's sum of squares in the voxels that its second argument marks, and infinity in the others.
    """
    xp = array_module(state)
    layout = code.layout
    everywhere = xp.ones(len(sigma), bool)
    cost = cost_of(state, everywhere)
    variance = xp.square(xp.maximum(sigma, _LEAST_NOISE))
    ones = xp.ones_like(cost)
    values = model_maps.values_of(code, state, ones)
    found = {name: ~everywhere for name in names_of(layout, fixed)}
    for name in [name for name in found if name in layout.names + layout.axis_names]:
        is_axis = name in layout.axis_names
        moves = [_turned(layout, name, state)] if is_axis else _shifted(layout, name, state)
        limit = cost + variance * np.float32(_AXIS_RISE if is_axis else _NUMBER_RISE)
        found[name] = everywhere
        for moved in () if name in lost else moves:
            found[name] = cost_of(moved, found[name]) < limit
        if layout.derived and not is_axis:
            others = model_maps.values_of(code, moves[0], ones)
            for item in layout.derived:
                size = 1 if item.kind == "fraction" else abs(values[item.name])
                harmless = 0 if name in lost else _CHANGED * size
                found[item.name] |= found[name] & (abs(others[item.name] - values[item.name]) > harmless)
    fibres = _fibres(layout, fixed)
    for share, axis in fibres:
        found[axis] = found[axis] | (values[share] * state[0] < _LEAST_FIBRE * xp.sqrt(variance / measurements))
    for upper, lower in itertools.combinations(fibres, 2):
        limit = cost + variance * np.float32(_MERGE_RISE)
        is_split = cost_of(_merged(layout, upper, lower, state), everywhere) < limit
        found[lower[1]] = found[lower[1]] | is_split
        found |= {name: found[name] | (is_split & (values[lower[0]] > _CHANGED)) for name in (upper[0], lower[0])}
    return found


def left_open(layout: Layout, fixed: Collection[str], maps: dict[str, Array]) -> dict[str, Array]:
    """As `undetermined`, from a whole posterior: where it is about as wide as the bounds allow."""
    ranges = {item.name: item.upper - item.lower for item in layout.parameters}
    ranges |= {item.name: 1 if item.kind == "fraction" else math.inf for item in layout.derived}
    if layout.solutions:  # an even chance is a finding
        ranges[f"p_{layout.solutions[0]}"] = math.inf
    return {name: maps[f"{name}_sd"] > _AS_UNIFORM * ranges[name] / math.sqrt(12) for name in names_of(layout, fixed)}


def solution_names(layout: Layout, fixed: Collection[str]) -> list[str]:
    return [f"{name}_{one}" for name in layout.unknown_names[1:] if name not in fixed for one in layout.solutions]


def unlikely_solutions(layout: Layout, fixed: Collection[str], maps: dict[str, Array]) -> dict[str, Array]:
    """For each of `solution_names`, whether each voxel all but rules its solution out."""
    if not layout.solutions:
        return {}
    first = maps[f"p_{layout.solutions[0]}"]
    is_unlikely = itertools.cycle([first < _LEAST_PROBABILITY, 1 - first < _LEAST_PROBABILITY])
    return dict(zip(solution_names(layout, fixed), is_unlikely, strict=False))


def lacks_tissue(fiso: Array, snr: Array, measurements: int) -> Array:
    """Whether free water leaves so little signal that noise hides the tissue."""
    return (fiso > _MOSTLY_WATER) & ((1 - fiso) * snr < _LEAST_TISSUE / math.sqrt(measurements))


def _shifted(layout: Layout, name: str, state: Array) -> list[Array]:
    """By half the range, towards the further of the model's own bounds, and then as far as the nearer allows."""
    xp = array_module(state)
    item = layout.parameter(name)
    row = layout.names.index(name)
    lower = item.lower / item.size
    upper = item.upper / item.size
    reach = np.float32((upper - lower) / 2) if math.isfinite(upper - lower) else 1 + abs(state[row])
    step = xp.where(upper - state[row] >= state[row] - lower, reach, -reach)
    moves = [state.copy(), state.copy()]
    moves[0][row] = xp.clip(state[row] + step, lower, upper)
    moves[1][row] = xp.clip(state[row] - step, lower, upper)
    return moves


def _fibres(layout: Layout, fixed: Collection[str]) -> list[list[str]]:
    """The ranked compartments that are each a free share and a free axis."""
    fibres = [group for group in layout.ranked if len(group) == 2 and group[1] in layout.axis_names]
    return [group for group in fibres if not layout.twists and not set(group) & set(fixed)]


def _merged(layout: Layout, upper: list[str], lower: list[str], state: Array) -> Array:
    """With two fibres made one, along their mean axis."""
    xp = array_module(state)
    one, other = (state[layout.rows(group[0])] * layout.parameter(group[0]).size for group in (upper, lower))
    axis, second = (state[layout.rows(group[1])] for group in (upper, lower))
    cosine = axis[0] * second[0] + axis[1] * second[1] + axis[2] * second[2]
    mean = one * axis + xp.copysign(other, cosine) * second
    moved = state.copy()
    moved[layout.rows(upper[0])] = (one + other) / layout.parameter(upper[0]).size
    moved[layout.rows(lower[0])] = 0
    moved[layout.rows(upper[1])] = mean / xp.sqrt(xp.maximum(mean[0] ** 2 + mean[1] ** 2 + mean[2] ** 2, 1e-30))
    return moved


def _turned(layout: Layout, name: str, state: Array) -> Array:
    """By a right angle. The first axis of a pair turns out of the pair's plane, and the second about the first."""
    xp = array_module(state)
    axis = state[layout.rows(name)]
    if layout.twists:
        partner = state[layout.rows(layout.axis_names[layout.axis_names.index(name) ^ 1])]
    else:
        partner = xp.stack([abs(axis[0]) < 0.7, abs(axis[0]) >= 0.7, axis[0] > 2]).astype(np.float32)
    across = xp.stack([axis[i] * partner[j] - axis[j] * partner[i] for i, j in ((1, 2), (2, 0), (0, 1))])
    moved = state.copy()
    moved[layout.rows(name)] = across / xp.sqrt(across[0] ** 2 + across[1] ** 2 + across[2] ** 2)
    return moved
