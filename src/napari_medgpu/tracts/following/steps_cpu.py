"""steps.cuh for the CPU. Each function returns whether there is a way on, the point, and the heading."""

import math
from typing import Any, TypeAlias

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import inlined
from napari_medgpu.compute.numba_internals.lanes import load, multiply, multiply_add, store
from napari_medgpu.compute.numba_internals.stack import Floats, scratch
from napari_medgpu.compute.random_cpu import uniforms
from napari_medgpu.core.harmonics_cpu import MOST_TERMS, amplitude, climb
from napari_medgpu.core.vectors_cpu import HALF, ONE, ZERO, Vector, across, dot, moved, scaled, unit
from napari_medgpu.tracts.following.rules import ARCS, HEADROOM_PERCENT, ROUNDNESS_PERMILLE, TRIALS
from napari_medgpu.tracts.frames_cpu import in_voxels, is_within

Moved: TypeAlias = tuple[Any, Vector, Vector]
Cell: TypeAlias = tuple[int, int, int, Vector]
"""The first of the eight voxels around a point, the strides of j and k, and the point's place among them."""

_LANES = 16
_HEADROOM = float32(HEADROOM_PERCENT / 100)
_ROUNDNESS = float32(ROUNDNESS_PERMILLE / 1000)
_TURN = float32(2 * math.pi)


@inlined
def on_sphere(u: Any, v: Any) -> Vector:
    z = u + u - ONE
    radius = math.sqrt(ONE - z * z)
    return radius * math.cos(_TURN * v), radius * math.sin(_TURN * v), z


@inlined
def _cell(frame: np.ndarray, v: Vector) -> Cell:
    i = int(v[0] + HALF)
    j = int(v[1] + HALF)
    k = int(v[2] + HALF)
    row = int(frame[12]) + 2
    plane = row * (int(frame[13]) + 2)
    shares = v[0] + HALF - float32(i), v[1] + HALF - float32(j), v[2] + HALF - float32(k)
    return k * plane + j * row + i, row, plane, shares


@inlined
def _row(index: np.ndarray, cell: Cell, i: int, j: int, k: int) -> int:
    return int(index[np.uintp(cell[0] + k * cell[2] + j * cell[1] + i)])


@inlined
def _nearest_row(index: np.ndarray, cell: Cell) -> Any:
    x, y, z = cell[3]
    return _row(index, cell, int(x >= HALF), int(y >= HALF), int(z >= HALF))


@inlined
def _corner(index: np.ndarray, cell: Cell, corner: int) -> tuple[int, Any]:
    """Its row and its weight."""
    x, y, z = cell[3]
    weight = (x if corner & 1 else ONE - x) * (y if corner & 2 else ONE - y) * (z if corner & 4 else ONE - z)
    return _row(index, cell, corner & 1, corner >> 1 & 1, corner >> 2), weight


