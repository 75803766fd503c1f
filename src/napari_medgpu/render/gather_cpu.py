"""`gather.cu` on the CPU. A run of voxels along a row takes each step together, which the compiler vectorises."""

import numpy as np

from napari_medgpu.compute.jit import compiled

_ONE = np.float32(1)
_HALF = np.float32(0.5)


@compiled
def gather(
    density: np.ndarray,
    source: np.ndarray,
    needed: np.ndarray,
    offsets: np.ndarray,
    loss: np.float32,
    own: np.float32,
    out: np.ndarray,
    first: int,
    last: int,
) -> None:
    """Fill planes `first` to `last` of `out`, which is (z, y, x, channels). An empty `source` means ambient light."""
    height, width = density.shape[1:]
    block = width // needed.shape[2]
    tissue = density.reshape(-1)
    sums = np.empty((3, width), np.float32)
    share = _ONE / np.float32(offsets.size if len(source) else len(offsets))
    out[first:last] = 0
    for z in range(first, last):
        for y in range(height):
            wanted = needed[z // block, y // block]
            start = 0
            for stop in range(len(wanted) + 1):
                if stop < len(wanted) and wanted[stop]:
                    continue
                x = start * block
                count = (stop - start) * block
                start = stop + 1
                if count == 0:
                    continue
                voxel = (z * height + y) * width + x
                _along_rays(tissue, source, offsets, loss, voxel, count, sums[0], sums[1], sums[2])
                for i in range(count):
                    total = sums[0, i] * share
                    if len(source):
                        total += own * source[voxel + i]
                        magnitude = sums[1, i] * share + own * abs(source[voxel + i])
                        out[z, y, x + i, 0] = _HALF * (magnitude + total)
                        out[z, y, x + i, 1] = _HALF * (magnitude - total)
                    else:
                        out[z, y, x + i, 0] = total


@compiled
def _along_rays(
    tissue: np.ndarray,
    source: np.ndarray,
    offsets: np.ndarray,
    loss: np.float32,
    voxel: int,
    count: int,
    total: np.ndarray,
    magnitude: np.ndarray,
    clear: np.ndarray,
) -> None:
    run = np.uint64(count)  # unsigned indices need no check for counting from the end
    for i in range(run):
        total[i] = 0
        magnitude[i] = 0
        clear[i] = 1
    for ray in range(len(offsets)):
        for step in range(offsets.shape[1]):
            start = voxel + offsets[ray, step]
            if start < 0 or start + count > len(tissue):
                continue
            at = np.uint64(start)
            if len(source):
                for i in range(run):
                    seen = clear[i] * source[at + i]
                    total[i] += seen
                    magnitude[i] += abs(seen)
                    clear[i] *= _ONE - loss * np.float32(tissue[at + i])
            else:
                for i in range(run):
                    clear[i] *= _ONE - loss * np.float32(tissue[at + i])
        if not len(source):
            for i in range(run):
                total[i] += clear[i]
        for i in range(run):
            clear[i] = 1
