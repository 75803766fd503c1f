"""The second stage on the CPU. Many blocks are transformed side by side, so that the loops are vectorised."""

import numpy as np

from napari_medgpu.compute.jit import compiled, part

_LANES = 64
_HALF, _NEAR, _FAR = np.float32(0.5), np.float32(0.6532814824), np.float32(0.2705980501)  # the values in `dct.BASIS`


@part
def _forward(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> None:
    for i in range(len(a)):
        outer = a[i] + d[i]
        inner = b[i] + c[i]
        wide = a[i] - d[i]
        narrow = b[i] - c[i]
        a[i] = _HALF * (outer + inner)
        b[i] = _HALF * (outer - inner)
        c[i] = _FAR * wide - _NEAR * narrow
        d[i] = _NEAR * wide + _FAR * narrow


@part
def _inverse(a: np.ndarray, b: np.ndarray, c: np.ndarray, d: np.ndarray) -> None:
    for i in range(len(a)):
        outer = _HALF * (a[i] + b[i])
        inner = _HALF * (a[i] - b[i])
        wide = _NEAR * d[i] + _FAR * c[i]
        narrow = _FAR * d[i] - _NEAR * c[i]
        a[i] = outer + wide
        b[i] = inner + narrow
        c[i] = inner - narrow
        d[i] = outer - wide


@part
def _transform(blocks: np.ndarray, inverse: bool) -> None:
    flat = blocks.ravel()
    step = _LANES
    while step < len(flat):
        for at in range(0, len(flat), 4 * step):
            a = flat[at : at + step]
            b = flat[at + step :]
            c = flat[at + 2 * step :]
            d = flat[at + 3 * step :]
            if inverse:
                _inverse(a, b, c, d)
            else:
                _forward(a, b, c, d)
        step *= 4


@compiled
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
) -> None:
    """As in dct.cu, for the blocks from `start` to `stop`. The images are flat."""
    trusted, doubted, weight = constants
    size = len(gains)
    kept = np.zeros((size, _LANES), np.float32)
    removed = np.zeros((size, _LANES), np.float32)
    local = np.ones(_LANES, np.float32)
    at = np.zeros((3, 4, 4, _LANES), np.int64)  # by array, axis, position in the block and block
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
        local.fill(0 if len(variance) else size)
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
        kept[:, lanes:] = 0
        removed[:, lanes:] = 0
        for lane in range(_LANES):
            local[lane] = np.sqrt(size / local[lane]) if lane < lanes else 1
        _transform(kept, False)
        _transform(removed, False)
        for v in range(size):
            own = kept[v]
            rest = removed[v]
            gain = gains[v]
            for lane in range(len(own)):
                scaled = own[lane] * gain * local[lane]
                power = min(scaled * scaled, np.float32(1e6))
                q = power * power
                own[lane] = weight * (rest[lane] * (q / (q + trusted)) - own[lane] * (doubted / (q + doubted)))
        kept[0] = 0  # the block's mean stays
        _transform(kept, True)
        for row in range(size // 4):
            for lane in range(lanes):
                in_core = at[2, 0, row >> 4, lane] + at[2, 1, row >> 2 & 3, lane] + at[2, 2, row & 3, lane]
                for x in range(4):
                    if in_core + at[2, 3, x, lane] >= 0:
                        core[np.uint64(in_core + at[2, 3, x, lane])] += kept[4 * row + x, lane]
