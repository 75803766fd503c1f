"""The second stage on the CPU. Many blocks are transformed side by side, so that the loops are vectorised."""

import numpy as np

from napari_medgpu.compute.jit import kernel, part
from napari_medgpu.compute.numba_internals.stack import Floats, flat

_LANES = 64
_HALF, _NEAR, _FAR = np.float32(0.5), np.float32(0.6532814824), np.float32(0.2705980501)  # the values in `dct.BASIS`


@part
def _forward(values: Floats, at: int, step: int) -> None:
    for i in range(at, at + step):
        a = values[i]
        b = values[i + step]
        c = values[i + 2 * step]
        d = values[i + 3 * step]
        values[i] = _HALF * ((a + d) + (b + c))
        values[i + step] = _HALF * ((a + d) - (b + c))
        values[i + 2 * step] = _FAR * (a - d) - _NEAR * (b - c)
        values[i + 3 * step] = _NEAR * (a - d) + _FAR * (b - c)


@part
def _inverse(values: Floats, at: int, step: int) -> None:
    for i in range(at, at + step):
        outer = _HALF * (values[i] + values[i + step])
        inner = _HALF * (values[i] - values[i + step])
        c = values[i + 2 * step]
        d = values[i + 3 * step]
        wide = _NEAR * d + _FAR * c
        narrow = _FAR * d - _NEAR * c
        values[i] = outer + wide
        values[i + step] = inner + narrow
        values[i + 2 * step] = inner - narrow
        values[i + 3 * step] = outer - wide


@part
def _transform(blocks: Floats, size: int, inverse: bool) -> None:
    step = _LANES
    while step < size * _LANES:
        for at in range(0, size * _LANES, 4 * step):
            if inverse:
                _inverse(blocks, at, step)
            else:
                _forward(blocks, at, step)
        step *= 4


def room_for(size: int) -> list[np.ndarray]:
    """For blocks of so many voxels. The last is by array, axis, position in the block and block."""
    kept, removed = np.zeros((2, size, _LANES), np.float32)
    return [kept, removed, np.ones(_LANES, np.float32), np.zeros((3, 4, 4, _LANES), np.int64)]


@kernel(
    "void(int64, int64, float32[::1], float32[::1], float32[::1], int32[:, :, ::1], int32[::1], int32[::1],"
    " float32[::1], float32[::1], float32[::1], float32[:, ::1], float32[:, ::1], float32[::1], int64[:, :, :, ::1])",
    in_order=True,
)
def shrink_blocks(
    start: int,
    stop: int,
    image: np.ndarray,
    variance: np.ndarray,
    first: np.ndarray,
    places: np.ndarray,
    corner: np.ndarray,
    count: np.ndarray,
    gains: np.ndarray,
    constants: np.ndarray,
    core: np.ndarray,
    kept: np.ndarray,
    removed: np.ndarray,
    local: np.ndarray,
    at: np.ndarray,
) -> None:
    """As in dct.cu, for the blocks from `start` to `stop`. The images are flat. The last four are from `room_for`."""
    trusted, doubted, weight = constants
    size = len(gains)
    for batch in range(start, stop, _LANES):
        lanes = min(_LANES, stop - batch)
        for lane in range(lanes):
            block = batch + lane
            for axis in range(3, -1, -1):
                side = 4 if size > 1 << 2 * (3 - axis) else 1
                position = corner[axis] + block % count[axis] * side
                block //= count[axis]
                for array in range(3):
                    for i in range(side):
                        place = places[array, axis, position + i]
                        at[array, axis, i, lane] = -(1 << 40) if place < 0 else place
            local[lane] = 0 if len(variance) else size
        for row in range(size // 4):
            t = row >> 4
            z = row >> 2 & 3
            y = row & 3
            for lane in range(lanes):
                in_image = at[0, 0, t, lane] + at[0, 1, z, lane] + at[0, 2, y, lane]
                in_first = at[1, 0, t, lane] + at[1, 1, z, lane] + at[1, 2, y, lane]
                for x in range(4):
                    value = first[np.uint64(in_first + at[1, 3, x, lane])]
                    place = np.uint64(in_image + at[0, 3, x, lane])
                    kept[4 * row + x, lane] = value
                    removed[4 * row + x, lane] = image[place] - value
                    if len(variance):
                        local[lane] += variance[place]
        for lane in range(_LANES):
            local[lane] = np.sqrt(size / local[lane]) if lane < lanes else 1
            for v in range(size if lane >= lanes else 0):
                kept[v, lane] = removed[v, lane] = 0
        _transform(flat(kept), size, False)
        _transform(flat(removed), size, False)
        for v in range(size):
            own = kept[v]
            rest = removed[v]
            gain = gains[v]
            for lane in range(len(own)):
                scaled = own[lane] * gain * local[lane]
                power = min(scaled * scaled, np.float32(1e6))
                q = power * power
                own[lane] = weight * (rest[lane] * (q / (q + trusted)) - own[lane] * (doubted / (q + doubted)))
        for lane in range(_LANES):
            kept[0, lane] = 0  # the block's mean stays
        _transform(flat(kept), size, True)
        for row in range(size // 4):
            for lane in range(lanes):
                in_core = at[2, 0, row >> 4, lane] + at[2, 1, row >> 2 & 3, lane] + at[2, 2, row & 3, lane]
                for x in range(4):
                    if in_core + at[2, 3, x, lane] >= 0:
                        core[np.uint64(in_core + at[2, 3, x, lane])] += kept[4 * row + x, lane]
