"""Sampling volumes at given points on the CPU. See `sampling.sample_at`."""

from typing import Any

from napari_medgpu.compute.jit import compiled_across_files
from napari_medgpu.filters.taps_cpu import cubic_at, linear_at


@compiled_across_files
def sample_at(volumes: Any, places: Any, first: int, last: int, order: int, fill: float, out: Any) -> None:
    frames, depth, height, width = volumes.shape
    plane = height * width
    for frame in range(frames):
        volume = volumes[frame].reshape(-1)
        for n in range(first, last):
            x = places[0, n]
            y = places[1, n]
            z = places[2, n]
            if not (-0.5 <= x <= width - 0.5 and -0.5 <= y <= height - 0.5 and -0.5 <= z <= depth - 0.5):
                out[frame, n] = fill
                continue
            x = min(max(x, 0.0), width - 1.0)
            y = min(max(y, 0.0), height - 1.0)
            z = min(max(z, 0.0), depth - 1.0)
            if order == 0:
                out[frame, n] = volume[int(z + 0.5) * plane + int(y + 0.5) * width + int(x + 0.5)]
            elif order == 1:
                out[frame, n] = linear_at(volume, depth, height, width, z, y, x)
            else:
                out[frame, n] = cubic_at(volume, depth, height, width, z, y, x)