@inlined
def _interpolate(
    frame: np.ndarray, index: np.ndarray, values: np.ndarray, degree: tuple[int, ...], point: Vector, terms: Floats
) -> Any:
    """Outside the image, the terms are 0."""
    v = in_voxels(frame, point)
    is_inside = is_within(frame, v)
    cell = _cell(frame, v if is_inside else (ZERO, ZERO, ZERO))
    width = ((len(degree) + 1) * (len(degree) + 2) // 2 + _LANES - 1) // _LANES * _LANES
    for block in range(0, width, _LANES):
        row, weight = _corner(index, cell, 0)
        total = multiply(load(values, row * width + block, _LANES), weight)
        for corner in range(1, 8):
            row, weight = _corner(index, cell, corner)
            total = multiply_add(load(values, row * width + block, _LANES), weight, total)
        store(terms, block, multiply(total, ONE if is_inside else ZERO))


@inlined
def start_on_arcs(
    rules: Any, frame: np.ndarray, index: np.ndarray, values: np.ndarray, degree: Any, line: int, point: Vector
) -> Moved:
    terms = scratch(MOST_TERMS)
    _interpolate(frame, index, values, degree, point, terms)
    heading = point
    is_found = False
    for trial in range(TRIALS):
        a, b, c, d = uniforms(line, 1, trial // 2, rules.seed)
        heading = on_sphere(c, d) if trial % 2 else on_sphere(a, b)
        is_found = amplitude(terms, degree, heading) > rules.cutoff
        if is_found:
            break
    return is_found, point, heading


@inlined
def _height(
    rules: Any,
    frame: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    degree: Any,
    arcs: np.ndarray,
    arc: int,
    at: int,
    point: Vector,
    heading: Vector,
    side: Vector,
) -> Any:
    """The amplitude along an arc's tangent at one of its samples, or 0 if that is below the cut-off."""
    terms = scratch(MOST_TERMS)
    along, aside, forwards, sideways = arcs[arc, at], arcs[arc, at + 1], arcs[arc, at + 2], arcs[arc, at + 3]
    _interpolate(frame, index, values, degree, moved(moved(point, along, heading), aside, side), terms)
    height = amplitude(terms, degree, moved(scaled(forwards, heading), sideways, side))
    return ZERO if height < rules.cutoff else height


@inlined
def step_on_arcs(
    rules: Any,
    frame: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    degree: Any,
    arcs: np.ndarray,
    line: int,
    draw: int,
    point: Vector,
    heading: Vector,
) -> Moved:
    u, w = across(heading)
    bound = ZERO
    coming = uniforms(line, draw, 0, rules.seed)  # drawn a turn ahead, so that no trial waits for its numbers
    chances = coming
    is_found = False
    arc = 0
    side = u
    for trial in range(-rules.probes, TRIALS):
        if trial == 0 and not bound > 0:
            break
        if trial >= 0 and trial % 2 == 0:
            chances = coming
            coming = uniforms(line, draw, trial // 2 + 1, rules.seed)
        choice, chance = (chances[2], chances[3]) if trial % 2 else (chances[0], chances[1])
        arc = ARCS + rules.probes + trial if trial < 0 else int(choice * float32(ARCS))
        side = moved(scaled(arcs[arc, 12], u), arcs[arc, 13], w)
        weight = _height(rules, frame, index, values, degree, arcs, arc, 0, point, heading, side)
        if weight > 0:  # the other two seldom fail, and without a branch between them they overlap in the processor
            nearer = _height(rules, frame, index, values, degree, arcs, arc, 4, point, heading, side)
            nearest = _height(rules, frame, index, values, degree, arcs, arc, 8, point, heading, side)
            weight = math.sqrt(weight) * nearer * nearest
        level = chance * _HEADROOM
        is_found = trial >= 0 and level * level * level * bound < weight
        if trial < 0:
            bound = max(bound, weight)
        if is_found:
            break
    end = moved(moved(point, arcs[arc, 0], heading), arcs[arc, 1], side)
    return is_found, end, unit(moved(scaled(arcs[arc, 2], heading), arcs[arc, 3], side))


@inlined
def to_peak(
    rules: Any, frame: np.ndarray, index: np.ndarray, values: np.ndarray, degree: Any, point: Vector, heading: Vector
) -> Moved:
    terms = scratch(MOST_TERMS)
    _interpolate(frame, index, values, degree, point, terms)
    height, axis = climb(terms, degree, heading, _ROUNDNESS)
    return height > rules.cutoff, moved(point, rules.step, axis), axis


@inlined
def _first_stick(rules: Any, row: int, chance: Any) -> Any:
    sample = min(int(chance * float32(rules.samples)), rules.samples - 1)
    return (row * rules.samples + sample) * rules.sticks * 4


@inlined
def _nearest_stick(rules: Any, values: np.ndarray, first: int, heading: Vector) -> tuple[Any, Vector]:
    best = rules.cosine
    weight = ZERO
    axis = heading
    for stick in range(rules.sticks):
        at = first + 4 * stick
        own = values[at], values[at + 1], values[at + 2]
        cosine = dot(own, heading)
        counts = (values[at + 3] > rules.cutoff) | ((stick == 0) & (rules.samples == 1))
        if counts & (abs(cosine) > best):
            best = abs(cosine)
            weight = values[at + 3]
            axis = scaled(-ONE if cosine < 0 else ONE, own)
    return weight, axis


@inlined
def start_on_axes(
    rules: Any, frame: np.ndarray, index: np.ndarray, values: np.ndarray, line: int, point: Vector
) -> Moved:
    row = _nearest_row(index, _cell(frame, in_voxels(frame, point)))
    at = _first_stick(rules, row, uniforms(line, 1, 0, rules.seed)[0])
    return values[at + 3] > rules.cutoff, point, (values[at], values[at + 1], values[at + 2])


@inlined
def step_on_axes(
    rules: Any,
    frame: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    line: int,
    draw: int,
    point: Vector,
    heading: Vector,
) -> Moved:
    cell = _cell(frame, in_voxels(frame, point))
    total = ZERO
    way = ZERO, ZERO, ZERO
    if rules.samples > 1:
        x, y, z = cell[3]
        a, b, c, d = uniforms(line, draw, 0, rules.seed)
        row = _row(index, cell, int(a < x), int(b < y), int(c < z))
        first = _first_stick(rules, row if row else _nearest_row(index, cell), d)
        total, way = _nearest_stick(rules, values, first, heading)
    else:
        for corner in range(8):
            row, share = _corner(index, cell, corner)
            weight, axis = _nearest_stick(rules, values, _first_stick(rules, row, ZERO), heading)
            way = moved(way, share * weight, axis)
            total += share * weight
    heading = unit(way)
    return total > rules.cutoff, moved(point, rules.step, heading), heading
