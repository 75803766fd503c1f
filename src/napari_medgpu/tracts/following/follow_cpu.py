"""follow.cu for the CPU."""

import math
from typing import Any

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import compiled_across_files, inlined
from napari_medgpu.compute.random_cpu import uniforms
from napari_medgpu.core.vectors_cpu import HALF, ONE, ZERO, Vector, dot, moved, scaled
from napari_medgpu.tracts.following import steps_cpu as steps
from napari_medgpu.tracts.following.rules import Outcome
from napari_medgpu.tracts.frames_cpu import in_voxels, is_in_region, is_within

_NO_START, _TOO_SHORT, _ENDED, _STOPPED = map(int, Outcome)


@compiled_across_files
def follow(
    all_rules: np.ndarray,
    frame: np.ndarray,
    index: np.ndarray,
    values: np.ndarray,
    arcs: np.ndarray,
    mask_frame: np.ndarray,
    mask: np.ndarray,
    stop_frame: np.ndarray,
    stop: np.ndarray,
    places: np.ndarray,
    cell: np.ndarray,
    points: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    lengths: np.ndarray,
    outcomes: np.ndarray,
    along_arcs: tuple[int, ...] | None,
    to_peaks: tuple[int, ...] | None,
    along_axes: tuple[int, ...] | None,
) -> None:
    """Of the last three, only the stepping that is not None is compiled. Its length is the polynomials' degree."""
    rules = all_rules[0]
    for own in range(len(counts)):
        line = rules.first + own
        seed = _seed_point(rules, places, cell, line)
        middle = own * (2 * rules.reach + 1) + rules.reach
        starts[own] = middle
        counts[own] = 0
        lengths[own] = 0
        outcomes[own] = _NO_START
        if not (is_in_region(mask_frame, mask, seed) & is_within(frame, in_voxels(frame, seed))):
            continue
        goes_on = False
        first_heading = seed
        if along_arcs is not None:
            goes_on, _, first_heading = steps.start_on_arcs(rules, frame, index, values, along_arcs, line, seed)
        if to_peaks is not None:
            a, b, _c, _d = uniforms(line, 1, 0, rules.seed)
            goes_on, _, first_heading = steps.to_peak(
                rules, frame, index, values, to_peaks, seed, steps.on_sphere(a, b)
            )
        if along_axes is not None:
            goes_on, _, first_heading = steps.start_on_axes(rules, frame, index, values, line, seed)
        if not goes_on:
            continue
        _store(points, middle, seed)
        taken = 0
        total = 1
        stored = 0
        outcome = _ENDED
        length = ZERO
        for way in range(1, -2, -2):
            point = seed
            last = seed
            heading = scaled(float32(way), first_heading)
            goes_on = True
            was_in_stop = is_in_region(stop_frame, stop, seed)
            unstored = 0
            stored = 0
            while goes_on:
                end = point
                goes_on = taken < rules.most_steps
                if goes_on:
                    if along_arcs is not None:
                        goes_on, end, heading = steps.step_on_arcs(
                            rules, frame, index, values, along_arcs, arcs, line, 2 + taken, point, heading
                        )
                    if to_peaks is not None:
                        before = heading
                        goes_on, end, heading = steps.to_peak(rules, frame, index, values, to_peaks, point, heading)
                        goes_on &= dot(before, heading) >= rules.cosine
                    if along_axes is not None:
                        goes_on, end, heading = steps.step_on_axes(
                            rules, frame, index, values, line, 2 + taken, point, heading
                        )
                    taken += 1
                begin = point
                chord = moved(end, -ONE, begin)
                for check in range(1, rules.checks + 1 if goes_on else 0):
                    between = moved(begin, float32(check) / float32(rules.checks), chord)
                    goes_on = is_in_region(mask_frame, mask, between) & is_within(frame, in_voxels(frame, between))
                    if not goes_on:
                        break
                    point = between
                    unstored += check == 1
                    is_in_stop = is_in_region(stop_frame, stop, between)
                    if is_in_stop and not was_in_stop:
                        goes_on = False
                        outcome = _STOPPED
                        break
                    was_in_stop = is_in_stop
                if unstored == rules.stride or (unstored and not goes_on):
                    stored += 1
                    unstored = 0
                    _store(points, middle + way * stored, point)
                    gap = moved(point, -ONE, last)
                    length += math.sqrt(dot(gap, gap))
                    last = point
            total += stored
        is_short = total < 2 or length < rules.min_length
        starts[own] = middle - stored
        counts[own] = 0 if is_short else total
        lengths[own] = length
        outcomes[own] = _TOO_SHORT if is_short else outcome


@inlined
def _store(points: np.ndarray, row: int, point: Vector) -> None:
    for axis in range(3):
        points[row, axis] = point[axis]


@inlined
def _seed_point(rules: Any, places: np.ndarray, cell: np.ndarray, line: int) -> Any:
    place = (rules.place_offset + line * rules.place_stride) % rules.places
    centre = places[place, 0], places[place, 1], places[place, 2]
    a, b, c, _ = uniforms(line, 0, 0, rules.seed)
    if rules.has_spheres:
        return moved(centre, places[place, 3] * c ** float32(1 / 3), steps.on_sphere(a, b))
    within = a - HALF, b - HALF, c - HALF
    x = dot((cell[0, 0], cell[0, 1], cell[0, 2]), within)
    y = dot((cell[1, 0], cell[1, 1], cell[1, 2]), within)
    z = dot((cell[2, 0], cell[2, 1], cell[2, 2]), within)
    return moved(centre, ONE, (x, y, z))
