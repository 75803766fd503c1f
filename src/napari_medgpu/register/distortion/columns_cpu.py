"""The CPU's versions of the kernels in columns.cu. Each works on the rows from `start` to `stop`."""

import numpy as np

from napari_medgpu.compute.jit import compiled


@compiled
def sample(
    splines: np.ndarray, shifts: np.ndarray, values: np.ndarray, slopes: np.ndarray | None, start: int, stop: int
) -> None:
    frames, length, _, width = splines.shape
    for frame in range(frames):
        for index in range(length):
            for row in range(start, stop):
                for x in range(width):
                    wanted = index + shifts[index, row, x]
                    place = min(wanted, length - 1.0) if wanted > 0 else 0.0  # NaN too stays in the column
                    below = int(place)
                    t = place - below
                    s = 1 - t
                    a = splines[frame, max(below - 1, 0), row, x]
                    b = splines[frame, below, row, x]
                    c = splines[frame, min(below + 1, length - 1), row, x]
                    d = splines[frame, min(below + 2, length - 1), row, x]
                    inner = b * (4 - 3 * t * t * (1 + s)) + c * (4 - 3 * s * s * (1 + t))
                    values[frame, index, row, x] = (a * s * s * s + inner + d * t * t * t) / 6
                    if slopes is not None:
                        slope = ((b - a) * s * s + (c - b) * (1 + 2 * s * t) + (d - c) * t * t) / 2
                        slopes[frame, index, row, x] = slope if place == wanted else 0.0


@compiled
def multiply(
    diagonal: np.ndarray,
    upper: np.ndarray,
    between_rows: np.float32,
    within_rows: np.float32,
    vector: np.ndarray,
    product: np.ndarray,
    start: int,
    stop: int,
) -> None:
    length, rows, width = vector.shape
    for index in range(length):
        for row in range(start, stop):
            line = vector[index, row]
            out = product[index, row]
            for x in range(width):
                out[x] = diagonal[index, row, x] * line[x]
            if index > 0:
                for x in range(width):
                    out[x] += upper[index - 1, row, x] * vector[index - 1, row, x]
            if index < length - 1:
                for x in range(width):
                    out[x] += upper[index, row, x] * vector[index + 1, row, x]
            if row > 0:
                for x in range(width):
                    out[x] += between_rows * vector[index, row - 1, x]
            if row < rows - 1:
                for x in range(width):
                    out[x] += between_rows * vector[index, row + 1, x]
            for x in range(width - 1):
                out[x + 1] += within_rows * line[x]
            for x in range(width - 1):
                out[x] += within_rows * line[x + 1]


@compiled
def solve(
    diagonal: np.ndarray,
    upper: np.ndarray,
    target: np.ndarray,
    pivots: np.ndarray,
    solution: np.ndarray,
    start: int,
    stop: int,
) -> None:
    length, _, width = target.shape
    for row in range(start, stop):
        for x in range(width):
            pivots[0, row, x] = diagonal[0, row, x]
            solution[0, row, x] = target[0, row, x] / diagonal[0, row, x]
    for index in range(1, length):
        for row in range(start, stop):
            for x in range(width):
                link = upper[index - 1, row, x]
                pivot = diagonal[index, row, x] - link * link / pivots[index - 1, row, x]
                pivots[index, row, x] = pivot
                solution[index, row, x] = (target[index, row, x] - link * solution[index - 1, row, x]) / pivot
    for index in range(length - 2, -1, -1):
        for row in range(start, stop):
            for x in range(width):
                solution[index, row, x] -= upper[index, row, x] / pivots[index, row, x] * solution[index + 1, row, x]


@compiled
def unfold(shifts: np.ndarray, steepest: np.float32, unfolded: np.ndarray, start: int, stop: int) -> None:
    length, _, width = shifts.shape
    for row in range(start, stop):
        for x in range(width):
            bound = shifts[0, row, x]
            for index in range(length):
                bound = max(shifts[index, row, x], bound - steepest)
                unfolded[index, row, x] = bound
            bound = shifts[length - 1, row, x]
            for index in range(length - 1, -1, -1):
                bound = min(shifts[index, row, x], bound + steepest)
                unfolded[index, row, x] = (unfolded[index, row, x] + bound) / 2


@compiled
def invert(shifts: np.ndarray, inverse: np.ndarray, start: int, stop: int) -> None:
    length, _, width = shifts.shape
    for row in range(start, stop):
        for x in range(width):
            below = 0
            for index in range(length):
                while below < length - 2 and below + 1 + shifts[below + 1, row, x] < index:
                    below += 1
                first = shifts[below, row, x]
                rise = shifts[below + 1, row, x] - first
                share = min(max((index - below - first) / (1 + rise), 0.0), 1.0)
                inverse[index, row, x] = -(first + share * rise)
