"""visits.cu for the CPU."""

from typing import Any

import numpy as np
from numpy import float32

from napari_medgpu.compute.jit import compiled_across_files, inlined
from napari_medgpu.core.vectors_cpu import HALF, ONE, ZERO, Vector, dot, moved
from napari_medgpu.tracts.frames_cpu import flat_index, in_voxels, is_within

_NEVER = float32(np.inf)


@compiled_across_files
def walk(
    points: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    frame: np.ndarray,
    region: np.ndarray,
    met: np.ndarray,
    density: np.ndarray,
    visitors: np.ndarray,
    first_visitor: int,
) -> None:
    """Find whether each line has `met` a region or, if that is empty, add it to the `density`.

    `visitors` has the number of the last line that was counted in each voxel.
    """
    for line in range(len(counts)):
        is_met = False
        for point in range(min(counts[line] - 1, 1) if counts[line] else 0, counts[line]):
            a = in_voxels(frame, _point(points, starts[line] + max(point - 1, 0)))
            b = in_voxels(frame, _point(points, starts[line] + point))
            is_inside = is_within(frame, a) & is_within(frame, b)
            if not is_inside:
                is_inside, a, b = _clip(frame, a, b)
            if not is_inside:
                continue
            i, j, k = _voxel(frame, a)
            to_i, to_j, to_k = _voxel(frame, b)
            for left in range(abs(to_i - i) + abs(to_j - j) + abs(to_k - k), -1, -1):
                voxel = flat_index(frame, i, j, k)
                if len(region):
                    is_met |= region[voxel] != 0
                elif visitors[voxel] != first_visitor + line:
                    visitors[voxel] = first_visitor + line
                    density[voxel] += 1
                if not left:
                    break
                x = _crossing(i, to_i, a[0], b[0])
                y = _crossing(j, to_j, a[1], b[1])
                z = _crossing(k, to_k, a[2], b[2])
                if i != to_i and not y < x and not z < x:
                    i += 1 if to_i > i else -1
                elif j != to_j and not z < y:
                    j += 1 if to_j > j else -1
                else:
                    k += 1 if to_k > k else -1
            if is_met:
                break
        if len(region):
            met[line] = is_met


@compiled_across_files
def label_ends(
    points: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    frame: np.ndarray,
    labels: np.ndarray,
    offsets: np.ndarray,
    offset_count: int,
    cell: np.ndarray,
    radius: Any,
    nodes: np.ndarray,
) -> None:
    for line in range(len(counts)):
        for end in range(2):
            nodes[end, line] = 0
            if not counts[line]:
                continue
            v = in_voxels(frame, _point(points, starts[line] + end * (counts[line] - 1)))
            own_centre = np.floor(v[0]) + HALF, np.floor(v[1]) + HALF, np.floor(v[2]) + HALF
            nearest = radius * radius
            for n in range(offset_count):
                centre = moved(
                    own_centre, ONE, (float32(offsets[n, 0]), float32(offsets[n, 1]), float32(offsets[n, 2]))
                )
                if not is_within(frame, centre):
                    continue
                own = labels[flat_index(frame, int(centre[0]), int(centre[1]), int(centre[2]))]
                if not own:
                    continue
                gap = moved(centre, -ONE, v)
                mm = dot(_point(cell, 0), gap), dot(_point(cell, 1), gap), dot(_point(cell, 2), gap)
                if n == 0 or dot(mm, mm) < nearest:
                    nodes[end, line] = own
                    nearest = dot(mm, mm)
                if n == 0:
                    break


@compiled_across_files
def pack(
    points: np.ndarray, starts: np.ndarray, counts: np.ndarray, points_so_far: np.ndarray, packed: np.ndarray
) -> None:
    for line in range(len(counts)):
        for point in range(counts[line]):
            for axis in range(3):
                packed[points_so_far[line] - counts[line] + point, axis] = points[starts[line] + point, axis]


@inlined
def _point(points: np.ndarray, row: int) -> Vector:
    return points[row, 0], points[row, 1], points[row, 2]


@inlined
def _along(place: Any, size: Any) -> int:
    return int(min(place, size - ONE)) if place > 0 else 0


@inlined
def _voxel(frame: np.ndarray, v: Vector) -> tuple[int, int, int]:
    return _along(v[0], frame[12]), _along(v[1], frame[13]), _along(v[2], frame[14])


@inlined
def _crossing(voxel: int, last: int, start: Any, end: Any) -> Any:
    return _NEVER if voxel == last else (float32(voxel + (last > voxel)) - start) / (end - start)


@inlined
def _clip(frame: np.ndarray, a: Vector, b: Vector) -> tuple[Any, Vector, Vector]:
    way = moved(b, -ONE, a)
    enter = ZERO
    leave = ONE
    for axis in range(3):
        if way[axis] != 0:
            low = -a[axis] / way[axis]
            high = (frame[12 + axis] - a[axis]) / way[axis]
            enter = max(enter, min(low, high))
            leave = min(leave, max(low, high))
        elif not 0 <= a[axis] < frame[12 + axis]:
            leave = ZERO
    return enter < leave, moved(a, enter, way), moved(a, leave, way)
