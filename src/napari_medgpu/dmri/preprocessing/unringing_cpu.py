"""The choice among sub-voxel shifts, on the CPU. See unringing.cu. Inner loops run across lines, to be vectorised."""

from typing import Any

import numpy as np

from napari_medgpu.compute.jit import compiled


@compiled
def least_variation(shifted: Any, shifts: Any, out: Any) -> None:
    length, lines = out.shape
    least = np.full((length, lines), np.inf, np.float32)
    variation = np.empty((length, lines), np.float32)
    for place in range(length):  # assigning a whole array would compile its error message, which takes two seconds
        for line in range(lines):
            out[place, line] = shifted[0, place, line]
    for number in range(len(shifts)):
        values = shifted[number]
        for first in range(length):  # over the four voxels from there on
            a = values[first]
            b = values[(first + 1) % length]
            c = values[(first + 2) % length]
            d = values[(first + 3) % length]
            total = variation[first]
            for line in range(lines):
                total[line] = abs(a[line] - b[line]) + abs(b[line] - c[line]) + abs(c[line] - d[line])
        share = abs(shifts[number])
        side = -1 if shifts[number] > 0 else 1
        for place in range(length):
            before = variation[(place - 4) % length]
            after = variation[(place + 1) % length]
            own = values[place]
            neighbour = values[(place + side) % length]
            best = least[place]
            chosen = out[place]
            for line in range(lines):
                found = before[line] if before[line] < after[line] else after[line]
                value = own[line] + share * (neighbour[line] - own[line])
                kept = chosen[line]
                so_far = best[line]
                chosen[line] = value if found < so_far else kept
                best[line] = found if found < so_far else so_far
